"""Time many tilings of the benchmark jobs' matmuls on a CUDA GPU, beside the one that the generator's rule picks.

    python tilings.py [--workloads gpt,resnet] [--autocast | --tf32] [--json times.json]

The rule's constants, in `backends/codegen/grid/tiling.py`, are a least-squares fit to the logarithms of these times.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import other_models
import race
import workloads

import autodiff as ad
from backends.building import BoundKernel, KernelArgument
from backends.codegen.grid import tiling
from backends.codegen.grid.matmul import problem_of
from backends.codegen.source import program, render
from backends.cuda import driver, nvrtc
from backends.cuda.graphs import CudaGraph
from dispatch.ir.kernel import Form
from dispatch.registry import backend_for

REPEATS = 10


def matmuls_of(workload, device, autocast):
    """The generated matmuls of a training step, with their epilogues."""
    loss_of, optimizer = race.jobs_with(workload).build(ad, workload, device)
    step = ad.compile(race.plain_step(race.in_precision(ad, loss_of, device, autocast), optimizer))
    launches = step.plan(*race.pool_on(ad, workload, device)[0]).kernels
    kernels = [part for launch in launches if not launch.routine for part in launch.parts]
    return [kernel for kernel in kernels if kernel.form is Form.MATMUL and not kernel.row_groups]


def ranked(problem, machine):
    tiles = tiling.candidates(problem, machine)
    return sorted(tiles, key=lambda tile: tiling.cycles(tile, problem, machine.threads, machine.target.units))


def source_with(tile, kernel, machine):
    with mock.patch.object(tiling, "choose_tile", return_value=tile):
        return render([kernel], kernel.buffers, [], machine)


def pointers_for(buffers):
    """Integers come out as zero, which is a good index and leaves the fault word clear."""
    tensors = [ad.rand(x.size, device="cuda").to(x.dtype) for x in buffers]
    return [KernelArgument(x.storage.buffer, None, 0, x.dtype.itemsize) for x in tensors]


def microseconds(source, binary, pointers):
    function = driver.created("cuModuleGetFunction", driver.created("cuModuleLoadData", binary), source.name.encode())
    graph = CudaGraph([BoundKernel(function, source, pointers, "")] * REPEATS, 0, overlapped=False)
    return min(backend_for(ad.device("cuda")).timed(lambda: graph([]))[1] for _ in range(3)) / REPEATS * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", default=",".join([*workloads.NAMES, *other_models.MODELS]))
    parser.add_argument("--autocast", nargs="?", const="bfloat16")
    parser.add_argument("--tf32", action="store_true")
    parser.add_argument("--tilings", type=int, default=30, help="how many of the rule's favourites to time")
    parser.add_argument("--json", help="also write the times to this file")
    args = parser.parse_args()
    ad.set_float32_matmul_precision("high" if args.tf32 else "highest")
    backend = backend_for(ad.device("cuda"))
    machine, times = backend.eager_machine, []
    kernels = [kernel for name in args.workloads.split(",") for kernel in matmuls_of(name, "cuda", args.autocast)]
    for problem, kernel in {problem_of(kernel, machine): kernel for kernel in kernels}.items():
        tiles, pointers = ranked(problem, machine)[: args.tilings], pointers_for(kernel.buffers)
        sources = [source_with(tile, kernel, machine) for tile in tiles]
        with ThreadPoolExecutor() as pool:
            binaries = list(pool.map(lambda x: nvrtc.binary(program([x], machine), backend.architecture), sources))
        own = [microseconds(source, binary, pointers) for source, binary in zip(sources, binaries)]
        print(problem.shape, f"rule {own[0]:.2f} µs {tiles[0]}, best {min(own):.2f} µs {tiles[own.index(min(own))]}")
        times += [(problem, tile, time) for tile, time in zip(tiles, own)]
    if args.json:
        with open(args.json, "w") as file:
            json.dump(times, file, default=lambda arithmetic: arithmetic.value)


if __name__ == "__main__":
    main()
