"""Worker processes: they read ahead, keep the order, report faults and leave nothing behind."""

import copy
import functools
import gc
import itertools
import multiprocessing
import os
import random
import socket
import time

import numpy as np
import pytest

import autodiff as ad
from autodiff.utils import data


class Computed(data.Dataset):
    def __init__(self, read, length=8):
        self.read, self.length = read, length

    def __getitem__(self, index):
        return self.read(index)

    def __len__(self):
        return self.length


def loader_of(dataset, batch_size=2, **options):
    return data.DataLoader(dataset, batch_size, **{"num_workers": 2, "timeout": 60, **options})


def listed(loader):
    return [batch.tolist() for batch in loader]


@pytest.fixture(autouse=True)
def no_worker_is_left():
    yield
    assert not [child for child in multiprocessing.active_children() if child.name.startswith("DataLoader")]


def test_workers_change_no_batch_even_once_a_driver_has_started(device):
    ad.zeros(1, device=device).cpu()

    def two_epochs(num_workers):
        ad.manual_seed(0)
        loader = loader_of(Computed(lambda i: ad.full((2,), i) * 2, 11), shuffle=True, num_workers=num_workers)
        return listed(loader) + listed(loader)

    assert two_epochs(2) == two_epochs(0)


def test_a_forked_worker_is_refused_its_parents_gpu(device):
    held = ad.ones(8, device=device)
    loader = loader_of(Computed(lambda i: held[i] + i), 8, multiprocessing_context="fork")
    if device.type == "cpu":
        assert listed(loader) == [list(range(1, 9))]
    else:
        with pytest.raises(ad.AutodiffError, match="fork"):
            list(loader)


def test_they_read_ahead_and_no_further():
    started = multiprocessing.Semaphore(0)

    def read(index):
        started.release()
        return np.zeros(1 << 20, np.float32)  # more than a pipe holds

    batches = iter(loader_of(Computed(read, 100), 1, prefetch_factor=3))
    assert all(started.acquire(timeout=60) for _ in range(6))
    assert not started.acquire(timeout=0.1)
    next(batches)
    assert started.acquire(timeout=60)


def test_random_draws_differ_by_worker_and_epoch_but_follow_the_seed():
    def draws():
        ad.manual_seed(3)
        loader = loader_of(Computed(lambda i: np.array([ad.rand(()).item(), random.random(), np.random.rand()]), 4))
        return np.array(listed(loader) + listed(loader))

    first = draws()
    assert len(np.unique(first)) == first.size
    np.testing.assert_array_equal(draws(), first)


def test_each_worker_takes_its_share_of_a_stream():
    class Stream(data.IterableDataset):
        def __iter__(self):
            return iter(self.share)

    def choose_share(worker):
        data.get_worker_info().dataset.share = [range(7), [10]][worker]

    assert listed(loader_of(Stream(), worker_init_fn=choose_share)) == [[0, 1], [10], [2, 3], [4, 5], [6]]
    assert data.get_worker_info() is None


def test_spawned_workers():
    assert listed(loader_of(range(3), num_workers=1, multiprocessing_context="spawn")) == [[0, 1], [2]]


