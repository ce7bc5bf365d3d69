"""Random draws. All are made from `random_bits`, so all can be compiled."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Unpack

from autodiff.functions.arguments import (
    as_float,
    as_int,
    as_ints,
    require,
    require_floating,
    require_ndim,
    require_tensors,
)
from autodiff.functions.conversion.complexes import view_as_complex
from autodiff.functions.conversion.facts import fitting
from autodiff.functions.creation.filled import Options, finished, like, placement
from autodiff.functions.generator import Generator, random_bits
from autodiff.functions.reductions import searchsorted
from autodiff.functions.shapes import broadcast_shapes
from autodiff.tape.composites import composite
from autodiff.tape.mutation import assign
from autodiff.tape.record import apply
from dispatch import dtypes
from dispatch import primitives as P
from dispatch.devices import Device
from dispatch.dtypes import DType
from dispatch.errors import ArgumentError, DTypeError
from dispatch.layout import Shape
from dispatch.tensor import DispatchTensor
from dispatch.wording import not_for_complex

if TYPE_CHECKING:
    from autodiff.functions.arguments import Operand
    from autodiff.tensor_class import Tensor

_PRECISION = {dtypes.bfloat16: 8, dtypes.float16: 11, dtypes.float32: 24, dtypes.float64: 53}


@composite()
def _joined(words: Tensor) -> Tensor:
    """64 random bits from each pair of words along the first dimension."""
    high, low = words.long().unbind()
    return (high << 32) | (low & 0xFFFFFFFF)


def _check_floating(dtype: DType) -> None:
    if dtype.is_complex:
        raise not_for_complex()
    if not dtype.is_floating_point:
        raise DTypeError(f"this draw needs a floating dtype, not {dtype.name}; use randint for integers")


@composite()
def _uniform(shape: Shape, dtype: DType, device: Device, generator: Generator | None) -> Tensor:
    """In [0, 1), with only as many bits as the dtype holds, so that none rounds up to 1."""
    if dtype.is_complex:
        return view_as_complex(_uniform((*shape, 2), dtype.to_real(), device, generator))
    _check_floating(dtype)
    return _fractions(random_bits((2, *shape) if dtype is dtypes.float64 else shape, device, generator), dtype)


@composite()  # apart from the draw, since eager mode plans only composites that take a tensor
def _fractions(words: Tensor, dtype: DType) -> Tensor:
    bits = _PRECISION[dtype]
    return ((_joined(words) if dtype is dtypes.float64 else words) & (2**bits - 1)).to(dtype) * 2.0**-bits


def _open_uniform(like: Tensor, generator: Generator | None) -> Tensor:
    """In (0, 1), for functions that are infinite at either end, and in the computed dtype."""
    _check_floating(dtype := like.dtype.computed)
    return _uniform(like.shape, dtype, like.device, generator).clamp_min(2.0 ** -(_PRECISION[dtype] + 1))


@composite()
def _normal(shape: Shape, dtype: DType, device: Device, generator: Generator | None) -> Tensor:
    """By the Box-Muller transform, in the computed dtype."""
    if dtype.is_complex:  # the two parts share a variance of 1
        return view_as_complex(_normal((*shape, 2), dtype.to_real(), device, generator) * math.sqrt(0.5))
    radius, turn = _uniform((2, *shape), dtype.computed, device, generator).unbind()
    return (-2 * (1 - radius).log()).sqrt() * (2 * math.pi * turn).cos()


def rand(
    *sizes: Any, size: Sequence[int] | None = None, generator: Generator | None = None, **options: Unpack[Options]
) -> Tensor:
    """Uniform draws from [0, 1)."""
    return finished(_uniform(as_ints(sizes, size), *placement(options, dtypes.default_float()), generator), options)


def randn(
    *sizes: Any, size: Sequence[int] | None = None, generator: Generator | None = None, **options: Unpack[Options]
) -> Tensor:
    """Draws from the standard normal distribution."""
    dtype, device = placement(options, dtypes.default_float())
    return finished(_normal(as_ints(sizes, size), dtype, device, generator).to(dtype), options)


def randint(
    low: Any = 0, high: Any = None, size: Any = None, *, generator: Generator | None = None, **options: Unpack[Options]
) -> Tensor:
    """Uniform integers from `low` up to, but without, `high`. `randint(high, size)` starts at 0."""
    if size is None:
        low, high, size = 0, low, high
    elif high is None:
        low, high = 0, low
    if not isinstance(size, tuple | list):
        raise DTypeError(f"randint needs a size that is a tuple, as in randint(0, 10, (3,)); got {size!r}")
    dtype, device = placement(options, dtypes.int64)
    low, high = as_int(low), as_int(high)
    if not max(dtype.limits[0], -(2**63)) <= low < high <= min(dtype.limits[1] + 1, 2**63):
        raise ArgumentError(f"randint: [{low}, {high}) must be a range of {dtype.name} that is not empty")
    return finished(_drawn_integers(as_ints((size,)), low, high, dtype, device, generator), options)


@composite()
def _drawn_integers(
    shape: Shape, low: int, high: int, dtype: DType, device: Device, generator: Generator | None
) -> Tensor:
    return _integers(random_bits((2, *shape), device, generator), low, high, dtype)


@composite()
def _integers(words: Tensor, low: int, high: int, dtype: DType) -> Tensor:
    bits = _joined(words)
    if high - low < 2**63:
        return (apply(P.remainder, (bits, high - low)) + low).to(dtype)
    # The span does not fit in int64. It covers half of all values, so a draw or its opposite lies inside.
    return bits.where((bits >= low) & (bits <= high - 1), bits ^ -(2**63)).to(dtype)


def rand_like(input: Tensor, *, generator: Generator | None = None, **options: Unpack[Options]) -> Tensor:
    """`rand`, with the shape, dtype and device of `input`."""
    require_tensors("rand_like", input)
    return rand(input.shape, generator=generator, **like(input, options))


def randn_like(input: Tensor, *, generator: Generator | None = None, **options: Unpack[Options]) -> Tensor:
    """`randn`, with the shape, dtype and device of `input`."""
    require_tensors("randn_like", input)
    return randn(input.shape, generator=generator, **like(input, options))


def randint_like(
    input: Tensor,
    low: int = 0,
    high: int | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """`randint`, with the shape, dtype and device of `input`."""
    require_tensors("randint_like", input)
    return randint(low, high, input.shape, generator=generator, **like(input, options))


def randperm(n: int, *, generator: Generator | None = None, **options: Unpack[Options]) -> Tensor:
    """The integers below `n`, in a random order."""
    dtype, device = placement(options, dtypes.int64)
    if as_int(n) < 0:
        raise ArgumentError(f"randperm: n cannot be negative, got {n}")
    fitting("randperm", as_int(n) - 1, dtype)
    keys = _joined(random_bits((2, as_int(n)), device, generator))
    return finished(apply(P.argsort, (keys,)).to(dtype), options)


def _check(condition: Any, message: str) -> None:
    if isinstance(condition, DispatchTensor):
        require(condition, message)  # type: ignore[arg-type]
    elif not condition:
        raise ArgumentError(message)


def _constant(value: Operand) -> Operand:
    return value.detach() if isinstance(value, DispatchTensor) else value


def normal(
    mean: Operand = 0.0,
    std: Operand = 1.0,
    size: Sequence[int] | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Normal draws, of `size` or of the shape of `mean` and `std`. No gradient reaches those."""
    _check(std >= 0, "normal: std cannot be negative")
    tensors = [x for x in (mean, std) if isinstance(x, DispatchTensor)]
    if size is None and not tensors:
        raise ArgumentError("normal needs a size when mean and std are both numbers")
    dtype, device = placement(like(tensors[0], options) if tensors else options, dtypes.default_float())
    shape = broadcast_shapes(*(x.shape for x in tensors)) if size is None else as_ints((size,))
    return finished((_normal(shape, dtype, device, generator) * _constant(std) + _constant(mean)).to(dtype), options)


