"""A vendor's routine, such as LAPACK's or cuSOLVER's, as a primitive."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from dispatch.primitives.base import Call, Primitive, Result

if TYPE_CHECKING:
    from dispatch.backend import Backend


class Routine(Primitive):
    """No backend implements it and no kernel is generated for it. In a plan it is a step between kernels.

    `function(xp, *arrays, *attrs)` gives a new array, where `xp` is the backend's array module: NumPy or CuPy.
    """

    def __init__(
        self, name: str, operands: str, attrs: str, rule: Callable[..., Result], function: Callable[..., Any]
    ) -> None:
        super().__init__(name, operands, attrs, rule, None)
        self.function = function

    def prepare(self, backend: Backend, call: Call) -> Callable[[Sequence[Any]], Any]:
        xp: Any = backend.array_module()
        layouts = [call.layout(n) for n in range(len(call.operands))]

        def launch(places: Sequence[Any]) -> Any:
            result = self.function(xp, *map(backend.export, places, layouts), *call.attrs)
            return backend.adopt(xp.ascontiguousarray(result, call.result.dtype.numpy))

        return launch
