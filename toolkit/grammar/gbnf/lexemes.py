"""Divides a grammar between llguidance's lexer and its Earley parser without changing the language.

The lexer is fast, but it is greedy and never backtracks: after the lexeme `[a-z]+`, a lexeme "s" can never
start. GBNF has no lexer. So each non-recursive node starts as one lexeme, and is split into its children
while it can consume a byte at which another lexeme could start. Single characters never conflict.
"""

from collections import defaultdict
from collections.abc import Iterable, Set
from dataclasses import dataclass, field
from itertools import pairwise

from toolkit.grammar.gbnf.nodes import (
    Alternation,
    CharacterClass,
    Node,
    Repetition,
    TokenReference,
    list_reachable,
)
from toolkit.grammar.limits import check_time

# The analysis can take exponential time. Past this budget every character is its own lexeme.
_MAX_STEPS = 2_000_000


def find_parser_nodes(root: Node) -> set[Node]:
    """The nodes that must be parser rules. Each of their other children is a lexeme."""
    parser_nodes = find_nonlexical_nodes(root)
    if not parser_nodes:
        return parser_nodes  # the whole grammar is one lexeme
    budget = _Budget()
    try:
        while conflicts := _Automaton(root, parser_nodes, budget).find_conflicts():
            parser_nodes |= conflicts
    except _BudgetExceeded:
        return {node for node in list_reachable(root) if node.children} | parser_nodes
    return parser_nodes


def find_nonlexical_nodes(root: Node) -> set[Node]:
    """The nodes that no lexeme can match: those that reach a cycle or a token reference."""
    nodes = list_reachable(root)
    pending_counts = {node: len(node.children) for node in nodes}
    parents = defaultdict(list)
    for node in nodes:
        for child in node.children:
            parents[child].append(node)
    acyclic = [node for node in nodes if not node.children and not isinstance(node, TokenReference)]
    for node in acyclic:
        for parent in parents[node]:
            pending_counts[parent] -= 1
            if not pending_counts[parent]:
                acyclic.append(parent)
    return set(nodes).difference(acyclic)


class _BudgetExceeded(Exception):
    pass


class _Budget:
    def __init__(self) -> None:
        self._remaining_steps = _MAX_STEPS

    def spend_steps(self, count: int) -> None:
        check_time()
        self._remaining_steps -= count
        if self._remaining_steps < 0:
            raise _BudgetExceeded


@dataclass(eq=False, repr=False, slots=True)
class _State:
    lexeme: Node | None = None  # None: a state of the parser
    successors: list["_State"] = field(default_factory=list)  # reached without input
    lead_bytes: int = 0  # a bit set: the first bytes of the characters that lead to `target`
    target: "_State | None" = None


class _Automaton:
    """An NFA for a superset of the language, so it can report a false conflict but cannot miss one.

    A rule returns to all of its callers, counted repetitions are unbounded, and characters with the same
    first UTF-8 byte are equal.
    """

    def __init__(self, root: Node, parser_nodes: Set[Node], budget: _Budget) -> None:
        self._budget = budget
        rules = {node: (_State(), _State()) for node in parser_nodes}
        self._start = rules[root][0]
        pending = [edge for node, states in rules.items() for edge in _expand_node(node, *states)]
        while pending:
            budget.spend_steps(5)
            node, source, target = pending.pop()
            if source.lexeme:
                pending += _expand_node(node, source, target)
                continue
            start, end = rules.get(node) or (_State(node), _State(node))
            source.successors.append(start)
            end.successors.append(target)
            if node not in rules:
                pending.append((node, start, end))

    def find_conflicts(self) -> set[Node]:
        """Runs the lexer on all inputs by subset construction, and returns the lexemes that conflict."""
        conflicts: set[Node] = set()
        subsets = [self._find_closure([self._start], cross_lexemes=True)[0]]
        seen_subsets = set(subsets)
        seen_targets: set[frozenset[_State]] = set()
        for subset in subsets:
            for targets in self._partition_targets(subset) - seen_targets:
                seen_targets.add(targets)
                continuing, exits = self._find_closure(targets, cross_lexemes=False)
                following, _ = self._find_closure(exits, cross_lexemes=True)
                next_bytes = _union_bits(state.lead_bytes for state in following)
                conflicts.update(s.lexeme for s in continuing if s.lexeme and s.lead_bytes & next_bytes)
                subsets += {continuing, following} - seen_subsets
                seen_subsets |= {continuing, following}
        return conflicts

    def _find_closure(
        self, starts: Iterable[_State], cross_lexemes: bool
    ) -> tuple[frozenset[_State], list[_State]]:
        """The reachable states that consume a character, and the parser states where the search stopped."""
        states, exits = list(starts), []
        seen = set(states)
        for state in states:
            for successor in state.successors:
                if successor not in seen:
                    seen.add(successor)
                    if cross_lexemes or successor.lexeme:
                        states.append(successor)
                    else:
                        exits.append(successor)
        self._budget.spend_steps(len(seen))
        return frozenset(state for state in states if state.target), exits

    def _partition_targets(self, subset: Set[_State]) -> set[frozenset[_State]]:
        """The distinct sets of states that one character can lead to."""
        targets = defaultdict(list)
        for state in subset:
            if state.target:
                targets[state.lead_bytes].append(state.target)
        blocks = [_union_bits(targets)]
        for bits in targets:
            blocks = [part for block in blocks for part in (block & bits, block & ~bits) if part]
        self._budget.spend_steps(len(subset) + len(blocks) * len(targets))
        return {
            frozenset(state for bits, states in targets.items() if bits & block for state in states)
            for block in blocks
        }


def _expand_node(node: Node, source: _State, target: _State) -> list[tuple[Node, _State, _State]]:
    """One step of Thompson's construction. Returns each child with the states that it must connect."""
    lexeme = source.lexeme
    if isinstance(node, CharacterClass):
        bits = _union_bits(
            (2 << chr(high).encode()[0]) - (1 << chr(low).encode()[0]) for low, high in node.ranges
        )
        source.successors.append(_State(lexeme, lead_bytes=bits, target=target))
        return []
    if isinstance(node, TokenReference):  # as a lexeme of one byte that UTF-8 never contains
        end = _State(node, successors=[target])
        source.successors.append(_State(node, lead_bytes=1 << 0xFF, target=end))
        return []
    if isinstance(node, Alternation):
        return [(child, source, target) for child in node.children]
    states = [_State(lexeme) for _ in range(len(node.children) + 1)]
    source.successors.append(states[0])
    states[-1].successors.append(target)
    if isinstance(node, Repetition):
        if node.min_count == 0:
            source.successors.append(target)
        if node.max_count != 1:
            states[-1].successors.append(states[0])
    return [(child, *pair) for child, pair in zip(node.children, pairwise(states), strict=True)]


def _union_bits(bit_sets: Iterable[int]) -> int:
    union = 0
    for bits in bit_sets:
        union |= bits
    return union
