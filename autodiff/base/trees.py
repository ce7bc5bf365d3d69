"""Tensors nested in containers, which PyTorch and JAX call pytrees. By default those are tuples, lists and dicts."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any

from dispatch.tensor import DispatchTensor

ChildrenOf = Callable[[Any], dict[Any, Any] | None]
"""Gives a container's contents by their keys, or None for a leaf."""


def children_of(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, dict):
        return value
    return dict(enumerate(value)) if isinstance(value, (tuple, list)) else None


def rebuilt(value: Any, children: dict[Any, Any]) -> Any:
    """A container like `value`, with other contents."""
    if isinstance(value, slice):
        return slice(*children.values())
    if isinstance(value, tuple):
        return tuple.__new__(type(value), children.values())  # a subclass's constructor may take other arguments
    if isinstance(value, list):
        return type(value)(children.values())
    result = copy.copy(value) if isinstance(value, dict) else object.__new__(type(value))
    for key, child in children.items():
        result.__setitem__(key, child) if isinstance(value, dict) else object.__setattr__(result, key, child)
    return result


def leaves(tree: Any, children_of: ChildrenOf = children_of, seen: set[int] | None = None) -> list[Any]:
    """Everything in `tree` that is not a container, in order. Given a set, it enters no container twice."""
    return _with_leaves([], [tree], children_of, seen)


def _with_leaves(found: list[Any], values: Iterable[Any], children_of: ChildrenOf, seen: set[int] | None) -> list[Any]:
    for value in values:
        if (children := children_of(value)) is None:
            found.append(value)
        elif seen is None:
            _with_leaves(found, children.values(), children_of, seen)
        elif id(value) not in seen:
            seen.add(id(value))
            _with_leaves(found, children.values(), children_of, seen)
    return found


def tensors(tree: Any) -> list[Any]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, DispatchTensor)]


def mapped(function: Callable[[Any], Any], tree: Any, children_of: ChildrenOf = children_of) -> Any:
    """The same containers, with `function` applied to each leaf, in order."""
    if (children := children_of(tree)) is None:
        return function(tree)
    return rebuilt(tree, {key: mapped(function, child, children_of) for key, child in children.items()})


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
