"""Collecting a module's state dict. The functions are methods of `Module`."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from autodiff.nn.hooks import Hook, HookHandle
from autodiff.nn.parameter import is_lazy
from autodiff.tensor_class import Tensor
from dispatch.errors import ArgumentError

if TYPE_CHECKING:
    from autodiff.nn.modules.module import Module

EXTRA = "_extra_state"


def own_tensors(module: Module) -> Iterator[tuple[str, Tensor]]:
    """The saved tensors of one module, without those of its submodules."""
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None and name not in module._non_persistent_buffers_set:
            yield name, tensor


def state_dict(
    self: Module, destination: dict[str, Any] | None = None, prefix: str = "", keep_vars: bool = False
) -> dict[str, Any]:
    """The parameters and persistent buffers by dotted path. They share the module's memory."""
    entries: Any = destination
    if entries is None:
        entries = OrderedDict()
        entries._metadata = OrderedDict()
    metadata = {"version": self._version}
    if hasattr(entries, "_metadata"):
        entries._metadata[prefix[:-1]] = metadata
    for hook in list(self._state_dict_pre_hooks.values()):
        hook.function(self, prefix, keep_vars)
    self._save_to_state_dict(entries, prefix, keep_vars)
    for name, child in self._modules.items():
        if child is not None:
            child.state_dict(destination=entries, prefix=f"{prefix}{name}.", keep_vars=keep_vars)
    for hook in list(self._state_dict_hooks.values()):
        if (replacement := hook.function(self, entries, prefix, metadata)) is not None:
            if not hook.may_replace:
                raise ArgumentError("a state_dict post-hook must return None; change the dict in place")
            entries = replacement
    return entries


def save_own(self: Module, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
    """Add this module's own entries to a state dict. A subclass may override it."""
    for name, tensor in own_tensors(self):
        destination[prefix + name] = tensor if keep_vars or is_lazy(tensor) else tensor.detach()
    if hasattr(self, "get_extra_state"):
        destination[prefix + EXTRA] = self.get_extra_state()


def register_state_dict_pre_hook(self: Module, hook: Callable[..., Any]) -> HookHandle:
    """Call `hook(module, prefix, keep_vars)` before this module's entries are collected."""
    return HookHandle(self._state_dict_pre_hooks, Hook(hook))


def register_state_dict_post_hook(self: Module, hook: Callable[..., Any]) -> HookHandle:
    """Call `hook(module, state_dict, prefix, local_metadata)` after the entries are collected. It may edit the dict."""
    return HookHandle(self._state_dict_hooks, Hook(hook))


def register_replacing_hook(self: Module, hook: Callable[..., Any]) -> HookHandle:
    """`register_state_dict_post_hook`, for a hook that may also return another dict."""
    return HookHandle(self._state_dict_hooks, Hook(hook, may_replace=True))
