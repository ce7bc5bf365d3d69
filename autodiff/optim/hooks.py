"""Functions that run around an optimizer's `step`, `state_dict` and `load_state_dict`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from autodiff.autograd.hooks import Hooks, RemovableHandle
from dispatch.errors import ArgumentError, DTypeError
from dispatch.wording import type_name

Hook = Callable[..., Any]


def register(table: dict[str, Hooks], event: str, hook: Hook, prepend: bool = False) -> RemovableHandle:
    if not callable(hook):
        raise DTypeError(f"an optimizer's hook must be a function, not a {type_name(hook)}")
    hooks = table.setdefault(event, Hooks())
    handle = RemovableHandle(hooks)
    hooks[handle.key] = hook
    for key in list(hooks)[:-1] if prepend else ():
        hooks[key] = hooks.pop(key)
    return handle


def listed(table: dict[str, Hooks] | None, event: str) -> list[Hook]:
    """The hooks of an event, in a new list, since a hook may remove itself while they run."""
    return list(table[event].values()) if table and event in table else []


def with_step_hooks(step: Callable[..., Any]) -> Callable[..., Any]:
    """A class's `step`, between its hooks. They run once, even if it calls `super().step()`."""

    @functools.wraps(step)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        optimizer = args[0]
        before, after = optimizer._step_hooks()
        if not (before or after) or optimizer._is_stepping:
            return step(*args, **kwargs)
        optimizer._is_stepping = True
        try:
            for hook in before:
                args, kwargs = _arguments(hook(optimizer, args, kwargs), args, kwargs)
            result = step(*args, **kwargs)
            for hook in after:
                hook(optimizer, args, kwargs)
            return result
        finally:
            del optimizer._is_stepping

    hooked._runs_hooks = hooked  # type: ignore[attr-defined]  # not True, which `functools.wraps` would pass on
    return hooked


def _arguments(changed: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    if changed is None:
        return args, kwargs
    if not (isinstance(changed, tuple) and len(changed) == 2):
        raise ArgumentError(f"a step's pre-hook must return None or (args, kwargs), not a {type_name(changed)}")
    return changed
