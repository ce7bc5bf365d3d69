"""An axis is dynamic for every size, or is refused."""

import itertools
import math

import numpy as np
import pytest

import autodiff as ad
from autodiff import nn
from autodiff.compat.overlays.export import Dim
from autodiff.nn import functional as F
from autodiff.testing import make_tensor
from tests.autodiff.onnx.running import assert_agrees, exported, run, shape_of

TABLE = make_tensor((40, 6))
BOTH = {"x": {0: "batch", 1: "time"}}


def overwritten(x):
    x = x.clone()
    x[:, -1, 1:3] = x[:, 0, :2]
    return x


def overwritten_up_to_a_limit(x):
    x = x.clone()
    x[:280].mul_(2)
    return x


FOLLOWING = {
    "means": lambda x: (x.mean(), x.mean(1), x.var((0, 1)), x / math.sqrt(x.shape[1]), x * (1 / len(x))),
    "reshapes": lambda x: (x.flatten(), x.flatten(0, 1) @ TABLE.T, x.transpose(0, 1).reshape(x.shape[1], -1)),
    "slices": lambda x: (x[:, -1], x[:, 1:] - x[:, :-1], x[:, ::2], x.flip(1), x[:, : x.shape[1] // 2]),
    "a table with a limit": lambda x: x + TABLE[: x.shape[1]],
    "new tensors": lambda x: ad.cat([x.new_ones(len(x), 1, 6), x], 1) * ad.arange(x.shape[1] + 1)[:, None],
    "a causal mask": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True) + x.tril(),
    "orders": lambda x: (x.cumsum(1), x.sort(1).values, x.argmax(1), x.topk(2, 1).indices, x.max(0).values),
    "indices": lambda x: x[ad.arange(len(x)), x[..., 0].argmax(1)],
    "windows": lambda x: (F.avg_pool1d(x.mT, 2), F.pad(x, (0, 0, 2, 1)), x.unfold(1, 2, 2)),
    "a write": overwritten,
    "slices that stop at the ends": lambda x: (x[-280:].mT, x[:280, :3], x[:, -3:], x[:, 4:] * 2),
    "complex slices": lambda x: ad.view_as_real(ad.complex(x, -x)[:280, -3:]),
    "a write that stops at the end": overwritten_up_to_a_limit,
    "even steps": lambda x: (ad.linspace(-1, 1, len(x)), ad.arange(0.5, x.shape[1], 1.0)),
    "padding to a multiple": lambda x: F.pad(x, (0, 0, 0, -x.shape[1] % 8)),
    "a size as a result": lambda x: ad.tensor([len(x), x.shape[1]]),
    "halves": lambda x: x.chunk(2, 1),
    "a cap": lambda x: x * min(len(x), 280),
}
FROZEN = {
    "a loop": (lambda x: sum(row for row in x), "depends on its size"),
    "a test": (lambda x: x * 2 if len(x) > 100 else x + 2, "depends on its size"),
    "a number": (lambda x: x * math.log(len(x)), "no simple formula"),
    "a far test": (lambda x: x * 2 if len(x) > 30_000 else x + 2, "depends on its size"),
    "a read at some sizes": (lambda x: x / x.max().item() if len(x) > 100 else x, "at batch=257, .*no ONNX form"),
    "a table": (lambda x: x * ad.tensor(np.geomspace(1, 2, len(x), dtype="f"))[:, None, None], "makes a table"),
    "a fixed size": (lambda x: x.view(4, 30), "at batch=.* the model raises ShapeError"),
}


@pytest.mark.parametrize("name", FOLLOWING)
def test_sizes_are_followed(name):
    proto = exported(FOLLOWING[name], make_tensor((4, 5, 6)), dynamic_axes=BOTH)
    for shape in [(1, 2, 6), (6, 6, 6), (300, 37, 6)]:
        assert_agrees(proto, FOLLOWING[name], make_tensor(shape, seed=1))


@pytest.mark.parametrize("name", FROZEN)
def test_an_axis_that_cannot_be_dynamic_is_refused(name, tmp_path):
    function, reason = FROZEN[name]
    with pytest.raises(ad.UnsupportedError, match=f"'batch' cannot be dynamic, since.*{reason}"):
        ad.onnx.export(function, make_tensor((4, 5, 6)), tmp_path / "model.onnx", dynamic_axes=BOTH)
    assert not list(tmp_path.iterdir())


def test_the_axis_that_is_refused_is_the_one_named():
    with pytest.raises(ad.UnsupportedError, match=r"^onnx.export: 'features' cannot be dynamic"):
        exported(nn.Linear(3, 2), ad.zeros(2, 3), dynamic_axes={"input": {0: "batch", 1: "features"}})


def test_an_example_that_takes_another_path_than_other_sizes_is_refused():
    with pytest.raises(ad.UnsupportedError, match=r"gives 'output' the shape \[1, 3\] and the model \[3\]"):
        exported(lambda x: x.squeeze(), ad.zeros(1, 3), dynamic_axes={"x": [0]})
    with pytest.raises(ad.UnsupportedError, match="disagree on 'output'"):
        exported(lambda x: x * 2 if len(x) == 4 else x + 2, ad.zeros(4, 3), dynamic_axes={"x": [0]})


@pytest.mark.parametrize("size", [1, 2])
def test_another_answer_at_the_least_sizes_is_refused(size):
    with pytest.raises(ad.UnsupportedError, match=rf"shapes \[\[{size}, 3\]\], the graph and the model disagree"):
        exported(lambda x: x * 2 if len(x) == size else x + 2, ad.zeros(8, 3), dynamic_axes={"x": [0]})


def test_a_count_that_a_narrow_float_rounds():
    def scaled(x):
        return x / ad.tensor(len(x), dtype=x.dtype)

    proto = exported(scaled, ad.ones(4, dtype=ad.half), dynamic_axes={"x": [0]})
    assert_agrees(proto, scaled, ad.ones(9, dtype=ad.half))


def test_a_squeezed_result_keeps_its_dynamic_axis():
    proto = exported(lambda x: x.sum(1, keepdim=True).squeeze(), ad.zeros(4, 3), dynamic_axes={"x": [0]})
    assert run(proto, ad.ones(1, 3))[0].tolist() == [3]


def test_a_batch_of_one_in_a_model_with_many_small_sizes():
    model = nn.Sequential(*(nn.Linear(*pair) for pair in itertools.pairwise([2, 3, 4, 5, 7, 11])))
    assert_agrees(exported(model, ad.zeros(1, 2), dynamic_axes={"input": [0]}), model, make_tensor((3, 2)))


def test_offsets_stay_in_order_for_the_check():
    model, axes = nn.EmbeddingBag(9, 4), {"input": {0: "words"}, "offsets": {0: "bags"}}
    proto = exported(model, (ad.arange(6), ad.tensor([0, 3])), dynamic_axes=axes)
    assert_agrees(proto, model, ad.arange(9), ad.tensor([0, 1, 5]))


@pytest.mark.parametrize("size", [1, 4])
def test_unnamed_axes_that_must_be_equal(size):
    def function(a, b):
        return ad.cat([a, b], 1)

    proto = exported(function, (ad.zeros(size, 2), ad.zeros(size, 3)), dynamic_axes={"a": [0], "b": [0], "output": [0]})
    assert len({shape_of(x)[0] for x in [*proto.graph.input, *proto.graph.output]}) == 1
    assert_agrees(proto, function, make_tensor((9, 2)), make_tensor((9, 3)))


def test_a_multiple_of_a_dim():
    def pairs(x):
        return x.view(-1, 2).sum(1)

    proto = exported(pairs, ad.zeros(8), dynamic_shapes=({0: 2 * Dim("n")},))
    assert shape_of(proto.graph.input[0]) == ["2*n"]
    assert_agrees(proto, pairs, make_tensor((14,)))


def test_outputs_are_labelled():
    axes = {"x": {0: "batch", 1: "time"}, "output": {1: "shorter"}}
    assert shape_of(exported(lambda x: x[:, 1:], ad.zeros(4, 5), dynamic_axes=axes).graph.output[0]) == [
        "batch", "shorter",
    ]  # fmt: skip


@pytest.mark.parametrize("spec", [({0: "n"}, None), {"a": {0: "n"}}, (["n", None], {})])
def test_dynamic_shapes(spec):
    proto = exported(lambda a, b: a + b, (ad.zeros(4, 5), ad.zeros(5)), dynamic_shapes=spec)
    assert [shape_of(x) for x in proto.graph.input] == [["n", 5], [5]]
