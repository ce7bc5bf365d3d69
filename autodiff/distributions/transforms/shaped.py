"""Transforms of whole vectors and matrices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import autodiff as ad
from autodiff.distributions import constraints
from autodiff.distributions.transforms.base import Transform
from autodiff.nn.functional import logsigmoid, pad
from autodiff.tensor_class import Tensor
from dispatch.errors import ShapeError
from dispatch.layout import Size


class SoftmaxTransform(Transform):
    """`softmax(x, -1)`. It has no Jacobian, since many vectors give each result."""

    domain, codomain = constraints.real_vector, constraints.simplex

    def _call(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def _inverse(self, y: Tensor) -> Tensor:
        return y.log()


class StickBreakingTransform(Transform):
    """From n numbers to n + 1 probabilities: each breaks a share off what is left. Zeros give equal shares."""

    bijective = True
    domain, codomain = constraints.real_vector, constraints.simplex

    def _offsets(self, x: Tensor) -> Tensor:
        return ad.arange(x.shape[-1], 0, -1, dtype=x.dtype, device=x.device).log()

    def _logs(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The logarithms of the probabilities, and the logarithms of the share that each break leaves."""
        odds = x - self._offsets(x)
        left = logsigmoid(-odds)
        return pad(logsigmoid(odds), (0, 1)) + pad(left.cumsum(-1), (1, 0)), left

    def _call(self, x: Tensor) -> Tensor:
        return self._logs(x)[0].exp()

    def _inverse(self, y: Tensor) -> Tensor:
        y = y.clamp_min(ad.finfo(y.dtype).tiny)
        rest = y[..., 1:].flip(-1).cumsum(-1).flip(-1)
        return y[..., :-1].log() - rest.log() + self._offsets(rest)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        log_probs, left = self._logs(x)
        return (log_probs[..., :-1] + left).sum(-1)

    def forward_shape(self, shape: Sequence[int]) -> Size:
        return Size((*shape[:-1], shape[-1] + 1))

    def inverse_shape(self, shape: Sequence[int]) -> Size:
        return Size((*shape[:-1], shape[-1] - 1))


class LowerCholeskyTransform(Transform):
    """The lower triangle of a matrix, with the exponential of its diagonal."""

    domain, codomain = constraints.independent(constraints.real, 2), constraints.lower_cholesky

    def _call(self, x: Tensor) -> Tensor:
        return x.tril(-1) + x.diagonal(0, -2, -1).exp().diag_embed()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.tril(-1) + y.diagonal(0, -2, -1).log().diag_embed()


class PositiveDefiniteTransform(LowerCholeskyTransform):
    """The matrix whose Cholesky factor `LowerCholeskyTransform` gives."""

    codomain = constraints.positive_definite

    def _call(self, x: Tensor) -> Tensor:
        factor = super()._call(x)
        return factor @ factor.mT

    def _inverse(self, y: Tensor) -> Tensor:
        return super()._inverse(y.cholesky())


def _with_end(shape: Sequence[int], old: Size, new: Size) -> Size:
    cut = max(len(shape) - len(old), 0)
    if tuple(shape[cut:]) != old:
        raise ShapeError(f"ReshapeTransform: the shape {list(shape)} does not end in {list(old)}")
    return Size((*shape[:cut], *new))


class ReshapeTransform(Transform):
    """Gives the last dimensions, of `in_shape`, the shape `out_shape`."""

    bijective = True

    def __init__(self, in_shape: Sequence[int], out_shape: Sequence[int], cache_size: int = 0) -> None:
        if math.prod(in_shape) != math.prod(out_shape):
            raise ShapeError(f"ReshapeTransform: {list(in_shape)} and {list(out_shape)} differ in size")
        super().__init__(cache_size)
        self.in_shape, self.out_shape = Size(in_shape), Size(out_shape)
        self.domain = constraints.independent(constraints.real, len(in_shape))
        self.codomain = constraints.independent(constraints.real, len(out_shape))

    def _call(self, x: Tensor) -> Tensor:
        return x.reshape(self.forward_shape(x.shape))

    def _inverse(self, y: Tensor) -> Tensor:
        return y.reshape(self.inverse_shape(y.shape))

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x.new_zeros(x.shape[: x.ndim - len(self.in_shape)])

    def forward_shape(self, shape: Sequence[int]) -> Size:
        return _with_end(shape, self.in_shape, self.out_shape)

    def inverse_shape(self, shape: Sequence[int]) -> Size:
        return _with_end(shape, self.out_shape, self.in_shape)

    def _settings(self) -> Sequence[Any]:
        return self.in_shape, self.out_shape
