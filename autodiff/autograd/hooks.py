"""Functions that see a tensor's gradient as the backward pass reaches it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from autodiff.tape.graph import GradNode, Leaf
from autodiff.tape.record import context_of
from dispatch.errors import DTypeError, GradientError

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor


class Hooks(dict[object, Callable[["Tensor"], "Tensor | None"]]):
    """One node's hooks, in the order that they were registered. Unlike a plain dict, it can be held weakly."""


class RemovableHandle:
    """Removes a hook, on `.remove()` or at the end of a `with` block. It keeps no graph alive."""

    def __init__(self, hooks: Hooks) -> None:
        self._hooks = weakref.ref(hooks)
        self.key = object()

    def remove(self) -> None:
        if hooks := self._hooks():
            hooks.pop(self.key, None)

    def __enter__(self) -> RemovableHandle:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def register_hook(self: Tensor, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
    """Call `hook(gradient)` once this tensor's gradient is complete. A tensor that it returns replaces the gradient."""
    node = _node_for(self, "register_hook")
    if not callable(hook):
        raise DTypeError(f"register_hook: expected a function of the gradient, got {type(hook).__name__}")
    if not isinstance(node.hooks, Hooks):
        node.hooks = Hooks()
    handle = RemovableHandle(node.hooks)
    node.hooks[handle.key] = hook
    return handle


def retain_grad(self: Tensor) -> None:
    """Fill `.grad` on this tensor too, although it is not a leaf."""
    node = _node_for(self, "retain_grad")
    if not isinstance(node, Leaf):
        node.retained = weakref.ref(self)


def retains_grad(self: Tensor) -> bool:
    """Whether `retain_grad` was called on this result."""
    node = context_of(self).node
    return node is not None and node.retained is not None


def _node_for(tensor: Tensor, operation: str) -> GradNode:
    node: GradNode | None = context_of(tensor).node
    if node is None:
        raise GradientError(f"{operation}: this {tensor.layout} does not require grad; call requires_grad_() first")
    return node
