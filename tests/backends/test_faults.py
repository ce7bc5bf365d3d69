"""When something fails, the error says what, and the model is still whole."""

import signal
import sys

import numpy as np
import pytest

import autodiff as ad
from backends import building
from backends.generated import KernelBackend
from dispatch.plan import binding
from dispatch.plan.replay import KernelReplay
from dispatch.registry import backend_for
from tests.autodiff.compiler.twins import Job, assert_close, batch, snapshot
from tests.processes import finish, start


@pytest.fixture
def kernels(device):
    """A backend on which every operation is a generated kernel, and memory comes from a pool."""
    if not isinstance(backend := backend_for(device), KernelBackend):
        pytest.skip("eager operations on the CPU are NumPy's")
    return backend


def spoil(monkeypatch):
    """Make each program that is built from now on one that the compiler rejects."""
    program = building.program
    monkeypatch.setattr(building, "program", lambda *args: program(*args) + "\n#error spoiled on purpose\n")


def test_a_fused_kernel_that_does_not_build_runs_unfused(device, monkeypatch):
    def function(x):
        return x * 1.0625 + 7.125

    expected = function(x := ad.ones(11).to(device)).tolist()
    spoil(monkeypatch)
    step = ad.compile(function)
    with pytest.warns(UserWarning, match="run unfused") as caught:
        assert [step(x).tolist() for _ in range(3)] == [expected] * 3
    (message,) = [str(warning.message) for warning in caught]
    assert "mul, add" in message and f"{__file__}:{function.__code__.co_firstlineno + 1}" in message
    assert "spoiled on purpose" in message
    monkeypatch.undo()
    kernel = ad.compile(function).plan(x).kernels[0]
    assert message.rstrip().splitlines()[-2] in kernel.source
    assert message.split("kernel ")[1].split()[0] in kernel.source


def test_an_eager_kernel_that_does_not_build_raises_at_once(kernels, monkeypatch):
    x = ad.ones(3, dtype=ad.int16).to(kernels.device)
    monkeypatch.setattr(kernels.library, "_functions", {})
    spoil(monkeypatch)
    with pytest.raises(ad.KernelError, match=r"(?s)failed to build.*spoiled on purpose"):
        x[:, None, None, None, None].expand(3, 1, 1, 7, 13) ^ 5
    assert x.tolist() == [1, 1, 1]


def test_a_fused_kernel_that_does_not_launch(device, monkeypatch):
    def fail(self, arguments):
        raise ad.KernelError("kernel k failed to launch")

    x, total = ad.ones(11).to(device), ad.zeros(11).to(device)
    monkeypatch.setattr(KernelReplay, "__call__", fail)
    with pytest.warns(UserWarning, match="run unfused"):
        assert ad.compile(lambda x: x + x)(x).tolist() == [2] * 11
    step = ad.compile(lambda x: total.add_(x))
    with pytest.warns(UserWarning, match="run unfused"), pytest.raises(ad.KernelError):
        step(x)  # which is not run again, since some of its writes might have been made
    assert step(x).tolist() == [1] * 11


def test_without_a_c_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", str(tmp_path / "absent-cc"))
    with pytest.warns(UserWarning, match="absent-cc.*Install gcc or clang") as caught:
        assert [ad.compile(lambda x: x + 1)(ad.ones(n)).sum().item() for n in (1, 2)] == [2, 4]
    assert len(caught) == 1


def test_generated_cuda_needs_no_header():
    preludes = building.__file__.replace("building.py", "codegen/preludes")
    for name in ("common.h", "cuda.h"):
        with open(f"{preludes}/{name}") as file:
            assert "#include" not in file.read()


@pytest.mark.parametrize("label", [2, -1, 2**40])
def test_a_bad_label_leaves_the_model_and_the_optimizer_as_they_were(device, label):
    def trained(bad_step):
        ad.manual_seed(0)
        job = Job(ad.compile, ad.nn.BatchNorm1d(4), optimizer=ad.optim.Adam, device=device)
        x, y = batch(device=device)
        for step in range(4):
            if step == bad_step:
                with pytest.raises(IndexError):
                    job.step(x, ad.tensor([0, label, 1, 0], device=device)).item()
            job.step(x, y)
        return snapshot([job.model.state_dict(), job.optimizer.state_dict()])

    expected = trained(None)
    for bad_step in (2, 3):  # the first two calls are captured, and on the CPU stop where eager mode does
        for found, wanted in zip(trained(bad_step), expected, strict=True):
            np.testing.assert_array_equal(found, wanted)


