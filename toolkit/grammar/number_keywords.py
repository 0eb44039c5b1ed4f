"""Restates numeric keywords so that a valid number can end under llguidance's mask.

The library turns them into regexes over the digits of the magnitude, which mishandle zeros:

- Above an exclusive lower magnitude the last digit must be nonzero. So `0.50` cannot end under
  `exclusiveMinimum: 0`, nor can `-0.50` in any range that crosses zero.
- An inclusive upper magnitude with a fraction takes no trailing zero: `0.50` under `maximum: 0.5`.
- A multiple may need all of the step's decimals: `8.5` cannot end under `multipleOf: 0.25`.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from decimal import Context, Decimal
from fractions import Fraction
from typing import Any

from toolkit.grammar.backend import Node
from toolkit.grammar.disjoint import get_allowed_types, get_constants

# The inclusive keyword, the exclusive keyword, and the direction that leads out of the range.
BOUND_SIDES = (("minimum", "exclusiveMinimum", -1), ("maximum", "exclusiveMaximum", 1))
BOUND_KEYWORDS = tuple(keyword for side in BOUND_SIDES for keyword in side[:2])
# The library's JSON reader can round a number with more digits to the wrong double.
_PRECISION = Context(prec=15)
_MAX_FRACTIONAL_MAGNITUDE = 1e14  # from here on, adjacent numbers of that precision are integers
_MIN_MAGNITUDE = 1e-30  # represents the number adjacent to zero
_MAX_PADDED_DECIMALS = 8  # an inclusive bound can be padded with zeros to this many decimals


def _compute_common_step(steps: list[float]) -> float:
    """The least common multiple of `multipleOf` values, in decimal arithmetic."""
    fractions = [Fraction(str(step)) for step in steps]
    numerator = math.lcm(*(fraction.numerator for fraction in fractions))
    denominator = math.gcd(*(fraction.denominator for fraction in fractions))
    return numerator if denominator == 1 else float(Decimal(numerator) / denominator)


# For each numeric keyword, the one value that is equivalent to several.
_INTERSECTIONS: dict[str, Callable[[list[float]], float]] = {
    "minimum": max, "exclusiveMinimum": max, "maximum": min, "exclusiveMaximum": min,
    "multipleOf": _compute_common_step,
}  # fmt: skip


def rewrite_numeric_keywords(schema: Any) -> Any:
    """A copy of a schema that `enforceable` returned, with every numeric subschema restated."""
    if not isinstance(schema, dict):
        return schema
    return _restate_subschema(_inline_numeric_references(schema, schema.get("$defs", {})))


def map_subschemas(node: Node, transform: Callable[[Any], Any]) -> Node:
    """A shallow copy of a subschema that `enforceable` returned, with `transform` applied to its children."""
    mapped = dict(node)
    for keyword, value in node.items():
        if keyword in ("properties", "patternProperties", "$defs"):
            mapped[keyword] = {name: transform(child) for name, child in value.items()}
        elif keyword in ("allOf", "anyOf", "prefixItems"):
            mapped[keyword] = [transform(child) for child in value]
        elif keyword in ("items", "additionalProperties"):
            mapped[keyword] = transform(value)
    return mapped


def get_min_magnitude(node: Node) -> float:
    """The magnitude that represents the number adjacent to zero; it is below every bound of `node`."""
    magnitudes = [abs(node[keyword]) for keyword in BOUND_KEYWORDS if node.get(keyword)]
    return min(_MIN_MAGNITUDE, math.ulp(min([1, *magnitudes])))


def _inline_numeric_references(node: Any, definitions: Node) -> Any:
    """A deep copy, in which a `$ref` to a plain range is an `allOf` branch that can be intersected."""
    if not isinstance(node, dict):
        return node
    node = map_subschemas(node, lambda child: _inline_numeric_references(child, definitions))
    target: Any = definitions.get(node.get("$ref", "").rpartition("/")[2])
    keywords = target.keys() - {"type"} if isinstance(target, dict) else set()
    if keywords and keywords <= _INTERSECTIONS.keys():
        del node["$ref"]
        node["allOf"] = [*node.get("allOf", ()), dict(target)]
    return node


def _restate_subschema(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if "allOf" in node:
        _intersect_ranges([node])
    node = map_subschemas(node, _restate_subschema)
    if _needs_restating(node):
        if node.keys() & BOUND_KEYWORDS:
            _restate_bounds(node)
        if "multipleOf" in node:
            _restate_step(node)
    return node


def _needs_restating(node: Node) -> bool:
    return "fraction" in get_allowed_types(node) and get_constants(node) is None


def _intersect_ranges(nodes: list[Any]) -> None:
    """Moves the numeric keywords of subschemas that all apply to one value into one of them.

    A restated range has up to six branches, and the library multiplies out the branches of an `allOf`.
    """
    conjuncts = [node for node in nodes if isinstance(node, dict)]
    for node in conjuncts:
        conjuncts += [branch for branch in node.get("allOf", ()) if isinstance(branch, dict)]
    if len(conjuncts) < 2:
        return
    # Prefer a subschema of integers or constants, whose range needs no restating.
    destination = min(conjuncts, key=_needs_restating)
    for keyword, intersect in _INTERSECTIONS.items():
        if values := [node.pop(keyword) for node in conjuncts if keyword in node]:
            destination[keyword] = intersect(values)
    property_schemas = defaultdict(list)
    for node in conjuncts:
        for name, child in node.get("properties", {}).items():
            property_schemas[name].append(child)
    item_schemas = [node.get("items") for node in conjuncts if "prefixItems" not in node]
    for children in (*property_schemas.values(), item_schemas):
        _intersect_ranges(children)


def _restate_bounds(node: Node) -> None:
    lower = max(node.get("minimum", -math.inf), node.get("exclusiveMinimum", -math.inf))
    upper = min(node.get("maximum", math.inf), node.get("exclusiveMaximum", math.inf))
    min_magnitude = get_min_magnitude(node)
    for inclusive, exclusive, outward in BOUND_SIDES:
        if exclusive in node and abs(node[exclusive]) < _MAX_FRACTIONAL_MAGNITUDE:
            bound = node.pop(exclusive)
            inner = _find_adjacent_number(bound, -outward) if bound else -outward * min_magnitude
            if inclusive not in node or inner * outward < node[inclusive] * outward:
                node[inclusive] = inner
                continue
        if inclusive in node and exclusive not in node:
            _allow_padded_bound(node, inclusive, exclusive, outward)
    if lower < 0 <= upper:
        _require_any(node, {"minimum": 0}, {"maximum": -min_magnitude})


def _allow_padded_bound(node: Node, inclusive: str, exclusive: str, outward: int) -> None:
    """Moves the bound outward, but by less than a step, so that the only new texts equal the old bound."""
    bound = node[inclusive]
    # The step must stay above the distance to the adjacent number, which grows with the bound.
    decimal_count = min(_MAX_PADDED_DECIMALS, _PRECISION.prec - 2 - Decimal(str(bound)).adjusted())
    step = Decimal(str(node.get("multipleOf", f"1e{-decimal_count}")))
    if bound % 1 == 0 or bound * outward < 0:
        return
    outer = _find_adjacent_number(bound, outward)
    if (
        _count_decimals(bound) > _count_decimals(step)
        or abs(outer - bound) >= 10 ** -_count_decimals(step) / 2
    ):
        return
    del node[inclusive]
    node[exclusive] = outer
    if "multipleOf" not in node:
        opposite = "maximum" if inclusive == "minimum" else "minimum"
        _require_any(node, {inclusive: bound}, {opposite: bound, "multipleOf": float(step)})


def _restate_step(node: Node) -> None:
    """Adds the multiples that have fewer decimals: those of 0.5 for a step of 0.25."""
    decimal_count = _count_decimals(node["multipleOf"])
    coefficient = int(Decimal(str(node["multipleOf"])).scaleb(decimal_count))
    if decimal_count > 1 and coefficient > 1:
        steps = [math.lcm(coefficient, 10**power) / 10**decimal_count for power in range(decimal_count)]
        del node["multipleOf"]
        _require_any(node, *({"multipleOf": step} for step in steps))


def _require_any(node: Node, first: Node, *others: Node) -> None:
    """Only the first branch admits types besides number, so that none of them is parsed twice."""
    branches = [first, *({"type": "number", **branch} for branch in others)]
    node["allOf"] = [*node.get("allOf", ()), {"anyOf": branches}]


def _find_adjacent_number(number: float, direction: int) -> float:
    return float(_PRECISION.next_toward(Decimal(str(number)), Decimal(direction * math.inf)))


def _count_decimals(number: float | Decimal) -> int:
    return max(-int(Decimal(str(number)).normalize().as_tuple().exponent), 0)
