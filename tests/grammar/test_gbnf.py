"""GBNF has llama.cpp's meaning on both backends."""

import random

import numpy as np
import pytest

from tests.grammar.matcher_helpers import for_each_backend, random_walk
from tests.grammar.random_gbnf import TEXTS, generate_grammar
from tests.grammar.schema_sets import get_byte_table
from tests.tokens.real import load_real_tokenizer
from toolkit.errors import GrammarError
from toolkit.grammar import compile_grammar
from toolkit.grammar.backend import Source, get_backend
from toolkit.grammar.gbnf import lexemes
from toolkit.grammar.gbnf.nodes import list_reachable
from toolkit.grammar.gbnf.parser import parse_gbnf
from toolkit.grammar.grammar_state import accept_bytes

NESTED_LISTS = r"""
root ::= "[" gap (item ("," gap item)*)? "]" gap
item ::= root | text gap
text ::= "\"" [^"\n]* "\""
gap ::= | " " | "\n" " "{0,4}
"""
GREEDY_PLURALS = 'root ::= "(" root ")" | word "s"\nword ::= [a-z]+'


def compile_for_bytes(text, backend):
    """xgrammar's compile time grows with the vocabulary, and the language does not depend on it."""
    return compile_grammar(
        load_real_tokenizer("gpt2"), grammar=text, backend=backend, table=get_byte_table(), stop_ids=()
    )


@for_each_backend
@pytest.mark.parametrize(
    ("text", "accepted", "rejected"),
    [
        ('root ::= "yes"\n  | "no" # comment\n\n  | "maybe"', ["yes", "no", "maybe"], ["", "yesno"]),
        ('root ::=\n  "a" |\n  "b"\n  "c"', ["a", "bc"], ["b", "ac"]),
        (r'root ::= "d\u00e9cembre"', ["décembre"], ["d\ue9cembre"]),
        (r'root ::= "\xe9a\U0001F98Ab\x00" [\u3041-\u309f]', ["éa🦊b\0の"], ["éa🦊b\0ア"]),
        ('root ::= "a" ws "b"\nws ::= | " "', ["ab", "a b"], ["a  b"]),
        ('root ::= ("a" | ) ( | "b") () end\nend ::= "c" |', ["", "abc", "b"], ["ba"]),
        ('root ::= start "!"\nstart ::= "go" | start "o"', ["go!", "gooo!"], ["go"]),
        ('root ::= a-b a_b aB 4\na-b ::= "1"\na_b ::= "2"\naB ::= "3"\n4 ::= "4"', ["1234"], ["1114"]),
        ('root ::= "a"\nroot ::= "b"', ["b"], ["a"]),
        ("root ::= . .", ["\n\r", "🦊é"], ["a", "abc"]),
        ("root ::= [a&&b~~[:/^]+", ["a&b~[:/^"], ["c"]),
        (r"root ::= [-a] [a-] [a\-c] [+--] [\[\]\\]", ["---,]", "aac+\\"], ["--b,]"]),
        ("root ::= [^é-ü] [a_-.]", ["èa", "🦊a"], ["ña", "è_"]),
        ('root ::= "#" [#] "a\tb\nc" # "d"', ["##a\tb\nc"], ["##a\tb\ncd"]),
        ('root ::= "x ::= y" "/" "\x7f"', ["x ::= y/\x7f"], ["x"]),
        ('root ::= "ab"{ 2 , 3 } "c"{0} "d" {2,}', ["ababdd", "abababddd"], ["abdd", "ababcdd", "ababd"]),
        ('root ::= "a"{2}+?', ["", "aaaa"], ["aaa"]),
        ('root ::= "a"{150,300}', ["a" * 150, "a" * 300], ["a" * 149, "a" * 301]),
        ("root ::= " + "(" * 256 + '"a"' + ")" * 256, ["a"], [""]),
        (GREEDY_PLURALS, ["cats", "((ss))"], ["(cat)", "s"]),
        ('root ::= "ab" "c" root | "a" "bd" | [ぁ-ゟ]+ "ア" root', ["abcabd", "ののアabd"], ["ab"]),
        (NESTED_LISTS, ['["a]", [\n  "" ] ]'], ['["a"  ]']),
    ],
    ids=lambda value: ascii(value[:30]) if isinstance(value, str) else "",
)  # fmt: skip
def test_grammar_accepts_its_language(backend, text, accepted, rejected):
    grammar = compile_for_bytes(text, backend)
    assert [sample for sample in accepted + rejected if grammar.accepts(sample)] == accepted


