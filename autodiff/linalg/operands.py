"""What the factorisations and solvers do alike with their operands and results."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from autodiff.functions.arguments import require_ndim, require_tensors
from autodiff.functions.creation import eye
from autodiff.tensor_class import Tensor
from dispatch import dtypes, execute
from dispatch.errors import DeviceError, DTypeError, ShapeError
from dispatch.layout import Shape
from dispatch.primitives import Primitive
from dispatch.wording import not_for_complex


def require_matrices(operation: str, A: Tensor) -> None:
    require_tensors(operation, A)
    require_ndim(operation, A, 2)
    if A.is_complex():
        raise not_for_complex(operation)
    if A.dtype not in (dtypes.float32, dtypes.float64):
        raise DTypeError(f"{operation} needs float32 or float64, not a {A.layout}; convert it with .float()")


def require_square(operation: str, A: Tensor) -> None:
    require_matrices(operation, A)
    if A.shape[-1] != A.shape[-2]:
        raise ShapeError(f"{operation} needs square matrices, not a {A.layout}")


def require_alike(operation: str, A: Tensor, B: Tensor) -> None:
    if A.dtype is not B.dtype:
        raise DTypeError(f"{operation}: {A.layout} and {B.layout} must have one dtype; convert one with .to(dtype)")
    if A.device is not B.device:
        raise DeviceError(f"{operation}: operands are on {A.device} and {B.device}; move one with .to(device)")


def require_system(operation: str, A: Tensor, B: Tensor, left: bool = True) -> None:
    """Raise unless `A @ X = B`, or else `X @ A = B`, makes sense."""
    require_matrices(operation, B)
    require_alike(operation, A, B)
    dim, lines = (-2, "rows") if left else (-1, "columns")
    if A.shape[dim] != B.shape[dim]:
        raise ShapeError(f"{operation}: {A.layout} and the right side {B.layout} must have equally many {lines}")


def is_vectors(operation: str, A: Tensor, B: Tensor) -> bool:
    """Whether a right side is one vector, or one for each matrix."""
    require_tensors(operation, B)
    return B.ndim == 1 or B.shape == A.shape[:-1]


def factors(routine: Primitive, shapes: Sequence[Shape], A: Tensor, *attrs: Any) -> tuple[Tensor, ...]:
    """The results that a routine lays end to end, each in memory of its own."""
    parts = execute.run(routine, (A,), attrs).split([math.prod(shape) for shape in shapes], -1)
    return tuple(execute.copy(part.reshape((*A.shape[:-2], *shape))) for part, shape in zip(parts, shapes))


def identity(rows: int, columns: int, like: Tensor) -> Tensor:
    return eye(rows, columns, dtype=like.dtype, device=like.device)


def or_zeros(gradient: Tensor | None, like: Tensor) -> Tensor:
    return like.new_zeros(like.shape) if gradient is None else gradient
