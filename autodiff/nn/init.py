"""Fill a tensor with initial values, in place and outside the gradient graph."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from autodiff.base.missing import explain_missing as _explain_missing
from autodiff.functions import creation
from autodiff.functions.generator import Generator
from autodiff.tape.modes import no_grad
from autodiff.tensor_class import Tensor
from dispatch.dtypes import Scalar, float64
from dispatch.errors import ArgumentError, ShapeError

if not TYPE_CHECKING:
    __getattr__ = _explain_missing(__name__)

_GAINS = {"tanh": 5 / 3, "relu": math.sqrt(2), "selu": 0.75, "linear": 1, "sigmoid": 1}
_GAINS |= {f"{kind}{rank}d": 1 for kind in ("conv", "conv_transpose") for rank in (1, 2, 3)}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on a standard deviation that makes up for an activation. `param` is leaky ReLU's slope."""
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        raise ArgumentError(f"no gain is known for {nonlinearity!r}; use one of leaky_relu, {', '.join(_GAINS)}")
    return _GAINS[nonlinearity]


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    if tensor.ndim < 2:
        raise ShapeError(f"a {tensor.layout} has no fan in or fan out; fill a bias with zeros_ or uniform_")
    area = math.prod(tensor.shape[2:])
    return tensor.shape[1] * area, tensor.shape[0] * area


def _calculate_correct_fan(tensor: Tensor, mode: str) -> int:
    fans = dict(zip(("fan_in", "fan_out"), _calculate_fan_in_and_fan_out(tensor)))
    if mode.lower() not in fans:
        raise ArgumentError(f"mode must be 'fan_in' or 'fan_out', not {mode!r}")
    return fans[mode.lower()]


@no_grad()
def constant_(tensor: Tensor, val: Scalar) -> Tensor:
    """Fill with one value."""
    return tensor.fill_(val)


def zeros_(tensor: Tensor) -> Tensor:
    """Fill with zeros."""
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    """Fill with ones."""
    return constant_(tensor, 1)


@no_grad()
def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Draw uniformly between `a` and `b`."""
    return tensor.uniform_(a, b, generator=generator)


@no_grad()
def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Draw from a normal distribution."""
    return tensor.normal_(mean, std, generator=generator)


def _xavier_std(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / max(sum(_calculate_fan_in_and_fan_out(tensor)), 1))


def _kaiming_std(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    return calculate_gain(nonlinearity, a) / math.sqrt(max(_calculate_correct_fan(tensor, mode), 1))


def _uniform_with_std(tensor: Tensor, std: float, generator: Generator | None) -> Tensor:
    return uniform_(tensor, -math.sqrt(3) * std, math.sqrt(3) * std, generator)


def xavier_uniform_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Uniform, with variance `2 * gain**2 / (fan_in + fan_out)`."""
    return _uniform_with_std(tensor, _xavier_std(tensor, gain), generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Normal, with variance `2 * gain**2 / (fan_in + fan_out)`."""
    return normal_(tensor, 0.0, _xavier_std(tensor, gain), generator)


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Uniform, with variance `gain**2 / fan`."""
    return _uniform_with_std(tensor, _kaiming_std(tensor, a, mode, nonlinearity), generator)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Normal, with variance `gain**2 / fan`."""
    return normal_(tensor, 0.0, _kaiming_std(tensor, a, mode, nonlinearity), generator)


# The rest are worked out on the host, in float64.


def _host_zeros(*shape: int) -> Tensor:
    return creation.zeros(shape, dtype=float64)


@no_grad()
def _upload(tensor: Tensor, values: np.ndarray) -> Tensor:
    return tensor.copy_(creation.tensor(values.reshape(tensor.shape), tensor.dtype))


def _require_dimensions(name: str, tensor: Tensor, allowed: range) -> None:
    if tensor.ndim not in allowed:
        raise ShapeError(f"{name} needs {allowed[0]} to {allowed[-1]} dimensions, not a {tensor.layout}")


def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> Tensor:
    """Normal, given that the value lies between `a` and `b`."""
    if not (a < b and std > 0):
        raise ArgumentError(f"trunc_normal_ needs a < b and std > 0, got a={a}, b={b}, std={std}")
    low, high = (a - mean) / std, (b - mean) / std
    side = -1 if high < 0 else 1
    low, high = sorted((side * low, side * high))
    kept = np.empty(0)
    while len(kept) < tensor.numel():
        kept = np.concatenate([kept, _standard_between(low, high, max(tensor.numel() - len(kept), 64), generator)])
    return _upload(tensor, mean + side * std * kept[: tensor.numel()])


def _standard_between(low: float, high: float, tries: int, generator: Generator | None) -> np.ndarray:
    """Standard normal draws in [low, high], by rejection. Many tries survive, however narrow or far out the range."""
    if low <= 0 and high - low > 2:
        draws = normal_(_host_zeros(tries), generator=generator).numpy()
        return draws[(low <= draws) & (draws <= high)]
    peak = max(low, 0)
    high = min(high, math.sqrt(peak**2 + 74))  # beyond it the density is under 1e-16 of the peak's
    place, chance = uniform_(_host_zeros(2, tries), generator=generator).numpy()
    draws = low + (high - low) * place
    return draws[chance < np.exp((peak**2 - draws**2) / 2)]


def orthogonal_(tensor: Tensor, gain: float = 1, generator: Generator | None = None) -> Tensor:
    """A random matrix with orthonormal rows or columns. Dimensions after the first count as one."""
    _require_dimensions("orthogonal_", tensor, range(2, 65))
    rows, columns = tensor.shape[0], math.prod(tensor.shape[1:])
    q, r = np.linalg.qr(normal_(_host_zeros(max(rows, columns), min(rows, columns)), generator=generator).numpy())
    q = q * np.sign(np.diag(r)) * gain  # the signs make every orientation equally likely
    return _upload(tensor, q.T if rows < columns else q)


def eye_(tensor: Tensor) -> Tensor:
    """The identity matrix."""
    _require_dimensions("eye_", tensor, range(2, 3))
    return _upload(tensor, np.eye(tensor.shape[0], tensor.shape[1]))


def dirac_(tensor: Tensor, groups: int = 1) -> Tensor:
    """The convolution weight that passes each input channel through unchanged."""
    _require_dimensions("dirac_", tensor, range(3, 6))
    outputs, inputs, *kernel = tensor.shape
    if outputs % groups:
        raise ShapeError(f"dirac_: {groups} groups do not divide the {outputs} output channels")
    values = np.zeros(tensor.shape)
    centre: tuple[slice | int, ...] = (slice(None), slice(None), *[size // 2 for size in kernel])
    values[centre] = np.tile(np.eye(outputs // groups, inputs), (groups, 1))
    return _upload(tensor, values)


def sparse_(tensor: Tensor, sparsity: float, std: float = 0.01, generator: Generator | None = None) -> Tensor:
    """Normal, with a share `sparsity` of each column set to zero."""
    _require_dimensions("sparse_", tensor, range(2, 3))
    values, order = normal_(_host_zeros(2, *tensor.shape), generator=generator).numpy()
    return _upload(tensor, np.where(order.argsort(0) < math.ceil(sparsity * tensor.shape[0]), 0, values * std))
