"""Finds the CUDA toolkit's libraries, whether they came from pip, conda or the system."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from pathlib import Path


def library(name: str) -> ctypes.CDLL | None:
    paths = [str(path) for folder in sys.path for path in _in_wheels(folder, name)]
    paths += [f"lib{name}.so{version}" for version in ("", ".13", ".12")]
    with contextlib.suppress(ImportError, RuntimeError):
        from cuda.pathfinder import load_nvidia_dynamic_lib

        paths.insert(0, load_nvidia_dynamic_lib(name).abs_path or "")
    for path in filter(None, paths):
        with contextlib.suppress(OSError):
            found = ctypes.CDLL(path)
            for builtins in Path(path).parent.glob(f"lib{name}-builtins.so.*"):  # NVRTC opens it by its bare name
                ctypes.CDLL(str(builtins))
            return found
    return None


def _in_wheels(folder: str, name: str) -> list[Path]:
    return sorted(Path(folder, "nvidia").glob(f"*/lib/lib{name}.so.*"), reverse=True)
