"""Names whose right result here is a constant, or nothing at all.

They steer machinery that this project does not have (TorchScript, FX, Dynamo, ONNX tracing, kernel selection), ask
whether it is running, or only label or speed up a program. None of them changes what PyTorch would compute.
"""

from __future__ import annotations

import contextlib
import typing
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from autodiff import compiler, distributed
from autodiff.compat import subclasses
from autodiff.nn import init
from dispatch.devices import Device
from dispatch.dtypes import DType
from dispatch.layout import Size


def nothing(*args: Any, **kwargs: Any) -> None:
    return None


def never(*args: Any, **kwargs: Any) -> bool:
    return False


def always(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def unchanged(function: Any = None, *args: Any, **kwargs: Any) -> Any:
    """A decorator that does nothing, with or without arguments of its own."""
    return function if callable(function) else unchanged


class block(contextlib.ContextDecorator):
    """A `with` block, or a decorator, that does nothing."""

    __init__ = nothing

    def __enter__(self) -> block:
        return self

    __exit__ = nothing


class _DispatchKeySet:
    """A stub. Dispatch keys matter only to compiled operators, which cannot be loaded."""

    __init__ = nothing

    def __or__(self, other: object) -> _DispatchKeySet:
        return self


def _each(value: Any, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), value)


_ABSENT_DEVICE = {**_each(never, "is_available is_built is_initialized"), "device_count": always(0)}
_ABSENT_DEVICE |= _each(nothing, "empty_cache manual_seed manual_seed_all")
_TRACING_HINTS = {
    **_each(unchanged, "allow_in_graph assume_constant_result"),
    **_each(nothing, "reset graph_break mark_dynamic maybe_mark_dynamic mark_static mark_static_address"),
    **_each(never, "is_dynamo_compiling is_exporting"),
    "cudagraph_mark_step_begin": nothing,
    "disable": lambda fn=None, recursive=True, **options: compiler.disable(fn, **options),  # affects only speed
}

INERT: dict[str, dict[str, Any]] = {
    "torch._C": {
        **_each(nothing, "_log_api_usage_once _get_tracing_state _jit_set_profiling_mode _jit_set_profiling_executor"),
        **_each(subclasses.DisableTorchFunction, "DisableTorchFunction DisableTorchFunctionSubclass"),
        "DispatchKeySet": _DispatchKeySet,
        "_cuda_clearCublasWorkspaces": nothing,
    },
    "torch._dynamo": {**_TRACING_HINTS, "is_compiling": compiler.is_compiling},
    "torch._dynamo.utils": {"is_compile_supported": always(True)},
    "torch.autograd.profiler": {"record_function": block},
    "torch.backends.cpu": {"get_cpu_capability": always("DEFAULT")},
    "torch.backends.cuda": {"sdp_kernel": block, "enable_cudnn_sdp": nothing},
    "torch.compiler": _TRACING_HINTS,
    "torch.cuda.nvtx": {**_each(nothing, "range_push range_pop mark"), "range": block},
    "torch.distributed": {  # MPI serves each backend
        **_each(distributed.is_available, "is_gloo_available is_mpi_available is_nccl_available"),
        "Backend": SimpleNamespace(GLOO="gloo", MPI="mpi", NCCL="nccl"),
    },
    "torch.distributed.elastic.multiprocessing.errors": {"record": unchanged},  # a rank prints its own traceback
    "torch.fx": {"wrap": lambda function_or_name: function_or_name},
    "torch.fx._symbolic_trace": _each(never, "is_fx_tracing is_fx_symbolic_tracing"),
    "torch.jit.annotations": {name: getattr(typing, name) for name in ("Any", "Dict", "List", "Optional", "Tuple")},
    "torch.mps": _ABSENT_DEVICE,
    "torch.mtia": _ABSENT_DEVICE,
    "torch.nn.init": {name[:-1]: x for name, x in vars(init).items() if name[-1] == "_" != name[0]},  # old spellings
    "torch.onnx": {"is_in_onnx_export": never, "register_custom_op_symbolic": nothing},
    "torch.onnx.symbolic_helper": {"parse_args": unchanged},
    "torch.overrides": {
        "has_torch_function": subclasses.has_torch_function,
        "has_torch_function_unary": lambda value: subclasses.has_torch_function([value]),
        "has_torch_function_variadic": lambda *values: subclasses.has_torch_function(values),
    },
    "torch.profiler": {"record_function": block, "kineto_available": never},
    "torch.types": {
        **{"Number": int | float | bool, "Device": Device | str | int | None, "_int": int, "_float": float},
        **{"_bool": bool, "_device": Device, "_dtype": DType, "_size": Size | list[int] | tuple[int, ...]},
    },
    "torch.utils._python_dispatch": {"is_traceable_wrapper_subclass": never},
    "torch.xpu": _ABSENT_DEVICE,
}
