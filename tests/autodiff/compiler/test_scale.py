"""Long runs, long graphs and large tensors."""

import gc
import sys
import time
import tracemalloc

import numpy as np
import pytest

import autodiff as ad
from autodiff import nn
from autodiff.compiler import CompiledFunction
from dispatch.fusion.providers import providers
from dispatch.plan.plan import Plan
from tests.autodiff.compiler.twins import Job, assert_replayed, batch
from tests.processes import finish, start
from tests.profiles import LONG, require_thorough, thorough


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def traced_memory():
    tracemalloc.start()  # NumPy reports its buffers there
    yield
    tracemalloc.stop()


@pytest.mark.parametrize("how", ["eager", "step", "model"])
def test_memory_is_flat(device, how, no_collector, traced_memory, monkeypatch):
    monkeypatch.setattr("dispatch.settings.compiles_always", True)  # so that every plan is made during the warm-up
    monkeypatch.setattr("dispatch.settings.deterministic", True)  # and eager mode makes none after it
    monkeypatch.setattr("backends.junk.ENABLED", False)  # which would be an upload for every tensor
    if how != "step" and device.type != "cpu":
        require_thorough(device)
    job, data = Job(ad.compile if how == "step" else lambda f: f, device=device), batch(device=device)
    job.model = ad.compile(job.model) if how == "model" else job.model

    def after(steps):
        for _ in range(steps):
            job.step(*data)
        ad.synchronize(device)
        allocated = tracemalloc.get_traced_memory()[0] if device.type == "cpu" else ad.memory_stats(device)["allocated"]
        return np.array([allocated, len(gc.get_objects()), sys.getallocatedblocks()])

    steps = 10_000 if thorough(device) or (how, device.type) == ("step", "cpu") else 300
    before = after(
        5 if device.type == "cpu" else 300
    )  # a device's launches fill more free lists, and keep some uploads
    allocated, objects, blocks = after(steps) - before
    assert_replayed(job.step)
    # On the CPU it counts Python's own memory too.
    assert (allocated < 2**20 if device.type == "cpu" else allocated == 0) and objects < 20
    assert blocks < 7000  # Python's free lists of tuples take up to 2,000 of each size


def test_a_long_chain_runs_backward_and_is_freed(no_collector):
    x = ad.ones(1, requires_grad=True)
    blocks, y = sys.getallocatedblocks(), x
    for _ in range(100_000):
        y = -y
    y.backward(retain_graph=True)
    del y
    assert x.grad.item() == 1
    assert sys.getallocatedblocks() - blocks < 10_000


def seconds_an_operation(operations):
    """To capture and to plan a chain of layers, forward and backward."""
    w = ad.ones(4, 4, requires_grad=True)

    def chain(x):
        for _ in range(operations // 8):
            x = (x @ w).tanh()
        x.sum().backward()

    start = time.process_time()
    graph = CompiledFunction(chain).graph(ad.ones(4, 4))
    captured = time.process_time()
    Plan(graph, providers())
    return (captured - start) / len(graph.nodes), (time.process_time() - captured) / len(graph.nodes)


def test_capture_and_planning_grow_linearly(device):
    if device.type != "cpu":
        require_thorough(device)
    ad.set_default_device(device)
    try:
        small, large = (seconds_an_operation(n) for n in (1000, 100_000 if thorough(device) else 8000))
    finally:
        ad.set_default_device(None)
    assert large[0] < 3 * small[0] and large[1] < 3 * small[1]


def test_200_recurrent_cells_compile_in_30_seconds(device, tmp_path):
    require_thorough(device)
    code = f"""
import time, autodiff as ad
cell, xs = ad.nn.LSTMCell(16, 32).to("{device}"), ad.randn(200, 8, 16).to("{device}")
optimizer = ad.optim.SGD(cell.parameters(), 0.01)

@ad.compile
def step(xs):
    optimizer.zero_grad()
    state, loss = None, 0
    for x in xs:
        state = cell(x, state)
        loss = loss + state[0].square().mean()
    loss.backward()
    optimizer.step()
    return loss

start = time.perf_counter()
first = step(xs).item()
print(time.perf_counter() - start, step(xs).item() < first)
"""
    caches = dict.fromkeys(["AUTODIFF_CACHE", "POCL_CACHE_DIR", "CUDA_CACHE_PATH"], tmp_path)
    seconds, learns = finish(start(code, **caches, PYOPENCL_NO_CACHE=1))[0].split()
    assert float(seconds) < 30 and learns == "True"


def test_an_unrolled_loop_shares_its_kernels(device):
    def distinct(cells):
        cell = nn.GRUCell(3, 4).to(device)

        def run(xs):
            state = None
            for x in xs:
                state = cell(x, state)
            state.sum().backward()

        return len({kernel.source for kernel in ad.compile(run).plan(ad.ones(cells, 2, 3).to(device)).kernels})

    assert distinct(40 if LONG else 24) <= distinct(12) + 6


@pytest.mark.parametrize("compile", [lambda f: f, ad.compile], ids=["eager", "compiled"])
def test_more_than_2_to_the_31_elements(device, compile):
    require_thorough(device)
    size = 2**31 + 1000
    try:
        x = ad.zeros(size, dtype=ad.uint8, device=device)
    except ad.OutOfMemoryError as error:
        if device.type != "opencl":
            raise
        pytest.skip(str(error))  # its driver limits the size of one buffer
    x[size - 7] = 5
    y, total, position = compile(lambda x: (y := x + 1, y.sum(), y.argmax()))(x)
    assert (total.item(), position.item(), y[size - 8 : size - 5].tolist()) == (size + 5, size - 7, [1, 6, 1])
