"""The functions can be recorded without values, or say that they cannot."""

import pytest

import autodiff as ad
from dispatch import dtypes, execute
from dispatch.graph.capture import Capture
from tests.autodiff.functions import samples

DRAWS = [
    "T.rand(3), T.randn(2, 2), T.randint(5, (3,)), T.randperm(4), p.bernoulli(), T.normal(x, p)",
    "p.multinomial(1), p.multinomial(3), p.multinomial(9, True), T.empty(3).uniform_().exponential_()",
    "T.tensor([s, 1, i[0]]), T.tensor([[s], [s]]), T.full((2,), s), T.linspace(0, 1, 3)",
]
NEED_VALUES = ["x[m]", "n.nonzero()", "n.unique()", "i.bincount()", "n.numpy()", "n.tolist()", "x[: i[0]]", "n.t_()"]


def recorded(expression):
    tensors = samples.inputs(ad, expression, ad.float32)
    with execute.capturing(capture := Capture()):
        return samples.leaves(samples.evaluate(ad, expression, tensors)), capture


@pytest.mark.parametrize("expression", samples.SMOOTH + DRAWS)
def test_recording_needs_no_values_and_no_float64(expression):
    results, capture = recorded(expression)
    eager = samples.leaves(samples.evaluate(ad, expression, samples.inputs(ad, expression, ad.float32)))
    assert [(x.shape, x.dtype) for x in results] == [(x.shape, x.dtype) for x in eager]
    assert dtypes.float64 not in {node.layout.dtype for node in capture.nodes}


@pytest.mark.parametrize("expression", NEED_VALUES)
def test_what_cannot_be_recorded_says_so(expression):
    with pytest.raises(ad.CaptureError):
        recorded(expression)


def test_a_write_through_a_tensor_index_is_refused_rather_than_lost():
    with pytest.raises(ad.ArgumentError, match="would be lost"):
        recorded("c = x.clone(); c[i[0]][1] = 0; c")


def test_a_recorded_tensor_prints_without_values():
    (text, result), _ = recorded("f'{s}', x + 1")
    assert (text, repr(result)) == ("tensor(float32[])", "tensor(float32[3, 4])")
