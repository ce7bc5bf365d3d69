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
from autodiff.compat.unsupported import refuse
from dispatch.errors import GradientError

__all__ = ["Library", "custom_op", "define", "impl", "register_autograd", "register_fake", "register_kernel"]


def _ignored(op: Any, *args: Any, **kwargs: Any) -> Callable[[Any], Any]:
    """Works as a call that is given the function, and as a decorator."""
    return lambda function: function


def _require_unreachable(op: Any) -> None:
    """Ignoring a kernel is right only if its operator cannot be called."""
    if _custom(op) or str(op).startswith(("aten::", "torch.ops.aten.")):
        refuse(f"another kernel for {getattr(op, '_name', op)}", "call your function directly")


def register_kernel(op: Any, *args: Any, **kwargs: Any) -> Callable[[Any], Any]:
    _require_unreachable(op)
    return _ignored(op)


define, impl, register_fake = nothing, register_kernel, _ignored


class Library:
    define = nothing

    def __init__(self, ns: str, kind: str, dispatch_key: str = "") -> None:
        self.ns, self.dispatch_key = ns, dispatch_key

    def impl(self, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> None:
        if (dispatch_key or self.dispatch_key) != "Meta":  # a Meta kernel only gives shapes to a tracer
            _require_unreachable(f"{self.ns}::{op_name}" if isinstance(op_name, str) else op_name)


_custom_ops: dict[str, _CustomOp] = {}


def _custom(op: Any) -> _CustomOp | None:
    return op if isinstance(op, _CustomOp) else _custom_ops.get(str(op))


class _CustomOp:
    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self._name, self._function = name, function
        self.register_autograd(self._no_gradient)
        _custom_ops[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(self._function).bind(*args, **kwargs)
        bound.apply_defaults()
        return self._autograd_function(bound.kwargs).apply(*bound.args)

    register_kernel = register_kernel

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
    if custom := _custom(op):
        custom.register_autograd(backward, setup_context=setup_context)
