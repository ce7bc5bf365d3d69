"""The older form of weight normalisation, whose parameters are `<name>_g` and `<name>_v`."""

from __future__ import annotations

from autodiff.nn.modules.module import Module
from autodiff.nn.parameter import Parameter
from autodiff.nn.utils.parametrizations import slice_norms, with_norms
from autodiff.nn.utils.parametrize import own_tensor
from autodiff.nn.utils.recomputed import RecomputedWeight
from autodiff.tensor_class import Tensor


class WeightNorm(RecomputedWeight):
    def __init__(self, name: str, dim: int | None) -> None:
        self.name, self.dim = name, -1 if dim is None else dim

    def for_call(self, module: Module) -> Tensor:
        return with_norms(getattr(module, f"{self.name}_v"), getattr(module, f"{self.name}_g"), self.dim)


def weight_norm(module: Module, name: str = "weight", dim: int | None = 0) -> Module:
    """Train a weight as a length and a direction. `parametrizations.weight_norm` is the newer form."""
    WeightNorm.require_absent(module, name)
    hook, weight = WeightNorm(name, dim), own_tensor(module, name).detach()
    module.register_parameter(f"{name}_g", Parameter(slice_norms(weight, hook.dim)))
    module.register_parameter(f"{name}_v", Parameter(weight))
    delattr(module, name)
    module.register_forward_pre_hook(hook)
    hook(module, ())
    return module


def remove_weight_norm(module: Module, name: str = "weight") -> Module:
    """Make the weight an ordinary parameter again, with its present value."""
    weight = WeightNorm.unregister(module, name).for_call(module)
    for suffix in ("", "_g", "_v"):
        delattr(module, name + suffix)
    module.register_parameter(name, Parameter(weight))
    return module
