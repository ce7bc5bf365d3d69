"""Compares two arrays, and describes their worst element."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from autodiff.base import trees
from autodiff.tensor_class import Tensor
from autodiff.testing.samples import on_host
from dispatch import dtypes
from dispatch.errors import ArgumentError

_TOLERANCES = {"float16": (1e-3, 1e-5), "bfloat16": (1.6e-2, 1e-5), "float32": (1.3e-6, 1e-5), "float64": (1e-7, 1e-7)}
_TOLERANCES |= {"complex64": _TOLERANCES["float32"], "complex128": _TOLERANCES["float64"]}


class Difference(NamedTuple):
    """`share` is the worst error over its allowance, and `problem` describes it if that is more than 1."""

    share: float
    problem: str | None = None


def is_float(array: np.ndarray) -> bool:
    return array.dtype.kind not in "biu"


def epsilon(dtype: np.dtype[Any]) -> float:
    return float(ml_dtypes.finfo(dtype).eps)


def magnitude(array: np.ndarray) -> np.ndarray:
    """Absolute values in float64, with 0 for those that are not finite."""
    array = np.abs(array) if array.dtype.kind == "c" else array
    return np.abs(np.nan_to_num(array.astype(np.float64), nan=0, posinf=0, neginf=0))


@np.errstate(all="ignore")
def difference(actual: np.ndarray, expected: np.ndarray, allowed: Any = 0, equal_nan: bool = True) -> Difference:
    """How far each element is from the one expected. An infinite allowance accepts anything."""
    if actual.shape != expected.shape:
        return Difference(np.inf, f"the shape is {list(actual.shape)}, not {list(expected.shape)}")
    if is_float(actual) or is_float(expected):
        wide = complex if "c" in (actual.dtype.kind, expected.dtype.kind) else float
        actual, expected = actual.astype(wide), expected.astype(wide)
        same, error = (actual == expected) | (equal_nan & np.isnan(actual) & np.isnan(expected)), abs(actual - expected)
    else:  # the larger less the smaller is exact in uint64, where float64 would lose an integer's last bits
        high, low = (np.asarray(pick(actual, expected)).astype(np.uint64) for pick in (np.maximum, np.minimum))
        same, error = actual == expected, np.subtract(high, low).astype(np.float64)
    shares = np.where(same | np.isinf(allowed), 0, np.nan_to_num(error / allowed, nan=np.inf, posinf=np.inf))
    if (worst := float(shares.max(initial=0))) <= 1:
        return Difference(worst)
    at = np.unravel_index(shares.argmax(), shares.shape)
    return Difference(
        worst,
        f"{(shares > 1).sum()} of {shares.size} elements differ. The worst, at {[int(n) for n in at]}, is "
        f"{actual[at].item()!r} and should be {expected[at].item()!r} "
        f"within {np.broadcast_to(allowed, shares.shape)[at]:.3g}",
    )


def _array(value: Any) -> np.ndarray:
    if not isinstance(value, Tensor):
        return np.asarray(value)
    return value.numpy(force=True) if value.is_complex() else on_host(value)


def assert_close(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_device: bool = True,
    check_dtype: bool = True,
    msg: str | Callable[[str], str] | None = None,
) -> None:
    """Require `|actual - expected| <= atol + rtol * |expected|` of tensors, arrays, numbers or containers of them."""
    if (rtol is None) != (atol is None):
        raise ArgumentError("assert_close: give both rtol and atol, or neither")

    def problem_of(x: Any, y: Any) -> str | None:
        if x is None or y is None:
            return None if x is y else f"got {x!r}, not {y!r}"
        if check_device and isinstance(x, Tensor) and isinstance(y, Tensor) and x.device is not y.device:
            return f"the device is {x.device}, not {y.device}; pass check_device=False to compare across devices"
        a, b = (_array(z) for z in (x, y))
        kinds = [dtypes.as_dtype(z.dtype).name for z in (a, b)]
        if check_dtype and hasattr(x, "dtype") and hasattr(y, "dtype") and a.dtype != b.dtype:
            return f"the dtype is {kinds[0]}, not {kinds[1]}"
        relative, absolute = max(_TOLERANCES.get(k, (0, 0)) for k in kinds) if rtol is None else (rtol, atol or 0)
        return difference(a, b, absolute + relative * magnitude(b), equal_nan).problem

    others = trees.matching(actual, expected)
    pairs = list(zip(trees.leaves(actual), others or ()))
    problems = ["the two are not nested alike"] if others is None else [problem_of(*pair) for pair in pairs]
    for position, problem in enumerate(problems):
        if problem:
            text = f"Not close{f' in item {position}' if len(pairs) > 1 else ''}: {problem}"
            raise AssertionError(msg(text) if callable(msg) else msg or text)
