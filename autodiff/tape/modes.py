"""Whether operations on this thread are recorded for gradients, and whether `autocast` is on."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Generator
from typing import Any, NamedTuple, TypeVar, cast

from dispatch.dtypes import DType

Function = TypeVar("Function", bound=Callable[..., Any])


class Autocast(NamedTuple):
    """An `autocast` block that is in force."""

    device_type: str
    dtype: DType
    rules: str  # the device type that the user named; under `autodiff run`, "cuda" may stand for another


class _Mode(threading.local):
    enabled = True
    autocast: tuple[Autocast, ...] = ()  # at most one for each type of device
    inference = False  # while set, `enabled` stays off
    transposing = False  # set during the backward pass that `jvp` goes on to differentiate
    has_compiled_graph = False  # whether a compiled call has given enabled results since the last backward pass
    is_observed = False  # set inside a backward pass that has observers, which a nested pass then leaves alone
    is_compiling = False  # set inside a compiled call, captured or lazy
    passes: list[Any] | None = None  # inside a compiled call, the nodes that its backward passes have started from
    matmuls = 0  # counts matmuls run with grad off; a composite that runs one is too costly to recompute

    def __init__(self) -> None:
        self.outer: list[tuple[bool, bool]] = []
        self.outer_autocast: list[tuple[Autocast, ...]] = []


mode = _Mode()


class autocasting:
    """Replaces this thread's whole `autocast` state inside a `with` block. `autocasting(())` turns it off."""

    def __init__(self, blocks: tuple[Autocast, ...]) -> None:
        self._blocks = blocks

    def __enter__(self) -> None:
        self._outer, mode.autocast = mode.autocast, self._blocks

    def __exit__(self, *exception: object) -> None:
        mode.autocast = self._outer


def is_grad_enabled() -> bool:
    """Whether operations on this thread are being recorded."""
    return mode.enabled


def is_inference_mode_enabled() -> bool:
    """Whether this thread is inside `inference_mode`."""
    return mode.inference


class GradMode:
    """A `with` block, or a decorator, inside which recording is on or off."""

    enabled: bool
    _guarded = ("enabled",)  # see `compiler.guards.discovery`

    def __enter__(self) -> None:
        mode.outer.append((mode.enabled, mode.inference))
        mode.enabled = self.enabled and not mode.inference

    def __exit__(self, *exception: object) -> None:
        mode.enabled, mode.inference = mode.outer.pop()

    def __call__(self, function: Function) -> Function:
        return entering(self, function)


def entering(block: Any, function: Function) -> Function:
    """`function`, run inside a `with` block. A generator enters it each time that it resumes."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with block:
            return function(*args, **kwargs)

    def iterate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        generator = function(*args, **kwargs)
        resume = generator.send
        sent: Any = None
        while True:
            try:
                with block:
                    item = resume(sent)
            except StopIteration as stop:
                return stop.value
            try:
                resume, sent = generator.send, (yield item)
            except BaseException as error:  # `close` too, so that the generator cleans up in its own mode
                resume, sent = generator.throw, error

    return cast(Function, functools.wraps(function)(iterate if inspect.isgeneratorfunction(function) else call))


class _FixedMode(GradMode):
    def __new__(cls, function: Callable[..., Any] | None = None) -> Any:
        instance = super().__new__(cls)
        return instance if function is None else instance(function)  # `@no_grad` works without parentheses


class no_grad(_FixedMode):
    """Results made inside are disabled, whatever their operands."""

    enabled = False


class enable_grad(_FixedMode):
    """Turns recording back on inside `no_grad`."""

    enabled = True


class inference_mode(GradMode):
    """Like `no_grad`, but `enable_grad` has no effect inside. `inference_mode(False)` records again."""

    def __new__(cls, mode: bool | Callable[..., Any] = True) -> Any:
        return cls()(mode) if callable(mode) else super().__new__(cls)

    def __init__(self, mode: bool = True) -> None:
        self.enabled = not mode

    def __enter__(self) -> None:
        super().__enter__()
        mode.enabled, mode.inference = self.enabled, not self.enabled


class set_grad_enabled(GradMode):
    """Turns recording on or off at once, and back again if used as a `with` block."""

    def __init__(self, mode: bool) -> None:
        self.enabled = bool(mode)
        self._before: bool | None = _swap(self.enabled)

    def _undo(self) -> None:
        if self._before is not None:
            mode.enabled, self._before = self._before, None

    def __enter__(self) -> None:
        self._undo()
        super().__enter__()

    def __call__(self, function: Function) -> Function:
        self._undo()
        return super().__call__(function)


def _swap(enabled: bool) -> bool:
    before, mode.enabled = mode.enabled, enabled and not mode.inference
    return before
