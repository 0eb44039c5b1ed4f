"""A parsed grammar: a graph of nodes that are compared by identity. A recursive rule is a cycle."""

from dataclasses import dataclass, field

Ranges = tuple[tuple[int, int], ...]  # inclusive


@dataclass(eq=False, repr=False)
class Node:
    children: list["Node"] = field(default_factory=list)


class Concatenation(Node):
    """Matches the empty string if it has no children."""


class Alternation(Node):
    """A rule or a parenthesized group."""


@dataclass(eq=False, repr=False, kw_only=True)
class Repetition(Node):
    min_count: int
    max_count: int | None


@dataclass(eq=False, repr=False, kw_only=True)
class CharacterClass(Node):
    ranges: Ranges  # of code points; sorted, disjoint and without surrogates


@dataclass(eq=False, repr=False, kw_only=True)
class TokenReference(Node):
    """Matches one whole token: `<name>` or `<[ids]>`, or with `!` any other token."""

    name: str | None  # with its angle brackets
    ranges: Ranges  # of token ids, if there is no name; may overlap
    is_negated: bool
    span: tuple[int, int]  # the offsets in the grammar's text


def list_reachable(*roots: Node) -> list[Node]:
    """Iterative, because a chain of rules can be longer than Python's recursion limit."""
    nodes, seen = list(roots), set(roots)
    for node in nodes:
        unseen = [child for child in dict.fromkeys(node.children) if child not in seen]
        seen.update(unseen)
        nodes += unseen
    return nodes
