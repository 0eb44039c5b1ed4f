"""Validates a finished value against the whole schema, independently of the token bitmask.

This is the `jsonschema` package, with overrides of the keywords that are exponential, quadratic or inexact.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cache
from typing import Any

from referencing import Registry

from toolkit.errors import GrammarError
from toolkit.grammar import limits
from toolkit.grammar.backend import Node
from toolkit.grammar.disjoint import to_hashable
from toolkit.grammar.jsonschema_import import (
    Draft7Validator,
    Draft202012Validator,
    FormatChecker,
    ValidationError,
    best_match,
    validators,
)
from toolkit.grammar.patterns import compile_pattern
from toolkit.grammar.schema import Schema, parse_strict_json

# The formats that are checked, in every JSON Schema draft. Any other is an annotation.
FORMATS = (
    "date", "date-time", "duration", "email", "hostname", "idn-email", "idn-hostname", "ipv4", "ipv6",
    "json-pointer", "relative-json-pointer", "time", "uri", "uri-reference", "uri-template", "uuid",
)  # fmt: skip

Errors = Iterator[ValidationError]
Keyword = Callable[[Any, Any, Any, Node], Errors | None]


@dataclass
class _ValidationContext:
    schema: Schema
    reference_errors: dict[tuple[int, int], ValidationError | None] = field(default_factory=dict)


_context: ContextVar[_ValidationContext] = ContextVar("validation_context")


class Validator:
    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        validator_class = _create_validator_class(schema.draft)
        self._validator = validator_class(
            schema.root, registry=Registry(), format_checker=_get_format_checker()
        )

    def parse(self, text: str, tool_name: str | None = None) -> Any:
        """The value of a valid JSON text. `tool_name` names the call whose arguments it is, in errors.

        Within `limits.call_with_cpu_timeout`, this raises TimeoutError at the deadline.
        """
        subject = "The reply" if tool_name is None else f"The call to {tool_name!r}"
        last_members: list[tuple[str, Any]] = []  # the outermost object is built last

        def build_object(members: list[tuple[str, Any]]) -> Node:
            last_members[:] = members
            return dict(members)

        try:
            value = parse_strict_json(text, None if tool_name is None else build_object)
        except (ValueError, RecursionError) as error:
            raise GrammarError(f"{subject} is not JSON: {limits.truncate_message(error)}.") from None
        if isinstance(value, dict) and len(last_members) > len(value):
            key, _ = Counter(key for key, _ in last_members).most_common(1)[0]
            raise GrammarError(f"{subject} repeats the parameter {limits.truncate_message(key, 80)!r}.")
        context_token = _context.set(_ValidationContext(self._schema))
        try:
            first_error = next(self._validator.iter_errors(value), None)
        except RecursionError:
            raise GrammarError(f"{subject} is nested too deeply to validate.") from None
        finally:
            _context.reset(context_token)
        if first_error is None:
            return value
        cause = best_match([first_error])
        keyword = cause.validator or "false"
        raise GrammarError(
            f"{subject} breaks {keyword} at {cause.json_path}: {limits.truncate_message(cause.message)}."
        )


@cache
def _get_format_checker() -> FormatChecker:
    checker = FormatChecker(())
    checker.checkers = {name: Draft202012Validator.FORMAT_CHECKER.checkers[name] for name in FORMATS}
    return checker


@cache
def get_keyword_checks(draft: Any) -> dict[str, Keyword]:
    """The keywords of a JSON Schema draft, plus `const` and `dependencies`, which are used in any draft."""
    overrides: dict[str, Keyword] = {
        "$ref": _memoize_reference(draft.VALIDATORS["$ref"]),
        "additionalProperties": _check_additional_properties,
        "const": Draft7Validator.VALIDATORS["const"],
        "dependencies": Draft7Validator.VALIDATORS["dependencies"],
        "multipleOf": _check_multiple_of,
        "pattern": _check_pattern,
        "patternProperties": _check_pattern_properties,
        "uniqueItems": _check_unique_items,
    }
    if "unevaluatedProperties" in draft.VALIDATORS:
        overrides["unevaluatedProperties"] = _check_unevaluated_properties
    return draft.VALIDATORS | overrides


@cache
def _create_validator_class(draft: Any) -> Any:
    def add_time_check(keyword: Keyword) -> Keyword:
        def check(validator: Any, value: Any, instance: Any, node: Node) -> Errors | None:
            limits.check_time()
            return keyword(validator, value, instance, node)

        return check

    keywords = {name: add_time_check(keyword) for name, keyword in get_keyword_checks(draft).items()}
    return validators.extend(draft, keywords)


def _memoize_reference(check_reference: Keyword) -> Keyword:
    """Without memoization, a union of recursive models checks each subtree once for every branch above it."""

    def check(validator: Any, value: Any, instance: Any, node: Node) -> Errors:
        context, key = _context.get(), (id(node), id(instance))
        if key not in context.reference_errors or context.schema.has_dynamic_references:
            first_error = next(check_reference(validator, value, instance, node) or iter(()), None)
            context.reference_errors[key] = first_error and best_match([first_error])
        if error := context.reference_errors[key]:
            yield ValidationError(error.message, validator=error.validator, path=error.absolute_path)

    return check


def _search_pattern(pattern: str, text: str) -> bool:
    return bool(compile_pattern(pattern).search(text, timeout=limits.check_time()))


def _check_pattern(validator: Any, pattern: str, instance: Any, node: Node) -> Errors:
    if isinstance(instance, str) and not _search_pattern(pattern, instance):
        yield ValidationError(f"{instance!r} does not match {pattern!r}")


def _check_pattern_properties(validator: Any, patterns: Node, instance: Any, node: Node) -> Errors:
    for key in instance if isinstance(instance, dict) else ():
        for pattern, child in patterns.items():
            if _search_pattern(pattern, key):
                yield from validator.descend(instance[key], child, path=key)


def _is_declared_key(key: str, node: Node) -> bool:
    patterns = node.get("patternProperties", ())
    return key in node.get("properties", ()) or any(_search_pattern(pattern, key) for pattern in patterns)


def _check_extra_keys(validator: Any, child: Any, instance: Node, keys: list[str]) -> Errors:
    for key in keys:
        if child is False:
            yield ValidationError(f"{key!r} is not allowed")
        else:
            yield from validator.descend(instance[key], child, path=key)


def _check_additional_properties(validator: Any, child: Any, instance: Any, node: Node) -> Errors:
    if isinstance(instance, dict):
        extra_keys = [key for key in instance if not _is_declared_key(key, node)]
        yield from _check_extra_keys(validator, child, instance, extra_keys)


def _check_unevaluated_properties(validator: Any, child: Any, instance: Any, node: Node) -> Errors:
    if isinstance(instance, dict):
        evaluated_keys = _find_evaluated_keys(validator, instance, node)
        yield from _check_extra_keys(
            validator, child, instance, [key for key in instance if key not in evaluated_keys]
        )


def _find_evaluated_keys(validator: Any, instance: Node, node: Node) -> set[str]:
    """The keys that a subschema evaluates, itself or through its valid branches."""

    def is_valid(child: Any) -> bool:
        return next(validator.descend(instance, child), None) is None

    limits.check_time()
    if "additionalProperties" in node:
        return set(instance)
    branches = [*node.get("allOf", ()), *filter(is_valid, [*node.get("anyOf", ()), *node.get("oneOf", ())])]
    branches += [child for key, child in node.get("dependentSchemas", {}).items() if key in instance]
    if "if" in node:
        branches += [node["if"], node.get("then")] if is_valid(node["if"]) else [node.get("else")]
    if node.keys() & {"$ref", "$dynamicRef", "$recursiveRef"}:
        branches.append(_context.get().schema.get_reference_target(node))
    keys = {key for key in instance if _is_declared_key(key, node)}
    for branch in branches:
        if isinstance(branch, dict):
            keys |= (
                set(instance)
                if "unevaluatedProperties" in branch
                else _find_evaluated_keys(validator, instance, branch)
            )
    return keys


def _check_multiple_of(validator: Any, divisor: float, instance: Any, node: Node) -> Errors:
    """Uses decimal arithmetic: in float64, 0.07 is not a multiple of 0.01."""
    if validator.is_type(instance, "number") and (
        abs(instance) == float("inf") or Fraction(str(instance)) % Fraction(str(divisor))
    ):
        yield ValidationError(f"{instance!r} is not a multiple of {divisor}")


def _check_unique_items(validator: Any, unique: bool, instance: Any, node: Node) -> Errors:
    """By hashing, since the package compares every pair of objects."""
    if unique and isinstance(instance, list) and len(set(map(to_hashable, instance))) < len(instance):
        yield ValidationError(f"{instance!r} has repeated items")
