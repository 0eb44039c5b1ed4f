"""A small regular language for markup. The parser compiles it to a regex, and the grammar to Lark.

A string is literal text. The grammar requires its whitespace exactly; the parser accepts any there, or none.
A tuple is a sequence.
"""

from dataclasses import dataclass
from enum import Enum


class Symbol(Enum):
    NAME = "the tool's name"
    KEY = "the parameter's name"
    SPACE = "optional whitespace, in the grammar too"
    AT_START = "matches only where no answer text precedes"
    COMMIT = "the markup up to here is a trigger: what follows is a call, or is malformed"


NAME, KEY, SPACE, AT_START, COMMIT = Symbol


@dataclass(frozen=True)
class Ignored:
    """Text that has no meaning for the result, such as a call id. `regex` is valid in Python and in Lark."""

    regex: str


@dataclass(frozen=True)
class Lenient:
    """Markup that only the parser accepts. Outside a Choice, it is optional."""

    markup: "Markup" = ()


@dataclass(frozen=True, init=False)
class Choice:
    """Alternatives, of which the first is what chat templates write."""

    options: tuple["Markup", ...]

    def __init__(self, *options: "Markup") -> None:
        object.__setattr__(self, "options", options)


type Atom = str | Symbol | Ignored
type Markup = Atom | Lenient | Choice | tuple[Markup, ...]


def make_optional(*markup: Markup) -> Choice:
    return Choice(markup, ())


def expand_choices(markup: Markup, lenient: bool = False) -> list[tuple[Atom, ...]]:
    """Each alternative of `markup` as a flat sequence. With `lenient`, also those of the parser alone."""
    if isinstance(markup, Lenient):
        if lenient and markup.markup is SPACE:
            return [(SPACE,)]
        return [(), *expand_choices(markup.markup, lenient)] if lenient else [()]
    if isinstance(markup, Choice):
        options = [
            option.markup if isinstance(option, Lenient) else option
            for option in markup.options
            if lenient or not isinstance(option, Lenient)
        ]
        return [sequence for option in options for sequence in expand_choices(option, lenient)]
    if not isinstance(markup, tuple):
        return [(markup,)]
    sequences: list[tuple[Atom, ...]] = [()]
    for element in markup:
        sequences = [head + tail for head in sequences for tail in expand_choices(element, lenient)]
    return sequences


def list_triggers(markup: Markup, lenient: bool = False) -> list[tuple[Atom, ...]]:
    """The distinct alternatives of `markup` up to their first COMMIT."""
    return list(dict.fromkeys(atoms[: atoms.index(COMMIT)] for atoms in expand_choices(markup, lenient)))


def write_text(atoms: tuple[Atom, ...], name: str = "", key: str = "") -> str:
    """The text of a flat sequence, without its optional whitespace and ignored text."""
    values: dict[Atom, str] = {NAME: name, KEY: key}
    return "".join(atom if isinstance(atom, str) else values.get(atom, "") for atom in atoms)
