"""Where `torch` itself differs from `autodiff`."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Callable
from typing import Any, NoReturn

import autodiff
from autodiff.compat.overlays.inert import always, never, nothing
from autodiff.compat.overlays.version import __version__
from autodiff.compat.storages import TypedStorage, UntypedStorage
from autodiff.compat.unsupported import placeholder
from dispatch.errors import UnsupportedError

__all__ = [
    "TypedStorage",
    "UntypedStorage",
    "__version__",
    "_check",
    "_check_index",
    "_check_type",
    "_check_value",
    "_is_all_true",
    "compile",
    "finfo",
    "get_autocast_cpu_dtype",
    "get_autocast_gpu_dtype",
    "get_device_module",
    "get_num_interop_threads",
    "is_autocast_cpu_enabled",
    "layout",
    "load",
    "memory_format",
    "ops",
    "save",
    "set_default_tensor_type",
    "set_flush_denormal",
    "set_num_interop_threads",
    "typename",
]  # fmt: skip

is_autocast_cpu_enabled = functools.partial(autodiff.is_autocast_enabled, "cpu")
get_autocast_cpu_dtype = functools.partial(autodiff.get_autocast_dtype, "cpu")
get_autocast_gpu_dtype = functools.partial(autodiff.get_autocast_dtype, "cuda")
get_num_interop_threads, set_num_interop_threads = always(1), nothing  # operations run one after another
set_flush_denormal = never  # which is PyTorch's answer where the processor cannot
layout, memory_format = type(autodiff.strided), type(autodiff.contiguous_format)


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


class finfo(autodiff.finfo):
    """Libraries also ask about the 8-bit floats, on import."""

    def __init__(self, type: Any = None) -> None:
        if not repr(type).startswith("torch.float8"):
            super().__init__(type)
            return
        self.dtype, self.bits = type.__name__, 8
        facts = importlib.import_module("ml_dtypes").finfo(self.dtype)
        for name in ("eps", "min", "max", "tiny", "smallest_normal", "resolution"):
            setattr(self, name, float(getattr(facts, name)))


def set_default_tensor_type(t: Any) -> None:
    sample = autodiff.empty(0).type(t)
    autodiff.set_default_dtype(sample.dtype)
    autodiff.set_default_device(sample.device)


def get_device_module(device: Any = None) -> Any:
    is_cpu = device is not None and str(device).startswith("cpu")
    return importlib.import_module("torch.cpu" if is_cpu else "torch.cuda")


def save(obj: Any, f: Any, *args: Any, **options: Any) -> None:
    """Write a file that PyTorch opens too, pickling whatever is not plain data."""
    autodiff.save(obj, f, *args, **{"format": "torch", "allow_pickle": True, **options})


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "y", "yes", "true")


def load(f: Any, map_location: Any = None, *args: Any, weights_only: bool | None = None, **options: Any) -> Any:
    """As in PyTorch, `weights_only=False` lets the file run code, and so does `TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD`."""
    if _is_set("TORCH_FORCE_WEIGHTS_ONLY_LOAD"):
        weights_only = True
    elif weights_only is None and _is_set("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"):
        weights_only = False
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
