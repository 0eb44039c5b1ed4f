"""The output format: the markup of reasoning and tool calls. The grammar and the parser both read it."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property

from toolkit.tokens.formats.markup import AT_START, NAME, Markup, list_triggers, write_text
from toolkit.tokens.formats.signatures import ToolSignatures


@dataclass(frozen=True)
class Marker:
    """A single token if `id` is set; otherwise the bytes of `text` in any tokenization.

    A marker of several tokens, or of tokens and text, lists them in `parts`.
    """

    text: str
    id: int | None = None
    parts: tuple["Marker", ...] = ()

    @property
    def atoms(self) -> tuple["Marker", ...]:
        return self.parts or (self,)


def bind_marker(text: str, markers: Iterable[Marker]) -> Marker:
    """`text` as a marker, in which the text of each single-token marker among `markers` is that token."""
    ids = {marker.text: marker.id for marker in markers if marker.id is not None and marker.text in text}
    pieces = re.split(f"({'|'.join(map(re.escape, ids))})", text) if ids else [text]
    parts = tuple(Marker(piece, ids.get(piece)) for piece in pieces if piece)
    return parts[0] if len(parts) == 1 else Marker(text, None, parts)


@dataclass(frozen=True)
class ReasoningFormat:
    """The format of the reasoning block, which only whitespace may precede."""

    open: Marker
    close: Marker
    opened: bool = False  # the prompt already contains `open`


@dataclass(frozen=True)
class AnswerFormat:
    """The markup around the answer, in a format whose output is a sequence of messages."""

    open: Marker
    close: Marker | None  # None if EOS closes the answer
    delimiters: Markup  # all that the parser discards outside reasoning and calls, including those two
    markers: tuple[Marker, ...]
    opened: bool = False  # the prompt already contains `open`


class ValueSyntax(StrEnum):
    """How the values of arguments are written."""

    JSON = "json"
    PYTHON = "python"  # Python literals, or JSON
    GEMMA = "gemma"  # JSON with unquoted keys, and strings between GEMMA_QUOTE markers without escapes


GEMMA_QUOTE = '<|"|>'


@dataclass(frozen=True)
class ArgumentFormat:
    """arguments = open [parameter (separator parameter)*] close; parameter = parameter_open value."""

    open: Markup
    parameter_open: Markup
    separator: Markup
    close: Markup
    syntax: ValueSyntax = ValueSyntax.JSON
    key_delimiters: str = ""  # the characters that a key cannot contain; if none, it is a quoted string
    key_escapes: tuple[tuple[str, str], ...] = ()
    # If set, this text follows each value, and a top-level string is written raw: no quotes and no escapes.
    value_close: str = ""
    value_padding: str = ""  # on both sides of a value, and not part of it
    string_open: Markup | None = None  # replaces `parameter_open` for a string; if None, the schema decides

    @property
    def is_json(self) -> bool:
        """Whether the arguments as a whole are a JSON object."""
        return self.syntax == ValueSyntax.JSON and not self.value_close


@dataclass(frozen=True)
class ToolCallFormat:
    """calls = section_open call (separator call)* section_close; call = call_open arguments call_close."""

    name: str  # of the family, which `parse_output` takes as `output_format`
    form: str  # the variant within the family
    markers: tuple[Marker, ...]  # the text that is one token where the vocabulary has it
    call_open: Markup
    arguments: ArgumentFormat
    call_close: tuple[Markup, ...] = ()
    separator: Markup | None = ()  # None if a turn has only one call
    section_open: Markup = ()
    section_close: tuple[Markup, ...] = ()

    def __hash__(self) -> int:
        """Each reply looks up its compiled patterns, and hashing all the markup would dominate that."""
        return hash((self.name, self.form))

    @property
    def first_header(self) -> Markup:
        """The markup before the first call's first parameter."""
        return self.section_open, self.call_open, self.arguments.open

    def list_trigger_markers(self, tool_names: Sequence[str]) -> tuple[list[Marker], list[Marker]]:
        """The markers that start a call: those that do only at the start of the answer, and the others."""
        markers: dict[bool, list[Marker]] = {True: [], False: []}
        for atoms in list_triggers(self.first_header):
            for name in tool_names if NAME in atoms else [""]:
                markers[AT_START in atoms].append(bind_marker(write_text(atoms, name).rstrip(), self.markers))
        return markers[True], markers[False]

    def bind_tokens(self, get_marker_id: Callable[[str], int | None]) -> "ToolCallFormat":
        """This format for one vocabulary."""
        return replace(self, markers=tuple(Marker(m.text, get_marker_id(m.text)) for m in self.markers))


@dataclass(frozen=True)
class Layout:
    """A field is None if the output cannot have that part; its markers are then ordinary tokens."""

    thinking: ReasoningFormat | None = None
    calling: ToolCallFormat | None = None
    # Between reasoning and a constrained answer, up to this many newlines are markup.
    max_separator_newlines: int = 8
    answer: AnswerFormat | None = None
    signatures: ToolSignatures | None = field(default=None, compare=False)  # None if the tools are unknown

    @property
    def has_markup(self) -> bool:
        return bool(self.thinking or self.calling or self.answer)

    @cached_property
    def markers(self) -> tuple[Marker, ...]:
        """The markers that are one token, or would be in a vocabulary that had them."""
        markers = [*self.thinking.open.atoms, *self.thinking.close.atoms] if self.thinking else []
        if self.thinking and (self.thinking.open.parts or self.thinking.close.parts):
            markers = [marker for marker in markers if marker.id is not None]
        for part in (self.calling, self.answer):
            markers += part.markers if part else ()
        return tuple(dict.fromkeys(markers))

    @cached_property
    def marker_ids(self) -> list[int]:
        """The ids of the single-token markers."""
        return [marker.id for marker in self.markers if marker.id is not None]
