"""Operators that a library defines for PyTorch's dispatcher.

One written in Python with `custom_op` works. Other registrations are accepted, since libraries make them on import, but
they can be reached only through `torch.ops`, which refuses.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from autodiff.autograd import Function
from autodiff.compat.overlays.inert import nothing
from dispatch.errors import GradientError

__all__ = ["Library", "custom_op", "define", "impl", "register_autograd", "register_fake", "register_kernel"]


def _ignored(op: Any, *args: Any, **kwargs: Any) -> Callable[[Any], Any]:
    """Works as a call that is given the function, and as a decorator."""
    return lambda function: function


define = nothing
impl = register_fake = register_kernel = _ignored


class Library:
    __init__ = define = impl = nothing


class _CustomOp:
    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self._name, self._function = name, function
        self.register_autograd(self._no_gradient)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(self._function).bind(*args, **kwargs)
        bound.apply_defaults()
        return self._autograd_function(bound.kwargs).apply(*bound.args)

    def register_fake(self, function: Any) -> Any:
        return function

    def register_autograd(self, backward: Callable[..., Any], /, *, setup_context: Any = None) -> None:
        self._backward, self._setup_context = backward, setup_context or nothing

    def _no_gradient(self, ctx: Any, *cotangents: Any) -> None:
        raise GradientError(f"the operator {self._name} has no gradient; give it one with register_autograd")

    def _autograd_function(self, keywords: dict[str, Any]) -> Any:
        extra = {"keyword_only_inputs": keywords} if keywords else {}

        def forward(ctx: Any, *inputs: Any) -> Any:
            output = self._function(*inputs, **keywords)
            self._setup_context(ctx=ctx, inputs=inputs, output=output, **extra)
            return output

        return type(
            self._name, (Function,), {"forward": staticmethod(forward), "backward": staticmethod(self._backward)}
        )


def custom_op(name: str, fn: Callable[..., Any] | None = None, /, **declarations: Any) -> Any:
    """The declarations, such as `mutates_args`, tell a tracer what it cannot see. Here the function itself runs."""
    return functools.partial(_CustomOp, name) if fn is None else _CustomOp(name, fn)


def register_autograd(op: Any, backward: Callable[..., Any], /, *, setup_context: Any = None, lib: Any = None) -> None:
    if isinstance(op, _CustomOp):
        op.register_autograd(backward, setup_context=setup_context)