def test_a_bad_index_writes_nothing(device):
    table = ad.zeros(4).to(device)
    step = ad.compile(lambda index: table.index_add_(0, index, ad.ones(2, device=device)))
    with pytest.raises(IndexError):
        step(ad.tensor([1, 4], device=device)).tolist()
    assert step(ad.tensor([1, 3], device=device)).tolist() == [0, 1, 0, 1]


def test_out_of_memory_frees_the_pool_and_tries_again(kernels, monkeypatch):
    events, reserve = [], kernels.reserve

    def scarce(nbytes):
        events.append("reserve")
        if "free" not in events or nbytes > 1000:
            raise MemoryError("full")
        return reserve(nbytes)

    monkeypatch.setattr(kernels, "reserve", scarce)
    monkeypatch.setattr(kernels, "empty_cache", lambda: events.append("free"))
    small = ad.ones(3).to(kernels.device)
    assert events == ["reserve", "free", "reserve"]
    with pytest.raises(ad.OutOfMemoryError, match=r"float32\[500\] \(2,000 bytes\) beside the [\d,]+ bytes in use"):
        ad.ones(500).to(kernels.device)
    assert small.tolist() == [1, 1, 1]


def test_an_absurd_shape_is_refused_at_once(device):
    x = ad.ones(1).to(device)
    for make in (lambda: ad.empty(10**9, 10**9, device=device), lambda: x.expand(2**46 - 1) + 1):
        for call in (make, ad.compile(make)):
            with pytest.raises(ad.OutOfMemoryError, match=r"float32.*\d{10}"):
                call()
    assert x.item() == 1


@pytest.mark.parametrize("when", ["capture", "backward", "build"])
def test_ctrl_c_while_compiling(device, when, monkeypatch):
    """It leaves what an eager step would, stopped at the same line. A build comes after the step's last."""

    def interrupt(*args):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)

    def stop(*args):
        raise KeyboardInterrupt  # a call to `signal` would itself end the capture

    def stopped(compile, device):
        ad.manual_seed(0)
        job, data = Job(compile, ad.nn.BatchNorm1d(4), device=device), batch(device=device)
        last = job.model[3]
        if when != "build":
            hook = last.register_forward_hook(stop) if when == "capture" else last.weight.register_hook(interrupt)
            with hook, pytest.raises(KeyboardInterrupt):
                job.step(*data)
        elif compile is ad.compile:
            monkeypatch.setattr(binding, "built", interrupt)
            with pytest.raises(KeyboardInterrupt):
                job.step(*data)
        else:
            job.step(*data)
        assert ad.is_grad_enabled() and not ad.compiler.is_compiling() and ad.ones(1).kind == "cpu"
        return job, snapshot(job.state()) + snapshot(list(job.run()))

    hooks, handler = (sys.gettrace(), sys.getprofile()), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        job, found = stopped(ad.compile, device)
        assert_close(found, stopped(lambda f: f, "cpu")[1])
    finally:
        signal.signal(signal.SIGINT, handler)
    assert (sys.gettrace(), sys.getprofile()) == hooks
    assert "is replayed" in job.step.explain()


@pytest.mark.parametrize(
    "wrap", ["ad.compile", "lambda f: ad.compile(lambda *x: print(end='') or f(*x))"], ids=["replayed", "lazy"]
)
def test_ctrl_c_while_training(device, wrap):
    code = f"""
import signal, autodiff as ad
from tests.autodiff.compiler.twins import Job, batch
job, data = Job({wrap}, device="{device}"), batch(device="{device}")
first = job.step(*data).item()
signal.signal(signal.SIGALRM, signal.default_int_handler)
for n in [*range(1, 30), *(n / 300 for n in range(100, 700))]:
    try:
        signal.setitimer(signal.ITIMER_REAL, n / 2000, 2)  # and again, since Python drops one that lands in a finalizer
        while True:
            job.step(*data).item()
    except KeyboardInterrupt:
        signal.setitimer(signal.ITIMER_REAL, 0)
print(job.step(*data).item() < first)
"""
    assert finish(start(code))[0] == "True\n"
