"""A row's expected answers, and how far from them a device may be."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from autodiff.base import trees
from autodiff.testing.closeness import Difference, difference, epsilon, is_float, magnitude
from autodiff.testing.samples import on_host
from autodiff.testing.table.rows import Accuracy, Example

_STEP = 2.0**-30
_BLOCK = 256
_PLACES = 8  # OpenCL allows most of its functions 4 or 5 last places, and a composite has several


def operands(example: Example) -> list[np.ndarray]:
    return [x.astype(np.float64) if is_float(x) else x for x in map(on_host, example.tensors)]


def evaluated(example: Example, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    args, keywords = example.given(arrays, None)
    keywords.pop("device", None)
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # NumPy's, about empty slices
        answers = trees.leaves(example.row.reference(*[example.seed] * example.row.random, *args, **keywords))
    return [x.astype(np.int64) if x.dtype == np.uint64 else x for x in map(np.asarray, answers)]  # a sum of uint8


class Expected:
    """The reference's answers for an example."""

    def __init__(self, example: Example) -> None:
        self._example, self._operands = example, operands(example)
        self.answers = evaluated(example, self._operands)

    @np.errstate(all="ignore")
    def compare(self, actual: Sequence[np.ndarray]) -> Difference:
        """Check the number of results, and each one's dtype, shape and values."""
        if len(actual) != len(self.answers):
            return Difference(np.inf, f"it gives {len(actual)} results, not {len(self.answers)}")
        found = [self._compare(n, x) for n, x in enumerate(actual)]
        return max(found, key=lambda one: one.share, default=Difference(0))

    def _compare(self, n: int, actual: np.ndarray) -> Difference:
        exact, accuracy = self.answers[n], self._example.row.accuracy
        expected = exact.astype(self._example.result.numpy) if is_float(exact) else exact
        if actual.dtype != expected.dtype:
            return Difference(np.inf, f"the dtype is {actual.dtype}, not {expected.dtype}")
        found = difference(actual, expected)
        if not is_float(exact) or actual.shape != exact.shape or accuracy is Accuracy.EQUAL:
            return found
        if accuracy is not Accuracy.BITS:
            return difference(actual, expected, self._allowance(n)) if found.problem else found
        signs = [np.where(x == 0, np.copysign(1, x.astype(np.float64)), 0) for x in (actual, expected)]
        return (
            found if found.problem or (signs[0] == signs[1]).all() else Difference(np.inf, "a zero has the wrong sign")
        )

    def _allowance(self, n: int) -> Any:
        row, dtype, size = self._example.row, self._example.result, magnitude(self.answers[n])
        error = size
        if row.accuracy is Accuracy.CLOSE:
            error = _PLACES * (size + self._sensitivity(n))
        elif row.accuracy is Accuracy.SUMMED:
            terms = 1 + size + self._sensitivity(n).max(initial=0)
            # Within a block the additions may run in order, and then equal terms all round the same way.
            error = (4 + min(length := self._length(n), _BLOCK) / 4 + math.sqrt(length) / 2) * terms
        # A 16-bit result is rounded once more, and a denormal one may be flushed to zero.
        narrowing = epsilon(dtype.numpy) * (size + self._last_operand() * row.biased) + float(
            ml_dtypes.finfo(dtype.numpy).smallest_subnormal
        )
        flushing = float(np.finfo(dtype.computed.numpy).tiny)
        return row.places * epsilon(dtype.computed.numpy) * error + narrowing * (dtype.itemsize == 2) + flushing

    def _last_operand(self) -> float:
        return magnitude(self._operands[-1]).max(initial=0) if self._operands else 0

    def _length(self, n: int) -> float:
        """A bound on the terms summed into one result: the longest dimension, or operand elements per result."""
        sizes = [size for x in self._operands for size in (*x.shape, x.size / max(self.answers[n].size, 1))]
        return max(sizes, default=1)

    def _sensitivity(self, n: int) -> Any:
        """How much a result moves for each relative change of an operand, with random signs so that none cancel."""
        total, signs = np.zeros(self.answers[n].shape), np.random.default_rng(0)
        for position, x in enumerate(self._operands):
            if is_float(x):
                moved = [*self._operands]
                moved[position] = np.asarray(x * (1 + _STEP * signs.choice([-1, 1], x.shape)))
                total = total + magnitude(evaluated(self._example, moved)[n] - self.answers[n]) / _STEP
        return total
