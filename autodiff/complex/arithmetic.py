"""Sums, products, quotients, sizes and comparisons, and the reductions that are not one real reduction."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from autodiff.base.variants import unpaired
from autodiff.complex.operands import common, common_parts, is_complex, joined, parts_of
from autodiff.complex.tensor import paired
from autodiff.functions import reductions
from autodiff.functions.arguments import Dims
from autodiff.functions.conversion import finfo
from autodiff.functions.pointwise import atan2, hypot, maximum, where
from autodiff.functions.shapes import cat, stack
from autodiff.tensor_class import Tensor
from dispatch import primitives as P
from dispatch.dtypes import DType
from dispatch.errors import DTypeError
from dispatch.layout import Shape


def neg(z: Tensor) -> Tensor:
    return joined(-z.real, -z.imag)


def add(a: Any, b: Any) -> Tensor:
    (x, y), (u, v) = common_parts(a, b)
    return joined(x + u, y + v)


def sub(a: Any, b: Any) -> Tensor:
    (x, y), (u, v) = common_parts(a, b)
    return joined(x - u, y - v)


def mul(a: Any, b: Any) -> Tensor:
    (x, y), (u, v) = common_parts(a, b) if is_complex(a) else common_parts(b, a)
    return joined(x * u - y * v, x * v + y * u) if is_complex(a) and is_complex(b) else joined(x * u, y * u)


def div(a: Any, b: Any) -> Tensor:
    """A complex divisor is scaled to about 1, so that its square neither overflows nor vanishes."""
    (x, y), (u, v) = common_parts(a, b)
    if not is_complex(b):
        return joined(x / u, y / u)
    scale, most = maximum(u.detach().abs(), v.detach().abs()), finfo(u.dtype).max
    finite = where(scale == 0, 1, scale.clamp_max(most))
    u, v = where(scale == 0, 1, u.clamp(-most, most) / finite), v.clamp(-most, most) / finite
    square = u * u + v * v
    return joined((x * u + y * v) / square / scale, (y * u - x * v) / square / scale)


def absolute(z: Tensor) -> Tensor:
    """Its gradient at 0 is 0."""
    is_zero = eq(z, 0)
    return where(is_zero, 0, hypot(where(is_zero, 1, z.real), z.imag))


def angle(z: Tensor) -> Tensor:
    return atan2(z.imag, z.real)


def sgn(z: Tensor) -> Tensor:
    size = absolute(z)
    return where(size == 0, 0, z / where(size == 0, 1, size))


def eq(a: Any, b: Any) -> Tensor:
    (x, y), (u, v) = common_parts(a, b)
    return (x == u) & (y == v)


def chosen(condition: Tensor, a: Any, b: Any) -> Tensor:
    if not isinstance(condition, Tensor) or condition.is_complex():
        raise DTypeError("where: the condition must be a tensor of bools")
    dtype, device = common(a, b)[0], common(condition, a, b)[1]
    (x, y), (u, v) = parts_of(a, dtype, device), parts_of(b, dtype, device)
    return joined(where(condition, x, u), where(condition, y, v))


def lerp(input: Tensor, end: Tensor, weight: Any) -> Tensor:
    return input + weight * (end - input)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """One real product, of `a`'s rows of pairs with a matrix that has a block of 2 by 2 for each element of `b`."""
    if a.dtype is not b.dtype:
        raise DTypeError(f"matmul: {a.layout} and {b.layout} must have one dtype; convert one with .to(dtype)")
    P.matmul.check((a.real.layout, b.real.layout), ())  # so that an error shows the user's shapes
    blocks = stack((unpaired(b), stack((-b.imag, b.real), -1)), -3)
    product = unpaired(a).flatten(-2) @ blocks.flatten(-2).flatten(-3, -2)
    return paired(product.unflatten(-1, (b.shape[-1], 2)))


def bilinear(function: Callable[..., Tensor], a: Tensor, b: Tensor, *args: Any) -> Tensor:
    """A real function that is linear in each of two operands, such as a convolution."""
    (xu, xv), (yu, yv) = ([function(p, q, *args) for q in (b.real, b.imag)] for p in (a.real, a.imag))
    return joined(xu - yv, xv + yu)


def prod(z: Tensor, dims: Shape) -> Tensor:
    """By halves, so n factors take log n steps."""
    for dim in dims:
        if not z.shape[dim]:
            z = z.sum(dim, True) + 1
        while (half := z.shape[dim] // 2) > 0:
            first, second, odd = z.split([half, half, z.shape[dim] % 2], dim)
            z = cat((first * second, odd), dim)
    return z.clone()


def var_mean(input: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    (a, x), (b, y) = (reductions.var_mean(part, *args, **kwargs) for part in (input.real, input.imag))
    return a + b, joined(x, y)


def std_mean(input: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    variance, mean = var_mean(input, *args, **kwargs)
    return reductions.flat_sqrt(variance), mean


def vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    if not x.is_complex() or is_complex(ord):
        raise DTypeError("norm: the order must be real, and only a complex tensor takes a complex dtype")
    return reductions.vector_norm(absolute(x.to(dtype=dtype)), ord, dim, keepdim)
