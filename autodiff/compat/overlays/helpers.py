"""Small helpers from all over PyTorch, many of them private or deprecated, which programs use all the same."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import autodiff
from autodiff import nn
from autodiff.compat.overlays.inert import always, nothing
from autodiff.compat.overlays.version import Version, __version__
from autodiff.compat.unsupported import refuse
from autodiff.nn import functional as F
from autodiff.nn.hooks import Hook, HookHandle
from autodiff.tensor_class import Tensor


def _only_disabled(name: str) -> Callable[..., Any]:
    """Programs wrap their loop in a profiler that a flag switches on."""

    def profiler(enabled: bool = True, **options: Any) -> Any:
        return refuse(name, "leave it disabled") if enabled else contextlib.nullcontext()

    return profiler


@contextlib.contextmanager
def fork_rng(devices: Any = None, enabled: bool = True, **for_messages: Any) -> Iterator[None]:
    state = autodiff.get_rng_state()  # of the one generator that serves every device
    try:
        yield
    finally:
        if enabled:
            autodiff.set_rng_state(state)


def _hook_all(
    kind: str, hook: Callable[..., Any], *, with_kwargs: bool = False, always_call: bool = False
) -> HookHandle:
    nn.Module._hooked = True
    return HookHandle(nn.Module._global_hooks.setdefault(kind, {}), Hook(hook, with_kwargs, always_call))


def _cpu_autocast(enabled: bool = True, dtype: Any = autodiff.bfloat16, cache_enabled: bool = True) -> Any:
    return autodiff.autocast("cpu", dtype, enabled, cache_enabled)


def _unflatten(flat: Tensor, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(part.view_as(x) for part, x in zip(flat.split([x.numel() for x in tensors]), tensors))


def _distributed() -> dict[str, Any]:
    operations = importlib.import_module("autodiff.distributed").ReduceOp
    operations.RedOpType = operations  # the type of its members, in annotations
    return {"is_torchelastic_launched": lambda: "TORCHELASTIC_RUN_ID" in os.environ}


def _parse_to(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """The arguments of `to`, in any of its forms, as a device, a dtype, `non_blocking` and a memory format."""
    if args and isinstance(args[0], Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    elif args and isinstance(args[0], autodiff.dtype):
        args = (None, *args)
    given = dict(zip(("device", "dtype", "non_blocking"), args), **kwargs)
    device = None if given.get("device") is None else autodiff.device(given["device"])
    return device, given.get("dtype"), given.get("non_blocking", False), given.get("memory_format")


def _of(module: str, *names: str) -> Callable[[], dict[str, Any]]:
    return lambda: {name: getattr(functools.reduce(getattr, module.split("."), autodiff), name) for name in names}


_POOLS = [f"{kind}max_pool{n}d" for kind in ("", "adaptive_") for n in (1, 2, 3)]
# Libraries fill tables with these placements on import. The distributed tensors that they describe cannot be made.
_PLACEMENTS = {name: type(name, (), {"__init__": nothing}) for name in ("Partial", "Replicate", "Shard")}
_REDUCTIONS = ("none", "mean", "sum")

# Each is a function, so that nothing is imported for a module that the program leaves alone.
HELPERS: dict[str, Callable[[], dict[str, Any]]] = {
    "torch": lambda: importlib.import_module("autodiff.compat.overlays.synonyms").NAMES,
    "torch.__config__": always({"show": always(f"autodiff {autodiff.__version__}, as PyTorch {__version__}\n")}),
    "torch._C": always({"TensorBase": Tensor, "_TensorBase": Tensor}),
    "torch._C._nn": always({"_parse_to": _parse_to}),
    "torch._utils": always(
        {
            "_flatten_dense_tensors": lambda tensors: autodiff.cat([x.reshape(-1) for x in tensors]),
            "_unflatten_dense_tensors": _unflatten,
        }
    ),
    "torch.amp": always({"is_autocast_available": always(True)}),
    "torch.autograd.profiler": always(
        {name: _only_disabled(f"torch.autograd.profiler.{name}") for name in ("profile", "emit_nvtx")}
    ),
    "torch.cpu": always({"is_available": always(True), "device_count": always(1), "synchronize": nothing}),
    "torch.cpu.amp": lambda: {"autocast": _cpu_autocast},
    "torch.distributed": _distributed,
    "torch.distributed.tensor": always(_PLACEMENTS),
    "torch.distributed.tensor.placement_types": always(_PLACEMENTS),
    "torch.nn": lambda: {"NLLLoss2d": nn.NLLLoss},
    "torch.nn._reduction": always({"get_enum": _REDUCTIONS.index}),
    "torch.nn.functional": lambda: {
        f"{name}_with_indices": functools.partial(getattr(F, name), return_indices=True) for name in _POOLS
    },
    "torch.nn.init": always({"_no_grad_trunc_normal_": nn.init.trunc_normal_}),
    "torch.nn.modules.module": always(
        {
            "_addindent": lambda text, count: text.replace("\n", "\n" + " " * count),
            "register_module_forward_pre_hook": functools.partial(_hook_all, "_forward_pre_hooks"),
            "register_module_forward_hook": functools.partial(_hook_all, "_forward_hooks"),
            "register_module_full_backward_pre_hook": functools.partial(_hook_all, "_backward_pre_hooks"),
            "register_module_full_backward_hook": functools.partial(_hook_all, "_backward_hooks"),
        }
    ),
    "torch.nn.utils": lambda: {"clip_grad_norm": nn.utils.clip_grad_norm_},
    "torch.nn.utils.stateless": _of("func", "functional_call"),
    "torch.overrides": always({"is_tensor_like": lambda value: hasattr(type(value), "__torch_function__")}),
    "torch.random": always({"fork_rng": fork_rng}),
    "torch.torch_version": always({"TorchVersion": Version, "__version__": __version__}),
    "torch.utils.data._utils.collate": _of("utils.data", "default_collate", "default_convert"),
    "torch.utils.dlpack": lambda: {"from_dlpack": autodiff.from_dlpack, "to_dlpack": autodiff.to_dlpack},
    "torch.utils.hooks": always({"RemovableHandle": HookHandle}),
}
