"""The methods and spellings that tensors, modules and dtypes have only under PyTorch's name."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import autodiff
from autodiff.compat import storages
from autodiff.compat.overlays.inert import never, nothing
from autodiff.compat.unsupported import refuse
from autodiff.nn import Module
from autodiff.nn.hooks import HookHandle
from autodiff.nn.modules import module as modules
from autodiff.tensor_class import Tensor
from dispatch.dtypes import DType
from dispatch.tensor import Storage


def scale_first(function: Callable[..., Any], operands: int, keyword: str) -> Callable[..., Any]:
    """Also takes the older order, `add(x, 2, y)` for `add(x, y, alpha=2)`, in which many optimizers are written."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) == operands + 1:
            return function(args[0], *args[2:], **{keyword: args[1]}, **kwargs)
        return function(*args, **kwargs)

    return call


def scales_first(function: Callable[..., Any]) -> Callable[..., Any]:
    """Also takes the older `x.addmm(beta, alpha, a, b)` and `addmm(beta, x, alpha, a, b)`."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) != 5:
            return function(*args, **kwargs)
        x, beta = args[:2] if isinstance(args[0], Tensor) else args[1::-1]
        return function(x, *args[3:], beta=beta, alpha=args[2], **kwargs)

    return call


OLDER_ORDERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("add", "sub"), functools.partial(scale_first, operands=2, keyword="alpha")),
    **dict.fromkeys(("addcmul", "addcdiv"), functools.partial(scale_first, operands=3, keyword="value")),
    **dict.fromkeys(("addmm", "addmv", "addr", "addbmm", "baddbmm"), scales_first),
}


def apply_(self: Tensor, callable: Callable[[Any], Any]) -> Tensor:
    values = [callable(x) for x in self.flatten().tolist()]
    return self.copy_(autodiff.tensor(values, dtype=self.dtype).view(self.shape))


class _UnknownGradients:
    def __getitem__(self, index: Any = None) -> NoReturn:
        refuse("grad_input in register_backward_hook, except for an activation,", "use register_full_backward_hook")

    __iter__ = __len__ = __getitem__


def register_backward_hook(self: Module, hook: Callable[..., Any]) -> HookHandle:
    """PyTorch's `grad_input` belongs to the module's last operation, so only a one-operation module can give it."""
    if type(self) in (autodiff.nn.ReLU, autodiff.nn.LeakyReLU, autodiff.nn.Sigmoid, autodiff.nn.Tanh):
        return self.register_full_backward_hook(hook)
    return self.register_full_backward_hook(lambda module, _, outputs: hook(module, _UnknownGradients(), outputs))


def _named_members(
    self: Module, get_members_fn: Any, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
) -> Iterator[tuple[str, Any]]:
    owners = self.named_modules(None, prefix, remove_duplicate) if recurse else [(prefix, self)]
    found = ((modules._joined(path, n), x) for path, owner in owners for n, x in get_members_fn(owner) if x is not None)
    return modules._once(found) if remove_duplicate else found


def _from_sharing(name: str) -> Callable[[Any], Any]:
    """Few programs share memory, so the rest need not import `multiprocessing`."""
    return lambda self: getattr(importlib.import_module("autodiff.compat.sharing"), name)(self)


_MEMBERS: dict[type, dict[str, Any]] = {
    Tensor: {
        "apply_": apply_,
        "data_ptr": storages.data_ptr,
        "untyped_storage": storages.untyped_storage,
        "is_shared": _from_sharing("is_shared"),
        "share_memory_": _from_sharing("share_memory_"),
        "is_pinned": never,
        "record_stream": nothing,
    },
    Module: {
        "register_backward_hook": register_backward_hook,
        "share_memory": _from_sharing("share_memory"),
        "_named_members": _named_members,
    },
    Storage: {"__call__": storages.typed},
    DType: {"__repr__": lambda dtype: f"torch.{dtype.name}"},  # programs take this text apart
}


def install() -> None:
    for cls, members in _MEMBERS.items():
        for name, member in members.items():
            setattr(cls, name, member)
    for name, widened in OLDER_ORDERS.items():
        for method in (name, f"{name}_"):
            setattr(Tensor, method, widened(getattr(Tensor, method)))
