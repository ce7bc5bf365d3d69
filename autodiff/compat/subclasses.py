"""`__torch_function__`, as far as torchvision's images, masks and boxes need it.

PyTorch sends every function that is given such a subclass through its `__torch_function__`. Here only the subclass's
own methods and operators go that way, since a check in every function would slow all programs down. So an instance can
be made only while its hook leaves the results of other functions alone, which a probe finds out.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from types import FunctionType
from typing import Any

from autodiff.compat.unsupported import refuse
from autodiff.functions.creation import zeros
from autodiff.tensor_class import Tensor

_NOT_OPERATIONS = frozenset(
    f"__{name}__" for name in ("new", "init", "repr", "format", "hash", "reduce", "reduce_ex", "copy", "deepcopy")
) | {"as_subclass"}


class _Depth(threading.local):
    disabled = 0


_depth = _Depth()


class DisableTorchFunction:
    """A block in which subclasses behave as plain tensors."""

    def __enter__(self) -> None:
        _depth.disabled += 1

    def __exit__(self, *exception: object) -> None:
        _depth.disabled -= 1


def _has_hook(cls: type) -> bool:
    return any("__torch_function__" in vars(base) for base in cls.__mro__ if base is not Tensor)


def has_torch_function(values: Any) -> bool:
    return not _depth.disabled and any(_has_hook(type(value)) for value in values)


def _default_hook(cls: type, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """What `super().__torch_function__` does: call the function, and give its result this class."""
    with DisableTorchFunction():
        result = func(*args, **(kwargs or {}))
    return result.as_subclass(cls) if type(result) is Tensor else result


def _through_hook(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _depth.disabled:
            return method(self, *args, **kwargs)
        return self.__torch_function__(method, (type(self),), (self, *args), kwargs)

    return call


def _check_hook(instance: Any) -> None:
    cls, result = type(instance), zeros(0)
    with DisableTorchFunction():
        is_transparent = instance.__torch_function__(lambda _: result, (cls,), (instance,), {}) is result
    if not is_transparent:
        refuse(f"{cls.__name__}'s __torch_function__, which changes the results of functions,", "use a plain tensor")


def _init_subclass(cls: type, **options: Any) -> None:
    if "__torch_function__" in vars(cls):
        for name in set(dir(Tensor)) - _NOT_OPERATIONS:
            method = getattr(Tensor, name)
            is_public = not name.startswith("_") or name.endswith("__")
            if is_public and isinstance(method, FunctionType) and getattr(cls, name) is method:
                setattr(cls, name, _through_hook(method))


def _checking(make: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(make)
    def checked(*args: Any, **kwargs: Any) -> Any:
        made = make(*args, **kwargs)
        if type(made) is not Tensor and has_torch_function([made]):
            _check_hook(made)
        return made

    return checked


def install() -> None:
    additions = {
        "__torch_function__": classmethod(_default_hook),
        "__init_subclass__": classmethod(_init_subclass),
        "__new__": staticmethod(_checking(Tensor.__new__)),
        "as_subclass": _checking(Tensor.as_subclass),
        "_make_subclass": staticmethod(_checking(Tensor._make_subclass)),
    }
    for name, member in additions.items():
        setattr(Tensor, name, member)