def _coins(like: Tensor, p: Operand, generator: Generator | None) -> Tensor:
    _check((p >= 0) & (p <= 1), "bernoulli: probabilities must lie between 0 and 1")
    dtype = dtypes.float64 if like.dtype is dtypes.float64 else dtypes.float32
    return (_uniform(like.shape, dtype, like.device, generator) < p).to(like.dtype)


def bernoulli(input: Tensor, p: float | None = None, *, generator: Generator | None = None) -> Tensor:
    """1 with the probability in each element, or with `p`, and otherwise 0."""
    require_tensors("bernoulli", input)
    return _coins(input, input if p is None else p, generator)


def multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, *, generator: Generator | None = None
) -> Tensor:
    """Positions in each row, drawn in proportion to its weights."""
    require_ndim("multinomial", input, 1, 2)
    require_floating("multinomial", input)
    weights, count = input.detach().to(input.dtype.computed), as_int(num_samples)
    if count < 1 or not weights.shape[-1] or (count > weights.shape[-1] and not replacement):
        raise ArgumentError(f"multinomial cannot draw {count} from a {input.layout} with replacement={replacement}")
    problem = "weights must be finite and not negative, and each row needs a positive one"
    require(_are_weights(weights), f"multinomial: {problem}")
    return _weighted_draws(weights, count, bool(replacement), generator)


