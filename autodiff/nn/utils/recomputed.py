"""What the older `weight_norm` and `spectral_norm` share: a hook that sets the weight before each call."""

from __future__ import annotations

from typing import Any, Self

from autodiff.nn.modules.module import Module
from autodiff.tensor_class import Tensor
from dispatch.errors import ArgumentError


class RecomputedWeight:
    """A forward pre-hook that keeps the attribute `name` up to date."""

    name: str

    def __call__(self, module: Module, inputs: Any) -> None:
        setattr(module, self.name, self.for_call(module))

    def for_call(self, module: Module) -> Tensor:
        """The weight that the coming call is to use."""
        raise NotImplementedError

    @classmethod
    def _registered(cls, module: Module, name: str) -> dict[int, Self]:
        hooks = {key: hook.function for key, hook in module._forward_pre_hooks.items()}
        return {key: hook for key, hook in hooks.items() if isinstance(hook, cls) and hook.name == name}

    @classmethod
    def require_absent(cls, module: Module, name: str) -> None:
        if cls._registered(module, name):
            raise ArgumentError(f"{type(module).__name__}.{name} has a {cls.__name__} already")

    @classmethod
    def unregister(cls, module: Module, name: str) -> Self:
        """Take the hook for `name` off the module, and return it."""
        for key, hook in cls._registered(module, name).items():
            del module._forward_pre_hooks[key]
            return hook
        raise ArgumentError(f"{type(module).__name__}.{name} has no {cls.__name__} to remove")
