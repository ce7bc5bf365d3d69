"""A parametrization whose matrices have orthonormal columns, or rows if there are fewer of those."""

from __future__ import annotations

from autodiff import linalg
from autodiff.functions.creation import eye
from autodiff.functions.shapes import cat
from autodiff.nn.functional import pad
from autodiff.nn.modules.module import Module
from autodiff.nn.utils.parametrize import is_parametrized, own_tensor, register_parametrization
from autodiff.tensor_class import Tensor
from dispatch.errors import ArgumentError, ShapeError, UnsupportedError


def _identity(like: Tensor) -> Tensor:
    return eye(*like.shape[-2:], dtype=like.dtype, device=like.device).expand_as(like)


def _skew(x: Tensor) -> Tensor:
    lower = pad(x.tril(), (0, x.size(-2) - x.size(-1)))
    return lower - lower.mT


def _exponential(x: Tensor) -> Tensor:
    return _skew(x).matrix_exp()[..., : x.size(-1)]


def _cayley(x: Tensor) -> Tensor:
    half = _skew(x) / 2
    return linalg.solve(_identity(half) - half, _identity(half) + half)[..., : x.size(-1)]


def _reflections(x: Tensor) -> Tensor:
    """Each column below the diagonal is a mirror's normal. The diagonal holds signs, which are not trained."""
    result = _identity(x)
    for normal in reversed((x.tril(-1) + result).split(1, -1)):
        result = result - normal * (2 / normal.square().sum(-2, True)) @ (normal.mT @ result)
    return result * x.diagonal(0, -2, -1).int().unsqueeze(-2)


_MAPS = {"matrix_exp": _exponential, "cayley": _cayley, "householder": _reflections}


def _tall(x: Tensor, like: Tensor) -> Tensor:
    return x.mT if like.size(-2) < like.size(-1) else x


class _Orthogonal(Module):
    def __init__(self, orthogonal_map: str, use_trivialization: bool) -> None:
        self.orthogonal_map = orthogonal_map
        if use_trivialization:
            self.register_buffer("base", None)

    def forward(self, x: Tensor) -> Tensor:
        result = _MAPS[self.orthogonal_map](_tall(x, x))
        return _tall(self.base @ result if "base" in self._buffers else result, x)

    def right_inverse(self, value: Tensor) -> Tensor:
        """Store the orthonormalised value in `base`, and return the input that all three maps take to the identity."""
        if "base" not in self._buffers:
            raise UnsupportedError("orthogonal: assigning a weight needs use_trivialization=True")
        tall = _tall(value, value)
        others = tall.new_empty(*tall.shape[:-1], tall.size(-2) - tall.size(-1)).normal_()
        q, r = linalg.qr(cat([tall, others], -1))
        self.base = q.where(r.diagonal(0, -2, -1).unsqueeze(-2) >= 0, -q)
        return -_identity(value)


def orthogonal(
    module: Module, name: str = "weight", orthogonal_map: str | None = None, *, use_trivialization: bool = True
) -> Module:
    """Keep a weight orthogonal, by "matrix_exp" (the default if it is square), "cayley" or "householder"."""
    weight = getattr(module, name) if is_parametrized(module, name) else own_tensor(module, name)
    if weight.ndim < 2:
        raise ShapeError(f"orthogonal needs a matrix or a batch of them, but {name} has the shape {weight.shape}")
    orthogonal_map = orthogonal_map or ("matrix_exp" if weight.size(-2) == weight.size(-1) else "householder")
    if orthogonal_map not in _MAPS:
        raise ArgumentError(f"orthogonal_map must be one of {', '.join(_MAPS)}, not {orthogonal_map!r}")
    if orthogonal_map == "householder" and not use_trivialization:
        raise UnsupportedError('orthogonal: "householder" needs use_trivialization=True; or choose "cayley"')
    return register_parametrization(module, name, _Orthogonal(orthogonal_map, use_trivialization), unsafe=True)
