"""New tensors, and random draws, whose references are made from NumPy's Philox."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff.testing.table.drawing import HERE, Draw
from autodiff.testing.table.indexing import on_a_copy
from autodiff.testing.table.reductions import softmax
from autodiff.testing.table.rows import ANY, FLOATS, INTEGERS, NUMBERS, Accuracy, rows_of

row, spaced = rows_of(ANY, Accuracy.BITS, gradient=False), rows_of(FLOATS, Accuracy.SUMMED)
drawn = rows_of(FLOATS[:1], Accuracy.SUMMED, random=True, special=False, gradient=False)
filled = rows_of(FLOATS[:1], Accuracy.SUMMED, random=True, special=False, gradient=False, call=on_a_copy)
dropped = rows_of(FLOATS, Accuracy.SUMMED, "F.", random=True)


def made(function: Callable[..., Any]) -> Callable[..., Any]:
    """A reference that takes `dtype`."""
    return lambda *args, dtype: np.asarray(function(*args)).astype(float if dtype.is_floating_point else dtype.numpy)


def sized(d: Draw) -> list[Any]:
    return [d.shape(), d.options()]


def template(*extra: Any) -> Callable[[Draw], Any]:
    return lambda d: [d.x(constant=True), *extra]


def words(seed: int, *shape: int) -> Any:
    """Philox4x64-10's output, as 32-bit words."""
    size = math.prod(shape)
    return np.random.Philox(key=seed).random_raw(size // 2 + 1).view(np.int32)[:size].reshape(shape).astype(np.int64)


def uniform(seed: int, shape: Any) -> Any:
    return words(seed, *shape) % 2**24 / 2**24


def normal(seed: int, shape: Any) -> Any:
    radius, turn = uniform(seed, (2, *shape))
    return np.sqrt(-2 * np.log1p(-radius)) * np.cos(2 * np.pi * turn)


def long_words(seed: int, shape: Any) -> Any:
    high, low = words(seed, 2, *shape)
    return high * 2**32 + low % 2**32


def integers(seed: int, x: Any, low: int, high: int) -> Any:
    return (long_words(seed, x.shape) % (high - low) + low).astype(x.dtype)


def dropout(shared: int | None, alpha: bool = False) -> Callable[..., Any]:
    """Dimensions from `shared` on are dropped together."""

    def reference(seed: int, x: Any, p: float, training: bool) -> Any:
        kept = (words(seed, *x.shape[:shared]) / 2**32 + 0.5 >= p).reshape((x.shape[:shared] + (1,) * 5)[: x.ndim])
        if not alpha:
            return x * kept / (1 - p)
        floor = -1.0507009873554805 * 1.6732632423543772
        return (np.where(kept, x, floor) - p * floor) / np.sqrt((1 - p) * (1 + p * floor**2))

    return reference


def noisy(fewest: int, most: int) -> Callable[[Draw], Any]:
    return lambda d: [d.x(fewest, most), d.pick(0.5, 0.25), True]


def gumbel(seed: int, x: Any) -> Any:
    return x - np.log(-np.log(uniform(seed, x.shape)))


row(
    "tensor as_tensor asarray",
    lambda d: [d.array(d.shape(least=1), d.dtype, -3, 3, False).tolist(), d.options()],
    made(np.array),
)
row("Tensor.new_tensor", template([[1, 0]]), lambda x, data: np.array(data, x.dtype))
row("zeros empty", sized, made(np.zeros))
row("empty_strided", lambda d: [(2, 3), (1, 4), d.options()], made(lambda size, stride: np.zeros(size)))
row("ones", sized, made(np.ones))
row("full", lambda d: [d.shape(), d.number(), d.options()], made(np.full))
row("scalar_tensor", lambda d: [d.number(), d.options()], made(np.array))
row("eye", lambda d: [d.long(), d.size(), d.options()], made(np.eye))
row("zeros_like empty_like", template(), np.zeros_like)
row("ones_like", template(), np.ones_like)
row("full_like", template(1), np.full_like)
row("Tensor.new_zeros Tensor.new_empty", template((2, 3)), lambda x, size: np.zeros(size, x.dtype))
row("Tensor.new_ones", template((9,)), lambda x, size: np.ones(size, x.dtype))
row("Tensor.new_full", template((), 1), lambda x, size, value: np.full(size, value, x.dtype))
row("arange", lambda d: [d.size(), 6 + d.pick(0, 9, 65, 120), d.size(1), d.options()], made(np.arange), dtypes=NUMBERS)
for _name in ("tril_indices", "triu_indices"):
    row(
        _name,
        lambda d: [d.size(), d.long(), d.pick(0, 1, -1), {"device": HERE}],
        lambda n, m, k, name=_name: np.array(getattr(np, name)(n, k, m)),
        dtypes=INTEGERS[:1],
        compiles=False,
    )
spaced("linspace", lambda d: [-1, 2.5, d.long(), d.options()], made(np.linspace))
spaced("logspace", lambda d: [-1, 1.5, d.long(), d.options()], made(np.logspace), places=2)

drawn("rand", sized, made(uniform), accuracy=Accuracy.BITS)
drawn("rand_like", template(), lambda seed, x: uniform(seed, x.shape), accuracy=Accuracy.BITS)
drawn("randn", sized, made(normal), places=2)
drawn("randn_like", template(), lambda seed, x: normal(seed, x.shape), places=2)
drawn("normal", template(0.5), lambda seed, mean, std: mean + std * normal(seed, mean.shape))
drawn(
    "randint",
    lambda d: [2, 99, *sized(d)],
    made(lambda s, a, b, size: long_words(s, size) % (b - a) + a),
    dtypes=INTEGERS,
)
drawn("randint_like", template(3, 10), integers, dtypes=NUMBERS)
drawn(
    "randperm", lambda d: [d.long(), d.options()], made(lambda s, n: long_words(s, (n,)).argsort()), dtypes=INTEGERS[:2]
)
drawn("bernoulli", template(0.25), lambda seed, x, p: (uniform(seed, x.shape) < p) * 1.0)
drawn(
    "multinomial", lambda d: [d.x(1, 2, 1, low=0.1), 1], lambda s, x, _: gumbel(s, np.log(x)).argmax(-1, keepdims=True)
)
filled("Tensor.uniform_", template(-1, 3), lambda seed, x, a, b: a + (b - a) * uniform(seed, x.shape))
filled("Tensor.normal_", template(1, 0.5), lambda seed, x, mean, std: mean + std * normal(seed, x.shape))
filled("Tensor.log_normal_", template(0, 0.25), lambda s, x, mean, std: np.exp(mean + std * normal(s, x.shape)))
filled("Tensor.exponential_", template(2), lambda seed, x, rate: -np.log(uniform(seed, x.shape)) / rate)
filled("Tensor.geometric_", template(0.5), lambda seed, x, p: np.ceil(np.log(uniform(seed, x.shape)) / np.log1p(-p)))
filled("Tensor.random_", template(3, 10), integers, dtypes=NUMBERS)
# The tails magnify rounding without bound, so the draws are compared as angles.
filled(
    "Tensor.cauchy_",
    template(),
    lambda s, x: np.pi * (uniform(s, x.shape) - 0.5),
    call=lambda *args: on_a_copy(*args).atan(),
)
dropped("dropout", noisy(0, 4), dropout(None))
dropped("dropout1d", noisy(3, 3), dropout(2))
dropped("dropout2d", noisy(4, 4), dropout(2))
dropped("dropout3d", noisy(5, 5), dropout(2))
dropped("alpha_dropout", noisy(0, 4), dropout(None, alpha=True))
dropped("feature_alpha_dropout", noisy(3, 4), dropout(2, alpha=True))
dropped("gumbel_softmax", lambda d: [d.x(1)], lambda s, x: softmax(gumbel(s, x), -1), dtypes=FLOATS[:1], special=False)
