"""Reads the arguments that many layers share, and widens 16-bit floats for them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from autodiff.functions.arguments import as_int, require_floating
from autodiff.nn.checks import require_number
from autodiff.tensor_class import Tensor
from dispatch.errors import ArgumentError, DTypeError, ShapeError
from dispatch.layout import Shape

Sizes = int | Sequence[int]


def per_dim(value: Any, rank: int, name: str, least: int = 1) -> Shape:
    """One integer for each spatial dimension, from one for all or one for each."""
    try:
        sizes = tuple(map(as_int, value)) if isinstance(value, Iterable) else (as_int(value),)
    except DTypeError:
        raise DTypeError(f"{name} must be one integer or {rank} of them, not {value!r}") from None
    sizes = sizes * rank if len(sizes) == 1 else sizes
    if len(sizes) != rank or min(sizes) < least:
        raise ArgumentError(f"{name} must be one integer or {rank} of them, each at least {least}; got {value!r}")
    return sizes


def require_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise ArgumentError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def require_images(operation: str, input: Tensor, rank: int) -> None:
    """`input` must be channels of `rank` spatial dimensions, with or without a batch dimension."""
    if input.ndim not in (rank + 1, rank + 2):
        raise ShapeError(
            f"{operation} takes (batch, channels, {rank} more) or the same without batch, not a {input.layout}; "
            "add what is missing with .unsqueeze()"
        )


def require_shape(operation: str, name: str, tensor: Tensor | None, shape: Sequence[int]) -> None:
    if tensor is not None and tensor.shape != tuple(shape):
        raise ShapeError(f"{operation}: {name} must have shape {list(shape)}, not {list(tensor.shape)}")


def require_probability(name: str, p: float) -> None:
    if type(p) is not float:
        require_number(name, p)
    if not 0 <= p <= 1:
        raise ArgumentError(f"{name} must be between 0 and 1, not {p}")


def widened(input: Tensor, operation: str) -> Tensor:
    """A floating tensor in the dtype that arithmetic uses."""
    dtype = input.layout.dtype
    if not dtype.is_floating_point:
        require_floating(operation, input)
    return input if dtype.itemsize > 2 else input.to(dtype.computed)


def narrowed(result: Tensor, like: Tensor) -> Tensor:
    """Undoes `widened`."""
    return result if result.layout.dtype is like.layout.dtype else result.to(like.dtype)
