"""The OpenCL backend keeps within what a device and its driver allow."""

import re
from dataclasses import replace
from types import SimpleNamespace

import pytest

import autodiff as ad
from autodiff import kernels as kl
from autodiff.testing import assert_parity, make_tensor
from backends.opencl import devices, pocl
from dispatch import primitives
from dispatch.registry import backend_for
from tests.conftest import device_of
from tests.parity.plugins import ModestBackend, registered


@pytest.fixture(autouse=True)
def opencl():
    return device_of("opencl")


class Cramped(ModestBackend):
    """Its driver allows kernels smaller work-groups than the device, as when they need many registers."""

    allowed = 64

    def group_limit(self, kernel):
        return self.allowed

    def _enqueuer(self, kernel, source, operations):
        assert source.threads <= self.allowed
        return super()._enqueuer(kernel, source, operations)


@pytest.mark.parametrize(("name", "allowed"), [("cramped", 48), ("tiny", 8)])
@pytest.mark.filterwarnings("error:A compiled function")
def test_a_kernel_gets_no_more_threads_than_its_driver_allows(name, allowed):
    def function(x, w):
        return (x @ w).softmax(1), x.sum(0), x.amax()

    with registered(name, type("Cramped", (Cramped,), {"allowed": allowed})) as device:
        for compiled in (False, True):
            assert_parity(function, make_tensor((70, 45)), make_tensor((45, 67)), devices=[device], compiled=compiled)


def test_a_kernel_that_is_allowed_too_few_threads_is_an_error():
    with registered("single", type("Cramped", (Cramped,), {"allowed": 1})) as device:
        x = ad.ones(3).to(device)
        with pytest.raises(ad.KernelError, match="allows it only 1 threads"):
            x + x
        assert x.tolist() == [1, 1, 1]


def test_every_function_that_a_primitive_calls_is_declared_for_pocl():
    """Or each build would be slow, since it would read the driver's header."""
    texts = " ".join(str(getattr(primitive, "c", "")) for primitive in primitives.TABLE.values())
    called, declared = (set(re.findall(r"(\w+)\(", text)) for text in (texts, pocl.DECLARATIONS))
    assert "sqrt" in called and called - declared <= {"sizeof"}


@pytest.mark.parametrize("name", ["declared", "undeclared"])
def test_pocl_reads_its_header_only_if_the_declarations_fail(opencl, name, monkeypatch):
    if not pocl.drives(devices.listed()[opencl.index]):
        pytest.skip("the driver is not PoCL")
    if name == "undeclared":
        monkeypatch.setattr(pocl, "DECLARATIONS", "")
    with registered(name, ModestBackend) as device:
        assert ad.tensor([4.0, 9.0], device=device).sqrt().tolist() == [2, 3]
        assert backend_for(device)._needs_header == (name == "undeclared")


SLOW = """kernel void slow(global float *x) {
    float value = x[0];
    for (int n = 0; n < 100000; n++) value = value * 0.5f + 1;
    x[0] = value;
}"""


@pytest.mark.parametrize("kind", ["eager", "compiled", "raw"])
def test_the_host_does_not_run_ahead_without_limit(opencl, kind, monkeypatch):
    """Each step takes the device longer than the host, and nothing is read."""
    import pyopencl as cl

    x, slow = ad.ones(512, 512, device=opencl), ad.RawKernel(SLOW, "slow", language="opencl", reads=[0], writes=[0])
    row = x[:32]
    step = {"eager": row.matmul, "compiled": ad.compile(lambda x: (x @ x).sum()), "raw": slow}[kind]
    monkeypatch.setattr("backends.opencl.backend._LAUNCHES_AHEAD", ahead := 8)
    monkeypatch.setattr(backend_for(opencl), "_until_marker", ahead)
    queue, markers = backend_for(opencl)._queue, []
    for _ in range(10 * ahead):
        step(x)
        markers.append(cl.enqueue_marker(queue))
        if len(markers) > 2 * ahead:
            assert markers.pop(0).command_execution_status == cl.command_execution_status.COMPLETE
    queue.finish()


