"""The OpenCL backend keeps within what a device and its driver allow."""

import pytest

import autodiff as ad
from autodiff.testing import assert_parity, make_tensor
from backends.opencl.backend import LAUNCHES_AHEAD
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


SLOW = """kernel void slow(global float *x) {
    float value = x[0];
    for (int n = 0; n < 100000; n++) value = value * 0.5f + 1;
    x[0] = value;
}"""


@pytest.mark.parametrize("kind", ["eager", "compiled", "raw"])
def test_the_host_does_not_run_ahead_without_limit(opencl, kind):
    """Each step takes the device longer than the host, and nothing is read."""
    import pyopencl as cl

    x, slow = ad.ones(512, 512, device=opencl), ad.RawKernel(SLOW, "slow", language="opencl", reads=[0], writes=[0])
    row = x[:32]
    step = {"eager": row.matmul, "compiled": ad.compile(lambda x: x.sin()), "raw": slow}[kind]
    queue, markers = backend_for(opencl)._queue, []
    for _ in range(5 * LAUNCHES_AHEAD):
        step(x)
        markers.append(cl.enqueue_marker(queue))
        if len(markers) > 2 * LAUNCHES_AHEAD:
            assert markers.pop(0).command_execution_status == cl.command_execution_status.COMPLETE
    queue.finish()
