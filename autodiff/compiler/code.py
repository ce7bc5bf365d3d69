"""Which Python code ran during a capture, and which names it reads."""

from __future__ import annotations

import dis
import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

from dispatch.graph.capture import OWN_CODE

_STANDARD = os.path.join(sysconfig.get_path("stdlib"), "")
_LAYERS = os.path.join(OWN_CODE[0], "nn", "modules", "")
_NUMERIC_LIBRARIES = ("numpy", "ml_dtypes", "tqdm", "pyopencl", "cupy", "pytools")


@lru_cache(maxsize=1 << 12)
def is_users(filename: str) -> bool:
    """Whether a file may hold a model or its settings. An installed package may."""
    if filename.startswith((*OWN_CODE, "<frozen")):
        return False
    package = filename.partition("-packages" + os.sep)[2].partition(os.sep)[0]
    return package not in _NUMERIC_LIBRARIES if package else not filename.startswith(_STANDARD)


def is_users_class(cls: type) -> bool:
    module = sys.modules.get(cls.__module__)
    return cls.__module__ == "__main__" or module is None or is_users(getattr(module, "__file__", None) or _STANDARD)


class Reads(NamedTuple):
    """Names, each with a line that uses it. A name that is only ever counted up, as in `calls += 1`, is not read."""

    variables: dict[str, str]  # globals, whether read or written
    names: dict[Any, str]  # variables, attributes and constants that are read


@lru_cache(maxsize=1 << 12)
def reads_of(code: CodeType, filename: str) -> Reads:
    found = Reads({}, {})
    instructions = [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
    for n, instruction in enumerate(instructions):
        kind, name = instruction.opname, instruction.argval
        line = f"{filename}:{instruction.positions and instruction.positions.lineno}"
        if kind in ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL"):
            found.variables.setdefault(name, line)
        if kind.startswith("LOAD_") and not kind.startswith(("LOAD_FAST", "LOAD_CLOSURE")):
            for each in name if isinstance(name, tuple) else (name,):
                if isinstance(each, str | int) and not _counts_up(instructions[n + 1 : n + 7]):
                    found.names.setdefault(each, line)
    return found


def _counts_up(following: list[dis.Instruction]) -> bool:
    """Whether what has just been loaded is the `x` of `x += 1` or of `x[key] += 1`."""
    steps = [
        "1" if i.opname in ("LOAD_CONST", "LOAD_SMALL_INT") else i.opname if i.opname == "COPY" else i.argrepr or "[]"
        for i in following
    ]
    return steps[:2] == ["1", "+="] or steps == ["1", "COPY", "COPY", "[]", "1", "+="]


class Ran:
    """The user's code that has run, with its globals, and all that it and the built-in layers read."""

    def __init__(self) -> None:
        self.globals: dict[CodeType, dict[str, Any]] = {}
        self.names: dict[Any, str] = {}

    def _note(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "call" and (code := frame.f_code) not in self._seen:
            self._seen.add(code)
            if is_users(code.co_filename):
                self.globals[code] = frame.f_globals

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._seen: set[CodeType] = set()
        sys.setprofile(self._note)
        try:
            yield
        finally:
            sys.setprofile(None)
        for code in [*self.globals, *(code for code in self._seen if code.co_filename.startswith(_LAYERS))]:
            self.names = reads_of(code, code.co_filename).names | self.names
