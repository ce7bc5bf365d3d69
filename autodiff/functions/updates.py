"""The in-place form of a function, such as `add_`.

Its meaning is to compute the result, and then write that over the first operand. When no gradient is involved, eager
mode has two ways to skip the temporary: NumPy's `out=`, and for a large tensor a plan, which also uses the threads.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import repeat
from typing import TYPE_CHECKING, Any

from autodiff.tape.composites import composite
from autodiff.tape.modes import mode
from autodiff.tape.mutation import assign, is_tracked, updated
from dispatch import primitives as P
from dispatch.errors import DTypeError
from dispatch.execute import active
from dispatch.layout import Layout

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor

_PRIMITIVES = {"add_": P.add, "sub_": P.sub, "mul_": P.mul, "div_": P.div}
_LARGE = 1 << 16  # elements


def _any_enabled(*operands: Any) -> bool:
    return any(map(getattr, operands, repeat("requires_grad"), repeat(False)))


def _is_recorded(target: Tensor) -> bool:
    return active.lazy and not active.traces[target.layout.device].skipping


def in_place(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    name = f"{function.__name__}_"
    may_save, primitive = name not in ("add_", "sub_"), _PRIMITIVES.get(name)

    def write(self: Tensor, old: Tensor, /, *args: Any, **kwargs: Any) -> None:
        result = function(old, *args, **kwargs)
        if result.layout.dtype.category > self.layout.dtype.category:
            raise DTypeError(f"{name}: a {result.dtype.name} result cannot be stored in a {self.layout}")
        assign(self, result, name)

    def overwrite(self: Tensor, /, *args: Any, **kwargs: Any) -> None:
        write(self, self, *args, **kwargs)

    overwrite.__name__ = name
    planned = composite()(overwrite)

    def update(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if mode.enabled and _any_enabled(self, *args, *kwargs.values()):
            old = self.clone() if may_save else self  # the gradient may need the values that are overwritten
            write(self, old, *[old if x is self else x for x in args], **kwargs)
        elif active.capture is not None or type(self.layout) is not Layout or is_tracked(self) or _is_recorded(self):
            write(self, self, *args, **kwargs)
        elif self.layout.size >= _LARGE and not (mode.autocast or active.lazy):
            planned(self, *args, **kwargs)
        elif not (primitive and len(args) == 1 and not kwargs and updated(self, primitive, args[0])):
            write(self, self, *args, **kwargs)
        return self

    update.__name__, update.__doc__ = name, f"`{function.__name__}`, in place."
    return update
