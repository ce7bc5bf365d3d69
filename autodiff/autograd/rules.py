"""The gradient of each primitive, in ordinary operations, so that it can be differentiated again."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from autodiff.functions.creation import zeros
from autodiff.functions.pointwise import where
from autodiff.functions.shapes import pad_dim
from autodiff.tape.formulas import formula
from autodiff.tape.graph import Patch, RuleNode
from autodiff.tape.record import GRADIENTS, Gradient, apply, apply_view, context_of, enable, gradient
from dispatch import primitives as P
from dispatch.layout import Layout, Shape
from dispatch.tensor import DispatchTensor, Enabled

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor


def _zeros(layout: Layout) -> Tensor:
    return zeros(layout.shape, dtype=layout.dtype, device=layout.device)


def _unchanged(g: Tensor) -> Tensor:
    return g


def _flat(g: Tensor) -> Tensor:
    return _zeros(g.layout)


gradient(P.cast, a=_unchanged)
gradient(P.neg, a=lambda g: -g)
gradient(P.abs, a=lambda g, a: g * a.sign())
for _rounding in (P.floor, P.ceil, P.trunc, P.round):
    gradient(_rounding, a=_flat)

gradient(P.sqrt, a=formula(lambda g, out: g / (2 * out)))
gradient(P.exp, a=lambda g, out: g * out)
gradient(P.expm1, a=lambda g, out: g * (out + 1))
gradient(P.log, a=lambda g, a: g / a)
gradient(P.log1p, a=lambda g, a: g / (a + 1))
gradient(P.sin, a=lambda g, a: g * apply(P.cos, (a,)))
gradient(P.cos, a=lambda g, a: -g * apply(P.sin, (a,)))
gradient(P.tan, a=lambda g, out: g * (1 + out * out))
gradient(P.asin, a=lambda g, a: g / (1 - a * a).sqrt())
gradient(P.acos, a=lambda g, a: -g / (1 - a * a).sqrt())
gradient(P.atan, a=lambda g, a: g / (1 + a * a))
gradient(P.sinh, a=lambda g, a: g * apply(P.cosh, (a,)))
gradient(P.cosh, a=lambda g, a: g * apply(P.sinh, (a,)))
gradient(P.tanh, a=formula(lambda g, out: g * (1 - out * out)))
gradient(P.erf, a=formula(lambda g, a: g * (2 / math.sqrt(math.pi) * (-(a * a)).exp())))
gradient(P.sigmoid, a=formula(lambda g, out: g * (out * (1 - out))))

gradient(P.add, a=_unchanged, b=_unchanged)
gradient(P.sub, a=_unchanged, b=lambda g: -g)
gradient(P.mul, a=lambda g, b: g * b, b=lambda g, a: g * a)
gradient(P.div, a=lambda g, b: g / b, b=formula(lambda g, a, b: -g * (a / b / b)))
gradient(P.floor_divide, a=_flat, b=_flat)
gradient(P.remainder, a=_unchanged, b=lambda g, a, b: -g * apply(P.floor_divide, (a, b)))
gradient(P.fmod, a=_unchanged, b=lambda g, a, b: -g * apply(P.trunc, (a / b,)))
gradient(P.where, a=lambda g, condition: where(condition, g, 0), b=lambda g, condition: where(condition, 0, g))


def _over_squared_radius(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    squared = a * a + b * b
    return x / where(squared == 0, 1, squared)  # the origin has no angle, and gets 0


gradient(
    P.atan2, a=lambda g, a, b: _over_squared_radius(g * b, a, b), b=lambda g, a, b: _over_squared_radius(-g * a, a, b)
)


def _share_unless(loses: Tensor, ties: Tensor, g: Tensor) -> Tensor:
    return where(loses, 0, where(ties, g / 2, g))


gradient(
    P.maximum, a=lambda g, a, b: _share_unless(a < b, a == b, g), b=lambda g, a, b: _share_unless(b < a, a == b, g)
)
gradient(
    P.minimum, a=lambda g, a, b: _share_unless(a > b, a == b, g), b=lambda g, a, b: _share_unless(b > a, a == b, g)
)


def _pow_base(g: Tensor, a: Tensor, b: Any) -> Tensor:
    if not isinstance(b, DispatchTensor):
        return g * (b * a ** (b - 1)) if b else _flat(g)
    exponent: Any = b
    constant = (exponent == 0) & ((a == 0) | (a != a))  # where 0 * a**-1 would be NaN
    return g * (exponent * a ** where(constant, 0, exponent - 1))


def _pow_exponent(g: Tensor, a: Any, b: Tensor, out: Tensor) -> Tensor:
    if type(a) in (int, float) and 1e-4 < a < 1e4:  # every dtype holds it, so its log is a constant
        return g * (out * math.log(a))
    base = _zeros(out.layout) + a
    return g * (out * where((base == 0) & (b >= 0), 1, base).log())


gradient(P.pow, a=_pow_base, b=_pow_exponent)


def _extreme(g: Tensor, a: Tensor, out: Tensor, dims: Shape) -> Tensor:
    ties = a == out
    return ties * (g / apply(P.sum, (ties,), (dims,)))


def _prod(g: Tensor, a: Tensor, dims: Shape) -> Tensor:
    """Multiplies the elements before and after each one, since dividing by it fails at zero."""
    order = [dim for dim in range(a.ndim) if dim not in dims] + list(dims)
    moved = a.permute(order)
    rows = moved.reshape(*moved.shape[: a.ndim - len(dims)], math.prod(a.shape[dim] for dim in dims))

    def product_before(x: Tensor) -> Tensor:
        return pad_dim(x, x.ndim - 1, 1, 0, value=1).narrow(-1, 0, x.shape[-1]).cumprod(-1)

    others = product_before(rows) * product_before(rows.flip(-1)).flip(-1)
    return g * others.reshape(moved.shape).permute(_inverse(order))


def _matmul_b(g: Tensor, a: Tensor, b_layout: Layout) -> Tensor:
    # A linear layer's weight arrives transposed; answering in the same order saves a transposing copy.
    return (g.mT @ a).mT if b_layout.strides[-2] == 1 else a.mT @ g


gradient(P.sum, a=lambda g, a_layout: g.expand(a_layout.shape))
gradient(P.prod, a=_prod)
gradient(P.amax, a=_extreme)
gradient(P.amin, a=_extreme)
gradient(P.cumsum, a=lambda g, dim: g.flip(dim).cumsum(dim).flip(dim))
gradient(P.matmul, a=lambda g, b: g @ b.mT, b=_matmul_b)


def _unpad(g: Tensor, a_layout: Layout, padding: P.Padding) -> Tensor:
    for dim, (n, (before, _, between)) in enumerate(zip(a_layout.shape, padding)):
        if n != g.shape[dim]:
            g = apply_view(P.slice, g, (dim, before, n, between + 1))
    return g


def _gather(g: Tensor, a_layout: Layout, index: Tensor, dim: int) -> Tensor:
    wide = g.to(g.dtype.computed)
    total = zeros(a_layout.shape, dtype=wide.dtype, device=g.device)
    return apply(P.scatter_add, (total, index, wide), (dim,))


def _scatter_source(g: Tensor, index: Tensor, dim: int) -> Tensor:
    """Of the values written to one place, only the last has any effect."""
    along = [-1 if other == dim else 1 for other in range(g.ndim)]
    turn = apply(P.arange, (), (index.shape[dim], g.device)).reshape(along).expand(index.shape)
    last_turn = apply(P.scatter, (zeros(g.shape, dtype=turn.dtype, device=g.device), index, turn), (dim,))
    return where(apply(P.gather, (last_turn, index), (dim,)) == turn, apply(P.gather, (g, index), (dim,)), 0)


def _scatter_target(g: Tensor, index: Tensor, dim: int) -> Tensor:
    return apply(P.scatter, (g, index, zeros(index.shape, dtype=g.dtype, device=g.device)), (dim,))


gradient(P.pad, a=_unpad)
gradient(P.gather, a=_gather)
gradient(P.scatter_add, a=_unchanged, source=lambda g, index, dim: apply(P.gather, (g, index), (dim,)))
gradient(P.scatter, a=_scatter_target, source=_scatter_source)


class _ConcatGradient(Gradient):
    """Any number of operands, each with its own range of the gradient."""

    def track(self, result: Tensor, arguments: Any) -> None:
        *parts, dim = arguments
        contexts, start = [], 0
        rules: list[Any] = []
        for part in parts:
            if isinstance(context := context_of(part), Enabled):
                contexts.append(context)
                rules.append((type(result).narrow, [dim, start, part.shape[dim]]))
            start += part.shape[dim]
        if contexts:
            enable(result, RuleNode(self.name, result.layout, [context.node for context in contexts], rules), contexts)


GRADIENTS[P.concat] = _ConcatGradient("cat", (), {})


def _inverse(order: Any) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _slice(g: Tensor, a_layout: Layout, dim: int, start: int, count: int, step: int) -> Tensor | Patch:
    if count == 0:
        return _zeros(a_layout)
    if step == -1 and count == a_layout.shape[dim]:
        return g.flip(dim)
    if step < 0:
        g, start, step = apply_view(P.slice, g, (dim, count - 1, count, -1)), start + (count - 1) * step, -step
    return Patch(dim, start, pad_dim(g, dim, 0, 0, between=step - 1))


def overlap_add(g: Tensor, a_layout: Layout, dim: int, size: int, step: int) -> Tensor:
    """Windows are cut into pieces of `step`. The nth pieces of all windows do not overlap, so they lie end to end."""
    length, g = a_layout.shape[dim], g.movedim(-1, dim + 1)
    total = None
    for start in range(0, size, step):
        width = min(step, size - start)
        spread = pad_dim(g.narrow(dim + 1, start, width), dim + 1, 0, step - width).flatten(dim, dim + 1)
        kept = min(spread.shape[dim], length - start)
        cotangent = pad_dim(spread.narrow(dim, 0, kept), dim, start, length - start - kept)
        total = cotangent if total is None else total + cotangent
    return _zeros(a_layout) if total is None else total


def _diagonal(g: Tensor, a_layout: Layout) -> Tensor:
    return pad_dim(g, g.ndim - 1, 0, 0, between=g.shape[-1]).reshape(a_layout.shape)


gradient(P.reshape, a=lambda g, a_layout: g.reshape(a_layout.shape))
gradient(P.permute, a=lambda g, order: g.permute(_inverse(order)))
gradient(P.expand, a=_unchanged)
gradient(P.slice, a=_slice)
gradient(P.select, a=lambda g, dim, index: Patch(dim, index, g.unsqueeze(dim)))
gradient(P.unfold, a=overlap_add)
gradient(P.diagonal, a=_diagonal)
