"""Tensors that count."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Unpack

import numpy as np

from autodiff.functions.arguments import as_int
from autodiff.functions.creation.filled import Options, finished, placement
from dispatch import dtypes, execute
from dispatch import primitives as P
from dispatch.devices import Device
from dispatch.dtypes import Category, DType, Scalar
from dispatch.errors import ArgumentError
from dispatch.layout import Layout
from dispatch.tensor import DispatchTensor

if TYPE_CHECKING:
    from autodiff.functions.arguments import Operand
    from autodiff.tensor_class import Tensor


def _counting(count: int, device: Device) -> Tensor:
    if count < 0:
        raise ArgumentError(f"the number of elements cannot be negative, got {count}")
    return execute.run(P.arange, (), (count, device))


def positions(layout: Layout, dim: int) -> Tensor:
    """Each element's position along `dim`, shaped to broadcast against `layout`."""
    counted = _counting(layout.shape[dim] if layout.ndim else 1, layout.device)
    return counted.reshape([n if d == dim else 1 for d, n in enumerate(layout.shape)])


def _number(value: Operand, operation: str) -> Scalar:
    return value.item() if isinstance(value, DispatchTensor) else execute.as_number(value, operation)


def _from_float64(values: np.ndarray, dtype: DType, device: Device) -> Tensor:
    """Fractional steps are taken on the host, so that every device rounds once, whether or not it has float64."""
    with np.errstate(all="ignore"):
        real: Tensor = execute.from_host(dtypes.convert(values, dtype.to_real()), device)
    return real.to(dtype)


def arange(start: Operand = 0, end: Operand | None = None, step: Operand = 1, **options: Unpack[Options]) -> Tensor:
    """The numbers from `start` up to, but without, `end`. One argument is the end."""
    first, last, stride = (_number(x, "arange") for x in ((0, start, step) if end is None else (start, end, step)))
    if not stride or not math.isfinite(last - first) or (last - first) * stride < 0:
        raise ArgumentError(f"arange cannot go from {first} to {last} in steps of {stride}")
    whole = isinstance(first + last + stride, int)
    dtype, device = placement(options, dtypes.int64 if whole else dtypes.default_float())
    count = int(-((first - last) // stride)) if whole else math.ceil((last - first) / stride)
    if not whole and dtype.category is Category.INTEGER:
        # As in PyTorch, the numbers lose their fractions, though only for int64 before they are counted.
        if not int(stride):
            raise ArgumentError(f"arange cannot take steps of {stride} in {dtype.name}; use a floating dtype")
        first, last, stride = int(first), int(last), int(stride)
        count = -((first - last) // stride) if dtype is dtypes.int64 else count
    elif not whole:
        return finished(_from_float64(first + stride * np.arange(count, dtype=np.float64), dtype, device), options)
    result = _counting(count, device)
    result = result if stride == 1 else result * stride
    return finished((result + first if first else result).to(dtype), options)


def _spaced(name: str, start: Operand, end: Operand, steps: int, options: Options) -> np.ndarray:
    """As in PyTorch, an integer dtype cuts the fractions off the ends first."""
    if as_int(steps) < 0:
        raise ArgumentError(f"{name}: the number of steps cannot be negative, got {steps}")
    first, last = ends = [_number(x, name) for x in (start, end)]
    if placement(options, dtypes.default_float())[0].category is not Category.INTEGER or as_int(steps) < 2:
        return np.linspace(first, last, as_int(steps))
    # Each half counts from its own end, which decides how a value within rounding of an integer is truncated.
    (first, last), n = np.trunc(ends), np.arange(count := as_int(steps))
    step = (last - first) / (count - 1)
    return np.where(n < count // 2, first + step * n, last - step * n[::-1])


def linspace(start: Operand, end: Operand, steps: int, **options: Unpack[Options]) -> Tensor:
    """`steps` evenly spaced numbers, with both ends."""
    values = _spaced("linspace", start, end, steps, options)
    return finished(_from_float64(values, *placement(options, dtypes.default_float())), options)


def logspace(start: Operand, end: Operand, steps: int, base: float = 10.0, **options: Unpack[Options]) -> Tensor:
    """`base ** linspace(start, end, steps)`."""
    values = base ** _spaced("logspace", start, end, steps, options)
    return finished(_from_float64(values, *placement(options, dtypes.default_float())), options)


def eye(n: int, m: int | None = None, **options: Unpack[Options]) -> Tensor:
    """A matrix with ones on its diagonal and zeros elsewhere."""
    dtype, device = placement(options, dtypes.default_float())
    rows, columns = _counting(as_int(n), device), _counting(as_int(n if m is None else m), device)
    return finished((rows.unsqueeze(1) == columns).to(dtype), options)
