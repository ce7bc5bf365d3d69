"""The switch for lazy mode, and its report."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from autodiff.tape.modes import Function, entering
from dispatch import execute, settings
from dispatch.errors import ArgumentError
from dispatch.tiering.report import LazyReport, reports

__all__ = ["is_lazy", "lazy", "lazy_report", "set_lazy"]


def set_lazy(mode: bool) -> None:
    """Turn lazy mode on or off for every thread that is not inside a `lazy` block."""
    execute.Active.lazy = _checked(mode)
    vars(execute.active).pop("lazy", None)
    if not mode:
        execute.cut()
        execute.barrier()


def is_lazy() -> bool:
    """Whether this thread's operations may be recorded, and run later."""
    return execute.active.lazy


class _Blocks(threading.local):
    def __init__(self) -> None:
        self.open: list[AbstractContextManager[None]] = []


_blocks = _Blocks()


class lazy:
    """A `with` block, or a decorator, inside which this thread is in lazy mode. `lazy(False)` is eager."""

    def __new__(cls, mode: bool | Callable[..., Any] = True) -> Any:
        return cls()(mode) if callable(mode) else super().__new__(cls)  # `@lazy` works without parentheses

    def __init__(self, mode: bool = True) -> None:
        self._block = functools.partial(execute.laziness, _checked(mode))

    def __enter__(self) -> None:
        (block := self._block()).__enter__()
        _blocks.open.append(block)

    def __exit__(self, *exception: Any) -> None:
        _blocks.open.pop().__exit__(*exception)

    def __call__(self, function: Function) -> Function:
        return entering(self, function)


def lazy_report(reset: bool = False) -> LazyReport:
    """What share of the operations ran fused, which lines flushed, and why the rest was not. `reset` starts anew."""
    for trace in execute.active.traces.values():
        trace.report_eager()
    report = reports[0]
    reports[0] = LazyReport() if reset else report
    return report if reset else report.snapshot()


def _checked(mode: Any) -> bool:
    if not isinstance(mode, int) or mode not in (0, 1):
        raise ArgumentError(f"lazy mode is turned on by True and off by False, not by {mode!r}")
    return bool(mode)


def obey_environment() -> None:
    setting = os.environ.get("AUTODIFF_LAZY", "")
    if setting not in ("", "0", "1", "always"):
        raise ArgumentError(f"AUTODIFF_LAZY must be 0, 1 or 'always', not {setting!r}")
    execute.Active.lazy, settings.compiles_always = setting in ("1", "always"), setting == "always"
