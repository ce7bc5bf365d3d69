"""Dropout, of elements or of whole channels."""

from __future__ import annotations

from autodiff.functions.generator import random_bits
from autodiff.functions.pointwise import where
from autodiff.nn.checks import require_flag
from autodiff.nn.functional.arguments import narrowed, require_images, require_probability, widened
from autodiff.tape.composites import composite
from autodiff.tape.mutation import assign
from autodiff.tensor_class import Tensor
from dispatch.layout import Shape

_SELU_FLOOR = -1.7580993408473766


def _kept(input: Tensor, p: float, shape: Shape) -> Tensor:
    """True with probability `1 - p`. Comparing the bits as they are needs no conversion to floats."""
    return random_bits(tuple(shape), input.device) > round(p * 2**32) - 2**31 - 1


def _drop(input: Tensor, p: float, training: bool, inplace: bool, shared: int, alpha: bool = False) -> Tensor:
    """The last `shared` dimensions are kept or dropped together."""
    require_probability("the dropout probability", p)
    if not type(training) is type(inplace) is bool:
        require_flag("dropout: training", training)
        require_flag("dropout: inplace", inplace)
    if not training or p == 0:
        return input
    result = _dropped(input, p, shared, alpha)
    return assign(input, result, "dropout") if inplace else narrowed(result, input)


@composite()
def _dropped(input: Tensor, p: float, shared: int, alpha: bool) -> Tensor:
    x = widened(input, "dropout")
    kept = _kept(x, p, x.shape[: x.ndim - shared] + (1,) * shared)
    if p == 1:
        return x * 0
    if alpha:
        return (where(kept, x, _SELU_FLOOR) - p * _SELU_FLOOR) * ((1 - p) * (1 + p * _SELU_FLOOR**2)) ** -0.5
    return x * kept * (1 / (1 - p))  # a product, so that a dropped NaN still shows


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each element with probability `p`, and scale the others by `1 / (1 - p)`."""
    return _drop(input, p, training, inplace, 0)


def dropout1d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Dropout of whole channels of (batch, channels, length)."""
    require_images("dropout1d", input, 1)
    return _drop(input, p, training, inplace, 1)


def dropout2d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Dropout of whole channels. The first dimension is always the batch."""
    return _drop(input, p, training, inplace, max(input.ndim - 2, 0))


def dropout3d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Dropout of whole channels of (batch, channels, depth, height, width)."""
    require_images("dropout3d", input, 3)
    return _drop(input, p, training, inplace, 3)


def alpha_dropout(input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False) -> Tensor:
    """Dropout for SELU networks, which keeps a mean of zero and a variance of one."""
    return _drop(input, p, training, inplace, 0, alpha=True)


def feature_alpha_dropout(input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False) -> Tensor:
    """`alpha_dropout` of whole channels."""
    return _drop(input, p, training, inplace, max(input.ndim - 2, 0), alpha=True)
