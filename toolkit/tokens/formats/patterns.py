"""Compiles a layout's markup to the regexes that the parser matches."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import regex

from toolkit.tokens.formats.markup import (
    AT_START,
    COMMIT,
    KEY,
    NAME,
    SPACE,
    Atom,
    Choice,
    Ignored,
    Lenient,
    Markup,
    expand_choices,
    list_triggers,
    write_text,
)
from toolkit.tokens.formats.reader import SENTINEL_RANGE, WHITESPACE
from toolkit.tokens.layout import GEMMA_QUOTE, AnswerFormat, Marker, ToolCallFormat, bind_marker

# These bounds keep parsing linear, since a header is matched again from its start as each token arrives.
MAX_NAME_CHARACTERS = 128
MAX_KEY_CHARACTERS = 256
MAX_WHITESPACE_CHARACTERS = 64
_SPACE = f"[{WHITESPACE}]{{0,{MAX_WHITESPACE_CHARACTERS}}}"
_NAME_DELIMITERS = rf'\s"<>(){{}}\[\]{SENTINEL_RANGE}'

MarkerTexts = tuple[tuple[int, str], ...]  # the parser's input for each single-token marker, by id


class ClosingStep(NamedTuple):
    """Closing markup is matched in steps, so that a truncated one loses only its unfinished part."""

    pattern: regex.Pattern[str]
    is_optional: bool


class RegexWriter:
    def __init__(
        self, markers: Iterable[Marker], marker_texts: MarkerTexts, key_delimiters: str = ""
    ) -> None:
        self._markers, self._marker_texts = tuple(markers), dict(marker_texts)
        self._key_delimiters = re.escape(key_delimiters)

    def encode_marker(self, marker: Marker) -> str:
        """The parser's input for `marker`."""
        return "".join(atom.text if atom.id is None else self._marker_texts[atom.id] for atom in marker.atoms)

    def encode_text(self, text: str) -> str:
        return self.encode_marker(bind_marker(text, self._markers))

    def write_regex(self, markup: Markup, at_start: bool = False) -> str:
        match markup:
            case str():
                pieces = re.split(f"[{WHITESPACE}]+", self.encode_text(markup))
                return _SPACE.join(map(re.escape, pieces))
            case tuple():
                return "".join(self.write_regex(element, at_start) for element in markup)
            case Choice():
                options = (
                    option.markup if isinstance(option, Lenient) else option for option in markup.options
                )
                return f"(?:{'|'.join(self.write_regex(option, at_start) for option in options)})"
            case Lenient():
                inner = self.write_regex(markup.markup, at_start)
                return inner if markup.markup is SPACE else f"(?:{inner})?"
            case Ignored():
                return f"(?:{markup.regex})"
        return {
            NAME: f"(?P<name>[^{_NAME_DELIMITERS}]{{1,{MAX_NAME_CHARACTERS}}})",
            KEY: rf"(?P<key>[^{self._key_delimiters}\n{SENTINEL_RANGE}]{{1,{MAX_KEY_CHARACTERS}}})",
            SPACE: _SPACE,
            AT_START: "" if at_start else "(*FAIL)",
            COMMIT: "(?P<commit>)",
        }[markup]

    def compile_markup(self, markup: Markup, at_start: bool = False) -> regex.Pattern[str]:
        """A pattern that never matches the empty string, and leaves trailing whitespace unread."""
        source = self.write_regex(markup, at_start)
        # Adjacent runs of whitespace would backtrack quadratically.
        source = re.sub(f"(?:{re.escape(_SPACE)})+", lambda _: _SPACE, source)
        if all(atoms[-1:] == (NAME,) for atoms in expand_choices(markup)):
            source += f"(?=[{_NAME_DELIMITERS}])"
        return regex.compile(f"(?:{source})(?<=[^{WHITESPACE}])")

    def compile_steps(self, steps: tuple[Markup, ...]) -> list[ClosingStep]:
        return [
            ClosingStep(self.compile_markup(step), () in expand_choices(step, lenient=True)) for step in steps
        ]

    def list_first_characters(self, alternatives: Iterable[tuple[Atom, ...]]) -> str:
        """The first character other than whitespace of each alternative that can follow answer text."""
        texts = (self.encode_text(write_text(atoms)) for atoms in alternatives if AT_START not in atoms)
        return "".join({text.lstrip(WHITESPACE)[:1] for text in texts})


class CallPatterns:
    """Where there are two patterns, the second applies at the start of the answer."""

    def __init__(self, call_format: ToolCallFormat, marker_texts: MarkerTexts) -> None:
        arguments = call_format.arguments
        writer = RegexWriter(call_format.markers, marker_texts, arguments.key_delimiters)
        header = (call_format.call_open, arguments.open)
        first_header = call_format.first_header
        triggers = list_triggers(first_header, lenient=True)
        self.first_characters = writer.list_first_characters(triggers)
        trigger = Choice(*((*atoms, COMMIT) for atoms in triggers))
        self.triggers = [writer.compile_markup(trigger, at_start) for at_start in (False, True)]
        self.first_headers = [writer.compile_markup(first_header, at_start) for at_start in (False, True)]
        self.next_header = writer.compile_markup((call_format.separator or (), SPACE, header))
        self.empty_section = writer.compile_markup(
            (call_format.section_open, SPACE, call_format.section_close)
        )
        self.call_close = writer.compile_steps(call_format.call_close)
        self.section_close = writer.compile_steps(call_format.section_close)
        # A parameter's opening markup, or the end of the arguments. Group `string` marks `string_open`.
        string_open = arguments.string_open and (arguments.string_open, Ignored("(?P<string>)"))
        parameter_open = Choice(*filter(None, [string_open, arguments.parameter_open]))
        self.parameter = writer.compile_markup(
            (Lenient(arguments.separator), SPACE, Choice(arguments.close, parameter_open))
        )
        self.value_close = writer.encode_text(arguments.value_close)
        self.gemma_quote = writer.encode_text(GEMMA_QUOTE)


class AnswerPatterns:
    def __init__(self, answer_format: AnswerFormat, marker_texts: MarkerTexts) -> None:
        writer = RegexWriter(answer_format.markers, marker_texts)
        self.delimiter = writer.compile_markup(answer_format.delimiters)
        self.first_characters = writer.list_first_characters(expand_choices(answer_format.delimiters, True))


compile_call_patterns = lru_cache(maxsize=64)(CallPatterns)
compile_answer_patterns = lru_cache(maxsize=16)(AnswerPatterns)
