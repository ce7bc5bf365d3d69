"""Tensors that a module registers by itself when they are assigned to it."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterable, Sequence
from typing import Any, Self

from autodiff.base.variants import complex_form
from autodiff.functions.creation import zeros
from autodiff.tensor_class import Tensor
from dispatch.devices import DeviceLike
from dispatch.dtypes import DType
from dispatch.errors import ArgumentError, ComplexError, DTypeError, UnsupportedError
from dispatch.tensor import DISABLED, Checkpointing
from dispatch.wording import conversion_hint, type_name


class _Registered(Tensor):
    """A leaf that shares the storage of `data`. Operations on it give plain tensors."""

    def __new__(cls, data: Tensor | None = None, *args: Any, **kwargs: Any) -> Self:
        data = zeros(0) if data is None else data
        if not isinstance(data, Tensor):
            raise DTypeError(f"{cls.__name__} takes a tensor, not {type_name(data)}; {conversion_hint(data)}")
        self = object.__new__(cls)
        try:
            self.storage, self.layout, self.offset = data.storage, data.layout, data.offset
        except ComplexError:
            return complex_form("adopt", cls, data)
        self.context, self.origin = DISABLED, None
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """`__new__` has done the work, so that a subclass need not call this."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self)] = twin = _rebuild(type(self), self.detach().clone(), self.autodiff.checkpointing)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _rebuild, (type(self), self.detach(), self.autodiff.checkpointing), vars(self) or None

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)


def _rebuild(cls: type[_Registered], data: Tensor, checkpointing: Checkpointing | None) -> Any:
    return _Registered.__new__(cls, data).requires_grad_(checkpointing is not None, checkpointing=checkpointing)


class Parameter(_Registered):
    """A tensor that a module trains."""

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Self:
        self = super().__new__(cls, data)
        self.requires_grad = requires_grad
        return self

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


class StackedParameter(Parameter):
    """A parameter of an `Ensemble`. Its first dimension indexes the members, which optimizers and clipping separate."""


def members_of(parameter: Any) -> int | None:
    """How many members a parameter holds, or None for an ordinary one."""
    return parameter.shape[0] if isinstance(parameter, StackedParameter) else None


def refuse_members(parameters: Iterable[Any], who: str, what: str, remedy: str) -> None:
    """Raise if any parameter is an `Ensemble`'s. It is called by work that would tie the members to each other."""
    if any(map(members_of, parameters)):
        raise UnsupportedError(f"{who} would make all members of an Ensemble {what}; {remedy}")


class Buffer(_Registered):
    """A tensor that a module moves, and saves if it is `persistent`, but does not train."""

    def __init__(self, data: Tensor | None = None, *, persistent: bool = True) -> None:
        self.persistent = persistent


_UNINITIALIZED = "this tensor belongs to a lazy layer and has no shape yet; call the model once, or load a state dict"
_WITHOUT_VALUES = frozenset(
    {"bfloat16", "cpu", "cuda", "detach", "double", "float", "half", "to", "type"}
    | {"get_device", "is_complex", "is_floating_point", "register_hook", "requires_grad_", "size"}
)
"""The methods that make sense for a tensor that has only a dtype and a device."""


def _placeholder(device: DeviceLike | None, dtype: DType | None) -> Tensor:
    placeholder = zeros(0, dtype=dtype, device=device)
    placeholder.storage.refusal = _UNINITIALIZED
    return placeholder


class UninitializedTensorMixin(_Registered):
    """A tensor that has no shape yet. It gets one in place, so an optimizer may already hold it."""

    cls_to_become: type[_Registered]

    def materialize(self, shape: Sequence[int], device: DeviceLike | None = None, dtype: DType | None = None) -> None:
        """Become an ordinary parameter or buffer of this shape, filled with zeros."""
        values = zeros(shape, dtype=dtype or self.dtype, device=self.device if device is None else device)
        self.__class__ = self.cls_to_become  # type: ignore[assignment]
        self.data = values

    def __getattribute__(self, name: str) -> Any:
        is_method = not name.startswith("_") and inspect.isfunction(getattr(Tensor, name, None))
        if name == "shape" or (is_method and name not in _WITHOUT_VALUES):
            raise ArgumentError(f"{name}: {_UNINITIALIZED}")
        return super().__getattribute__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":  # as `Module.to` sets it, to change the dtype or the device
            if value.layout.size:
                raise ArgumentError("a lazy layer's tensor cannot take .data before it has a shape; materialize it")
            value = _placeholder(value.device, value.dtype)
        super().__setattr__(name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self)] = twin = type(self)(self.requires_grad, self.device, self.dtype)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(self), (self.requires_grad, str(self.device), self.dtype), vars(self) or None

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"


class UninitializedParameter(UninitializedTensorMixin, Parameter):
    """A lazy layer's parameter, before the first input has given it a shape."""

    cls_to_become = Parameter

    def __new__(cls, requires_grad: bool = True, device: DeviceLike | None = None, dtype: DType | None = None) -> Self:
        return super().__new__(cls, _placeholder(device, dtype), requires_grad)


class UninitializedBuffer(UninitializedTensorMixin, Buffer):
    """A lazy layer's buffer, before the first input has given it a shape."""

    cls_to_become = Buffer

    def __new__(
        cls,
        requires_grad: bool = False,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
        persistent: bool = True,
    ) -> Self:
        self = super().__new__(cls, _placeholder(device, dtype))
        self.requires_grad, self.persistent = requires_grad, persistent
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """`__new__` has done the work."""


def is_lazy(param: Any) -> bool:
    """Whether a parameter or a buffer still waits for its shape."""
    return isinstance(param, UninitializedTensorMixin)
