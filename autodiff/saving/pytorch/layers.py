"""Whole modules in a pickle: which of PyTorch's names ours stand for, and where their attributes differ."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import autodiff
from autodiff import nn
from autodiff.nn.hooks import Hook
from autodiff.nn.modules.conv import _ConvNd
from autodiff.nn.modules.module import _HOOKS, Module
from dispatch.errors import FileFormatError

Attributes = dict[str, Any]
_MEMBERS = ("_parameters", "_buffers", "_modules")


def _recurrent_weights(layer: Any) -> Attributes:
    names = [name for name, weight in layer._parameters.items() if weight is not None]
    by_suffix: dict[str, list[str]] = {}
    for name in names:
        by_suffix.setdefault(name.partition("_l")[2], []).append(name)
    weights = [layer._parameters[name] for name in names]
    return {"_flat_weights_names": names, "_all_weights": list(by_suffix.values()), "_flat_weights": weights}


def _activation_code(layer: Any) -> Attributes:
    """PyTorch chooses a fused path by this attribute, and 0 turns that path off."""
    return {"activation_relu_or_gelu": 0}


# What PyTorch's layer keeps and ours does not.
_THEIRS: dict[Any, Callable[[Any], Attributes]] = {
    _ConvNd: lambda m: {"transposed": m.transposed, "_reversed_padding_repeated_twice": m._edges()},
    nn.RNNBase: _recurrent_weights,
    nn.MultiheadAttention: lambda m: {"_qkv_same_embed_dim": m.kdim == m.vdim == m.embed_dim},
    nn.TransformerEncoderLayer: _activation_code,
    nn.PairwiseDistance: lambda m: {"norm": m.p},
    nn.ParameterList: lambda m: {"_size": len(m)},
    nn.ParameterDict: lambda m: {"_keys": dict.fromkeys(m)},
    nn.ReLU6: lambda m: {"min_val": 0.0, "max_val": 6.0},
    (nn.ZeroPad1d, nn.ZeroPad2d, nn.ZeroPad3d): lambda m: {"value": 0.0},
}

# What our layer keeps and PyTorch's does not.
_OURS: dict[Any, Callable[[Any], Attributes]] = {
    nn.AvgPool1d: lambda m: {"divisor_override": None},
    nn.RNNCell: lambda m: {"mode": f"RNN_{m.nonlinearity.upper()}", "proj_size": 0},
    nn.GRUCell: lambda m: {"mode": "GRU", "proj_size": 0},
    nn.LSTMCell: lambda m: {"mode": "LSTM", "proj_size": 0},
    nn.PairwiseDistance: lambda m: {"p": m.norm},
}


def _derived(table: dict[Any, Callable[[Any], Attributes]], module: Module) -> Attributes:
    return next((derive(module) for kinds, derive in table.items() if isinstance(module, kinds)), {})


def pytorch_name(value: Any) -> str:
    """PyTorch's name for one of our public layers or functions, or else an empty string."""
    name = getattr(value, "__name__", "")
    if value is autodiff.Tensor:
        return "torch.Tensor"
    if isinstance(value, type):
        return f"torch.nn.{name}" if issubclass(value, Module) and vars(nn).get(name) is value else ""
    homes = {"torch.nn.functional": nn.functional, "torch": autodiff}
    return next((f"{theirs}.{name}" for theirs, ours in homes.items() if vars(ours).get(name) is value), "")


def stand_in(module: str, name: str) -> Any:
    """Our layer or function for one of PyTorch's names, or None."""
    if module == "torch.nn" or module.startswith("torch.nn.modules."):
        found = vars(nn).get(name.removeprefix("NonDynamicallyQuantizable"))
        return found if isinstance(found, type) and issubclass(found, Module) else None
    home = {"torch.nn.functional": nn.functional, "torch._C._nn": nn.functional, "torch": autodiff}.get(module)
    found = vars(home).get(name) if home else None
    return found if callable(found) and not inspect.isclass(found) else None


def reduced(module: Module, protocol: int) -> Any:
    """What pickle would store for a module, with the attributes that PyTorch's class expects."""
    parts = module.__reduce_ex__(protocol)
    state = parts[2] if len(parts) > 2 else None
    if not (isinstance(state, dict) and all(kind in state for kind in _MEMBERS)):
        return parts
    repeated = {name for kind in _MEMBERS for name in state[kind]}  # see `Members`
    own = {name: value for name, value in state.items() if name not in repeated}
    own |= {kind: dict(state[kind]) for kind in _MEMBERS}
    return *parts[:2], own | _hook_options(module) | _derived(_THEIRS, module), *parts[3:]


def _hook_options(module: Module) -> Attributes:
    """PyTorch keeps bare functions as hooks, which is how the pickler writes ours, and their options in other dicts."""
    before, after = module._forward_pre_hooks.items(), module._forward_hooks.items()
    return {
        "_forward_pre_hooks_with_kwargs": {key: True for key, hook in before if hook.with_kwargs},
        "_forward_hooks_with_kwargs": {key: True for key, hook in after if hook.with_kwargs},
        "_forward_hooks_always_called": {key: True for key, hook in after if hook.always_call},
    }


def adapt(module: Module) -> None:
    """Finish a module that was unpickled with PyTorch's attributes."""
    attributes = vars(module)
    Module.__setstate__(module, dict(attributes))  # which a subclass's own `__setstate__` may have left out
    for name, value in _derived(_OURS, module).items():
        attributes.setdefault(name, value)
    _adapt_hooks(module)
    if obstacle := _obstacle(module):
        raise FileFormatError(f"its {type(module).__name__} {obstacle}; in PyTorch, save the state_dict() instead")


def _adapt_hooks(module: Module) -> None:
    attributes = vars(module)
    for kind in _HOOKS:
        with_kwargs, always = (attributes.pop(f"{kind}_{option}", ()) for option in ("with_kwargs", "always_called"))
        for key, hook in attributes[kind].items():
            if not isinstance(hook, Hook):
                may_replace = kind == "_state_dict_hooks" and not getattr(hook, "_from_public_api", False)
                attributes[kind][key] = Hook(hook, key in with_kwargs, key in always, may_replace=may_replace)
            module._hooked |= "state_dict" not in kind


def _obstacle(module: Module) -> str | None:
    attributes = vars(module)
    if attributes.get("_is_full_backward_hook") is False and module._backward_hooks:
        return "has a hook from register_backward_hook, which is not supported"
    is_container = isinstance(module, nn.ParameterList | nn.ParameterDict)
    count = attributes.get("_size", len(attributes.get("_keys", module._parameters)))
    if is_container and count != len(module._parameters):
        return "holds something other than parameters"
    if pytorch_name(type(module)) and (absent := [name for name in module._shown if not hasattr(module, name)]):
        return f"is from a version of PyTorch without the attribute {absent[0]!r}"
    return None
