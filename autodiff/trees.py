"""Tensors nested in tuples, lists and dicts."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any

from dispatch.tensor import DispatchTensor


def leaves(tree: Any) -> list[Any]:
    """Everything in `tree` that is not itself a container, in order."""
    if isinstance(tree, dict | list | tuple):
        return [leaf for branch in (tree.values() if isinstance(tree, dict) else tree) for leaf in leaves(branch)]
    return [tree]


def tensors(tree: Any) -> list[Any]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, DispatchTensor)]


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same containers, with `function` applied to each leaf."""
    if isinstance(tree, dict):
        result = copy.copy(tree)
        result.update({key: mapped(function, branch) for key, branch in tree.items()})
        return result
    if isinstance(tree, list | tuple):
        return getattr(tree, "_make", type(tree))([mapped(function, branch) for branch in tree])
    return function(tree)


def filled(tree: Any, values: Iterable[Any]) -> Any:
    """The same containers, with `values` as their leaves."""
    remaining = iter(values)
    return mapped(lambda _: next(remaining), tree)


def matching(tree: Any, other: Any) -> list[Any] | None:
    """The leaves of `other` in the order of `tree`'s, or None if the two are nested differently."""
    if isinstance(tree, dict) and isinstance(other, dict) and tree.keys() == other.keys():
        return matching(list(tree.values()), [other[key] for key in tree])
    if isinstance(tree, list | tuple) and isinstance(other, list | tuple) and len(tree) == len(other):
        found: list[Any] = [matching(*pair) for pair in zip(tree, other)]
        return None if any(part is None for part in found) else [leaf for part in found for leaf in part]
    return None if isinstance(tree, dict | list | tuple) or isinstance(other, dict | list | tuple) else [other]
