"""The older form of spectral normalisation, with a parameter `<name>_orig` and buffers `<name>_u` and `<name>_v`."""

from __future__ import annotations

from functools import partial
from typing import Any

from autodiff.nn.modules.module import Module
from autodiff.nn.parameter import Parameter
from autodiff.nn.utils import parametrizations as spectral
from autodiff.nn.utils.parametrize import own_tensor
from autodiff.nn.utils.recomputed import RecomputedWeight
from autodiff.tensor_class import Tensor

_SUFFIXES = ("_orig", "_u", "_v")


class SpectralNorm(RecomputedWeight):
    def __init__(self, name: str = "weight", n_power_iterations: int = 1, dim: int = 0, eps: float = 1e-12) -> None:
        spectral.require_iterations(n_power_iterations, eps)
        self.name, self.n_power_iterations, self.dim, self.eps = name, n_power_iterations, dim, eps

    def compute_weight(self, module: Module, do_power_iteration: bool) -> Tensor:
        weight, left, right = (getattr(module, self.name + suffix) for suffix in _SUFFIXES)
        matrix = spectral.as_matrix(weight, self.dim)
        if do_power_iteration:  # on the transpose, since this form moves the right vector first
            spectral.power_iterate(matrix.mT, right, left, self.n_power_iterations, self.eps)
        return weight / spectral.largest_singular_value(matrix, left, right)

    def for_call(self, module: Module) -> Tensor:
        return self.compute_weight(module, module.training)


def spectral_norm(
    module: Module, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> Module:
    """Divide a weight by its largest singular value. `parametrizations.spectral_norm` is the newer form."""
    SpectralNorm.require_absent(module, name)
    hook = SpectralNorm(name, n_power_iterations, spectral.output_dim(module, dim), eps)
    weight: Any = own_tensor(module, name)
    left, right = spectral.random_singular_vectors(spectral.as_matrix(weight.detach(), hook.dim), eps)
    module.register_parameter(f"{name}_orig", weight)
    module.register_buffer(f"{name}_u", left)
    module.register_buffer(f"{name}_v", right)
    delattr(module, name)
    setattr(module, name, weight.detach())  # shares the parameter's memory until the first call, so init reaches it
    module.register_forward_pre_hook(hook)
    module.register_state_dict_post_hook(partial(_note_version, name))
    return module


def _note_version(name: str, module: Module, state: Any, prefix: str, metadata: dict[str, Any]) -> None:
    """PyTorch reads this to know that the state dict has the right vector, which its first version lacked."""
    if SpectralNorm._registered(module, name):
        metadata.setdefault("spectral_norm", {})[f"{name}.version"] = 1


def remove_spectral_norm(module: Module, name: str = "weight") -> Module:
    """Make the weight an ordinary parameter again, with its normalised value."""
    weight = SpectralNorm.unregister(module, name).compute_weight(module, do_power_iteration=False)
    for suffix in ("", *_SUFFIXES):
        delattr(module, name + suffix)
    module.register_parameter(name, Parameter(weight))
    return module
