"""Finds the CUDA toolkit's libraries, whether they came from pip, conda or the system."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from collections.abc import Iterator
from pathlib import Path


def libraries(name: str) -> Iterator[ctypes.CDLL]:
    """Lazily yield each installed release of a library that loads. The release that CuPy would use comes first."""
    for path in _paths(name):
        try:
            found = ctypes.CDLL(path)
            for builtins in Path(path).parent.glob(_file_names(f"{name}-builtins")):  # NVRTC opens it by its bare name
                ctypes.CDLL(str(builtins))
        except OSError:
            continue
        yield found


def _paths(name: str) -> Iterator[str]:
    with contextlib.suppress(ImportError, RuntimeError):
        from cuda.pathfinder import load_nvidia_dynamic_lib

        yield from filter(None, [load_nvidia_dynamic_lib(name).abs_path])
    in_wheels = ("*/bin/**/" if sys.platform == "win32" else "*/lib/") + _file_names(name)
    for folder in sys.path:
        yield from map(str, sorted(Path(folder, "nvidia").glob(in_wheels), key=lambda path: path.name, reverse=True))
    yield from (f"lib{name}.so{version}" for version in ("", ".13", ".12"))


def _file_names(name: str) -> str:
    return f"{name}64_*.dll" if sys.platform == "win32" else f"lib{name}.so.*"
