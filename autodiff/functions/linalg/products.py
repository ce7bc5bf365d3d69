"""Products of vectors and matrices, and distances between rows."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from autodiff.base.variants import SparseBase
from autodiff.functions.arguments import as_int, require_floating, require_ndim, require_tensors
from autodiff.functions.conversion import result_type
from autodiff.functions.creation import eye
from autodiff.functions.decorators import keywords, rounded_once, stored
from autodiff.functions.linalg.aliases import inverse
from autodiff.functions.reductions import flat_sqrt, vector_norm
from autodiff.functions.shapes import stack
from autodiff.tape.composites import composite
from autodiff.tape.record import apply
from dispatch import dtypes, execute
from dispatch import primitives as P
from dispatch.dtypes import Scalar
from dispatch.errors import ArgumentError, DTypeError, ShapeError
from dispatch.tensor import DispatchTensor
from dispatch.wording import type_name

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor


def matmul(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`input @ other`. A vector counts as a row or a column, and dimensions before the last two broadcast."""
    if out is not None:
        return stored(matmul(input, other), out)
    if not (isinstance(input, DispatchTensor) and isinstance(other, DispatchTensor) and input.ndim and other.ndim):
        if isinstance(input, SparseBase) or isinstance(other, SparseBase):
            return input @ other
        given = " and ".join(str(getattr(x, "layout", type_name(x))) for x in (input, other))
        raise ShapeError(f"matmul: {given} must both be tensors with a dimension; use * for a scalar")
    if other.ndim == 1:
        result = matmul(input, other.unsqueeze(1))
        return result.reshape(result.shape[:-1])
    if other.ndim == 2 and input.ndim != 2:
        # One large product, and one for the weight's gradient, instead of a batch of each.
        rows = input.reshape(math.prod(input.shape[:-1]), input.shape[-1])
        return apply(P.matmul, (rows, other)).reshape(*input.shape[:-1], other.shape[1])
    if input.ndim == 1:
        return apply(P.matmul, (input.unsqueeze(0), other)).select(-2, 0)
    return apply(P.matmul, (input, other))


def _strict(name: str, a: Tensor, b: Tensor, ranks: tuple[int, int]) -> Tensor:
    """A product that does not broadcast."""
    require_tensors(name, *[x for x in (a, b) if not isinstance(x, SparseBase)])
    if (a.ndim, b.ndim) != ranks or a.shape[:-2] != b.shape[:-2]:
        raise ShapeError(
            f"{name} takes tensors of {ranks[0]} and {ranks[1]} dimensions and does not broadcast, "
            f"got {a.layout} and {b.layout}; use matmul"
        )
    return matmul(a, b)


@keywords
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    """A matrix times a matrix."""
    return _strict("mm", input, mat2, (2, 2))


@keywords
def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    """Each matrix of a batch times its partner in another."""
    return _strict("bmm", input, mat2, (3, 3))


def mv(input: Tensor, vec: Tensor) -> Tensor:
    """A matrix times a vector."""
    return _strict("mv", input, vec, (2, 1))


def dot(input: Tensor, tensor: Tensor) -> Tensor:
    """The inner product of two vectors."""
    return _strict("dot", input, tensor, (1, 1))


def vdot(input: Tensor, tensor: Tensor) -> Tensor:
    """`dot`, with the first vector conjugated."""
    require_tensors("vdot", input)
    return _strict("vdot", input.conj(), tensor, (1, 1))


def inner(input: Tensor, other: Tensor) -> Tensor:
    """The inner products along the last dimensions, for every pair of rows."""
    require_tensors("inner", input, other)
    if not (input.ndim and other.ndim):
        return input * other
    rows = other.reshape(math.prod(other.shape[:-1]), other.shape[-1])
    return matmul(input, rows.mT).reshape((*input.shape[:-1], *other.shape[:-1]))


def outer(input: Tensor, vec2: Tensor) -> Tensor:
    """The products of each element of one vector with each of another."""
    require_ndim("outer", input, 1, 1)
    require_ndim("outer", vec2, 1, 1)
    return input.unsqueeze(1) * vec2


ger = outer


def _added(input: Tensor, product: Tensor, beta: Scalar, alpha: Scalar) -> Tensor:
    """With `beta` 0 the input is left out, NaNs and all. As in PyTorch, integers get whole factors."""
    if product.dtype is dtypes.bool:
        return (input.expand_as(product) * bool(beta)) + product * bool(alpha)
    if product.dtype.category is dtypes.Category.INTEGER:
        beta, alpha = int(beta), int(alpha)
    scaled, base = product if alpha == 1 else product * alpha, input.expand_as(product)
    return scaled.add(base, alpha=beta) if beta else scaled + base.masked_fill(base.new_ones((), dtype=dtypes.bool), 0)


@keywords
@rounded_once
def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    """`beta * input + alpha * mm(mat1, mat2)`."""
    return _added(input, mm(mat1, mat2), beta, alpha)


