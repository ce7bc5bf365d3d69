"""Shows a `GuardDiscovery` each function that is about to run, through `sys.settrace` or `sys.setprofile`."""

from __future__ import annotations

import gc
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from autodiff.compiler.guards.discovery import GuardDiscovery

_pause = threading.local()


@contextmanager
def unwatched() -> Iterator[None]:
    """For real work of the engine's in the middle of a capture, which may hold locks and call any library."""
    _pause.is_on = True
    try:
        yield
    finally:
        _pause.is_on = False


@contextmanager
def watching(discovery: GuardDiscovery, meet: Callable[[str], None], is_over: Callable[[], bool]) -> Iterator[None]:
    """It takes whichever of Python's two hooks a debugger, a profiler or a coverage tool has left free."""

    def note(frame: FrameType, event: str, argument: Any) -> None:
        if is_over():
            stop()  # the rest of the call may be a whole training run
        elif event == "call" and not getattr(_pause, "is_on", False):
            try:
                discovery.enter(frame)
            except Exception as error:  # discovery's error must not look like the function's own
                if is_over():
                    raise  # an obstacle made the capture run its graph so far, and that run failed
                meet(f"looking for what it can reach failed with {error!r}")

    def stop() -> None:
        if get() is note:
            install(None)
        if collects:
            gc.enable()

    hooks: Any = ((sys.gettrace, sys.settrace), (sys.getprofile, sys.setprofile))
    if not (free := [(get, install) for get, install in hooks if get() is None]):
        meet("a debugger and a profiler have taken both of Python's hooks")
        yield
        return
    (get, install), collects = free[0], gc.isenabled()
    gc.disable()  # or unrelated finalizers would pass for the function's own code
    install(note)
    try:
        yield
    finally:
        stop()
