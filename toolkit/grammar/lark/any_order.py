"""The members of an object in any order, each at most once, with the required ones enforced.

The parser's state is the set of members so far. llguidance keeps it in the 64-bit parameter of one rule.
xgrammar has no such rules, so it gets one rule for each set, and can track only a few members. Its own
`any_order` option is not used, because that lets an object close without its required members.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from toolkit.grammar.lark.builder import LarkBuilder, Rule

MAX_PARAMETRIC_MEMBERS = 64
MAX_ENUMERATED_MEMBERS = 5
_MAX_ENUMERATED_STATES = 500  # in one grammar, since each adds to xgrammar's compile time
_MAX_COUNT = 2**20 - 1  # no context holds an object with more members


@dataclass(frozen=True)
class Member:
    """Lark expressions for a member at the start of its object, and for one after another member."""

    first: str
    subsequent: str
    is_required: bool = False


def join_members(members: Sequence[Member]) -> Member | None:
    """A member that matches any one of `members`."""
    if len(members) < 2:
        return members[0] if members else None
    return Member(
        f"({' | '.join(member.first for member in members)})",
        f"({' | '.join(member.subsequent for member in members)})",
    )


def write_any_order(
    builder: LarkBuilder,
    members: Sequence[Member],
    additional: Member | None,
    close: Member,
    keep_order: bool,
    count_range: tuple[int, int | None],
) -> Rule | None:
    """`additional` is any member that is not listed; it may occur once the required ones have.

    `keep_order` requires that all members are required, and keeps them in their order. `count_range` is the
    minimum and maximum number of members; the result is None if no object is within it.
    Past the number that can be tracked, required members keep their relative order, and optional ones can
    repeat. So no member is ever lost.
    """
    required = [member for member in members if member.is_required]
    optional = [member for member in members if not member.is_required]
    # From here on, the bounds are on the members that are not required.
    min_count, max_count = count_range
    min_count = min(max(min_count - len(required), 0), _MAX_COUNT)
    max_count = None if max_count is None or max_count > _MAX_COUNT else max_count - len(required)
    if (max_count is not None and max_count < min_count) or (not additional and len(optional) < min_count):
        return None
    if max_count == 0:
        optional, additional, max_count = [], None, None
    name = builder.create_name()
    if keep_order or not (required or optional):  # llguidance rejects a parameter that no condition reads
        builder.define_rule(name, _write_sequence(required, additional, close, min_count, max_count))
    else:
        _StateWriter(builder, name, required, optional, additional, close, min_count, max_count).write_rules()
    return Rule(name)


def _write_sequence(
    required: Sequence[Member],
    additional: Member | None,
    close: Member,
    min_count: int,
    max_count: int | None,
) -> str:
    def write_tail(num_written: int) -> str:
        if additional is None or max_count == num_written:
            return close.subsequent
        bounds = f"{max(min_count - num_written, 0)},{'' if max_count is None else max_count - num_written}"
        return f"({additional.subsequent}){'*' if bounds == '0,' else f'{{{bounds}}}'} {close.subsequent}"

    if required:
        return " ".join([required[0].first, *(member.subsequent for member in required[1:]), write_tail(0)])
    branches = [f"{additional.first} {write_tail(1)}"] if additional else []
    return " | ".join(branches if min_count else [*branches, close.first])


class _StateWriter:
    """A state is an index into the ordered members, and a bitmask of the tracked members so far.

    On llguidance, the bits above that bitmask count the repeatable and additional members.
    """

    def __init__(
        self,
        builder: LarkBuilder,
        name: str,
        required: Sequence[Member],
        optional: Sequence[Member],
        additional: Member | None,
        close: Member,
        min_count: int,
        max_count: int | None,
    ) -> None:
        self._builder, self._name, self._close = builder, name, close
        self._min_count, self._max_count = min_count, max_count
        self._num_counter_bits = max(min_count, max_count or 0).bit_length() * builder.has_extensions
        self._is_parametric = builder.has_extensions
        capacity = MAX_PARAMETRIC_MEMBERS - self._num_counter_bits
        if not self._is_parametric:
            capacity = MAX_ENUMERATED_MEMBERS * (builder.num_enumerated_states < _MAX_ENUMERATED_STATES)
        self._ordered = [self._share_member(member) for member in required[capacity:]]
        self._tracked = [self._share_member(member) for member in [*required, *optional][:capacity]]
        self._counter = f"[{len(self._tracked)}:{len(self._tracked) + self._num_counter_bits}]"
        self._num_required = len(required[:capacity])
        repeatable = join_members(optional[capacity - self._num_required :])
        self._repeatable = repeatable and self._share_member(repeatable)
        self._additional = additional and self._share_member(additional)

    def write_rules(self) -> None:
        self._builder.define_rule(self._name, " | ".join(self._list_branches(0, 0, is_first=True)))
        for index in range(len(self._ordered) + 1):
            if self._is_parametric:
                branches = self._list_parametric_branches(index)
                self._builder.define_rule(f"{self._name}_{index}::_", "\n | ".join(branches))
                continue
            self._builder.num_enumerated_states += 1 << len(self._tracked)
            for seen in range(1 << len(self._tracked)):
                branches = self._list_branches(index, seen, is_first=False)
                self._builder.define_rule(self._write_state(index, seen), " | ".join(branches))

    def _share_member(self, member: Member) -> Member:
        """xgrammar precomputes a bitmask for each position in each rule, so its states share one rule."""
        if self._is_parametric:
            return member
        self._builder.define_rule(name := self._builder.create_name(), member.subsequent)
        return Member(member.first, name, member.is_required)

    def _write_state(self, index: int, seen: int, num_untracked: int = 0) -> str:
        if not self._is_parametric:
            return f"{self._name}_{index}_{seen}"
        counter = num_untracked << len(self._tracked) if self._num_counter_bits else 0
        return f"{self._name}_{index}::{seen | counter:#x}"

    def _list_branches(self, index: int, seen: int, is_first: bool) -> list[str]:
        """These branches count only tracked members, so the count is a lower bound after the first."""
        count = (seen >> self._num_required).bit_count()
        is_full = self._max_count is not None and count >= self._max_count
        steps = [
            (member, self._write_state(index, seen | 1 << bit))
            for bit, member in enumerate(self._tracked)
            if not seen >> bit & 1 and (member.is_required or not is_full)
        ]
        untracked = [self._repeatable]
        if index < len(self._ordered):
            steps.append((self._ordered[index], self._write_state(index + 1, seen)))
        elif ~seen & ((1 << self._num_required) - 1) == 0:
            untracked.append(self._additional)
            if count >= self._min_count or (any(untracked) and not is_first):
                steps.append((self._close, ""))
        steps += [(m, self._write_state(index, seen, 1)) for m in untracked if m and not is_full]
        return [f"{member.first if is_first else member.subsequent} {state}" for member, state in steps]

    def _list_parametric_branches(self, index: int) -> list[str]:
        state = f"{self._name}_{index}"
        counted_state = f"{state}::incr({self._counter})" if self._num_counter_bits else f"{state}::_"
        below_max = [] if self._max_count is None else [self._write_count_below(self._max_count)]
        steps = [
            (member, f"{state}::set_bit({bit})", [f"bit_clear({bit})", *below_max * (not member.is_required)])
            for bit, member in enumerate(self._tracked)
        ]
        steps += [(self._repeatable, counted_state, below_max)] if self._repeatable else []
        if index < len(self._ordered):
            steps.append((self._ordered[index], f"{self._name}_{index + 1}::_", []))
        else:
            has_required = [f"is_ones([0:{self._num_required}])"] if self._num_required else []
            reaches_min = [f"not({self._write_count_below(self._min_count)})"] if self._min_count else []
            steps += [(self._additional, counted_state, has_required + below_max)] if self._additional else []
            steps.append((self._close, "", has_required + reaches_min))
        return [
            f"{member.subsequent} {next_state}{f' %if {_join_conditions("and", tests)}' if tests else ''}"
            for member, next_state, tests in steps
        ]

    def _write_count_below(self, bound: int) -> str:
        """The condition that the bitmask's optional members plus the counter are fewer than `bound`."""
        if not (num_optional := len(self._tracked) - self._num_required):
            return f"lt({self._counter}, {bound})"
        optional_bits = f"[{self._num_required}:{len(self._tracked)}]"
        terms = [
            f"and(bit_count_le({optional_bits}, {count}), lt({self._counter}, {bound - count}))"
            for count in range(min(num_optional + 1, bound))
        ]
        return _join_conditions("or", terms)


def _join_conditions(operator: str, conditions: Sequence[str]) -> str:
    return reduce(lambda left, right: f"{operator}({left}, {right})", conditions)
