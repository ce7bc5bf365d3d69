"""Generated CUDA compiles, which needs no GPU."""

import os

import pytest

import autodiff as ad
from backends import eager
from backends.codegen import grid
from backends.codegen.source import program, render, render_launch
from backends.cpu import CpuBackend
from backends.cuda import nvrtc
from backends.cuda.backend import machine_with
from dispatch import primitives as P
from dispatch.layout import layout_of
from examples.own_kernels import histogram, prefix_sum
from tests.backends.steps import STEPS, arguments

SMALL_LSTM, LARGE_GRU = ad.nn.LSTM(14, 10), ad.nn.GRU(14, 300).half()


@pytest.fixture(autouse=True)
def compiler():
    try:
        nvrtc.compiler_for(90)
    except ad.DeviceUnavailableError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


def own_kernels(x, labels, kernel, weight):
    return histogram(x, 5, -1.0, 1.0), prefix_sum(weight), ad.rand(9)


def templates(x, labels, kernel, weight):
    """Attention and both kinds of recurrence, in 16 bits and in 32."""
    x = x.flatten(1, 2).detach().requires_grad_()
    small, large = SMALL_LSTM(x)[0], LARGE_GRU(x.half())[0][..., :24]
    total = sum(ad.nn.functional.scaled_dot_product_attention(y, y, y).sum() for y in (small, large))
    return ad.autograd.grad(total, x)


def check_plan_compiles(monkeypatch, step, architecture):
    machine = machine_with(132, overlapped=architecture >= 90, architecture=architecture)
    monkeypatch.setattr(CpuBackend, "target", lambda self: machine.target)
    monkeypatch.setattr(CpuBackend, "runs_template", lambda self, *question: grid.has_room(machine, *question))
    sources = [render_launch(launch, machine) for launch in ad.compile(step).plan(*arguments()).kernels]
    binary = nvrtc.binary(program(sources, machine), architecture)
    assert all(source.name.encode() in binary for source in sources)


@pytest.mark.parametrize("step", [*STEPS, own_kernels, templates])
def test_plans_compile(monkeypatch, step):
    check_plan_compiles(monkeypatch, step, 90)


@pytest.mark.parametrize("architecture", [75, 80])
def test_16_bit_products_use_tensor_cores_where_there_are_any(monkeypatch, architecture):
    machine = machine_with(132, architecture=architecture)
    monkeypatch.setattr(CpuBackend, "target", lambda self: machine.target)
    (launch,) = ad.compile(lambda x: x @ x.T).plan(ad.ones(500, 90).half()).kernels
    source = render_launch(launch, machine)
    assert source.name.encode() in nvrtc.binary(program([source], machine), architecture)
    assert ("multiply_16x8x16_float16" in source.text) == (architecture >= 80)


def check_elementwise_compiles(architecture):
    machine, sources = machine_with(132, architecture=architecture), []
    for primitive in [p for p in P.TABLE.values() if isinstance(p, P.Elementwise)]:
        for dtype in (ad.uint8, ad.int64, ad.bfloat16, ad.float64):
            kinds = [ad.bool if name == "condition" else dtype for name in primitive.operands]
            try:
                call = primitive.check(tuple(layout_of((5,), kind, ad.device("cpu")) for kind in kinds), ())
            except ad.DTypeError:
                continue
            (kernel,) = eager.kernels_of(call, machine.target)[0]
            sources.append(render([kernel], kernel.buffers, range(len(kernel.buffers)), machine))
    binary = nvrtc.binary(program(sources, machine), architecture)
    assert len(sources) > 150
    assert all(source.name.encode() in binary for source in sources)


def test_every_elementwise_primitive_compiles_for_every_kind_of_dtype():
    check_elementwise_compiles(90)


def test_an_eager_kernel_serves_every_shape():
    machine, names = machine_with(132), set()
    for n in range(2, 30):
        operands = [layout_of(shape, ad.float32, ad.device("cpu")) for shape in ((n, n + 1, 7), (n + 1, 1))]
        (kernel,) = eager.kernels_of(P.mul.check(tuple(operands), ()), machine.target)[0]
        names.add(render([kernel], kernel.buffers, range(len(kernel.buffers)), machine).name)
    assert len(names) == 1
