"""Weight normalisation, spectral normalisation and orthogonality, as parametrizations."""

from __future__ import annotations

from functools import partial
from typing import Any

from autodiff.base.missing import explain_missing as _explain_missing
from autodiff.functions.arguments import as_dim
from autodiff.nn.functional import normalize
from autodiff.nn.modules.conv import _ConvTransposeNd
from autodiff.nn.modules.module import Module
from autodiff.nn.utils.orthogonal import orthogonal
from autodiff.nn.utils.parametrize import is_parametrized, own_tensor, register_parametrization
from autodiff.tape.composites import composite
from autodiff.tape.modes import no_grad
from autodiff.tensor_class import Tensor
from dispatch.errors import ArgumentError

__all__ = ["orthogonal", "spectral_norm", "weight_norm"]
__getattr__ = _explain_missing(__name__)

_FIRST_ITERATIONS = 15  # so that the estimate is already close at the first step


def slice_norms(weight: Tensor, dim: int, p: float = 2) -> Tensor:
    """The length of each slice along `dim`, shaped to broadcast. As in PyTorch, -1 means of the whole tensor."""
    if dim == -1:
        return weight.norm(p)
    others = [other for other in range(weight.ndim) if other != as_dim(dim, weight.ndim)]
    return weight.norm(p, others, True) if others else weight.abs()


@composite()
def with_norms(direction: Tensor, norms: Tensor, dim: int) -> Tensor:
    """`direction`, with each slice along `dim` scaled to its length in `norms`."""
    return direction * (norms / slice_norms(direction, dim))


class _WeightNorm(Module):
    def __init__(self, dim: int | None = 0) -> None:
        self.dim = -1 if dim is None else dim

    def forward(self, weight_g: Tensor, weight_v: Tensor) -> Tensor:
        return with_norms(weight_v, weight_g, self.dim)

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return slice_norms(weight, self.dim), weight


def weight_norm(module: Module, name: str = "weight", dim: int | None = 0) -> Module:
    """Train a weight as a length and a direction for each slice along `dim`, or with None for the whole of it."""
    register_parametrization(module, name, _WeightNorm(dim), unsafe=True)
    module._register_load_state_dict_pre_hook(partial(_rename_older_keys, name))
    return module


def _rename_older_keys(name: str, state: dict[str, Any], prefix: str, *unused: Any) -> None:
    """Lets a checkpoint of `nn.utils.weight_norm` load."""
    older = [f"{prefix}{name}_g", f"{prefix}{name}_v"]
    if all(key in state for key in older):
        for n, key in enumerate(older):
            state[f"{prefix}parametrizations.{name}.original{n}"] = state.pop(key)


def output_dim(module: Module, dim: int | None) -> int:
    """`dim`, or by default the dimension of the module's weight that counts its outputs."""
    return int(isinstance(module, _ConvTransposeNd)) if dim is None else dim


def require_iterations(n_power_iterations: int, eps: float) -> None:
    if n_power_iterations < 1 or not eps >= 0:
        raise ArgumentError(
            f"spectral_norm needs n_power_iterations of at least 1 and eps of at least 0, not {n_power_iterations} "
            f"and {eps}"
        )


def as_matrix(weight: Tensor, dim: int) -> Tensor:
    """A matrix with a row for each slice along `dim`."""
    return weight.movedim(dim, 0).reshape(weight.size(dim), -1)


@no_grad()
def random_singular_vectors(matrix: Tensor, eps: float) -> list[Tensor]:
    """Unit vectors from which power iteration can start: the left one, and the right one."""
    return [normalize(matrix.new_empty(size).normal_(), 2, 0, eps) for size in matrix.shape]


@no_grad()
def power_iterate(matrix: Tensor, left: Tensor, right: Tensor, count: int, eps: float) -> None:
    """Move two vectors, in place and `left` first, towards the matrix's first singular vectors."""
    for _ in range(count):
        left.copy_(normalize(matrix @ right, 2, 0, eps))
        right.copy_(normalize(left @ matrix, 2, 0, eps))


def largest_singular_value(matrix: Tensor, left: Tensor, right: Tensor) -> Tensor:
    # The gradient keeps copies, since a second call before the backward pass moves the vectors on.
    return left.clone() @ (matrix @ right.clone())


class _SpectralNorm(Module):
    def __init__(self, weight: Tensor, n_power_iterations: int = 1, dim: int = 0, eps: float = 1e-12) -> None:
        require_iterations(n_power_iterations, eps)
        self.n_power_iterations, self.dim, self.eps = n_power_iterations, as_dim(dim, weight.ndim), eps
        if weight.ndim > 1:
            matrix = as_matrix(weight.detach(), self.dim)
            for name, vector in zip(("_u", "_v"), random_singular_vectors(matrix, eps)):
                self.register_buffer(name, vector)
            power_iterate(matrix, self._u, self._v, _FIRST_ITERATIONS, eps)

    def forward(self, weight: Tensor) -> Tensor:
        if weight.ndim == 1:
            return normalize(weight, 2, 0, self.eps)
        matrix = as_matrix(weight, self.dim)
        if self.training:
            power_iterate(matrix, self._u, self._v, self.n_power_iterations, self.eps)
        return weight / largest_singular_value(matrix, self._u, self._v)

    def right_inverse(self, value: Tensor) -> Tensor:
        return value


def spectral_norm(
    module: Module, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> Module:
    """Divide a weight by its largest singular value. In training, each read improves the estimate of that."""
    weight = getattr(module, name) if is_parametrized(module, name) else own_tensor(module, name)
    return register_parametrization(
        module, name, _SpectralNorm(weight, n_power_iterations, output_dim(module, dim), eps)
    )
