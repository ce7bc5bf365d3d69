"""Brings tensors and numbers, real or complex, to pairs of one dtype on one device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from autodiff.base.variants import unpaired
from autodiff.complex.tensor import ComplexTensor, paired
from autodiff.functions.creation import full
from autodiff.functions.shapes import broadcast_shapes, broadcast_tensors, stack
from autodiff.tensor_class import Tensor
from dispatch import dtypes, execute
from dispatch.devices import CPU, Device
from dispatch.dtypes import DType
from dispatch.errors import DeviceError


def is_complex(x: Any) -> bool:
    """Whether a tensor or a number is complex."""
    return isinstance(x, ComplexTensor | complex | np.complexfloating)


def _ranked(x: Any) -> tuple[int, DType]:
    if isinstance(x, Tensor):
        return 2 if x.ndim else 1, x.dtype
    if is_complex(x):
        return 0, dtypes.default_float().to_complex()
    return 0, dtypes.of_scalar(float if isinstance(x, float) else type(execute.as_number(x, "operand")))


def result_type(*operands: Any) -> DType:
    return dtypes.promote_ranked(map(_ranked, operands))


def joined(real: Tensor, imag: Tensor) -> Tensor:
    """The complex tensor with these parts."""
    return paired(stack((real, imag) if real.shape == imag.shape else broadcast_tensors(real, imag), -1))


def parts_of(x: Any, dtype: DType, device: Device) -> Sequence[Tensor]:
    """The real and imaginary parts of a tensor or a number, for a complex `dtype`. They broadcast to one shape."""
    real = dtype.to_real()
    if isinstance(x, ComplexTensor):
        return [part.to(device, real) for part in x.pairs.unbind(-1)]
    if isinstance(x, Tensor):
        return x.to(device, real), full((), 0, dtype=real, device=device)
    parts: Any = (x.real, x.imag) if is_complex(x) else (x, 0)
    return [full((), part, dtype=real, device=device) for part in parts]


def pairs_of(x: Any, dtype: DType, device: Device) -> Tensor:
    """A tensor or a number as the pairs of a complex `dtype`."""
    if isinstance(x, ComplexTensor):
        return x.pairs.to(device, dtype.to_real())
    return unpaired(joined(*parts_of(x, dtype, device)))


def home_of(operands: Sequence[Any]) -> Device:
    """The device that they share. As with real tensors, a 0-d one on the CPU may join any."""
    found = list(dict.fromkeys(x.device for x in operands if isinstance(x, Tensor) and (x.ndim or x.device is not CPU)))
    if len(found) > 1:
        raise DeviceError(f"operands are on {' and '.join(map(str, found))}; move one with .to(device)")
    return found[0] if found else CPU


def common(*operands: Any) -> tuple[DType, Device]:
    """The dtype and the device of an elementwise result. It raises unless the shapes broadcast."""
    broadcast_shapes(*(x.shape for x in operands if isinstance(x, Tensor)))
    return result_type(*operands).to_complex(), home_of(operands)


def common_parts(*operands: Any) -> list[Sequence[Tensor]]:
    """Work on parts fuses from one operation to the next, since a plan reads them where they were computed."""
    dtype, device = common(*operands)
    return [parts_of(x, dtype, device) for x in operands]
