"""Checks the flags and numbers that a layer or a function is given, by their annotations.

Python would take the string "False" from a command line as true, and a negative `eps` would only show as NaN. A flag
may still be any number or None, since programs written for PyTorch pass those.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff.functions.decorators import Function
from autodiff.tensor_class import Tensor
from dispatch.errors import ArgumentError, DTypeError

_NUMBERS = (int, float, np.integer, np.floating, np.bool_, np.ndarray, Tensor)
_INTEGERS = (int, np.integer, np.ndarray, Tensor)

# The limits of a layer's settings, by name. Functions, like PyTorch's, take any value for which they are defined.
_LIMITS = {
    **dict.fromkeys(("eps", "layer_norm_eps", "max_norm", "num_layers"), (0, math.inf)),
    **dict.fromkeys(("momentum", "dropout", "label_smoothing"), (0, 1)),
}


def require_flag(name: str, value: Any) -> None:
    if not (value is None or isinstance(value, _NUMBERS)):
        hint = "; a string counts as true, whatever it says" if isinstance(value, str) else ""
        raise DTypeError(f"{name} must be True or False, not {value!r}{hint}")


def require_number(name: str, value: Any) -> None:
    if not isinstance(value, _NUMBERS):
        hint = "; convert it with float()" if isinstance(value, str) else ""
        raise DTypeError(f"{name} must be a number, not {value!r}{hint}")


def _require_integer(name: str, value: Any) -> None:
    if not isinstance(value, _INTEGERS):
        hint = "; convert it with int(), or divide with //" if isinstance(value, float) else ""
        raise DTypeError(f"{name} must be an integer, not {value!r}{hint}")


def _each(require: Callable[[str, Any], None]) -> Callable[[str, Any], None]:
    def require_each(name: str, value: Any) -> None:
        if isinstance(value, tuple | list):
            for item in value:
                require(f"each of {name}", item)
        elif isinstance(value, str) or not hasattr(value, "__iter__"):
            require(name, value)

    return require_each


# For each annotation, its check and the usual type, whose values a function may accept without that check.
_CHECKS: dict[str, tuple[Callable[[str, Any], None], type]] = {
    "bool": (require_flag, bool),
    "Legacy": (require_flag, bool),
    "int": (_require_integer, int),
    "float": (require_number, float),
    "float | Tensor": (require_number, float),
    "Sizes": (_each(_require_integer), int),
    "float | Sequence[float]": (_each(require_number), float),
}


def _require_limits(name: str, label: str, value: Any) -> None:
    if isinstance(value, int | float | np.number) and name != "value":  # a fill value may be NaN
        low, high = _LIMITS.get(name, (-math.inf, math.inf))
        if not low <= value <= high:
            wanted = "a number" if low < 0 else f"at least {low}" if high == math.inf else f"between {low} and {high}"
            raise ArgumentError(f"{label} must be {wanted}, not {value}")


def checks_settings(function: Function) -> Function:
    """Check the arguments annotated as flags, numbers or sizes. Under `composite`, lazy mode does so only once."""
    code, is_layer = function.__code__, function.__name__ == "__init__"
    positions = {name: n for n, name in enumerate(code.co_varnames[: code.co_argcount])}
    checks = [
        (name, positions.get(name, sys.maxsize), *_CHECKS[kind], kind != annotation)
        for name, annotation in function.__annotations__.items()
        if name != "return" and (kind := str(annotation).removesuffix(" | None")) in _CHECKS
    ]

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        for name, position, require, usual, is_optional in checks:
            value = args[position] if position < len(args) else kwargs.get(name, usual)
            if value is usual or (type(value) is usual and not is_layer) or (value is None and is_optional):
                continue
            label = f"{type(args[0]).__name__ if is_layer else function.__name__}: {name}"
            require(label, value)
            if is_layer:
                _require_limits(name, label, value)
        return function(*args, **kwargs)

    return call if checks else function  # type: ignore[return-value]
