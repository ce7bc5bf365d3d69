"""Compiles CUDA C++. It needs no GPU and no header.

CuPy's own wrapper is not used, since it flushes denormal operands to zero and holds the interpreter while it works.
"""

from __future__ import annotations

import ctypes
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache

from backends import cache as kernel_cache
from backends.building import CompilerLog
from backends.cuda import toolkit
from dispatch.errors import DeviceUnavailableError


@cache
def library() -> ctypes.CDLL:
    if (found := toolkit.library("nvrtc")) is None:
        raise DeviceUnavailableError("NVRTC, CUDA's compiler, was not found; pip install 'cupy-cuda13x[ctk]', or 12x")
    return found


@cache
def version() -> tuple[int, int]:
    major, minor = c_int(), c_int()
    library().nvrtcVersion(byref(major), byref(minor))
    return major.value, minor.value


def binary(text: str, architecture: int) -> bytes:
    """Machine code for one compute capability, such as 90."""
    options = [f"--gpu-architecture=sm_{architecture}", "--fmad=false", "--std=c++17", "-w"]
    return kernel_cache.fetch([f"nvrtc {version()}", *options, text], lambda: _compile(text, options))


def _compile(text: str, options: list[str]) -> bytes:
    nvrtc, program = library(), c_void_p()
    nvrtc.nvrtcCreateProgram(byref(program), text.encode(), b"kernels.cu", 0, None, None)

    def output(kind: str) -> bytes:
        size = c_size_t()
        nvrtc[f"nvrtcGet{kind}Size"](program, byref(size))
        data = ctypes.create_string_buffer(size.value)
        nvrtc[f"nvrtcGet{kind}"](program, data)
        return data.raw

    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), (c_char_p * len(options))(*map(str.encode, options))):
            raise CompilerLog(output("ProgramLog").rstrip(b"\0").decode(errors="replace"))
        return output("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))
