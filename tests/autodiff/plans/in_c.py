"""Builds an exported plan with a C `main` that calls it on what comes through its standard input."""

import os
import re
import shutil
import subprocess
from typing import NamedTuple

import numpy as np

from autodiff.testing.samples import on_host
from dispatch import dtypes

STRICT = ["-std=c11", "-Wall", "-Wextra", "-pedantic", "-Werror"]
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
GCC, SANITIZED = ["gcc", "-O2"], ["gcc", "-O0", *SANITIZERS]
CLANG = ["clang", "-O2"] if shutil.which("clang") or os.environ.get("CI") else GCC  # which only CI must have
OK, BAD_INDEX, ZERO_DIVISOR, BAD_VALUE = range(4)

_DTYPES = {dtype.name: dtype.numpy for dtype in dtypes.ALL}
_MAIN = """
#include <stdio.h>
#include <stdlib.h>
#include "net.h"
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes)
#endif
#define BYTES(port) (net_##port##_SIZE * sizeof(net_##port##_TYPE))

static net_model model;

int main(void) {{
    {allocate}
    net_reset(&model);
    {poison}
    {setup}
    while (getchar() != EOF) {{
        {read}
        putchar(net_run({arguments}));
        {write}
    }}
    for (const net_tensor_info *x = net_tensors; x->name; x++)
        fwrite(net_get_tensor(&model, x->name, NULL), 1, x->bytes, stdout);
    {free}
    return 0;
}}
"""


class Call(NamedTuple):
    status: int
    inputs: list  # as the call left them
    outputs: list


def command(*words, **options):
    """Its output. It must succeed without a complaint."""
    done = subprocess.run([str(word) for word in words], capture_output=True, timeout=900, **options)
    assert done.returncode == 0 and not done.stderr, done.stderr.decode(errors="replace")[:4000]
    return done.stdout


class Exported:
    """`setup` is C that runs after the reset."""

    def __init__(self, plan, folder, setup=""):
        plan.export_c(folder, "net")
        self.folder, header = folder, (folder / "net.h").read_text()
        macros = dict(re.findall(r"^#define net_(\w+) (.*)", header, re.MULTILINE))
        self.ports = {
            port: (dtype, [int(macros[f"{port}_DIM{n}"]) for n in range(int(macros[f"{port}_RANK"]))])
            for port, dtype in re.findall(r'^#define net_(\w+)_DTYPE "(\w+)"', header, re.MULTILINE)
        }
        listed = re.findall(r'^ \*     "(.*)": (\w+)\[(.*)\], \w+', header, re.MULTILINE)
        self.tensors = {name: (dtype, [int(n) for n in re.findall(r"\d+", shape)]) for name, dtype, shape in listed}

        # The sanitizer sees no overrun from one member of a struct into the next, so each gets a poisoned gap.
        member = re.compile(r"^    \w+ ((?:state|scratch|work)\w+)\[\d+\];", re.MULTILINE)
        (folder / "net.h").write_text(member.sub(r"\g<0> char after_\1[256];", header))

        def each(form, start=""):
            return " ".join(form.replace("@", port) for port in self.ports if port.startswith(start))

        main = _MAIN.format(
            allocate=each("net_@_TYPE *@ = malloc(BYTES(@));"),
            poison=" ".join(f"ASAN_POISON_MEMORY_REGION(model.after_{x}, 256);" for x in member.findall(header)),
            setup=setup,
            read=each("if (fread(@, 1, BYTES(@), stdin) != BYTES(@)) { abort(); }", "INPUT"),
            arguments=", ".join(["&model", *self.ports]),
            write=each("fwrite(@, 1, BYTES(@), stdout);"),
            free=each("free(@);"),
        )
        (folder / "main.c").write_text(main)

    def build(self, compiler=SANITIZED):
        command(*compiler, *STRICT, "net.c", "main.c", "-lm", "-o", "main", cwd=self.folder)
        return self

    def run(self, *batches, runner=()):
        """A call for each batch, from the exported state, and then the state by name."""
        given = b"".join(b"!" + b"".join(on_host(x).tobytes() for x in batch) for batch in batches)
        (self.folder / "given").write_bytes(given)
        with (self.folder / "given").open("rb") as file:
            rest = memoryview(command(*runner, self.folder / "main", stdin=file))

        def take(dtype, shape):
            nonlocal rest
            array = np.frombuffer(rest, _DTYPES[dtype], int(np.prod(shape))).reshape(shape)
            rest = rest[array.nbytes :]
            return array

        def all_of(start):
            return [take(*kind) for port, kind in self.ports.items() if port.startswith(start)]

        calls = [Call(int(take("uint8", [])), all_of("INPUT"), all_of("OUTPUT")) for _ in batches]
        state = {name: take(*kind) for name, kind in self.tensors.items()}
        assert not rest
        return calls, state
