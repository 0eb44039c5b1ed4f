"""Random GBNF grammars, each with its language computed by set arithmetic, without any parser."""

from itertools import product

ALPHABET = "abéè\n"  # é and è share their first UTF-8 byte
MAX_LENGTH = 4
TEXTS = ["".join(text) for length in range(MAX_LENGTH + 1) for text in product(ALPHABET, repeat=length)]
_RULE_NAMES = ("root", "start", "A-b")
_TERMINALS = {
    '"a"': {"a"}, '"b"': {"b"}, '"ab"': {"ab"}, '"aab"': {"aab"}, '"é"': {"é"}, r'"\xe8"': {"è"}, '""': {""},
    r'"\n"': {"\n"}, "[ab]": set("ab"), "[^a]": set("béè\n"), r"[b-\u00e8]": set("bè"), ".": set(ALPHABET),
    r"[^\xe9\n]": set("abè"),
}  # fmt: skip
_QUANTIFIERS = {
    "*": (0, MAX_LENGTH), "+": (1, MAX_LENGTH), "?": (0, 1), "{2}": (2, 2), "{0,2}": (0, 2), "{0}": (0, 0),
    "{2,}": (2, MAX_LENGTH), "{2,3}": (2, 3),
}  # fmt: skip


def generate_grammar(rng):
    """The text of a grammar, and the members of TEXTS that are in its language."""
    rules = {name: _generate_alternatives(rng, depth=0) for name in _RULE_NAMES}
    languages, previous = dict.fromkeys(rules, frozenset()), None
    while languages != previous:
        previous, languages = languages, {name: evaluate(languages) for name, (_, evaluate) in rules.items()}
    return "".join(f"{name} ::= {text}\n" for name, (text, _) in rules.items()), languages["root"]


def _concatenate(left, right):
    by_length = [[text for text in right if len(text) <= length] for length in range(MAX_LENGTH + 1)]
    return {first + second for first in left for second in by_length[MAX_LENGTH - len(first)]}


def _generate_alternatives(rng, depth):
    """Like the other generators, returns a text and a function from the rules' languages to its language."""
    branches = [
        [_generate_item(rng, depth) for _ in range(rng.randint(1, 3))] for _ in range(rng.randint(1, 2))
    ]
    if rng.random() < 0.2:
        branches.insert(0, [])

    def evaluate_branches(languages):
        union = set()
        for branch in branches:
            texts = {""}
            for _, evaluate in branch:
                texts = _concatenate(texts, evaluate(languages))
            union |= texts
        return union

    return " | ".join(" ".join(text for text, _ in branch) for branch in branches), evaluate_branches


def _generate_item(rng, depth):
    text, evaluate = _generate_atom(rng, depth)
    if rng.random() < 0.55:
        return text, evaluate
    quantifier = rng.choice(list(_QUANTIFIERS))
    min_count, max_count = _QUANTIFIERS[quantifier]

    def evaluate_repetition(languages):
        powers, base = [{""}], evaluate(languages)
        for _ in range(max_count):
            powers.append(_concatenate(powers[-1], base))
        return set().union(*powers[min_count:])

    return text + quantifier, evaluate_repetition


def _generate_atom(rng, depth):
    draw = rng.random()
    if draw < 0.15 and depth < 2:
        text, evaluate = _generate_alternatives(rng, depth + 1)
        return f"({text})", evaluate
    if draw < 0.4:
        name = rng.choice(_RULE_NAMES)
        return name, lambda languages: languages[name]
    terminal = rng.choice(list(_TERMINALS))
    return terminal, lambda _: _TERMINALS[terminal]
