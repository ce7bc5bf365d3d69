"""Makes tensors from what PyTorch pickles for them."""

from __future__ import annotations

from typing import Any

from autodiff.base.variants import unpaired
from autodiff.functions.conversion import adopt, view_as_complex
from autodiff.nn.parameter import Buffer, Parameter
from autodiff.saving.plain import with_attributes
from autodiff.tensor_class import Tensor
from dispatch.errors import FileFormatError
from dispatch.layout import layout_of
from dispatch.tensor import new_tensor


def view(whole: Tensor, offset: int, shape: Any, strides: Any) -> Tensor:
    """A view of a storage, once it is known to stay inside."""
    # Attributes from the file could stand in for the methods that the checks rely on.
    if getattr(whole, "__dict__", None) or not whole.is_contiguous():
        raise FileFormatError("it is damaged: a tensor has something else for its storage")
    numbers = (offset, *shape, *strides)
    if len(shape) != len(strides) or not all(type(n) is int and n >= 0 for n in numbers):
        raise FileFormatError("it is damaged: a tensor has a malformed shape")
    if 0 in shape:
        return whole.new_empty(shape)
    if offset + sum((n - 1) * stride for n, stride in zip(shape, strides)) >= whole.numel():
        raise FileFormatError("it is damaged: a tensor reaches outside its storage")
    if whole.is_complex():
        return view_as_complex(view(unpaired(whole), 2 * offset, (*shape, 2), (*(2 * n for n in strides), 1)))
    layout = layout_of(tuple(shape), whole.dtype, whole.device, tuple(strides))
    return new_tensor(whole.storage, layout, whole.offset + offset)


def tensor(
    whole: Tensor, offset: int, shape: Any, strides: Any, requires_grad: bool, hooks: Any, flags: Any = None
) -> Tensor:
    """The flags are operations that PyTorch had put off."""
    pending = {name for name, is_set in (flags or {}).items() if is_set}
    if unknown := pending - {"conj", "neg"}:
        raise FileFormatError(f"a tensor has the unknown flag {min(unknown)!r}; in PyTorch, save its clone()")
    values = view(whole, offset, shape, strides)
    values = values.conj() if "conj" in pending else values
    return (-values if "neg" in pending else values).requires_grad_(requires_grad)


def parameter(data: Tensor, requires_grad: bool, hooks: Any, attributes: Any = None) -> Parameter:
    return with_attributes(Parameter(data, requires_grad), attributes)


def early_parameter(state: Any, *arguments: Any) -> Parameter:
    """Before 0.4.1 a parameter was pickled as its class, at first with its data in the state."""
    if state is None:
        return Parameter(*arguments)
    data, _grad, _hooks, requires_grad, _volatile = state
    return Parameter(data, requires_grad)


def of_class(kind: type[Tensor], values: Tensor, attributes: dict[str, Any]) -> Tensor:
    """A tensor with attributes, or of a subclass."""
    if kind is Tensor:
        return _attributed(values, attributes)
    result = adopt(kind, values, values.autodiff.checkpointing)
    return with_attributes(result, attributes) if attributes else result


def _attributed(values: Tensor, attributes: dict[str, Any]) -> Tensor:
    """A tensor with these attributes. PyTorch pickles an `nn.Buffer` in this way too, marked by `_is_buffer`."""
    attributes = dict(attributes)
    result = Buffer(values) if attributes.pop("_is_buffer", False) else adopt(Tensor, values)
    return with_attributes(result.requires_grad_(values.requires_grad), attributes)
