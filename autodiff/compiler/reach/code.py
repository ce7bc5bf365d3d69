"""Which Python code ran during a capture."""

from __future__ import annotations

import copy
import dataclasses
import dis
import gc
import itertools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from autodiff.compiler.reach.files import is_users, package_of
from autodiff.compiler.reach.names import Names, names_in
from dispatch.graph.capture import OWN_CODE

_LAYERS = os.path.join(OWN_CODE[0], "nn", "modules", "")
_CLOCKS = {
    *(f"{name}{unit}" for name in ("time", "monotonic", "perf_counter", "process_time") for unit in ("", "_ns")),
    *("datetime.now", "datetime.utcnow", "datetime.today", "date.today"),
}
_COPIERS = {id(function.__code__) for function in (copy.copy, copy.deepcopy, dataclasses.replace)}


def _is_written_by_user(code: CodeType, variables: dict[str, Any]) -> bool:
    """The generated methods of dataclasses and named tuples have no file, so their globals must tell."""
    if code.co_filename != "<string>":
        return is_users(code.co_filename)
    return "_tuple_new" not in variables and is_users(variables.get("__file__") or "<string>")


class Ran:
    """The user's code that has run on this thread, with its globals and its names."""

    def __init__(self) -> None:
        self.globals: dict[CodeType, dict[str, Any]] = {}
        self.names = Names()
        self.layer_names: set[str] = set()  # all that the built-in layers spell
        self.clock: str | None = None  # a line that asked for the time
        self.complete = sys.getprofile() is None  # under a profiler, what runs cannot be seen

    def line_with(self, name: Any) -> str | None:
        """A line of the user's that spells a name."""
        for code in self.globals:
            for i in dis.get_instructions(code):
                if type(i.argval) is type(name) and i.argval == name and i.positions and i.positions.lineno:
                    return f"{code.co_filename}:{i.positions.lineno}"
        return None

    def line_reading(self, name: str) -> str | None:
        """A line of the user's that loads a container for anything but to add to it."""
        for code in self.globals:
            for i, following in itertools.pairwise(dis.get_instructions(code)):
                loads = i.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR") and i.argval == name
                if loads and following.argval not in ("append", "extend") and i.positions:
                    return f"{code.co_filename}:{i.positions.lineno}"
        return None

    @contextmanager
    def watching(self) -> Iterator[None]:
        seen: dict[int, CodeType] = {}  # by id, since equal code may have different globals

        def note(frame: FrameType, event: str, function: Any) -> None:
            if event == "call" and id(frame.f_code) in _COPIERS:
                self.names.copied.add(id(frame.f_locals[frame.f_code.co_varnames[0]]))
            elif event == "call" and id(code := frame.f_code) not in seen:
                seen[id(code)] = code
                if _is_written_by_user(code, frame.f_globals):
                    self.globals[code] = frame.f_globals
                    self.names.include(names_in(code))
                elif code.co_filename.startswith(_LAYERS):
                    self.layer_names.update(code.co_names)
            elif event == "c_call" and function.__qualname__ in _CLOCKS:
                filename = frame.f_code.co_filename
                if is_users(filename) and not package_of(filename):  # a package's logger may ask too
                    self.clock = f"{filename}:{frame.f_lineno}"

        if not self.complete:
            yield
            return
        collects = gc.isenabled()
        gc.disable()  # or unrelated finalizers and callbacks would pass for the function's own code
        sys.setprofile(note)
        try:
            yield
        finally:
            sys.setprofile(None)
            if collects:
                gc.enable()