class Embedded(ModestBackend):
    def limits(self, handle):
        return replace(super().limits(handle), argument_bytes=256)


class InlinesAdditions(ad.fusion.Provider):
    name = "additions"

    def inlined(self, graph, targets):
        return {node for node in graph.nodes if node.name == "add" and node not in graph.outputs}


def summed(*xs):
    return sum(x[1:] for x in xs)  # each has an offset, which is an argument too


def scattered(*xs):
    return summed(*xs[:60]).index_add(0, (xs[60][1:] > 0).long(), summed(*xs[60:]))


def shared(*xs):
    first = summed(*xs[:50])
    return (first + summed(*xs[:9])).sum(), (first * summed(*xs[50:])).softmax(0)


@pytest.mark.filterwarnings("error:A compiled function")
@pytest.mark.parametrize("function", [summed, scattered, shared])
@pytest.mark.parametrize(("name", "backend"), [("modest", ModestBackend), ("embedded", Embedded)])
def test_a_plan_keeps_its_arguments_within_the_limit(name, backend, function):
    inputs = [make_tensor((12,), seed=n) for n in range(80)]
    with registered(name, backend) as device:
        assert_parity(function, *inputs, devices=[device], compiled=True)
        plan = ad.compile(function).plan(*(x.to(device) for x in inputs))
        sizes = [sum(16 if offset else 8 for _, offset in launch.arguments) for launch in plan.kernels]
        assert max(sizes) <= backend_for(device)._limits.argument_bytes and len(sizes) < 20


def test_a_provider_cannot_inline_past_the_limit():
    ad.fusion.register(InlinesAdditions())
    try:
        with registered("modest", ModestBackend) as device:
            plan = ad.compile(summed).plan(*(ad.ones(3).to(device) for _ in range(80)))
    finally:
        ad.fusion.remove("additions")
    assert [len(launch.arguments) < 64 for launch in plan.kernels] == [True, True]


def test_a_users_kernel_with_too_many_tensors_is_refused():
    def total(*xs, out):
        kl.store(out, 0, sum(kl.load(x, 0) for x in xs))

    names = [f"x{n}" for n in range(20)]
    variables = {"kl": kl, "total": total}
    exec(f"def wide({': kl.In, '.join(names)}: kl.In, out: kl.Out): total({', '.join(names)}, out=out)", variables)
    wide = ad.kernel(dtypes=[ad.float32], grid=1, outputs=[kl.Like((1,))])(variables["wide"])
    assert wide(*(ad.ones(1) for _ in names)).item() == 20
    with registered("embedded", Embedded) as device, pytest.raises(ad.KernelError, match="allows 256; pass it fewer"):
        wide(*(ad.ones(1).to(device) for _ in names))


def listed_among(monkeypatch, *versions):
    """Each has a name, a version, and perhaps a version of OpenCL C."""
    common = {"available": True, "compiler_available": True, "type": 4, "host_unified_memory": False}
    found = [SimpleNamespace(**dict(zip(("name", "version", "opencl_c_version"), x)), **common) for x in versions]
    monkeypatch.setattr(devices.load(), "get_platforms", lambda: [SimpleNamespace(get_devices=lambda: found)])
    return [device.name for device in devices._listed.__wrapped__()]


@pytest.mark.parametrize(
    ("old", "version"),
    [
        (("Old", "OpenCL 1.0 CUDA"), "OpenCL 1.0"),
        (("Old", "OpenCL 1.1 Mesa 22.3", "OpenCL C 1.1 "), "OpenCL 1.1"),
        (("Old", "OpenCL 1.2 ", "OpenCL C 1.1 "), "OpenCL C 1.1"),
    ],
)
def test_a_device_older_than_1_2_is_refused_by_name(monkeypatch, old, version):
    with pytest.raises(ad.DeviceUnavailableError, match=f"1.2 is needed, and Old has only {version};"):
        listed_among(monkeypatch, old)
    with pytest.warns(UserWarning, match=f"left out: Old has only {version}"):
        assert listed_among(monkeypatch, old, ("New", "OpenCL 3.0 ", "OpenCL C 1.2 ")) == ["New"]
