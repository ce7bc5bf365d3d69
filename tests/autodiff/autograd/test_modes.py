import threading

import pytest

import autodiff as ad
from autodiff.autograd import Variable, inference_mode, is_inference_mode_enabled
from tests.autodiff.autograd.helpers import leaf


def records():
    return (leaf(1.0) * 2).requires_grad


def test_blocks_nest_and_survive_errors():
    with ad.no_grad():
        with ad.enable_grad():
            assert records()
        with pytest.raises(KeyError), ad.set_grad_enabled(True):
            raise KeyError
        assert not records()
    assert records()


def test_set_grad_enabled_as_a_statement():
    ad.set_grad_enabled(False)
    try:
        assert not records()
    finally:
        ad.set_grad_enabled(True)


@pytest.mark.parametrize(
    "make",
    [lambda: ad.no_grad, ad.no_grad, lambda: inference_mode, inference_mode, lambda: ad.set_grad_enabled(False)],
)
def test_decorators(make):
    quiet = make()(records)
    assert not quiet()
    assert records()


def test_a_decorated_generator_has_its_mode_only_while_it_runs():
    seen = []

    @ad.no_grad()
    def numbers():
        try:
            seen.append((yield records()))
            yield records()
        except KeyError:
            yield records()
            yield records()
        finally:
            seen.append(records())

    running = numbers()
    assert [next(running), records(), running.send("sent"), running.throw(KeyError())] == [False, True, False, False]
    running.close()
    assert seen == ["sent", False]


def test_inference_mode_outranks_enable_grad():
    with inference_mode():
        assert is_inference_mode_enabled()
        with ad.enable_grad():
            assert not records()
        with inference_mode(False):
            assert records() and not is_inference_mode_enabled()
    assert records() and not is_inference_mode_enabled()


@pytest.mark.parametrize("block", [ad.no_grad, inference_mode])
def test_the_mode_is_per_thread(block):
    seen = []
    with block():
        thread = threading.Thread(target=lambda: seen.append(records()))
        thread.start()
        thread.join()
        seen.append(records())
    assert seen == [True, False]


def test_variable_is_a_new_leaf_on_the_same_storage():
    data = ad.ones(2)
    x = Variable(data, requires_grad=True)
    assert x.is_leaf and x.requires_grad and not data.requires_grad and x.storage is data.storage
    assert isinstance(data, Variable) and not isinstance([], Variable)
    assert not Variable(x * 2).requires_grad
    with pytest.raises(ad.DTypeError, match="takes a tensor"):
        Variable([1.0])
