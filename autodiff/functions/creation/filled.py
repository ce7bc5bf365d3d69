"""Tensors that hold one value."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from autodiff.base.variants import complex_form
from autodiff.functions.arguments import MemoryFormat, as_device, as_ints, require_tensors, strided
from autodiff.functions.conversion.casts import in_format
from autodiff.functions.conversion.facts import fitting
from dispatch import dtypes, execute
from dispatch import primitives as P
from dispatch.devices import Device, DeviceLike
from dispatch.dtypes import DType
from dispatch.errors import ComplexError, DTypeError, ShapeError, UnsupportedError
from dispatch.tensor import DispatchTensor

if TYPE_CHECKING:
    from autodiff.functions.arguments import Operand
    from autodiff.tensor_class import Tensor


class Options(TypedDict, total=False):
    """The keywords of every function that makes a tensor. `pin_memory` is a hint that changes nothing."""

    dtype: DType | None
    device: DeviceLike | None
    requires_grad: bool
    layout: Any
    pin_memory: bool
    memory_format: MemoryFormat
    out: Tensor | None


def placement(options: Options, dtype: DType) -> tuple[DType, Device]:
    """The dtype and the device that the options ask for, given the dtype to use if they name none."""
    if not options.keys() <= Options.__optional_keys__:
        unknown = ", ".join(options.keys() - Options.__optional_keys__)
        raise DTypeError(f"a new tensor takes dtype, device and requires_grad, but not {unknown}")
    if "layout" in options and options["layout"] not in (None, strided):
        raise UnsupportedError(f"a new tensor's layout can only be autodiff.strided, not {options['layout']!r}")
    if (out := options.get("out")) is not None:
        require_tensors("out", out)
        if (options.get("dtype") or out.dtype) is not out.dtype:
            raise DTypeError(f"dtype is {options['dtype']}, but out is {out.dtype}; leave one of them out")
        return out.dtype, out.device
    return dtypes.as_dtype(options.get("dtype") or dtype), as_device(options.get("device"))


def finished(result: Tensor, options: Options) -> Tensor:
    """A new tensor, in the memory format and the context that the options ask for."""
    if (memory_format := options.get("memory_format")) is not None:
        result = in_format(result, memory_format)
    if (out := options.get("out")) is not None:
        if out.numel() and out.shape != result.shape:
            raise ShapeError(f"out must be empty or have the shape {result.shape}, not {out.shape}")
        result = (out if out.numel() else out.resize_(result.shape)).copy_(result)
    return result.requires_grad_() if options.get("requires_grad") else result


def like(input: Tensor, options: Options) -> Options:
    """The options, with a tensor's dtype and device where they name none."""
    device = options.get("device")
    return {
        **options,
        "dtype": options.get("dtype") or input.dtype,
        "device": input.device if device is None else device,
    }


def full(size: Any, fill_value: Operand, **options: Unpack[Options]) -> Tensor:
    """A tensor that holds `fill_value` everywhere."""
    shape = as_ints((size,))
    if isinstance(fill_value, DispatchTensor):
        dtype, device = placement(
            options, dtypes.default_float() if fill_value.dtype.is_floating_point else fill_value.dtype
        )
        return finished(fill_value.detach().reshape(()).to(device, dtype).expand(shape).clone(), options)
    try:
        dtype, device = placement(options, dtypes.of_scalar(type(execute.as_number(fill_value, "full"))))
        return finished(execute.run(P.full, (fitting("full", fill_value, dtype),), (shape, dtype, device)), options)
    except ComplexError:
        return complex_form("full", shape, fill_value, options)


def scalar_tensor(s: Operand, **options: Unpack[Options]) -> Tensor:
    """A 0-d tensor, of the default floating dtype unless another is named."""
    options["dtype"] = options.get("dtype") or dtypes.default_float()
    return full((), s, **options)


def zeros(*sizes: Any, size: Sequence[int] | None = None, **options: Unpack[Options]) -> Tensor:
    """A tensor of zeros."""
    return full(as_ints(sizes, size), 0.0, **options)


def ones(*sizes: Any, size: Sequence[int] | None = None, **options: Unpack[Options]) -> Tensor:
    """A tensor of ones."""
    return full(as_ints(sizes, size), 1.0, **options)


def full_like(input: Tensor, fill_value: Operand, **options: Unpack[Options]) -> Tensor:
    """`full`, with the shape, dtype and device of `input`."""
    require_tensors("full_like", input)
    return full(input.shape, fill_value, **like(input, options))


def zeros_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    """Zeros, with the shape, dtype and device of `input`."""
    return full_like(input, 0, **options)


def ones_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    """Ones, with the shape, dtype and device of `input`."""
    return full_like(input, 1, **options)


def new_full(self: Tensor, size: Any, fill_value: Operand, **options: Unpack[Options]) -> Tensor:
    """`full`, with this tensor's dtype and device."""
    return full(size, fill_value, **like(self, options))


def new_zeros(self: Tensor, *sizes: Any, size: Sequence[int] | None = None, **options: Unpack[Options]) -> Tensor:
    """Zeros, with this tensor's dtype and device."""
    return new_full(self, as_ints(sizes, size), 0, **options)


def new_ones(self: Tensor, *sizes: Any, size: Sequence[int] | None = None, **options: Unpack[Options]) -> Tensor:
    """Ones, with this tensor's dtype and device."""
    return new_full(self, as_ints(sizes, size), 1, **options)


# No tensor has undefined contents, so that a program gives the same bits on every run.
empty, empty_like, new_empty = zeros, zeros_like, new_zeros
