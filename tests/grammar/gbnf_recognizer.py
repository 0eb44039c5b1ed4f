"""An independent GBNF recognizer with llama.cpp's algorithm: a set of stacks, advanced by token.

It shares no code with `toolkit.grammar.gbnf`. Like llama.cpp, it does not support left recursion.
"""

import re
from itertools import count

_LEXEME = re.compile(
    r"""\s+|\#.*|([\w-]+\s*::=|"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|!?<[^>]*>|\{[^}]*\}|[\w-]+|\S)"""
)
_CHARACTER = re.compile(r"\\x..|\\u....|\\U........|\\.|.", re.DOTALL)
_QUANTIFIERS = {"*": "{0,}", "+": "{1,}", "?": "{0,1}"}


def _decode_character(text):
    if len(text) > 2:
        return int(text[2:], 16)
    return ord({r"\n": "\n", r"\r": "\r", r"\t": "\t"}.get(text, text[-1]))


def _parse_class(body):
    characters, ranges = _CHARACTER.findall(body.removeprefix("^")), []
    while characters:
        length = 3 if len(characters) > 2 and characters[1] == "-" else 1
        ranges.append((_decode_character(characters[0]), _decode_character(characters[length - 1])))
        del characters[:length]
    return "character", body.startswith("^"), tuple(ranges)


def _contains(ranges, value):
    return any(low <= value <= high for low, high in ranges)


class Recognizer:
    """A symbol is a rule name or (kind, is_negated, ranges). A state is a set of tuples of symbols."""

    def __init__(self, text):
        self._rules, self._names, self._referenced_ranges = {}, count(), []
        self._lexemes = [lexeme for lexeme in _LEXEME.findall(text) if lexeme]
        while self._lexemes:
            name = self._lexemes.pop(0).removesuffix("::=").strip()
            self._rules[name] = self._parse_alternatives()
        self.start = self._expand_stacks([("root",)])

    def accept_token(self, state, token_id, text):
        successors = self._accept_symbol(state, "token", token_id)
        if text and not _contains(self._referenced_ranges, token_id):
            successors |= self.accept_text(state, text)
        return successors

    def accept_text(self, state, text):
        for character in text:
            state = self._accept_symbol(state, "character", ord(character))
        return state

    def matches(self, text):
        return () in self.accept_text(self.start, text)

    def generate_text(self, rng, max_length):
        """A random prefix of a text in the language. The shortest stack is favored, so most are complete."""
        state, text = self.start, ""
        while len(text) < max_length and (stacks := sorted(filter(None, state), key=repr)):
            if () in state and rng.random() < 0.2:
                break
            _, is_negated, ranges = (min(stacks, key=len) if rng.random() < 0.3 else rng.choice(stacks))[0]
            if is_negated:
                character = rng.choice([c for c in 'a *"/é\n🦊' if not _contains(ranges, ord(c))])
            else:
                character = chr(rng.randint(*rng.choice(ranges)))
            state, text = self.accept_text(state, character), text + character
        return text

    def _accept_symbol(self, state, kind, value):
        return self._expand_stacks(
            stack[1:]
            for stack in state
            if stack and stack[0][0] == kind and stack[0][1] != _contains(stack[0][2], value)
        )

    def _expand_stacks(self, stacks):
        stacks = list(stacks)
        visited = set(stacks)
        for stack in stacks:
            if stack and not isinstance(stack[0], tuple):
                expanded = {alternative + stack[1:] for alternative in self._rules[stack[0]]} - visited
                visited |= expanded
                stacks += expanded
        return {stack for stack in visited if not stack or isinstance(stack[0], tuple)}

    def _add_rule(self, alternatives):
        self._rules[name := next(self._names)] = alternatives
        return name

    def _parse_alternatives(self):
        alternatives = [[]]
        while self._lexemes and not self._lexemes[0].endswith("::="):
            lexeme = self._lexemes.pop(0)
            lexeme = _QUANTIFIERS.get(lexeme, lexeme)
            if lexeme == ")":
                break
            if lexeme == "|":
                alternatives.append([])
            elif lexeme[0] == "{":
                alternatives[-1].append(self._repeat_symbol(alternatives[-1].pop(), lexeme[1:-1].split(",")))
            else:
                alternatives[-1].append(self._parse_symbol(lexeme))
        return [tuple(alternative) for alternative in alternatives]

    def _repeat_symbol(self, symbol, counts):
        tail = self._add_rule([()])
        if not counts[-1]:
            self._rules[tail].append((symbol, tail))
        for _ in range(int(counts[0]), int(counts[-1] or 0)):
            tail = self._add_rule([(), (symbol, tail)])
        return self._add_rule([(symbol,) * int(counts[0]) + (tail,)])

    def _parse_symbol(self, lexeme):
        if lexeme == "(":
            return self._add_rule(self._parse_alternatives())
        if lexeme == ".":
            return "character", True, ()
        if lexeme[0] == "[":
            return _parse_class(lexeme[1:-1])
        if lexeme[0] == '"':
            code_points = map(_decode_character, _CHARACTER.findall(lexeme[1:-1]))
            return self._add_rule([tuple(("character", False, ((value, value),)) for value in code_points)])
        if lexeme[0] in "!<":
            ranges = tuple((int(low), int(high or low)) for low, high in re.findall(r"(\d+)-?(\d*)", lexeme))
            self._referenced_ranges += ranges
            return "token", lexeme[0] == "!", ranges
        return lexeme
