"""The release of PyTorch whose behaviour is followed, which libraries test to choose their code."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from typing import Any

__all__ = ["__version__", "cuda", "debug", "git_version", "hip", "rocm", "xpu"]


def _numbers(version: Any) -> tuple[int, ...]:
    text = ".".join(map(str, version)) if isinstance(version, tuple) else str(version)
    numbers = [int(part) for part in re.findall(r"\d+", text.partition("+")[0])]
    return (*numbers, 0, 0, 0)[:3]


def _comparing(compare: Callable[[Any, Any], bool]) -> Callable[[str, Any], bool]:
    return lambda self, other: compare(_numbers(self), _numbers(other))


class Version(str):
    """It is ordered by its numbers, so that "2.13.0" comes after "2.8" and after (2, 8)."""

    __lt__, __le__, __gt__, __ge__ = map(_comparing, (operator.lt, operator.le, operator.gt, operator.ge))


__version__ = Version("2.13.0")
cuda = hip = rocm = xpu = None  # the toolkits that PyTorch's own extensions would be built with
debug, git_version = False, "autodiff"
