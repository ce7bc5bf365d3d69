"""Products."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from autodiff.autograd.record import apply
from dispatch import primitives as P
from dispatch.errors import ShapeError

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor


def matmul(input: Tensor, other: Tensor) -> Tensor:
    if input.ndim == 0 or other.ndim == 0:
        raise ShapeError(f"matmul: {input.layout} and {other.layout} both need a dimension; use * for a scalar")
    if other.ndim == 1:
        result = matmul(input, other.unsqueeze(1))
        return result.reshape(result.shape[:-1])
    if other.ndim == 2 and input.ndim != 2:
        # One large product, and one for the weight's gradient, instead of a batch of each.
        rows = input.reshape(math.prod(input.shape[:-1]), input.shape[-1])
        return apply(P.matmul, (rows, other)).reshape(*input.shape[:-1], other.shape[1])
    if input.ndim == 1:
        return apply(P.matmul, (input.unsqueeze(0), other)).select(-2, 0)
    return apply(P.matmul, (input, other))
