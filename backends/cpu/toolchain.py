"""Finds the C compiler, asks it what this processor can do, and builds shared libraries with it."""

from __future__ import annotations

import ctypes
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import warnings
from functools import cache
from pathlib import Path

from backends import cache as kernel_cache
from backends.building import CompilerLog
from dispatch.errors import KernelError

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
_WINDOWS = sys.platform == "win32"
# ziglang is the `cc` extra. With -P, a folder named ziglang beside the user's script is not run in its place.
_USUAL = [["cc"], ["gcc"], ["clang"], [sys.executable, "-P", "-m", "ziglang", "cc"]]
REMEDY = "Install gcc or clang, or pip install ziglang (the cc extra); CC chooses among compilers"


class Toolchain:
    def __init__(self, command: list[str], macros: str) -> None:
        self.command, self.macros = command, macros
        self.vector_bytes = 64 if "__AVX512F__" in macros else 32 if "__AVX__" in macros else 16
        self.registers = 32 if "__AVX512F__" in macros or "__aarch64__" in macros else 16
        self.flags = _FLAGS + ["-mprefer-vector-width=512"] * (self.vector_bytes == 64)
        self.flags += ["-fvect-cost-model=dynamic", "-fpeel-loops", "-fno-tree-pre", "-fno-thread-jumps"] * (
            "__clang__" not in macros
        )
        # Python on Windows does not look on the path for the libraries that a library needs.
        self._libraries = ["-static-libgcc"] if "#define _WIN32 " in macros else ["-lm", "-pthread"]

    def load(self, text: str) -> ctypes.CDLL:
        """Build and load `text`. The macros name the compiler's version and instruction sets, so they key the cache."""
        identity = [*self.command, *self.flags, self.macros, text]
        try:
            return _loaded(kernel_cache.fetch(identity, lambda: self.compile(text)), identity)
        except OSError as error:
            raise KernelError(
                f"a kernel's library could not be written or loaded: {error}. If the disk is full or may not hold "
                "programs, make room, or set TMPDIR and AUTODIFF_CACHE to another folder"
            ) from None

    def compile(self, text: str) -> bytes:
        """A shared library."""
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "kernels.so")
            arguments = [*self.flags, "-shared", "-pipe", "-x", "c", "-", "-o", str(output), *self._libraries]
            done = _run([*self.command, *arguments], text)
            if done.returncode:
                raise CompilerLog(done.stderr or f"{self.command[0]} exited with status {done.returncode}")
            return output.read_bytes()


def _run(command: list[str], text: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, input=text, capture_output=True, encoding="utf-8", errors="replace")


def _loaded(binary: bytes, identity: list[str]) -> ctypes.CDLL:
    """Load a private copy, which another host that shares the cache cannot delete, or else the cache's own file.

    The temporary folder may be full, or mounted noexec. Windows goes to the cache first: it cannot remove a library
    that is loaded, so every copy would stay behind.
    """
    if _WINDOWS and (entry := kernel_cache.entry(identity)):
        return ctypes.CDLL(str(entry))
    try:
        return _loaded_copy(binary)
    except OSError:
        if (entry := kernel_cache.entry(identity)) is None:
            raise
        return ctypes.CDLL(str(entry))


def _loaded_copy(binary: bytes) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        (path := Path(folder, "kernels.so")).write_bytes(binary)
        return ctypes.CDLL(str(path))


@cache
def find(chosen: str | None) -> Toolchain | None:
    """The compiler that `CC` names, or else the first usual one that works."""
    native = "-march=native" if platform.machine().lower() in ("x86_64", "amd64") else "-mcpu=native"
    for command in _commands((chosen or "").strip()):
        own_choice = any(word.startswith(("-march=", "-mcpu=")) for word in command)
        for tuned in [command] if own_choice else [[*command, native], command]:
            if _suits(macros := _macros(tuned)):
                return Toolchain(tuned, macros)
    return None


def _commands(chosen: str) -> list[list[str]]:
    """`CC` is a program's path, which may hold spaces, or a command line. On Windows a backslash escapes nothing."""
    if not chosen:
        return _USUAL
    if shutil.which(chosen):
        return [[chosen]]
    try:
        return [shlex.split(chosen.replace("\\", "\\\\") if _WINDOWS else chosen)]
    except ValueError:  # a quote is not closed
        return []


def _macros(command: list[str]) -> str:
    """What a compiler predefines, or nothing if it does not run."""
    try:
        done = _run([*command, "-dM", "-E", "-x", "c", "-"], "")
    except OSError:
        return ""
    return "" if done.returncode else "\n".join(sorted(done.stdout.splitlines()))


def _suits(macros: str) -> bool:
    """Kernels need GNU C and 64-bit pointers. GCC for Windows does not align the stack for AVX, so that crashes."""
    misaligns = "#define _WIN32 " in macros and "__AVX__" in macros and "__clang__" not in macros
    return "__GNUC__" in macros and "__SIZEOF_POINTER__ 8" in macros and not misaligns


def current() -> Toolchain | None:
    """The compiler to use now. If there is none, a warning says so once."""
    return _found_or_warned(os.environ.get("CC"))


@cache
def _found_or_warned(chosen: str | None) -> Toolchain | None:
    if (found := find(chosen)) is None:
        warnings.warn(
            f"No working C compiler was found{f' (CC is {chosen!r})' if chosen else ''}, so compiled functions run "
            f"through NumPy, several times slower. {REMEDY}.",
            stacklevel=1,
        )
    return found