@composite()
def _are_weights(weights: Tensor) -> Tensor:
    total = weights.sum(-1, True)
    return (weights.amin(-1, True) >= 0) & (total > 0) & total.isfinite()


@composite()
def _weighted_draws(weights: Tensor, count: int, replacement: bool, generator: Generator | None) -> Tensor:
    if count == 1 or not replacement:
        # A race of exponential clocks: the order of arrival is a draw without replacement.
        speed = weights.log() - (-_open_uniform(weights, generator).log()).log()
        return speed.argmax(-1, True) if count == 1 else speed.topk(count).indices
    # The blocks of a long cumsum round differently, so a zero weight's edge is set equal to the edge before it.
    edges = weights.cumsum(-1).masked_fill(weights == 0, 0).cummax(-1).values
    darts = 1 - _uniform((*weights.shape[:-1], count), weights.dtype, weights.device, generator)
    return searchsorted(edges / edges[..., -1:], darts)


def uniform_(
    self: Tensor, a: float = 0.0, b: float = 1.0, *, generator: Generator | None = None, **ends: float
) -> Tensor:
    """Fill with uniform draws from [a, b). The ends may also be named `from` and `to`."""
    a, b = ends.pop("from", a), ends.pop("to", b)
    if ends or a > b:
        raise ArgumentError(f"uniform_ takes a lower and an upper end, got {a}, {b} and {ends}")
    draws = _uniform(self.shape, self.dtype.computed, self.device, generator)
    values = (draws * (b - a) + a).to(self.dtype)
    return assign(self, values.masked_fill(values >= b, a), "uniform_")  # rounding can reach the upper end


def normal_(self: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    """Fill with normal draws."""
    return assign(self, normal(mean, std, self.shape, generator=generator, **like(self, {})), "normal_")


def log_normal_(self: Tensor, mean: float = 1.0, std: float = 2.0, *, generator: Generator | None = None) -> Tensor:
    """Fill with the exponentials of normal draws."""
    _check(std > 0, f"log_normal_: std must be positive, got {std}")
    draws = normal(mean, std, self.shape, generator=generator, dtype=self.dtype.computed, device=self.device)
    return assign(self, draws.exp(), "log_normal_")


def bernoulli_(self: Tensor, p: Operand = 0.5, *, generator: Generator | None = None) -> Tensor:
    """Fill with 1 with probability `p`, and otherwise with 0."""
    return assign(self, _coins(self, p, generator), "bernoulli_")


def exponential_(self: Tensor, lambd: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    """Fill with exponential draws of rate `lambd`."""
    _check(lambd > 0, f"exponential_: the rate must be positive, got {lambd}")
    return assign(self, _open_uniform(self, generator).log() / -lambd, "exponential_")


def cauchy_(self: Tensor, median: float = 0.0, sigma: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    """Fill with Cauchy draws."""
    _check(sigma > 0, f"cauchy_: sigma must be positive, got {sigma}")
    return assign(self, median + sigma * (math.pi * (_open_uniform(self, generator) - 0.5)).tan(), "cauchy_")


def geometric_(self: Tensor, p: float, *, generator: Generator | None = None) -> Tensor:
    """Fill with the number of trials up to the first success."""
    _check(0 < p < 1, f"geometric_: p must lie between 0 and 1, got {p}")
    return assign(self, (_open_uniform(as_float(self), generator).log() / math.log1p(-p)).ceil(), "geometric_")


def random_(
    self: Tensor, low: int | None = None, to: int | None = None, *, generator: Generator | None = None
) -> Tensor:
    """Fill with uniform integers: from `low` below `to`, below a single argument, or up to the greatest exact one."""
    if low is None and to is None:
        to = 1 + int(2 ** _PRECISION[self.dtype] if self.dtype.is_floating_point else self.dtype.limits[1])
    return assign(self, randint_like(self, low or 0, to, generator=generator), "random_")
