"""Finds the C compiler, asks it what this processor can do, and builds shared libraries with it."""

from __future__ import annotations

import ctypes
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import warnings
from functools import cache
from pathlib import Path

from backends import cache as kernel_cache
from backends.building import CompilerLog

# No flag here changes a value. The two -fno-* only let comparisons and sqrt be vectorised.
_FLAGS = [
    "-O2",
    "-ftree-vectorize",
    "-fopenmp-simd",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fPIC",
    "-w",
]


class Toolchain:
    def __init__(self, command: list[str], macros: str) -> None:
        self.command, self.macros = command, macros
        self.vector_bytes = 64 if "__AVX512F__" in macros else 32 if "__AVX__" in macros else 16
        self.registers = 32 if "__AVX512F__" in macros or "__aarch64__" in macros else 16
        self.flags = _FLAGS + ["-mprefer-vector-width=512"] * (self.vector_bytes == 64)
        self.flags += ["-fvect-cost-model=dynamic", "-fpeel-loops", "-fno-tree-pre", "-fno-thread-jumps"] * (
            "__clang__" not in macros
        )

    def load(self, text: str) -> ctypes.CDLL:
        """The macros name the compiler's version and each instruction set in use, so they identify the binary."""
        binary = kernel_cache.fetch([*self.command, *self.flags, self.macros, text], lambda: self._compile(text))
        try:
            return _loaded(binary, None)
        except OSError:  # the temporary folder may be full, or mounted noexec
            return _loaded(binary, kernel_cache.folder())

    def _compile(self, text: str) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "kernels.so")
            arguments = [*self.flags, "-shared", "-pipe", "-x", "c", "-", "-o", str(output), "-lm", "-pthread"]
            done = subprocess.run([*self.command, *arguments], input=text, capture_output=True, text=True)
            if done.returncode:
                raise CompilerLog(done.stderr or f"{self.command[0]} exited with status {done.returncode}")
            return output.read_bytes()


def _loaded(binary: bytes, folder: Path | None) -> ctypes.CDLL:
    with tempfile.NamedTemporaryFile(suffix=".so", dir=folder) as file:
        file.write(binary)
        file.flush()
        return ctypes.CDLL(file.name)


@cache
def find(chosen: str | None) -> Toolchain | None:
    """The compiler that `CC` names, or else the first usual one that works."""
    native = "-march=native" if platform.machine().lower() in ("x86_64", "amd64") else "-mcpu=native"
    for command in [shlex.split(chosen)] if chosen else [["cc"], ["gcc"], ["clang"]]:
        own_choice = any(word.startswith(("-march=", "-mcpu=")) for word in command)
        for tuning in ([] if own_choice else [native], []) if shutil.which(command[0]) else ():
            probe = [*command, *tuning, "-dM", "-E", "-x", "c", os.devnull]
            if (
                done := subprocess.run(probe, capture_output=True, text=True)
            ).returncode == 0 and "__GNUC__" in done.stdout:
                return Toolchain([*command, *tuning], "\n".join(sorted(done.stdout.splitlines())))
    return None


def current() -> Toolchain | None:
    """The compiler to use now. That there is none is said once."""
    return _found_or_warned(os.environ.get("CC"))


@cache
def _found_or_warned(chosen: str | None) -> Toolchain | None:
    if (found := find(chosen)) is None:
        warnings.warn(
            f"No working C compiler was found{f' (CC is {chosen!r})' if chosen else ''}, so compiled functions run "
            "through NumPy, several times slower. Install gcc or clang, or set CC to one.",
            stacklevel=1,
        )
    return found
