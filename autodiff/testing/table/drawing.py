"""Draws arguments. Its source of choices is any `random.Random`: a seeded one, or Hypothesis's, which shrinks."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from autodiff.tensor_class import Tensor
from dispatch import dtypes, execute
from dispatch.devices import CPU
from dispatch.dtypes import DType
from dispatch.layout import Shape, layout_of
from dispatch.tensor import new_tensor

EDGES = (7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 255, 256, 257)
"""Sizes around the widths of vectors, tiles and work-groups."""

HERE = "the device under test"
_SPECIAL = (math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0)
_FAR = (1e-20, -1e-20, 1e20, -1e20, 30.0, -30.0, 100.0, -100.0)


class Draw:
    """The choices for one example.

    `values` is "smooth" (distinct, for gradients), "ties" (halves and repeats), "special" (also NaN, infinities,
    signed zeros and extreme integers) or "far" (also huge and tiny).
    """

    def __init__(self, source: random.Random, dtype: DType, values: str) -> None:
        self.source, self.dtype, self.values = source, dtype, values
        self.result = dtype if dtype.is_floating_point else dtypes.float32  # what a float64 reference stands for
        self.seed = source.randrange(1 << 16)
        self.numbers = np.random.default_rng(self.seed)

    def pick(self, *options: Any) -> Any:
        return options[self.source.randrange(len(options))]

    def flag(self) -> bool:
        return self.pick(False, True)

    def between(self, least: int, most: int) -> int:
        return self.source.randint(least, most)

    def size(self, least: int = 0) -> int:
        return max(self.pick(3, 2, 1, 4, 5, 2, 3, 1, 6, 0), least)

    def long(self, least: int = 0) -> int:
        return max(self.pick(*EDGES), least) if self.flag() else self.size(least)

    def extent(self, *options: int) -> int:
        """One of some sizes, such as an image's, that a benchmark may scale up."""
        return int(self.pick(*options))

    def channels(self, *options: int) -> int:
        """Like `extent`, for a count that stays moderate."""
        return int(self.pick(*options))

    def shape(self, fewest: int = 0, most: int = 4, least: int = 0) -> Shape:
        """Of `fewest` to `most` dimensions, each of at least `least` elements, and at most one of them long."""
        sizes = [self.size(least) for _ in range(self.between(fewest, most))]
        if sizes:
            sizes[self.source.randrange(len(sizes))] = self.long(least)
        return tuple(sizes)

    def array(self, shape: Sequence[int], dtype: DType, low: float, high: float, tame: bool) -> np.ndarray:
        values = np.array(self.numbers.uniform(low, high, shape))
        odd = self.numbers.random(shape) < self.pick(0.3, 0.03) * (self.values in ("special", "far") and not tame)
        if dtype is dtypes.bool:
            return np.array(values > (low + high) / 2)
        if not dtype.is_floating_point:
            least, greatest = map(int, dtype.limits)
            extremes = self.numbers.choice([least, least + 1, greatest, greatest - 1, 0, 1, max(least, -1)], shape)
            return np.where(odd, extremes, np.rint(3 * values).clip(least).astype(np.int64)).astype(dtype.numpy)
        if self.values != "smooth":
            halves = (np.rint(2 * values) / 2).clip(low, high)
            values = np.where(self.numbers.random(shape) < (1 if self.values == "ties" else 0.3), halves, values)
        values = np.where(odd, self.numbers.choice(_SPECIAL + _FAR * (self.values == "far"), shape), values)
        with np.errstate(over="ignore"):
            return dtypes.convert(values, dtype)

    def laid_out(self, array: np.ndarray, repeats: bool = False) -> Tensor:
        """A tensor of these values: row-major, transposed, every other element, at an offset, or expanded."""
        way, rank = self.pick("plain", "plain", "transposed", "stepped", "offset", "expanded"), array.ndim
        if way == "plain" or not array.size:
            return execute.from_host(array, CPU)
        order = list(range(rank))[:: -1 if way == "transposed" else 1]
        step, start = 2 if way == "stepped" else 1, int(way in ("stepped", "offset"))
        whole = np.full([array.shape[dim] * step + start for dim in order] or [3], 77).astype(array.dtype)
        part = whole[(slice(start, None, step),) * rank].transpose(order) if rank else whole[1, ...]
        part[...] = array
        strides = [stride // array.itemsize for stride in part.strides]
        if way == "expanded" and rank and repeats:
            strides[self.source.randrange(rank)] = 0
        base, offset = execute.from_host(whole, CPU), (part.ctypes.data - whole.ctypes.data) // array.itemsize
        return new_tensor(base.storage, layout_of(array.shape, base.dtype, CPU, tuple(strides)), offset)

    def tensor(
        self, *shape: int, low: float = -3, high: float = 3, dtype: DType | None = None, constant: bool = False
    ) -> Tensor:
        """A constant has no gradient and no special values."""
        dtype = dtype or self.dtype
        x = self.laid_out(self.array(shape, dtype, low, high, constant), self.values != "smooth")
        return x.requires_grad_(self.values == "smooth" and dtype in (dtypes.float32, dtypes.float64) and not constant)

    def x(self, fewest: int = 0, most: int = 4, least: int = 0, **options: Any) -> Tensor:
        return self.tensor(*self.shape(fewest, most, least), **options)

    def like(self, x: Tensor, **options: Any) -> Tensor:
        return self.tensor(*x.shape, **options)

    def beside(self, x: Tensor, **options: Any) -> Tensor:
        """A tensor that broadcasts to `x`."""
        kept = x.shape[self.pick(0, 0, self.between(0, x.ndim)) :]
        return self.tensor(*[self.pick(n, n, 1) for n in kept], **options)

    def mask(self, x: Tensor) -> Tensor:
        return self.beside(x, dtype=dtypes.bool)

    def index(self, size: int, *shape: int, low: int = 0) -> Tensor:
        """Positions below `size`, which may repeat."""
        return self.laid_out(np.array(self.numbers.integers(low, size, shape)))

    def dim(self, x: Tensor, extra: int = 0) -> int:
        rank = max(x.ndim + extra, 1)
        return self.between(0, rank - 1) - rank * self.flag()

    def dims(self, x: Tensor) -> tuple[int, ...]:
        return tuple(sorted({self.dim(x) % max(x.ndim, 1) for _ in range(self.between(1, 3))}))

    def order(self, count: int) -> list[int]:
        return self.numbers.permutation(count).tolist()

    def number(self) -> Any:
        """A Python number that does not promote the dtype."""
        if self.dtype is dtypes.bool:
            return self.flag()
        return self.pick(2, 1, 3, 0.5, -1.5, 0.0) if self.dtype.is_floating_point else self.pick(2, 1, 3, 7)

    def options(self) -> dict[str, Any]:
        """The keywords of a function that makes a tensor."""
        return {"dtype": self.dtype, "device": HERE}
