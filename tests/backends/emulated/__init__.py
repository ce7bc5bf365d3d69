"""The device `emulated`, which runs the kernels written for an NVIDIA GPU, tensor cores included, on the host."""

import ctypes
import mmap
import re
import struct
import subprocess
import tempfile
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np

import autodiff as ad
from backends import cache as kernel_cache
from backends.building import CompilerLog
from backends.codegen.dialects import Dialect
from backends.cuda.backend import machine_with
from backends.generated import KernelBackend
from dispatch.layout import round_up

_DIALECT = Dialect(str(Path(__file__).with_name("cuda.h")), "static void {name}({parameters})", True, "")
_COMMAND = "c++ -O1 -w -shared -fPIC -fno-strict-aliasing -ffp-contract=off -U_FORTIFY_SOURCE -fcf-protection=none"
_COMMAND += " -std=gnu++14"  # the <cmath> of later standards takes longer to read than most kernels take to build
_CHECKS = "-fsanitize=alignment -fsanitize-undefined-trap-on-error"
_ENTRY = """
extern "C" void launch_{name}(u32 blocks, u64 shared_bytes, char **given) {{
    static char **arguments;
    arguments = given;
    run_grid(blocks, shared_bytes, [] {{ {name}({arguments}); }});
}}"""
_lock, _libc = threading.Lock(), ctypes.CDLL(None)


def _compiled(text):
    with tempfile.TemporaryDirectory() as folder:
        command = [*_COMMAND.split(), *_CHECKS.split(), "-x", "c++", "-", "-o", f"{folder}/kernels.so"]
        if (done := subprocess.run(command, input=text, capture_output=True, text=True)).returncode:
            raise CompilerLog(done.stderr)
        return Path(folder, "kernels.so").read_bytes()


def _entry(text, name):
    parameters = re.search(rf"static void {name}\((.*)\) {{", text)[1].split(", ")
    kinds = [parameter.rpartition(" ")[0] for parameter in parameters]
    arguments = [f"*({x} *)arguments[{n}]" if "struct" in x else f"({x} *)arguments[{n}]" for n, x in enumerate(kinds)]
    return _ENTRY.format(name=name, arguments=", ".join(arguments))


_DECLARED = re.compile(r"(?:extern )?SHARED i64 scratch\[(\d*)\].*")


class EmulatedBackend(KernelBackend):
    """With few multiprocessors, so that small problems get the tiles of large ones."""

    @classmethod
    def discover(cls):
        return [ad.DeviceInfo("an emulated GPU")]

    def __init__(self, device):
        machine = machine_with(2)
        target = replace(machine.target, routine_for=lambda kernel: None)
        machine = replace(machine, dialect=_DIALECT, target=target)
        super().__init__(device, machine, machine, most_programs=1)

    def reserve(self, nbytes):
        """The page after it cannot be read, so that a kernel which overruns its buffer crashes."""
        aligned, size = round_up(nbytes, 16), round_up(nbytes, mmap.PAGESIZE)
        pages = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
        _libc.mprotect(ctypes.c_void_p(pages.ctypes.data + size), mmap.PAGESIZE, 0)
        return pages[size - aligned :][:nbytes]

    def overwrite(self, buffer, array):
        buffer[: array.nbytes] = array.reshape(-1).view(np.uint8)

    def read(self, buffer, start, array):
        array.reshape(-1).view(np.uint8)[:] = buffer[start : start + array.nbytes]

    def alias(self, place, layout):
        return place[0][place[1] * layout.dtype.itemsize :]

    def build(self, text, names):
        text = _DECLARED.sub("", text) + "".join(_entry(text, name) for name in names)
        with tempfile.NamedTemporaryFile(suffix=".so") as file:
            file.write(kernel_cache.fetch([_COMMAND, _CHECKS, text], lambda: _compiled(text)))
            file.flush()
            library = ctypes.CDLL(file.name)
        return [library[f"launch_{name}"] for name in names]

    def _starter(self, function, source):
        declared = _DECLARED.search(source.text)
        shared = ctypes.c_uint64(source.launch_shared_bytes or (8 * int(declared[1]) if declared else 0))

        def start(addresses):
            with _lock:
                function(source.blocks, shared, (ctypes.c_void_p * len(addresses))(*addresses))

        return start

    def launcher(self, function, source, operations):
        start = self._starter(function, source)

        def launch(buffers, fields):
            numbers = np.frombuffer(struct.pack(source.fields, *fields), np.uint8).copy()
            start([x.ctypes.data for x in (*buffers, numbers)])

        return launch

    def replayer(self, kernels, count):
        starters = [self._starter(kernel.function, kernel.source) for kernel in kernels]

        def replay(given):
            for start, kernel in zip(starters, kernels):
                homes = [x.buffer if x.position is None else given[x.position] for x in kernel.pointers]
                start([home.ctypes.data + x.offset * x.itemsize for home, x in zip(homes, kernel.pointers)])

        return replay
