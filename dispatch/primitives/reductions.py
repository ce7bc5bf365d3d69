"""Primitives that combine many elements: reductions, scans, sorting and the matrix product."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from dispatch import dtypes
from dispatch.dtypes import DType, Scalar
from dispatch.errors import DTypeError, IndexingError, ShapeError
from dispatch.layout import Layout, Shape, broadcast_shapes
from dispatch.primitives import elementwise, numpy_forms
from dispatch.primitives.base import Primitive, Result
from dispatch.primitives.elementwise import Elementwise


def identity(combine: Elementwise, dtype: DType) -> Scalar:
    """The value that `combine` leaves its other operand unchanged by."""
    least, greatest = dtype.limits
    return {"add": 0, "mul": 1, "maximum": least, "minimum": greatest}[combine.name]


def _accumulated(combine: Elementwise, dtype: DType) -> DType:
    grows = combine in (elementwise.add, elementwise.mul)
    return dtypes.int64 if grows and not dtype.is_floating_point else dtype


class Reduction(Primitive):
    """Combines along `dims`, which are sorted and stay in the result with size 1."""

    def __init__(self, name: str, combine: Elementwise, numpy: Callable[..., Any], dtype: DType | None = None) -> None:
        super().__init__(name, "a", "dims", self._rule, numpy)
        self.combine, self._dtype = combine, dtype

    def _rule(self, a: Layout, dims: Shape) -> Result:
        if self.combine in (elementwise.maximum, elementwise.minimum) and any(a.shape[dim] == 0 for dim in dims):
            raise IndexingError(f"{self.name}: an empty dimension of {a} has no extreme value; check the size first")
        shape = tuple(1 if dim in dims else n for dim, n in enumerate(a.shape))
        return Result(shape, self._dtype or _accumulated(self.combine, a.dtype))


class Scan(Primitive):
    """Combines one element after another along `dim`, so callers cut a long dimension into blocks."""

    def __init__(self, name: str, combine: Elementwise, numpy: Callable[..., Any]) -> None:
        super().__init__(name, "a", "dim", lambda a, dim: Result(a.shape, _accumulated(combine, a.dtype)), numpy)
        self.combine = combine


def _matmul_rule(a: Layout, b: Layout) -> Result:
    if a.dtype is not b.dtype or a.dtype is dtypes.bool:
        raise DTypeError(f"matmul: operands {a} and {b} must be numbers of one dtype; convert one with .to(dtype)")
    if a.shape[-1] != b.shape[-2]:
        raise ShapeError(
            f"matmul: cannot multiply {list(a.shape)} by {list(b.shape)}, since {a.shape[-1]} columns meet "
            f"{b.shape[-2]} rows. Check the layer's input size, or transpose an operand"
        )
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2], operation="matmul's batch dimensions")
    return Result((*batch, a.shape[-2], b.shape[-1]), a.dtype)


sum = Reduction("sum", elementwise.add, numpy_forms.blocked_sum)
prod = Reduction("prod", elementwise.mul, lambda a, dims: np.prod(a, dims, keepdims=True))
amax = Reduction("amax", elementwise.maximum, lambda a, dims: numpy_forms.extreme(np.maximum, a, dims))
amin = Reduction("amin", elementwise.minimum, lambda a, dims: numpy_forms.extreme(np.minimum, a, dims))
first_true = Reduction("first_true", elementwise.minimum, numpy_forms.first_true, dtypes.int64)
"""The row-major position within `dims` of a mask's first true element, or the last position if there is none."""

cumsum = Scan("cumsum", elementwise.add, lambda a, dim: np.cumsum(a, dim, None if a.dtype.kind == "f" else np.int64))
cummax = Scan("cummax", elementwise.maximum, np.maximum.accumulate)

argsort = Primitive("argsort", "a", "", lambda a: Result(a.shape, dtypes.int64), numpy_forms.argsort)
"""The stable ascending order along the last dimension, with NaN last."""

matmul = Primitive("matmul", "a b", "", _matmul_rule, np.matmul)
"""Both operands have two or more dimensions; those before the last two broadcast."""