@for_each_backend
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('start ::= "a"', "does not define the rule 'root'"),
        ('root ::= "a"\nunused ::= missing', "does not define the rule 'missing'"),
        ('root ::= "a"\nb ::= ("c"', r"line 2, column 11: expected \)"),
        ('root ::= "a")', "line 1, column 13: expected a rule"),
        ('root ::= "a', "not closed"),
        (r"root ::= [\d]", r"\\d does not start a valid escape"),
        (r'root ::= "\u12"', r"\\u does not start a valid escape"),
        (r'root ::= "\ud800"', "U.D800 is not a Unicode character"),
        ("root ::= [z-a]", "character class is empty"),
        ('root ::= * "a"', "expected a string"),
        ('root ::= "a"{3,2}', "minimum count 3 exceeds the maximum count 2"),
        ('root ::= "a"{,2}', "expected {m}"),
        ('root ::= "a"{100001}', "limit of 100,000"),
        ("root ::= <think", "expected <token>"),
        ("root ::= !<[1,]>", "expected <token>"),
        ("root ::= <[1 2]>", "expected <token>"),
        ("root ::= <[9-5]>", "token id range 9-5 is reversed"),
    ],
)
def test_invalid_grammar_raises_the_same_error_on_both_backends(backend, text, message):
    with pytest.raises(GrammarError, match=message):
        compile_for_bytes(text, backend)


@for_each_backend
def test_random_grammars_match_their_computed_languages(backend):
    rng, grammar_count = random.Random(0), 0
    while grammar_count < 60:
        text, language = generate_grammar(rng)
        if language:
            grammar_count += 1
            grammar = compile_for_bytes(text, backend)
            samples = {*rng.choices(sorted(language), k=30), *rng.sample(TEXTS, 30)}
            assert set(filter(grammar.allows, samples)) == samples & language, text


@for_each_backend
@pytest.mark.parametrize(
    "text",
    [NESTED_LISTS, GREEDY_PLURALS, 'root ::= "(" root ")" | .* "s"'],
    ids=["lists", "plurals", "wildcard"],
)
def test_masks_over_a_real_vocabulary_lead_to_texts_that_the_other_backend_accepts(backend, text):
    tokenizer, rng = load_real_tokenizer("smollm2"), np.random.default_rng(0)
    grammar = compile_grammar(tokenizer, grammar=text, backend=backend)
    reference = compile_for_bytes(text, "xgrammar" if backend == "llguidance" else "llguidance")
    preferred_ids = [token for piece in ('"', "]", ")", "s") for token in tokenizer.encode(piece)]
    for _ in range(3):
        ids, has_ended = random_walk(grammar.matcher(), tokenizer.table, grammar.stop_ids, rng, preferred_ids)
        assert has_ended and reference.allows(tokenizer.decode(ids))


def test_only_conflicting_lexemes_are_split():
    """A string that the parser had to read by character would make each mask far slower."""
    root = parse_gbnf(NESTED_LISTS)
    [string_body] = [
        node for node in list_reachable(root) if [len(getattr(c, "ranges", "")) for c in node.children] == [4]
    ]
    assert string_body not in lexemes.find_parser_nodes(root)


def test_language_is_unchanged_past_the_analysis_budget(monkeypatch):
    monkeypatch.setattr(lexemes, "_MAX_STEPS", 10)
    # In this process, since the patch would not reach a worker.
    backend = get_backend("llguidance", load_real_tokenizer("gpt2"), get_byte_table()).inline_backend
    state, _ = backend.compile(Source("gbnf", GREEDY_PLURALS))
    assert accept_bytes(state.copy(), b"((cats))", backend.vocabulary).is_accepting()
    assert accept_bytes(state.copy(), b"(cat)", backend.vocabulary) is None


@for_each_backend
def test_rule_chain_longer_than_the_recursion_limit_compiles(backend):
    rules = "".join(f'r{index} ::= "a" r{index + 1}?\n' for index in range(1100))
    assert compile_for_bytes(f'root ::= r0\n{rules}r1100 ::= "b"', backend).allows("aaa")
