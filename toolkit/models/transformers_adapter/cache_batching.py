"""Copies, concatenates and splits the cache objects of transformers, whatever their classes.

A cache is a tree of objects, dicts and lists. Its tensors have the batch first; `keys` and `values` also have
a token dimension, which is padded on the left as in `generate`. `selection.py` verifies this for each model.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_PER_TOKEN_NAMES = ("keys", "values")
_LENGTH_PREFIX = "cumulative_length"


def copy_cache(cache: Any) -> Any:
    return _map_caches(lambda _, values: _clone_leaf(values[0]), [cache])


def get_cache_bytes(cache: Any) -> tuple[int, int]:
    """The size of the keys and values, and that of all other state."""
    sizes = {True: 0, False: 0}

    def add_size(name: str, values: Sequence[Any]) -> None:
        sizes[name in _PER_TOKEN_NAMES] += values[0].nbytes if isinstance(values[0], Tensor) else 0

    _map_caches(add_size, [cache])
    return sizes[True], sizes[False]


def concatenate_caches(caches: Sequence[Any]) -> Any:
    """One cache with a row for each of `caches`."""

    def concatenate(name: str, values: Sequence[Any]) -> Any:
        if name.startswith(_LENGTH_PREFIX):
            return _clone_leaf(max(values))
        if not _has_batch_dimension(values[0]):
            return values[0]
        if name in _PER_TOKEN_NAMES:
            length = max(value.shape[-2] for value in values)
            values = [
                F.pad(value, (0, 0, length - value.shape[-2], 0)) if value.shape[-2] < length else value
                for value in values
            ]
        return torch.cat(list(values))

    return _map_caches(concatenate, caches)


def select_cache_row(cache: Any, row: int, num_tokens: int) -> Any:
    """The cache of one row, which has `num_tokens` tokens. Its tensors are views."""

    def select_row(name: str, values: Sequence[Any]) -> Any:
        (value,) = values
        if name.startswith(_LENGTH_PREFIX):
            return torch.full_like(value, num_tokens) if isinstance(value, Tensor) else num_tokens
        if not _has_batch_dimension(value):
            return value
        return (
            value[row : row + 1, ..., -num_tokens:, :] if name in _PER_TOKEN_NAMES else value[row : row + 1]
        )

    return _map_caches(select_row, [cache])


def _has_batch_dimension(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 1


def _clone_leaf(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def _map_caches(function: Callable[[str, Sequence[Any]], Any], trees: Sequence[Any], name: str = "") -> Any:
    """A tree like each of `trees`, with `function(attribute name, their leaves)` at each leaf."""
    first = trees[0]
    if type(first) in (list, tuple):
        return type(first)(_map_caches(function, items, name) for items in zip(*trees, strict=True))
    if isinstance(first, dict):
        return {key: _map_caches(function, [tree[key] for tree in trees], name) for key in first}
    if isinstance(first, Tensor | type) or not hasattr(first, "__dict__") or hasattr(first, "model_type"):
        return function(name, trees)
    result = copy.copy(first)
    for key in vars(first):
        vars(result)[key] = _map_caches(function, [vars(tree)[key] for tree in trees], key)
    return result
