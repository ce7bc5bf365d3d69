"""Calling a module that has hooks."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from autodiff.functions.creation import zeros
from autodiff.tape.graph import JointNode, ResultNode
from autodiff.tape.modes import mode
from autodiff.tape.record import strategy_of
from autodiff.tensor_class import Tensor
from dispatch.errors import DTypeError, GradientError
from dispatch.tensor import Enabled

if TYPE_CHECKING:
    from autodiff.nn.modules.module import Module

Gradients = tuple[Any, ...]

_ids = itertools.count()


class Hook(NamedTuple):
    function: Callable[..., Any]
    with_kwargs: bool = False
    always_call: bool = False
    with_module: bool = False  # this field and the next are only for state dict hooks
    may_replace: bool = False


class HookHandle:
    """Removes a module's hook, by `remove()` or at the end of a `with` block."""

    def __init__(self, hooks: dict[int, Hook], hook: Hook, prepend: bool = False) -> None:
        if not callable(hook.function):
            raise DTypeError(f"a hook must be callable, not {hook.function!r}")
        self._hooks, self.id = hooks, max(next(_ids), max(hooks, default=0) + 1)
        hooks[self.id] = hook
        for key in list(hooks)[:-1] if prepend else ():
            hooks[key] = hooks.pop(key)

    def remove(self) -> None:
        self._hooks.pop(self.id, None)

    def __enter__(self) -> HookHandle:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def _hooks(module: Module, kind: str) -> list[Hook]:
    """The global hooks of this kind, and then the module's own."""
    return [*module._global_hooks.get(kind, {}).values(), *getattr(module, kind).values()]


def call_with_hooks(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run `module.forward` between its hooks."""
    result, pending = None, _hooks(module, "_forward_hooks")
    try:
        for hook in _hooks(module, "_forward_pre_hooks"):
            if hook.with_kwargs:
                args, kwargs = hook.function(module, args, kwargs) or (args, kwargs)
            elif (changed := hook.function(module, args)) is not None:
                args = _as_tuple(changed)
        is_watched = _hooks(module, "_backward_hooks") or _hooks(module, "_backward_pre_hooks")
        watch = _BackwardWatch(module) if is_watched else None
        args = watch.inputs(args) if watch else args
        result = module.forward(*args, **kwargs)
        while pending:
            result = _after(pending.pop(0), module, args, kwargs, result)
    except Exception:
        for hook in pending:
            if hook.always_call:
                _after(hook, module, args, kwargs, result)
        raise
    return watch.outputs(result) if watch else result


def _after(hook: Hook, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
    changed = hook.function(module, args, kwargs, result) if hook.with_kwargs else hook.function(module, args, result)
    return result if changed is None else changed


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


class _BackwardWatch:
    """The backward hooks of one call, which see the gradients of its outputs and then those of its inputs."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.of_outputs: Gradients = ()

    def inputs(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        tapped = _tap(args, self._at_inputs)
        self.layouts = [x.layout if isinstance(x, Tensor) else None for x in args]
        self.has_enabled_inputs = tapped is not args
        return tapped

    def outputs(self, result: Any) -> Any:
        tapped = _tap(_as_tuple(result), self._at_outputs)
        if not isinstance(result, tuple):
            return tapped[0]
        return getattr(result, "_make", tuple)(tapped)

    def _at_outputs(self, gradients: Gradients) -> Gradients:
        self.of_outputs = gradients = self._run("_backward_pre_hooks", gradients)
        if not self.has_enabled_inputs:
            self._at_inputs((None,) * len(self.layouts))
        return gradients

    def _at_inputs(self, gradients: Gradients) -> Gradients:
        of_outputs, self.of_outputs = self.of_outputs, ()
        if self.has_enabled_inputs:  # then PyTorch shows zeros for the other tensors
            gradients = tuple(
                zeros(x.shape, dtype=x.dtype, device=x.device) if g is None and x is not None else g
                for g, x in zip(gradients, self.layouts)
            )
        return self._run("_backward_hooks", gradients, of_outputs) if of_outputs else gradients

    def _run(self, kind: str, gradients: Gradients, *more: Gradients) -> Gradients:
        for hook in _hooks(self.module, kind):
            if (changed := hook.function(self.module, gradients, *more)) is not None:
                if not isinstance(changed, tuple | list) or len(changed) != len(gradients):
                    raise GradientError(f"a backward hook must return None or a tuple of {len(gradients)} gradients")
                gradients = tuple(changed)
        return gradients


class _Tap(JointNode):
    """Passes the gradients of several values through one function."""

    __slots__ = ("count", "function", "positions")
    count: int
    function: Callable[[Gradients], Gradients]
    positions: list[int]

    def backward(self, gradient: dict[int, Tensor], needed: Sequence[bool]) -> Sequence[Any]:
        changed = self.function(tuple(gradient.get(position) for position in range(self.count)))
        return [changed[position] for position in self.positions]


def _tap(values: tuple[Any, ...], function: Callable[[Gradients], Gradients]) -> tuple[Any, ...]:
    """The same values, whose gradients will go through `function`; `values` itself if none requires grad."""
    contexts = {i: x.autodiff for i, x in enumerate(values) if isinstance(x, Tensor)}
    enabled = {i: context for i, context in contexts.items() if isinstance(context, Enabled)}
    if not (enabled and mode.enabled):
        return values
    node = _Tap("module hook", values[min(enabled)].layout, [context.node for context in enabled.values()])
    node.count, node.function, node.positions = len(values), function, list(enabled)
    tapped = list(values)
    for i in enabled:
        tapped[i] = values[i].detach().clone()  # a copy, since an in-place layer may follow
        tapped[i].context = Enabled(ResultNode(node, i, tapped[i].layout), strategy_of([enabled[i]]))
    return tuple(tapped)
