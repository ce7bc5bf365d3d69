"""Compiles CUDA C++. It needs no GPU and no header.

CuPy's own wrapper is not used, since it flushes denormal operands to zero and holds the GIL while it works.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from typing import NamedTuple

from backends import cache as kernel_cache
from backends.building import CompilerLog
from backends.cuda import driver, toolkit
from dispatch.errors import DeviceUnavailableError

_OLDEST_OF_RELEASE = {12: 50, 13: 75}  # compute capabilities, only to say which release to install
_PACKAGES = {12: "nvidia-cuda-nvrtc-cu12", 13: "nvidia-cuda-nvrtc"}


class Compiler(NamedTuple):
    library: ctypes.CDLL
    version: tuple[int, int]
    architectures: list[int]


def installed() -> Iterator[Compiler]:
    for library in toolkit.libraries("nvrtc"):
        if hasattr(library, "nvrtcGetSupportedArchs"):  # which came with CUDA 11.2
            major, minor, count = c_int(), c_int(), c_int()
            library.nvrtcVersion(byref(major), byref(minor))
            library.nvrtcGetNumSupportedArchs(byref(count))
            library.nvrtcGetSupportedArchs(architectures := (c_int * count.value)())
            yield Compiler(library, (major.value, minor.value), list(architectures))


@cache
def compiler_for(architecture: int) -> Compiler:
    """The first installed NVRTC that knows a compute capability, such as 90, and whose code the driver can load."""
    faults = []
    for compiler in installed():
        name = "NVRTC {}.{}".format(*compiler.version)
        if not driver.supports(compiler.version[0]):
            faults.append(f"{name} is too new for this driver")
        elif architecture not in compiler.architectures:
            faults.append(f"{name} does not compile for sm_{architecture}")
        else:
            return compiler
    cause = ", and ".join(dict.fromkeys(faults)) or "NVRTC, CUDA's compiler, was not found"
    raise DeviceUnavailableError(f"{cause}; {_remedy(architecture)}")


def _remedy(architecture: int) -> str:
    releases = [release for release, oldest in _OLDEST_OF_RELEASE.items() if oldest <= architecture]
    if not releases:
        return "the card is too old for CUDA 12, so use it through OpenCL: pip install pyopencl"
    if usable := list(filter(driver.supports, releases)):
        return f"pip install --upgrade {_PACKAGES[max(usable)]}"
    return "update NVIDIA's driver to one that supports CUDA 12"


def binary(text: str, architecture: int) -> bytes:
    """Machine code for one compute capability."""
    nvrtc, version, _ = compiler_for(architecture)
    options = [f"--gpu-architecture=sm_{architecture}", "--fmad=false", "--std=c++17", "-w"]
    return kernel_cache.fetch([f"nvrtc {version}", *options, text], lambda: _compile(nvrtc, text, options))


def _compile(nvrtc: ctypes.CDLL, text: str, options: list[str]) -> bytes:
    program = c_void_p()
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
