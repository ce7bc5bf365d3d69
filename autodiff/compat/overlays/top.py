"""Where `torch` itself differs from `autodiff`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import autodiff
from autodiff.compat.overlays.inert import always, never, nothing
from autodiff.compat.overlays.version import __version__
from autodiff.compat.unsupported import placeholder
from dispatch.errors import UnsupportedError

__all__ = [
    "__version__",
    "_check",
    "_check_index",
    "_check_type",
    "_check_value",
    "_is_all_true",
    "compile",
    "get_autocast_dtype",
    "get_num_interop_threads",
    "is_autocast_cpu_enabled",
    "is_autocast_enabled",
    "load",
    "ops",
    "save",
    "set_num_interop_threads",
    "typename",
]  # fmt: skip

# `autocast` changes no dtype, and operations run one after another.
is_autocast_enabled = is_autocast_cpu_enabled = never
get_autocast_dtype = always(autodiff.float32)
get_num_interop_threads, set_num_interop_threads = always(1), nothing


def _checker(error: type[Exception]) -> Callable[..., None]:
    def check(cond: bool, message: Callable[[], str] | None = None) -> None:
        if not cond:
            raise error(message() if message else "a condition that must hold does not")

    return check


_check, _check_index, _check_type, _check_value = map(_checker, (RuntimeError, IndexError, TypeError, ValueError))
_is_all_true = autodiff.all


def typename(obj: Any) -> str:
    named = obj if hasattr(obj, "__qualname__") else type(obj)
    full_name = f"{named.__module__}.{named.__qualname__}".removeprefix("builtins.")
    return str(obj.type()) if isinstance(obj, autodiff.Tensor) else full_name


def save(obj: Any, f: Any, *args: Any, **options: Any) -> None:
    """Write a file that PyTorch opens too, pickling whatever is not plain data."""
    autodiff.save(obj, f, *args, **{"format": "torch", "allow_pickle": True, **options})


def load(f: Any, map_location: Any = None, *args: Any, weights_only: bool | None = None, **options: Any) -> Any:
    """As in PyTorch, `weights_only=False` lets the file run code."""
    options.setdefault("allow_pickle", weights_only is False)
    return autodiff.load(f, map_location, *args, weights_only=weights_only, **options)


def compile(model: Any = None, **options: Any) -> Any:
    """`autodiff.compile`, which leaves NumPy arguments as they are."""
    if model is None:
        return functools.partial(compile, **options)
    compiled = autodiff.compile(model, **{"numpy_arguments": "arrays", **options})
    if compiled is not model and isinstance(model, autodiff.nn.Module):
        type.__setattr__(type(compiled), "_orig_mod", property(lambda _: model))  # on the class made for this model
    return compiled


class _ExtensionError(UnsupportedError, OSError):
    """Libraries catch `OSError` to go on without their compiled operators."""


class _Operators:
    def load_library(self, path: str) -> NoReturn:
        raise _ExtensionError(
            f"torch.ops.load_library is not supported by autodiff: {path} needs PyTorch's C++ library"
        )

    def __getattr__(self, namespace: str) -> Any:
        return getattr(placeholder("torch.ops"), namespace)


ops = _Operators()
