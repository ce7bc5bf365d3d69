"""Time many tilings of matmuls on a CUDA GPU, beside the one that the generator's rule picks.

    python tilings.py [--tf32] [--json times.json]

The rule's constants, in `backends/codegen/grid/tiling.py`, are a least-squares fit to the logarithms of these times.
"""

import argparse
import json
import multiprocessing
from unittest import mock

import autodiff as ad
from backends.building import Bound, Pointer
from backends.codegen.grid import tiling
from backends.codegen.source import program, render
from backends.cuda import driver, nvrtc
from backends.cuda.graphs import Graph
from dispatch.ir import index as ix
from dispatch.ir import values
from dispatch.ir.expr import Buffer
from dispatch.ir.kernel import Form, Kernel, Store
from dispatch.registry import backend_for

REPEATS = 20
# Batch, rows, columns, depth, and whether each operand is transposed.
SHAPES = [
    (1, 32, 32, 64, "nt"), (1, 128, 256, 784, "nt"), (1, 128, 128, 256, "nt"), (1, 128, 10, 128, "nt"),
    (1, 256, 784, 128, "tn"), (1, 1024, 512, 128, "nt"), (1, 1024, 128, 512, "nn"), (1, 1024, 384, 128, "nt"),
    (1, 1024, 128, 128, "nn"), (1, 128, 512, 1024, "tn"), (1, 128, 128, 1024, "tn"), (64, 64, 64, 32, "nt"),
    (64, 64, 32, 64, "nn"), (1, 32, 512, 128, "nt"), (1, 32, 128, 512, "nn"), (1, 1024, 64, 64, "nt"),
    (1, 64, 64, 1024, "tn"), (1, 32, 12544, 144, "nn"), (1, 16, 12544, 288, "nn"), (1, 16, 50176, 9, "nn"),
    (64, 32, 144, 196, "nt"), (1, 64, 10, 1568, "nt"), (1, 8192, 1536, 384, "nt"), (1, 384, 1536, 8192, "tn"),
    (1, 2048, 2048, 2048, "nn"), (1, 500, 300, 700, "nn"), (192, 256, 256, 64, "nt"), (192, 256, 64, 256, "nn"),
    (192, 256, 64, 256, "tn"),
]  # fmt: skip


def build(shape, tile, machine, architecture):
    *sizes, order = shape
    batch, m, n, k = map(ix.var, ("batch", "m", "n", "k"), sizes)
    out, a, b = (Buffer(ad.float32, 1 << 24) for _ in range(3))
    left = values.load(a, ix.ravel((batch, m, k) if order[0] == "n" else (batch, k, m)))
    right = values.load(b, ix.ravel((batch, k, n) if order[1] == "n" else (batch, n, k)))
    kernel = Kernel(
        Form.MATMUL, (batch, m, n), (Store(out, ix.ravel((batch, m, n)), values.dot(k, left, right, tile.tf32)),), k
    )
    with mock.patch.object(tiling, "choose_tile", return_value=tile):
        source = render([kernel], [out, a, b], [], machine)
    return source, nvrtc.binary(program([source], machine), architecture)


def microseconds(backend, source, binary, pointers):
    function = driver.created("cuModuleGetFunction", driver.created("cuModuleLoadData", binary), source.name.encode())
    graph = Graph([Bound(function, source, pointers, "")] * REPEATS, 0, overlapped=False)
    return min(backend.timed(lambda: graph([]))[1] for _ in range(3)) / REPEATS * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tf32", action="store_true", help="include the tiles for tensor cores")
    parser.add_argument("--tilings", type=int, default=120, help="how many of the rule's favourites to time")
    parser.add_argument("--json", help="also write the times to this file")
    args = parser.parse_args()
    backend = backend_for(ad.device("cuda"))
    machine, times = backend.eager_machine, []
    pointers = [Pointer(ad.randn(1 << 24, device="cuda").storage.buffer, None, 0, 4) for _ in range(3)]
    candidates = tiling.candidates(machine.threads, machine.shared_bytes // 4, args.tf32)
    with multiprocessing.get_context("spawn").Pool() as pool:
        for shape in SHAPES:
            ranked = sorted(
                candidates, key=lambda t: tiling.cycles(t, shape[:4], machine.threads, machine.target.units)
            )
            built = pool.starmap(
                build, [(shape, tile, machine, backend.architecture) for tile in ranked[: args.tilings]]
            )
            own = [(microseconds(backend, *each, pointers), tile) for each, tile in zip(built, ranked)]
            print(shape, f"rule {own[0][0]:.2f} µs {tuple(own[0][1])}, best {min(own)[0]:.2f} µs {tuple(min(own)[1])}")
            times += [(shape, tile, time) for time, tile in own]
    if args.json:
        with open(args.json, "w") as file:
            json.dump(times, file)


if __name__ == "__main__":
    main()
