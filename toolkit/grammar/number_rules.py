"""Replaces xgrammar's rules for bounded numbers, which stop at 6 decimals and cannot end on `-0`.

No schema keyword changes those rules. So each bounded number is given to the library as a string constant,
and that constant is replaced in the library's EBNF with rules that compare the number digit by digit.
"""

import hashlib
import json
import math
import re
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from typing import Any

from toolkit.grammar.backend import Node
from toolkit.grammar.limits import check_time
from toolkit.grammar.number_keywords import BOUND_KEYWORDS, BOUND_SIDES, get_min_magnitude, map_subschemas

_Range = tuple[Decimal, Decimal]  # inclusive; an open side is infinite
# Each digit of a bound costs two rules, and the largest double has 309. Longer bounds are rounded inward.
_MAX_SIGNIFICANT_DIGITS = 25
# The library ignores the bounds beside these.
_OVERRIDING_KEYWORDS = {"$ref", "const", "enum", "anyOf", "allOf"}


class NumberRules:
    """`schema` has a placeholder for each bounded number, and `substitute_placeholders` defines them."""

    def __init__(self, schema: Node) -> None:
        # The schema cannot contain its own hash, so no constant or key of the user's is a placeholder.
        self._prefix = "number_" + hashlib.sha256(json.dumps(schema).encode()).hexdigest()[:16]
        self._rule_names: dict[_Range, str] = {}
        self.schema: Node = self._insert_placeholders(schema)

    @property
    def has_placeholders(self) -> bool:
        return bool(self._rule_names)

    def substitute_placeholders(self, ebnf: str) -> str:
        """`ebnf` is the library's grammar for `schema`."""
        lines = [re.sub(rf'\\"({self._prefix}_\d+)\\"', r'" \1 "', ebnf)]
        for (lower, upper), name in self._rule_names.items():
            check_time()
            lines += _write_range_rules(name, lower, upper)
        return "\n".join(lines)

    def _insert_placeholders(self, node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        node = map_subschemas(node, self._insert_placeholders)
        types = [node["type"]] if isinstance(node.get("type"), str) else node.get("type", [])
        if "number" not in types or not node.keys() & BOUND_KEYWORDS or node.keys() & _OVERRIDING_KEYWORDS:
            return node
        lower, upper = _get_inclusive_range(node)
        if lower > upper:
            return node  # the library reports the empty range
        name = self._rule_names.setdefault((lower, upper), f"{self._prefix}_{len(self._rule_names)}")
        definitions = {"$defs": node.pop("$defs")} if "$defs" in node else {}
        if other_types := [type_name for type_name in types if type_name not in ("number", "integer")]:
            return {"anyOf": [{"const": name}, node | {"type": other_types}], **definitions}
        return {"const": name, **definitions}


def _get_inclusive_range(node: Node) -> _Range:
    """The validator compares doubles, so an exclusive bound becomes the adjacent double."""
    range_bounds = []
    for inclusive, exclusive, outward in BOUND_SIDES:
        bounds = [node.get(inclusive, outward * math.inf)]
        if node.get(exclusive) == 0:
            bounds.append(-outward * get_min_magnitude(node))
        elif exclusive in node:
            bound = node[exclusive]
            is_double = abs(bound) <= 2**53 or isinstance(bound, float)
            bounds.append(math.nextafter(bound, -outward * math.inf) if is_double else bound - outward)
        bound = max(bounds) if outward < 0 else min(bounds)
        context = Context(
            prec=_MAX_SIGNIFICANT_DIGITS, rounding=ROUND_CEILING if outward < 0 else ROUND_FLOOR
        )
        range_bounds.append(context.create_decimal(bound if bound % 1 == 0 else str(bound)))
    return range_bounds[0], range_bounds[1]


def _write_range_rules(name: str, lower: Decimal, upper: Decimal) -> list[str]:
    """Zero may have either sign. `copy_negate` is exact, where unary minus rounds to 28 digits."""
    zero, branches, rules = Decimal(0), [], []
    if upper >= 0:
        branches.append(f"{name}_positive")
        rules += _write_magnitude_rules(f"{name}_positive", max(zero, lower), upper)
    if lower <= 0:
        branches.append(f'"-" {name}_negative')
        rules += _write_magnitude_rules(f"{name}_negative", max(zero, upper.copy_negate()), lower.copy_abs())
    return [f"{name} ::= {' | '.join(branches)}", *rules]


def _write_magnitude_rules(name: str, lower: Decimal, upper: Decimal) -> list[str]:
    """One branch for the integer length of each bound, and one for all lengths between those."""
    lower_integer, _, lower_fraction = f"{lower:f}".partition(".")
    upper_integer, _, upper_fraction = f"{upper.copy_abs():f}".partition(".")
    min_length, max_length = len(lower_integer), len(upper_integer) if upper.is_finite() else None
    lower_digits, upper_digits = lower_integer + lower_fraction, upper_integer + upper_fraction
    if min_length == max_length:
        return _write_digit_rules(name, min_length, lower_digits, upper_digits)
    branches = [f"{name}_shortest"]
    rules = _write_digit_rules(f"{name}_shortest", min_length, lower_digits, None)
    if max_length is None or max_length > min_length + 1:
        max_count = "" if max_length is None else max_length - 2
        branches.append(f'[1-9] [0-9]{{{min_length},{max_count}}} ("." [0-9]+)?')
    if max_length is not None:
        branches.append(f"{name}_longest")
        rules += _write_digit_rules(f"{name}_longest", max_length, "1", upper_digits)
    return [f"{name} ::= {' | '.join(branches)}", *rules]


def _write_digit_rules(name: str, integer_length: int, lower: str, upper: str | None) -> list[str]:
    """Rules for the numbers with `integer_length` integer digits whose digits lie from `lower` to `upper`.

    A rule's state is a digit index and the rest of each bound that the digits so far equal. The rest of
    `lower` is empty once no digit can fall below it, and that of `upper` is None once none can exceed it.
    """
    states = [(0, lower.rstrip("0"), upper and upper.rstrip("0"))]
    rule_names, rules = {states[0]: name}, []
    for state in states:
        index, lower_rest, upper_rest = state
        if not (lower_rest or upper_rest):
            digit = "[0-9]" if upper_rest is None else "[0]"
            integer_digits = f"{digit}{{{integer_length - index}}} " if index < integer_length else ""
            fraction = f"{digit}*" if index > integer_length else f'("." {digit}+)?'
            rules.append(f"{rule_names[state]} ::= {integer_digits}{fraction}")
            continue
        min_digit, max_digit = int(lower_rest[:1] or 0), 9 if upper_rest is None else int(upper_rest[:1] or 0)
        digits_by_rule: dict[str, str] = {}
        for value in range(min_digit, max_digit + 1):
            successor = (
                index + 1,
                lower_rest[1:] if value == min_digit else "",
                upper_rest[1:] if upper_rest is not None and value == max_digit else None,
            )
            if successor not in rule_names:
                rule_names[successor] = f"{name}_{len(states)}"
                states.append(successor)
            digits_by_rule[rule_names[successor]] = digits_by_rule.get(rule_names[successor], "") + str(value)
        point = '"." ' if index == integer_length else ""
        branches = [f"{point}[{digits}] {rule}" for rule, digits in digits_by_rule.items()]
        if index >= integer_length and not lower_rest:
            branches.insert(0, '""')
        rules.append(f"{rule_names[state]} ::= {' | '.join(branches)}")
    return rules
