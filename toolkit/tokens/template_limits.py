"""Bounds the time and size of one rendering of a chat template, by adding checks to its syntax tree.

A template can loop without end, and a correct one can be quadratic in the number of messages, as Gemma 4's
is. The checks run between operations, so they cannot interrupt one call of a built-in function.
"""

import time
from collections.abc import Iterable, Sized
from typing import Any

from jinja2 import nodes, pass_context
from jinja2.runtime import Context
from jinja2.visitor import NodeTransformer

from toolkit.tokens.errors import TemplateLimitError

MAX_SECONDS = 10.0  # of CPU time, so that a loaded machine fails no request
MAX_LENGTH = 20_000_000  # of a text or a list; escaping can double the largest HTTP body
MAX_INTEGER_BITS = 10_000

DEADLINE_VARIABLE = "render deadline"  # not an identifier, so no template can name it
_LOOKUP_NODES = (nodes.Const, nodes.Name, nodes.Getattr)  # these create no value


class Deadline:
    def __init__(self) -> None:
        # The CPU clock costs a system call, and cannot reach the limit before the wall clock does.
        self.wall_time = time.monotonic() + MAX_SECONDS
        self.cpu_time = time.thread_time() + MAX_SECONDS


@pass_context
def check_deadline(context: Context, _: None) -> None:
    deadline = context.parent[DEADLINE_VARIABLE]
    if time.monotonic() > deadline.wall_time and time.thread_time() > deadline.cpu_time:
        raise TemplateLimitError(
            f"The chat template exceeded its limit of {MAX_SECONDS:g} seconds of CPU time; "
            "the chat may have too many messages, or the template may not terminate."
        )


def check_length[T](value: T) -> T:
    if isinstance(value, (str, list, tuple, bytes)) and len(value) > MAX_LENGTH:
        raise _create_length_error()
    return value


def join_text(parts: Iterable[str]) -> str:
    """As `"".join`, but it stops reading `parts` at the limit."""
    collected, length = [], 0
    for part in parts:
        length += len(part)
        if length > MAX_LENGTH:
            raise _create_length_error()
        collected.append(part)
    return "".join(collected)


def multiply_values(left: Any, right: Any) -> Any:
    for value, count in ((left, right), (right, left)):
        if isinstance(value, Sized) and isinstance(count, int) and len(value) * count > MAX_LENGTH:
            raise _create_length_error()
    if isinstance(left, int) and isinstance(right, int):
        _check_integer_bits(left.bit_length() + right.bit_length())
    return left * right


def compute_power(base: Any, exponent: Any) -> Any:
    if isinstance(base, int) and isinstance(exponent, int):
        _check_integer_bits((base.bit_length() - 1) * exponent)
    return base**exponent


def _check_integer_bits(bit_count: int) -> None:
    if bit_count > MAX_INTEGER_BITS:
        raise TemplateLimitError(f"The chat template computes an integer of over {MAX_INTEGER_BITS:,} bits.")


def _create_length_error() -> TemplateLimitError:
    return TemplateLimitError(
        f"The chat template builds a text or list of over {MAX_LENGTH:,} characters or items."
    )


class CheckInserter(NodeTransformer):
    """Only a loop or a recursion repeats work, and only a variable or an argument carries a result to it."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node, *args, **kwargs)
        if isinstance(node, nodes.For | nodes.Macro | nodes.CallBlock | nodes.Block):
            node.body.insert(0, nodes.ExprStmt(_apply_filter("check_deadline", nodes.Const(None))))
        elif isinstance(node, nodes.Assign):
            node.node = _wrap_in_length_check(node.node)
        elif isinstance(node, nodes.Keyword):
            node.value = _wrap_in_length_check(node.value)
        elif isinstance(node, nodes.Call):
            node.args = list(map(_wrap_in_length_check, node.args))
        return node


def _wrap_in_length_check(node: Any) -> nodes.Expr:
    return node if isinstance(node, _LOOKUP_NODES) else _apply_filter("check_length", node)


def _apply_filter(name: str, node: nodes.Expr) -> nodes.Expr:
    return nodes.Filter(node, name, [], [], None, None)
