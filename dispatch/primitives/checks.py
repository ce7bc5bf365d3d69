"""Primitives that check values, and the codes by which a kernel reports a fault in its device's fault word."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from dispatch import dtypes
from dispatch.errors import ArgumentError, DivisionByZeroError, IndexingError
from dispatch.primitives.base import Primitive, Result

SITE_BITS = 12
"""A code's low bits say what failed: one of `FAULTS`, counted from 1, or an access in a user's kernel."""

_ACCESS_SITES = range(16, 1 << SITE_BITS)
_IMPROBABLE = "an input or target of binary_cross_entropy was not between 0 and 1"
_INVALID = "a distribution or another operation was given invalid values, such as NaN or a negative probability"
_accesses: dict[int, tuple[str, Callable[[int], Exception]]] = {}


def _raise_if_outside(index: Any, low: int, high: int) -> Any:
    if index.size:
        least, greatest = index.item(index.argmin()), index.item(index.argmax())  # a fifth of the cost of `min`
        if least < low or greatest >= high:
            worst = least if least < low else greatest
            raise IndexingError(f"index {worst} is out of range for size {high}; check the labels or indices")
    return np.empty(0, bool)


def _raise_if_zero(a: Any) -> Any:
    if not a.all():
        raise DivisionByZeroError("integer division by zero; mask the zeros, or divide floats")
    return np.empty(0, bool)


def _raise_if_improbable(fits: Any) -> Any:
    if not fits.all():
        raise ArgumentError(f"{_IMPROBABLE}; for logits use binary_cross_entropy_with_logits")
    return np.empty(0, bool)


def _raise_if_invalid(holds: Any) -> Any:
    if not holds.all():
        raise ArgumentError(_INVALID)
    return np.empty(0, bool)


# Checks give an empty tensor. The CPU raises at once; a kernel sets a fault that the next read raises.
check_range = Primitive("check_range", "a", "low high", lambda *_: Result((0,), dtypes.bool), _raise_if_outside)
check_divisor = Primitive("check_divisor", "a", "", lambda _: Result((0,), dtypes.bool), _raise_if_zero)
check_probable = Primitive("check_probable", "a", "", lambda _: Result((0,), dtypes.bool), _raise_if_improbable)
check_argument = Primitive("check_argument", "a", "", lambda _: Result((0,), dtypes.bool), None)
check_argument.numpy = _raise_if_invalid  # set late to keep it out of `TABLE`, since only a captured graph holds it

FAULTS: dict[Primitive, tuple[type[Exception], str]] = {
    check_range: (IndexingError, "an index or label was out of range"),
    check_divisor: (DivisionByZeroError, "an integer was divided by zero"),
    check_probable: (ArgumentError, _IMPROBABLE),
    check_argument: (ArgumentError, _INVALID),
}
for _check in FAULTS:
    _check.raises = True


def fault_code(check: Primitive) -> int:
    return list(FAULTS).index(check) + 1


def access_site(access: str, explain: Callable[[int], Exception]) -> int:
    """The fault code's low bits for an access. They appear in a kernel's source, so they are a hash, not a counter."""
    first, count = zlib.crc32(access.encode()), len(_ACCESS_SITES)
    sites = (_ACCESS_SITES[(first + n) % count] for n in range(count))
    site = next((x for x in sites if x not in _accesses or _accesses[x][0] == access), _ACCESS_SITES[first % count])
    _accesses[site] = access, explain
    return site


def reported_fault(code: int, where: str) -> Exception:
    if code > len(FAULTS):
        return _accesses[code % (1 << SITE_BITS)][1](code)
    error, cause = list(FAULTS.values())[code - 1]
    return error(
        f"{cause} {where}. Do not trust results since then: compiled steps were skipped, and changed no parameter, "
        "but eager ones may have. To find the line, run on the CPU (with AUTODIFF_COMPILE=off, if you compile)"
    )
