"""The tensor as a Python object, and the package's public names."""

import copy
import inspect
import io
import pickle

import pytest

import autodiff as ad


def test_public_names_exist_once_and_are_documented():
    assert len(set(ad.__all__)) == len(ad.__all__)
    for module in (ad, ad.linalg, ad.special):
        for name in module.__all__:
            value = getattr(module, name)
            assert not inspect.isfunction(value) or value.__doc__, name


def test_no_public_function_is_hidden_by_an_import_of_the_same_name():
    names = ad.functions.public.__all__
    assert [name for name in names if getattr(ad, name).__module__.startswith(("dispatch", "autodiff.autograd"))] == []


@pytest.mark.parametrize(
    ("owner", "name"), [(ad, "chalf"), (ad.linalg, "ldl_solve"), (ad.special, "airy_ai"), (ad.ones(1), "map_")]
)
def test_a_missing_name_points_to_the_docs(owner, name):
    with pytest.raises(AttributeError, match=rf"{name}.*docs/pytorch\.md"):
        getattr(owner, name)


def test_operators_defer_to_foreign_types():
    class Foreign:
        __radd__ = __rmatmul__ = __rpow__ = __gt__ = lambda self, other: "theirs"

    x = total = ad.ones(2)
    total += Foreign()
    assert [total, x @ Foreign(), x ** Foreign(), x < Foreign()] == ["theirs"] * 4
    assert (x == "text") is False


def through_pytorchs_format(x):
    ad.save(x, file := io.BytesIO(), format="torch")
    return ad.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("dtype", [ad.float32, ad.complex64])
@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), through_pytorchs_format]
)
def test_a_tensor_takes_attributes_which_its_copies_keep(duplicate, dtype):
    x = ad.ones(2, dtype=dtype)
    x.unit = "m"
    twin = duplicate(x)
    assert (type(twin), twin.unit, twin.tolist()) == (type(x), "m", [1, 1])
    assert not any(map(vars, (x + 1, x.clone(), x.detach(), x[:1])))


@pytest.mark.parametrize("kind", [ad.Tensor, ad.nn.Parameter])
def test_a_setting_of_pytorchs_does_not_become_an_idle_attribute(kind):
    with pytest.raises(ad.UnsupportedError, match="grad_dtype"):
        kind(ad.ones(2)).grad_dtype = ad.float64


def test_detach_in_place_cuts_the_history():
    loss = ad.ones(2, requires_grad=True).sum()
    assert loss.detach_() is loss
    assert (loss.requires_grad, loss.grad_fn, loss.item()) == (False, None, 2)


def test_reshaping_in_place_is_refused_under_gradients():
    with pytest.raises(ad.UnsupportedError, match=r"x = x\.unsqueeze"):
        ad.ones(2, requires_grad=True).unsqueeze_(0)


def test_a_0d_tensor_index_makes_a_view():
    x = ad.zeros(2, 2)
    x[ad.tensor(1)][0] = 5
    assert x.tolist() == [[0, 0], [5, 0]]


def test_cpu_indices_serve_any_device(device):
    x = ad.arange(6.0, device=device).view(2, 3)
    assert x[ad.tensor([1, 0]), [2, -3]].tolist() == [5, 0]


def test_default_dtype_and_device(device):
    try:
        ad.set_default_dtype(ad.float16)
        ad.set_default_device(device)
        made = [ad.zeros(1), ad.tensor(1.5), ad.Tensor([1]), ad.linspace(0, 1, 2)]
    finally:
        ad.set_default_dtype(ad.float32)
        ad.set_default_device(None)
    assert {(x.dtype, x.device) for x in made} == {(ad.float16, device)}


def test_the_version_moves_with_a_write_through_a_view():
    x = ad.zeros(2)
    before = x._version
    x[0].add_(1)
    assert x._version > before
