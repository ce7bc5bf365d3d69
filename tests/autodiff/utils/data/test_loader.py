"""Batches: their contents, their structure and how they are gathered."""

from collections import OrderedDict, namedtuple

import numpy as np
import pytest

import autodiff as ad
from autodiff.utils import data

Pair = namedtuple("Pair", "x y")


class Count(data.IterableDataset):
    def __iter__(self):
        return iter(range(5))

    def __len__(self):
        return 5


def listed(loader):
    return [batch.tolist() for batch in loader]


@pytest.mark.parametrize("dataset", [range(5), np.arange(5), ad.arange(5), Count()], ids=lambda d: type(d).__name__)
def test_batch_sizes(dataset):
    for options, expected in [({}, [[0, 1], [2, 3], [4]]), ({"drop_last": True}, [[0, 1], [2, 3]])]:
        loader = data.DataLoader(dataset, 2, **options)
        assert listed(loader) == expected and len(loader) == len(expected)
    assert [int(sample) for sample in data.DataLoader(dataset, None)] == [0, 1, 2, 3, 4]


def test_any_iterable_is_a_stream():
    assert listed(data.DataLoader((i * i for i in range(3)), 2)) == [[0, 1], [4]]


def test_joined_datasets():
    joined = data.Subset(range(9), [8, 2]) + data.Subset(range(9), ad.tensor([5]))
    assert listed(data.DataLoader(joined, batch_sampler=[[2, 0], [-2]])) == [[5, 8], [2]]
    assert listed(data.DataLoader(Count() + Count(), 7)) == [[0, 1, 2, 3, 4, 0, 1], [2, 3, 4]]


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_tensor_dataset_is_gathered_on_its_device(device, num_workers, monkeypatch):
    x, y = np.arange(20, dtype=np.float32).reshape(10, 2), np.arange(10)
    part, _ = data.random_split(data.TensorDataset(ad.tensor(x, device=device), ad.tensor(y)), [7, 3])
    monkeypatch.setattr(ad.Tensor, "__getitem__", lambda *_: pytest.fail("read one sample at a time"))
    seen = []
    for rows, labels in data.DataLoader(part, 4, shuffle=True, num_workers=num_workers):
        assert rows.device is device and labels.device.type == "cpu"
        np.testing.assert_array_equal(rows.cpu().numpy(), x[labels.numpy()])
        seen += labels.tolist()
    assert sorted(seen) == sorted(part.indices)


def test_subclasses_keep_their_own_way_of_reading():
    class Doubled(data.TensorDataset):
        def __getitem__(self, index):
            return 2 * self.tensors[0][index]

    class Negated(data.Subset):
        def __getitem__(self, index):
            return -super().__getitem__(index)

    assert listed(data.DataLoader(Negated(Doubled(ad.arange(4)), [3, 1]), 2)) == [[-6, -2]]


def test_a_dataset_may_read_a_whole_batch():
    class Bulk(data.Dataset):
        def __getitems__(self, indices):
            return [len(indices)] * len(indices)

    assert listed(data.DataLoader(data.Subset(Bulk(), range(3)), 2)) == [[2, 2], [1]]


def test_collating_keeps_the_structure():
    class Foreign:
        def __dlpack__(self, **options):
            return np.ones(2, np.int16).__dlpack__(**options)

    def sample(i):
        return OrderedDict(
            pair=Pair(np.arange(3, dtype=np.float32)[::-1], i), rest=(i / 2, i > 0, np.uint8(i), Foreign()), name=str(i)
        )

    batch = data.default_collate([sample(0), sample(1)])
    assert type(batch) is OrderedDict and batch["name"] == ["0", "1"]
    assert batch["pair"].x.tolist() == [[2, 1, 0]] * 2 and batch["pair"].y.tolist() == [0, 1]
    dtypes = [value.dtype for value in (*batch["pair"], *batch["rest"])]
    assert dtypes == [ad.float32, ad.int64, ad.float64, ad.bool, ad.uint8, ad.int16]
    single = data.default_convert(sample(1))
    assert single["pair"].x.tolist() == [2, 1, 0] and single["rest"][0] == 0.5


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: data.default_collate([ad.zeros(2), ad.zeros(3)]), r"samples 0 and 1 .* \(2,\) and \(3,\)"),
        (lambda: data.default_collate([[1], [1, 2]]), "lengths 1 and 2"),
        (lambda: data.default_collate([None]), "cannot batch a NoneType"),
        (lambda: data.TensorDataset(ad.zeros(2), ad.zeros(3)), "one length"),
        (lambda: data.TensorDataset(np.zeros(2)), "expected tensors"),
        (lambda: list(data.DataLoader(data.TensorDataset(ad.zeros(2)), sampler=[2])), "index 2 is out of range"),
        (lambda: data.DataLoader([1], 0), "batch_size must be"),
        (lambda: data.DataLoader([1], shuffle=True, sampler=[0]), "not both"),
        (lambda: data.DataLoader([1], 2, batch_sampler=[[0]]), "replaces batch_size"),
        (lambda: data.DataLoader(Count(), shuffle=True), "its own order"),
        (lambda: data.DataLoader([1], prefetch_factor=2), "needs num_workers"),
        (lambda: setattr(data.DataLoader([1]), "batch_size", 2), "cannot be changed"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(ad.AutodiffError, match=message):
        build()
