"""Tensors to and from NumPy, pandas, pickles and text."""

import collections
import copy
import pickle

import numpy as np
import pandas as pd
import pytest

import autodiff as ad

GRID = np.arange(12.0).reshape(3, 4)
ARRAYS = {
    "plain": (GRID.copy, True),
    "fortran": (lambda: np.asfortranarray(GRID), True),
    "strided": (lambda: GRID.copy()[1:, 1::2], True),
    "0-d": (lambda: np.array(3, np.int16), True),
    "reversed": (lambda: GRID.copy()[::-1], False),
    "big-endian": (lambda: GRID.astype(">f4"), False),
    "read-only": (lambda: np.broadcast_to(GRID, (2, 3, 4)), False),
    "field": (lambda: np.ones(3, [("a", "u1"), ("b", "f4")])["b"], False),
}


class Labelled(ad.Tensor):
    pass


@pytest.mark.parametrize("name", ARRAYS)
def test_any_array_comes_in_and_is_shared_where_it_can_be(name):
    make, shared = ARRAYS[name]
    array, before = make(), make()
    copied, viewed = ad.tensor(array), ad.from_numpy(array)
    viewed += 1
    assert copied.dtype.name == viewed.dtype.name == array.dtype.name
    np.testing.assert_array_equal(copied, before)
    np.testing.assert_array_equal(viewed, before + 1)
    np.testing.assert_array_equal(array, before + shared)


def test_as_tensor_copies_only_when_it_must():
    x = ad.ones(2, requires_grad=True)
    assert ad.as_tensor(x) is x
    assert np.shares_memory(ad.as_tensor(GRID), GRID)
    assert ad.as_tensor(GRID, ad.float32).dtype is ad.float32


def test_numpy_shares_memory_through_views():
    x = ad.zeros(3, 4)
    x.T[1:, 2].numpy()[...] = 5
    np.asarray(x)[0, 0] = 1
    np.array(x)[0, 1] = 9
    assert x.tolist() == [[1, 0, 0, 0], [0, 0, 0, 0], [0, 5, 5, 5]]
    assert not x.T.view(-1).numpy().flags.writeable


def test_numpy_refuses_gradients_and_other_devices(device):
    x = ad.ones(2, device=device, requires_grad=True)
    with pytest.raises(ad.AutodiffError, match=r"\.detach\(\)" if x.is_cpu else r"\.cpu\(\)"):
        np.asarray(x)
    assert x.numpy(force=True).tolist() == [1, 1]


def test_numpy_functions_and_operands():
    x = ad.tensor([0.0, 1.0])
    for result in (np.abs(x), np.float32(1) * x, np.ones(2, np.float32) * x, x * np.ones(2, np.float32)):
        assert isinstance(result, ad.Tensor)
        assert result.equal(x)


def test_pandas_and_other_sequences():
    frame = pd.DataFrame({"a": [1.5, 2], "b": [True, False], "c": pd.array([3, 4], "Int64")}, index=[7, 5])
    assert ad.tensor(frame).tolist() == [[1.5, 1, 3], [2, 0, 4]]
    assert ad.tensor(frame["a"], dtype=ad.float32).tolist() == [1.5, 2]
    assert ad.tensor(collections.deque([1.5])).dtype is ad.float32
    with pytest.raises(ad.DTypeError, match="expected numbers"):
        ad.tensor(pd.Series(["a"]))


def test_a_list_that_holds_itself_is_refused():
    endless = []
    endless.append(endless)
    with pytest.raises(ad.ShapeError, match="nested"):
        ad.tensor(endless)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_keep_class_attributes_device_and_context(duplicate, device):
    x = Labelled(ad.tensor([1.5, 2], dtype=ad.bfloat16, device=device)).requires_grad_(checkpointing="balanced")
    x.label = "bias"
    twin = duplicate(x)
    assert (type(twin), twin.label, twin.device, twin.dtype) == (Labelled, "bias", device, ad.bfloat16)
    assert (twin.tolist(), twin.is_leaf, twin.autodiff.checkpointing) == ([1.5, 2], True, "balanced")
    assert (twin.storage is x.storage) == (duplicate is copy.copy)


def test_deepcopy_keeps_sharing_and_grad():
    x = ad.zeros(2, 2, requires_grad=True)
    x.sum().backward()
    twin, row = copy.deepcopy([x, x.detach()[1]])
    row += 1
    assert (twin.tolist(), x.tolist()) == ([[0, 0], [1, 1]], [[0, 0], [0, 0]])
    assert twin.grad.equal(x.grad)
    assert twin.grad.storage is not x.grad.storage
    with pytest.raises(ad.GradientError, match="history"):
        copy.deepcopy(x * 2)


def test_repr():
    x = ad.tensor([[1.5, -20], [0, np.nan]], requires_grad=True)
    assert repr(x) == "tensor([[  1.5000, -20.0000],\n        [  0.0000,      nan]], requires_grad=True)"
    assert repr(x[0, 1] * 1) == "tensor(-20., grad_fn=<mul backward>)"
    assert repr(ad.zeros(0, 2, dtype=ad.int64)) == "tensor([], size=(0, 2), dtype=autodiff.int64)"
    assert repr(ad.arange(2000)) == "tensor([   0,    1,    2, ..., 1997, 1998, 1999])"
    assert f"{x[0, 0]} {x[0, :1]:.2f}" == "1.5 1.50"


def test_print_options():
    try:
        ad.set_printoptions(precision=1, threshold=3, edgeitems=1)
        assert repr(ad.tensor([0.25, 1, 2, 3.5])) == "tensor([0.2, ..., 3.5])"
    finally:
        ad.set_printoptions(profile="default")
