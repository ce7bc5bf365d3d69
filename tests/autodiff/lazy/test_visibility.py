"""Nothing outside a trace can tell that its work was waiting: errors, other libraries, threads and signals."""

import multiprocessing
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import autodiff as ad
from autodiff.nn import functional as F
from dispatch.lazy import fused, trace
from dispatch.plan.replay import KernelReplay
from dispatch.storages import pending
from tests.autodiff.lazy.helpers import assert_same, batches, on_host, perceptron, train, wave


@pytest.fixture(autouse=True)
def lazily(nothing_seen_yet, always):
    with ad.lazy():
        yield


def is_pending(tensor):
    return isinstance(tensor.storage, pending.StaleStorage)


def test_a_pending_tensor_has_its_real_facts(device):
    result = F.linear(wave(device, 2, 3), wave(device, 4, 3).requires_grad_())
    assert (result.shape, result.dtype, result.device, result.kind) == ((2, 4), ad.float32, device, device.type)
    assert isinstance(result.autodiff, ad.Enabled) and isinstance(result.detach().autodiff, ad.Disabled)
    assert is_pending(result)


@pytest.mark.parametrize(
    ("error", "mistake"),
    [
        (ad.ShapeError, lambda x: F.linear(x, x.T)),
        (ad.DTypeError, lambda x: x @ x.T.double()),
        (ad.DTypeError, lambda x: x.long() + 2**70),
        (ad.ArgumentError, lambda x: F.layer_norm(x, (3,))[:1].expand(2, 3).add_(1)),
        (ad.IndexingError, lambda x: x[ad.tensor([2])]),
        (ad.IndexingError, lambda x: x[x.argmax(1) + 2]),
        (ad.IndexingError, lambda x: F.embedding(ad.tensor([-1]), x)),
        (ad.IndexingError, lambda x: F.cross_entropy(x, ad.tensor([0, 3]))),
        (ad.IndexingError, lambda x: F.cross_entropy(x, x.argmax(1) + 3)),
        (ad.DivisionByZeroError, lambda x: ad.tensor([1]) // (x * 0).long()),
        (ad.OutOfMemoryError, lambda x: x.new_ones(2**48)),
    ],
)
def test_an_error_is_raised_at_its_line_and_loses_nothing(error, mistake):
    for _ in range(2):  # the second time, its composite is known
        x = wave("cpu", 2, 3) * 2
        with pytest.raises(error):
            mistake(x)
        np.testing.assert_array_equal(x.numpy(), wave("cpu", 2, 3).numpy() * 2)


def test_a_warning_comes_at_every_call():
    for _ in range(2):
        with pytest.warns(UserWarning, match="differ in shape") as caught:
            F.mse_loss(wave("cpu", 3, 1), wave("cpu", 3))
        assert caught[0].filename == __file__


@pytest.mark.parametrize("export", [ad.Tensor.numpy, np.asarray, np.from_dlpack, lambda x: x.numpy().T[::1]])
def test_an_exported_array_sees_writes_and_is_read_at_once(export):
    total = ad.zeros(3) + 1
    before, window = total * 2, export(total)
    for n in range(3):
        total += ad.arange(3.0) * n
        assert window[2] == 1 + n * (n + 1)
    doubled = total * 2
    window[:] = 0
    assert (before.tolist(), doubled.tolist()) == ([2, 2, 2], [2, 8, 14])


def test_a_result_that_was_exported_is_not_overwritten_by_its_plan():
    arrays = [(ad.ones(3) * n).numpy()[1:] for n in range(3)]
    assert [array[0] for array in arrays] == [0, 1, 2]


def test_a_tensor_is_lazy_again_once_its_array_is_gone():
    x = ad.ones(3)
    view = x.numpy()[1:]
    assert not is_pending(x.add_(1))
    del view
    assert is_pending(x.add_(1))


@pytest.mark.parametrize("adopt", [ad.from_numpy, ad.from_dlpack])
def test_an_optimizer_writes_to_an_adopted_array(adopt):
    array = np.ones(3, np.float32)
    optimizer = ad.optim.SGD([p := ad.nn.Parameter(adopt(array))], lr=0.25)
    for n in range(3):
        p.grad = ad.ones(3)
        optimizer.step()
        assert array[0] == 1 - 0.25 * (n + 1)


def test_a_large_adopted_table_is_not_copied():
    table = np.ones((1 << 16, 4), np.float32)
    rows = [ad.from_numpy(table)[ad.tensor([1])], F.embedding(ad.tensor([1]), ad.from_numpy(table))]
    assert not any(map(is_pending, rows))


def test_cupy_shares_memory_both_ways(device):
    if device.type != "cuda":
        pytest.skip("only CUDA is shared with CuPy")
    cupy = pytest.importorskip("cupy")
    for export in (cupy.from_dlpack, cupy.asarray):
        total = ad.zeros(3, device=device) + 1
        window = export(total)
        doubled = total.add_(1) * 2
        assert window.tolist() == [2, 2, 2]
        window[:] = 0
        assert doubled.tolist() == [4, 4, 4]


def in_a_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.mark.parametrize("is_lazy", [False, True])
def test_another_thread_sees_and_respects_pending_work(device, is_lazy):
    read, written = wave(device, 3), wave(device, 3)
    expected = (read.cpu().numpy() * 2).tolist()
    result = read * 2
    in_a_thread(ad.lazy(is_lazy)(lambda: read.zero_().sum().item()))
    written.mul_(2)
    assert in_a_thread(ad.lazy(is_lazy)(lambda: (written + 0).tolist())) == expected == result.tolist()


def test_a_compiled_function_in_another_thread_sees_a_pending_write():
    weight = ad.ones(3)
    scaled = ad.compile(lambda x: x * weight)
    x = ad.tensor([1.0, 1.0, 1.0])
    for n in range(1, 5):
        weight.add_(1)
        assert in_a_thread(lambda: scaled(x).tolist()) == [n + 1] * 3


def test_threads_train_side_by_side(device):
    def job(is_lazy):
        with ad.lazy(is_lazy):
            net = perceptron(device)
            optimizer = ad.optim.Adam(net.parameters(), 0.01)
            return on_host([train(net, optimizer, x) for x in batches(device, 20)])

    with ThreadPoolExecutor(3) as pool:
        eager, *lazy = pool.map(job, [False, True, True])
    for losses in lazy:
        assert_same(losses, eager)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_has_the_values():
    x, (receiver, sender) = ad.ones(3) * 2, multiprocessing.Pipe()
    worker = multiprocessing.get_context("fork").Process(target=lambda: sender.send((x + 1).tolist()))
    worker.start()
    assert receiver.poll(60) and receiver.recv() == [3, 3, 3]
    worker.join()


@pytest.mark.parametrize("wait", [ad.synchronize, ad.memory_stats, lambda: ad.set_float32_matmul_precision("high")])
def test_waiting_runs_the_work(device, wait):
    result = wave(device, 3) * 2
    wait()
    assert not is_pending(result)


def test_a_timing_event_runs_the_work(device):
    if device.type != "cuda":
        pytest.skip("only CUDA has events")
    result = wave(device, 3) * 2
    ad.cuda.Event().record()
    assert not is_pending(result)


@pytest.mark.parametrize(
    ("owner", "name"), [(KernelReplay, "run"), (fused, "Plan"), (trace.Trace, "_will_write")], ids=lambda x: str(x)[-8:]
)
def test_ctrl_c_while_running_compiling_or_recording_repeats_and_loses_nothing(owner, name, monkeypatch):
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread gets signals")
    original = getattr(owner, name)

    def interrupted(*args, **kwargs):
        result = original(*args, **kwargs)
        signal.raise_signal(signal.SIGINT)
        return result

    first, second = ad.tensor([1.0]), ad.tensor([1.0])
    doubled = first.add_(1) * 2
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, name, interrupted)
        second.add_(1)
        doubled.item()
    assert (first.item(), doubled.item(), second.item()) == (2, 4, 1 if owner is trace.Trace else 2)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_trace_that_cannot_be_compiled_runs_unfused(monkeypatch):
    def fail(*args, **kwargs):
        raise ad.KernelError("the disk is full")

    monkeypatch.setattr(fused, "Plan", fail)
    with pytest.warns(UserWarning, match="unfused.*the disk is full"):
        assert (ad.ones(2) * 2).tolist() == [2, 2]


def test_the_results_of_a_failed_flush_say_so(monkeypatch):
    result = wave("cpu", 3) * 2
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(KernelReplay, "run", lambda *_: (_ for _ in ()).throw(MemoryError()))
        ad.synchronize()
    with pytest.raises(ad.KernelError, match="has no values"):
        result + 1
    assert (ad.ones(2) * 2).tolist() == [2, 2]