def test_an_error_arrives_in_its_turn_with_its_traceback():
    batches = iter(loader_of(Computed(lambda i: 6 // (2 - i))))
    assert next(batches).tolist() == [3, 6]
    with pytest.raises(ZeroDivisionError) as caught:
        next(batches)
    assert "worker 1" in caught.value.__notes__[0] and "6 // (2 - i)" in caught.value.__notes__[0]


def test_an_error_that_cannot_be_pickled_is_still_reported():
    class Local(Exception):
        pass

    def read(index):
        raise Local("no such file")

    with pytest.raises(RuntimeError, match="Local: no such file"):
        list(loader_of(Computed(read)))


def test_a_dead_or_stuck_worker_is_an_error():
    with pytest.raises(RuntimeError, match="worker 0 died with exit code 3"):
        list(loader_of(Computed(lambda i: os._exit(3))))
    with pytest.raises(RuntimeError, match="timeout"):
        list(loader_of(Computed(lambda i: time.sleep(60)), timeout=0.1))


class Lazy(data.Sampler):
    def __iter__(self):
        yield from ad.randperm(8).tolist()


@pytest.mark.parametrize("order", [{"shuffle": True}, {"sampler": Lazy()}])
def test_draws_before_the_first_batch_shuffle_alike_with_and_without_workers(order):
    def seen(workers):
        ad.manual_seed(0)
        batches = iter(loader_of(Computed(int), num_workers=workers, **order))
        return ad.rand(1).item(), listed(batches)

    assert seen(0) == seen(1)


class Simulator(data.IterableDataset):
    clock = 0

    def __iter__(self):
        for _ in range(2):
            self.clock += 1
            yield self.clock


@pytest.fixture
def persistent():
    yield functools.partial(loader_of, persistent_workers=True)
    gc.collect()  # a caught error's traceback may hold the loader


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_persistent_worker_keeps_its_simulator(context, persistent):
    loader = persistent(Simulator(), num_workers=1, multiprocessing_context=context)
    assert [listed(loader) for _ in range(3)] == [[[1, 2]], [[3, 4]], [[5, 6]]]
    assert listed(copy.deepcopy(loader)) == [[1, 2]]


def test_other_workers_start_from_the_loaders_dataset_each_time():
    loader = loader_of(Simulator(), num_workers=1)
    assert listed(loader) == listed(loader) == [[1, 2]]


def test_persistent_workers_stop_with_the_loader_and_its_last_pass(persistent):
    batches = iter(persistent(range(4)))
    assert listed(batches) == [[0, 1], [2, 3]] and not multiprocessing.active_children()


def test_persistent_workers_shuffle_and_draw_as_others_do(persistent):
    def draws(make):
        ad.manual_seed(3)
        dataset = Computed(lambda i: np.array([i, ad.rand(()).item(), random.random(), np.random.rand()]))
        loader = make(dataset, shuffle=True)
        return [listed(loader) for _ in range(3)]

    assert draws(persistent) == draws(loader_of)


def test_a_persistent_worker_is_prepared_once_and_keeps_those_seeds(persistent):
    loader = persistent(Computed(lambda i: random.random(), 2), num_workers=1, worker_init_fn=random.seed)
    expected = random.Random(0)
    assert listed(loader) + listed(loader) == [[expected.random() for _ in range(2)] for _ in range(2)]


def test_passes_over_persistent_workers_may_be_dropped_or_overlap(persistent):
    loader, whole = persistent(range(20)), [[n, n + 1] for n in range(0, 20, 2)]
    assert next(iter(loader)).tolist() == whole[0]
    held = iter(loader)
    assert next(held).tolist() == whole[0] and listed(loader) == whole and listed(held) == whole[1:]


def test_persistent_workers_outlive_an_error(persistent):
    calls = itertools.count()
    loader = persistent(Computed(lambda i: 6 // next(calls), 2), num_workers=1)
    with pytest.raises(ZeroDivisionError):
        list(loader)
    assert listed(loader) == [[6, 3]]


def test_a_failed_preparation_fails_every_pass(persistent):
    loader = persistent(range(4), worker_init_fn=lambda worker: 1 / 0)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            list(loader)


def test_persistent_workers_are_replaced_after_a_death_or_a_change(persistent):
    loader = persistent(range(4))
    assert listed(loader) == [[0, 1], [2, 3]]
    multiprocessing.active_children()[0].kill()
    with pytest.raises(RuntimeError, match="died"):
        list(loader)
    assert listed(loader) == [[0, 1], [2, 3]]
    loader.collate_fn = sum
    assert list(loader) == [1, 5]


class Reusing:
    """Fills the same arrays for each sample."""

    def __init__(self, size):
        self.array, self.tensor = np.zeros((size, 2)), ad.zeros(size, 2)

    def __len__(self):
        return 6

    def __getitem__(self, index):
        self.array[...], self.tensor[...] = index, ad.arange(2) + index
        frozen = self.array.copy()
        frozen.flags.writeable = False
        tagged = self.tensor.clone()
        tagged.tag = index
        return {
            "array": self.array,
            "frozen": frozen,
            "tensor": self.tensor,
            "view": self.tensor[1:].T,
            "expanded": self.tensor[0].expand(len(self.array), 2),
            "narrow": self.tensor.bfloat16(),
            "complex": ad.view_as_complex(self.tensor),
            "enabled": self.tensor.clone().requires_grad_(),
            "tagged": tagged,
            "number": self.tensor[0, 1],
            "empty": self.tensor[:0],
        }


def unchanged(sample):
    return sample


@pytest.mark.parametrize("size", [3, 300_000])
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_samples_arrive_whole_and_each_in_its_own_memory(size, context):
    samples = list(loader_of(Reusing(size), None, collate_fn=unchanged, multiprocessing_context=context))
    for index, sample in enumerate(samples):
        expected = Reusing(size)[index]
        assert sample["enabled"].requires_grad and sample["tagged"].tag == index
        assert sample["array"].flags.writeable and not sample["frozen"].flags.writeable
        for name, value in sample.items():
            if isinstance(value, np.ndarray):
                np.testing.assert_array_equal(value, expected[name], strict=True)
            else:
                assert value.dtype is expected[name].dtype and ad.equal(value, expected[name])
                assert ad.equal(value.detach().add_(1), expected[name] + 1)


def test_a_default_timeout_for_sockets_does_not_cut_a_wait_short():
    socket.setdefaulttimeout(0.01)
    try:
        batches = iter(loader_of(Reusing(300_000), None, collate_fn=unchanged))
    finally:
        socket.setdefaulttimeout(None)
    time.sleep(0.2)
    assert [int(sample["number"]) for sample in batches] == [1, 2, 3, 4, 5, 6]