@keywords
@rounded_once
def addmv(input: Tensor, mat: Tensor, vec: Tensor, *, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    """`beta * input + alpha * mv(mat, vec)`."""
    return _added(input, mv(mat, vec), beta, alpha)


@keywords
@rounded_once
@composite()
def addr(input: Tensor, vec1: Tensor, vec2: Tensor, *, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    """`beta * input + alpha * outer(vec1, vec2)`."""
    product = outer(vec1, vec2)
    product = product.to(result_type(input, product))
    if product.dtype.category < dtypes.Category.FLOAT and (isinstance(beta, float) or isinstance(alpha, float)):
        raise DTypeError(f"addr: beta={beta} and alpha={alpha} cannot scale a {product.layout}; use .float()")
    return _added(input, product, beta, alpha)


@keywords
@rounded_once
def baddbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    """`beta * input + alpha * bmm(batch1, batch2)`."""
    return _added(input, bmm(batch1, batch2), beta, alpha)


@keywords
@rounded_once
def addbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    """`beta * input + alpha * bmm(batch1, batch2).sum(0)`."""
    return _added(input, bmm(batch1, batch2).sum(0).to(batch1.dtype), beta, alpha)


@composite()
def kron(input: Tensor, other: Tensor) -> Tensor:
    """The Kronecker product: a copy of `other` for each element of `input`, scaled by it."""
    require_tensors("kron", input, other)
    ndim = max(input.ndim, other.ndim)
    outside, inside = ((1,) * (ndim - x.ndim) + tuple(x.shape) for x in (input, other))
    blocks = input.reshape([m for n in outside for m in (n, 1)]) * other.reshape([m for n in inside for m in (1, n)])
    return blocks.reshape([n * m for n, m in zip(outside, inside)])


@keywords
@rounded_once
def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    """The cross product along `dim`, by default the first of size 3."""
    require_tensors("cross", input, other)
    dim = next((d for d, n in enumerate(input.shape) if n == 3), -1) if dim is None else dim
    if input.ndim != other.ndim or input.size(dim) != 3 or other.size(dim) != 3:
        raise ShapeError(
            f"cross: {input.layout} and {other.layout} need equally many dimensions, and size 3 in dimension {dim}"
        )
    a, b = input.unbind(dim), other.unbind(dim)
    return stack([a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2] for i in range(3)], dim)


def matrix_power(input: Tensor, n: int) -> Tensor:
    """Each square matrix, multiplied by itself `n` times. A negative power is the inverse's."""
    require_tensors("matrix_power", input)
    if input.ndim < 2 or input.shape[-1] != input.shape[-2]:
        raise ShapeError(f"matrix_power needs square matrices, not a {input.layout}")
    if as_int(n) < 0:
        return matrix_power(inverse(input), -n)
    if n == 0:
        return eye(input.shape[-1], dtype=input.dtype, device=input.device).expand_as(input).clone()
    result = input.clone()
    for digit in bin(n)[3:]:
        result = result @ result @ input if digit == "1" else result @ result
    return result


_BY_PRODUCT_FROM = {
    "use_mm_for_euclid_dist_if_necessary": 26,
    "use_mm_for_euclid_dist": 0,
    "donot_use_mm_for_euclid_dist": math.inf,
}


def distance_slopes(g: Tensor, differences: Tensor, distances: Tensor, p: float) -> Tensor:
    """The gradient of `p`-norms along the last dimension, in a form that a plan sums without storing it."""
    g, distances = g.unsqueeze(-1), distances.unsqueeze(-1)
    if p in (0, 1):
        return differences.sign() * (g * p)
    if p == math.inf:
        ties = differences.abs() == distances
        return differences.sign() * ties * (g / ties.sum(-1, True))
    if p == 2:
        return differences * (g / distances.masked_fill(distances == 0, math.inf))
    sizes = differences.abs().masked_fill(differences == 0, 1)
    return differences.sign() * (sizes / distances.masked_fill(distances == 0, 1)) ** (p - 1) * g


def _differences(a: Tensor, b: Tensor) -> Tensor:
    return a.unsqueeze(-2) - b.unsqueeze(-3)


def _to_rows(g: Tensor, a: Tensor, b: Tensor, out: Tensor, p: float) -> Tensor:
    return distance_slopes(g, _differences(a, b), out, p).sum(-2)


@composite(a=_to_rows, b=lambda g, a, b, out, p: _to_rows(g.mT, b, a, out.mT, p))
def _distances(a: Tensor, b: Tensor, p: float) -> Tensor:
    return vector_norm(_differences(a, b), p, -1)


def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "use_mm_for_euclid_dist_if_necessary") -> Tensor:
    """The distance from each row of `x1` to each row of `x2`. Many rows go through a product, which is less exact."""
    require_tensors("cdist", x1, x2)
    if min(x1.ndim, x2.ndim) < 2 or x1.shape[-1] != x2.shape[-1]:
        raise ShapeError(f"cdist needs matrices with equally many columns, got {x1.layout} and {x2.layout}")
    if p < 0 or compute_mode not in _BY_PRODUCT_FROM:
        raise ArgumentError(f"cdist needs p >= 0 and a compute_mode among {', '.join(_BY_PRODUCT_FROM)}")
    require_floating("cdist", x1)
    if p != 2 or max(x1.shape[-2], x2.shape[-2]) < _BY_PRODUCT_FROM[compute_mode]:
        dtype = result_type(x1, x2)
        return _distances(x1.to(dtype.computed), x2.to(dtype.computed), execute.as_number(p, "cdist")).to(dtype)
    a, b = x1.to(x1.dtype.computed), x2.to(x2.dtype.computed)
    squares = a.square().sum(-1, True) + b.square().sum(-1, True).mT - 2 * (a @ b.mT)
    return flat_sqrt(squares.clamp_min(0)).to(x1.dtype)
