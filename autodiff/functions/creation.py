"""New tensors."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from autodiff.functions.arguments import as_device, as_ints
from dispatch import dtypes, execute
from dispatch import primitives as P
from dispatch.devices import DeviceLike
from dispatch.dtypes import DType, Scalar
from dispatch.tensor import DispatchTensor

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor


def tensor(
    data: Any, dtype: DType | None = None, device: DeviceLike | None = None, requires_grad: bool = False
) -> Tensor:
    """A new tensor with a copy of `data`."""
    if isinstance(data, DispatchTensor):
        source: Any = data
        return source.detach().to(device or data.device, dtype, copy=True).requires_grad_(requires_grad)
    array = np.asarray(data)
    if dtype is None and array.dtype == np.float64 and not hasattr(data, "dtype"):
        dtype = dtypes.default_float()
    with np.errstate(all="ignore"):
        array = dtypes.convert(array, dtypes.as_dtype(dtype or array.dtype))
    return execute.from_host(array, as_device(device)).requires_grad_(requires_grad)


def full(
    size: Any,
    fill_value: Scalar,
    *,
    dtype: DType | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    value = execute.as_number(fill_value, "full")
    attrs = (as_ints((size,)), dtypes.as_dtype(dtype or dtypes.of_scalar(type(value))), as_device(device))
    result: Tensor = execute.run(P.full, (value,), attrs)
    return result.requires_grad_() if requires_grad else result


def zeros(
    *size: Any, dtype: DType | None = None, device: DeviceLike | None = None, requires_grad: bool = False
) -> Tensor:
    return full(as_ints(size), 0.0, dtype=dtype, device=device, requires_grad=requires_grad)


def ones(
    *size: Any, dtype: DType | None = None, device: DeviceLike | None = None, requires_grad: bool = False
) -> Tensor:
    return full(as_ints(size), 1.0, dtype=dtype, device=device, requires_grad=requires_grad)


def full_like(
    input: Tensor,
    fill_value: Scalar,
    *,
    dtype: DType | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    device = input.device if device is None else device
    return full(input.shape, fill_value, dtype=dtype or input.dtype, device=device, requires_grad=requires_grad)


def zeros_like(input: Tensor, **options: Any) -> Tensor:
    return full_like(input, 0, **options)


def ones_like(input: Tensor, **options: Any) -> Tensor:
    return full_like(input, 1, **options)


def new_zeros(self: Tensor, *size: Any) -> Tensor:
    return zeros(*size, dtype=self.dtype, device=self.device)


def arange(end: int, *, dtype: DType | None = None, device: DeviceLike | None = None) -> Tensor:
    result: Tensor = execute.run(P.arange, (), (end, as_device(device)))
    return result.to(dtype or result.dtype)
