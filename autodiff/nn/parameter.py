"""Tensors that a module registers by itself when they are assigned to it."""

from __future__ import annotations

import copy
from typing import Any, Self

from autodiff.functions.creation import zeros
from autodiff.tensor_class import Tensor
from dispatch.errors import DTypeError
from dispatch.tensor import DISABLED, Checkpointing
from dispatch.wording import conversion_hint, type_name


class _Registered(Tensor):
    """A leaf that shares the storage of `data`. Operations on it give plain tensors."""

    def __new__(cls, data: Tensor | None = None, *args: Any, **kwargs: Any) -> Self:
        data = zeros(0) if data is None else data
        if not isinstance(data, Tensor):
            raise DTypeError(f"{cls.__name__} takes a tensor, not {type_name(data)}; {conversion_hint(data)}")
        self = object.__new__(cls)
        self.storage, self.layout, self.offset = data.storage, data.layout, data.offset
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


class Buffer(_Registered):
    """A tensor that a module moves, and saves if it is `persistent`, but does not train."""

    def __init__(self, data: Tensor | None = None, *, persistent: bool = True) -> None:
        self.persistent = persistent
