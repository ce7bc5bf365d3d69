"""Checks that devices, and compiled and eager code, agree. Only the strategies need Hypothesis."""

import importlib
from typing import Any

from autodiff.testing.closeness import assert_close
from autodiff.testing.parity import assert_parity
from autodiff.testing.programs import check_program, random_program
from autodiff.testing.samples import make_tensor
from dispatch.errors import MissingAttributeError

__all__ = ["assert_close", "assert_parity", "check_program", "make_tensor", "random_program"]


def __getattr__(name: str) -> Any:
    if name in ("devices", "dtypes", "shapes", "tensors"):
        return getattr(importlib.import_module("autodiff.testing.strategies"), name)
    raise MissingAttributeError(f"module {__name__!r} has no attribute {name!r}")
