"""A saved plan does what its function does, without the function."""

import collections
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import autodiff as ad
from autodiff import nn
from autodiff.testing import assert_close
from examples.fusion_provider import Swish
from examples.own_kernels import histogram, softmax
from tests.autodiff.plans.samples import assorted, batch, losses, opened, rewrite, training_step

FORMAT_1 = Path(__file__).with_name("format1.safetensors")
FORMAT_1_LOSSES = [1.038985, 0.928224, 0.916092]  # what the compiled function itself went on to give


@pytest.fixture
def path(tmp_path):
    return tmp_path / "plan.safetensors"


def reloaded(function, path, *args, **kwargs):
    ad.compile(function).plan(*args, **kwargs).save(path)
    return ad.load_plan(path)


def test_training_goes_on_from_the_saved_state_on_any_device(device, path):
    step, model, arguments = training_step()
    plan = step.plan(*arguments)
    losses(step, arguments)
    plan.save(path)
    loaded = ad.load_plan(path, device=device)
    assert losses(loaded, batch(device)) == pytest.approx(losses(step, arguments), rel=1e-4)
    (weight,) = [x for name, x in loaded.state.items() if name.endswith("4.weight")]
    assert_close(weight.cpu(), model[4].weight.detach(), rtol=1e-3, atol=1e-4)
    loaded.save(path)
    assert losses(ad.load_plan(path, "cpu"), arguments) == pytest.approx(losses(step, arguments), rel=1e-3)


@pytest.mark.parametrize("flat", [ad.Tensor.contiguous, ad.Tensor.flatten])
def test_a_strided_argument_is_refused_where_strides_decide_what_is_written(path, flat):
    loaded, x = reloaded(lambda x: flat(x).add_(1).sum(), path, ad.zeros(3, 2)), ad.zeros(3, 2)
    assert loaded(x) == x.sum() == 6
    strided = ad.zeros(2, 3).t()
    with pytest.raises(ad.ArgumentError, match="contiguous"):
        loaded(strided)
    assert not strided.any()


def test_a_loaded_plan_follows_the_precision_of_products(path):
    x = ad.ones(8, 8)
    loaded = reloaded(lambda x: x @ x, path, x)
    for precision in ("high", "highest"):
        ad.set_float32_matmul_precision(precision)
        assert (loaded(x) == 8).all() and loaded.plan.kernels[0].parts[0].tf32 == (precision == "high")


def test_a_fresh_process_runs_inference_and_training(device, tmp_path):
    step, model, (x, y) = training_step()
    step.plan(x, y).save(tmp_path / "step")
    with ad.no_grad():
        ad.compile(model.eval()).plan(x).save(tmp_path / "model")
        scores = model(x)
    ad.save((x, y), tmp_path / "batch")
    script = f"""
import os, autodiff as ad
os.chdir({str(tmp_path)!r})
x, y = ad.load("batch", "{device}")
model, step = ad.load_plan("model", "{device}"), ad.load_plan("step", "{device}")
ad.manual_seed(5)
print([model(x).tolist(), [step(x, y).item() for _ in range(3)]])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    got_scores, got_losses = json.loads(done.stdout)
    model.train()
    assert_close(ad.tensor(got_scores), scores)
    assert got_losses == pytest.approx(losses(step, (x, y)), rel=1e-4)


def test_a_file_of_format_1_still_opens():
    assert losses(ad.load_plan(FORMAT_1), batch()) == pytest.approx(FORMAT_1_LOSSES, rel=1e-4)


def test_structure_views_and_writes_survive(path):
    function, arguments = assorted()
    function.plan(*arguments).save(path)
    loaded = ad.load_plan(path)
    for _ in range(2):
        assert_close(loaded(*arguments), function(*arguments))
    assert "kernels" in str(loaded.plan)


def test_arguments_are_written_and_returned_as_the_function_does(path):
    kept, Pair = ad.ones(2), collections.namedtuple("Pair", "first second")
    loaded = reloaded(
        lambda x, *, by: Pair(x.add_(by["a"])[1:], [kept, "text", -ad.inf]), path, ad.ones(3), by={"a": 2}
    )
    base = ad.zeros(3, 2)
    tail, (same, text, least) = loaded(base[:, 1], by={"a": 2})
    assert (base.tolist(), tail.tolist(), same.tolist(), text, least) == ([[0, 2]] * 3, [2, 2], [1, 1], "text", -ad.inf)
    with pytest.raises(ad.ArgumentError, match="cannot be written"):
        loaded(ad.ones(1).expand(3), by={"a": 2})


def test_a_method_is_saved_without_its_object_and_its_state_can_be_set(path):
    class Scaler(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("by", ad.tensor(2.0))

        @ad.compile
        def scaled(self, x):
            return x * self.by

    Scaler().scaled.plan(ad.ones(2)).save(path)
    loaded = ad.load_plan(path)
    (by,) = loaded.state.values()
    by.fill_(3)
    assert loaded(np.ones(2, np.float32)).tolist() == [3, 3]


def test_a_float_that_has_varied_is_fixed_at_the_plans_own_value(path):
    function, x = ad.compile(lambda x, by: x * by), ad.ones((), dtype=ad.float16)
    for by in (1.0, 2.0):
        function(x, by)
    plan = function.plan(x, 3.0)
    function(x, 4.0)
    plan.save(path)
    assert_close(ad.load_plan(path)(x, 3.0), x * 3)


def test_promotion_does_not_depend_on_the_loaders_default_dtype(path):
    ad.compile(lambda n: n / 2).plan(ad.arange(3)).save(path)
    ad.set_default_dtype(ad.float64)
    try:
        half = ad.load_plan(path)(ad.arange(3))
    finally:
        ad.set_default_dtype(ad.float32)
    assert_close(half, ad.tensor([0, 0.5, 1]))


def test_a_plan_over_two_devices_loads_on_both_or_on_one(device, path):
    loaded = reloaded(lambda x: (x.to(device) + 1).cpu() * 2, path, ad.ones(3))
    assert loaded(ad.ones(3)).tolist() == ad.load_plan(path, "cpu")(ad.ones(3)).tolist() == [4] * 3


def test_a_call_is_checked(path):
    x = ad.ones(3)
    loaded = reloaded(lambda pair, by: pair[0] * pair[1] * by, path, (x, x), 2.0)
    for arguments, error, words in [
        (((x, x),), ad.DTypeError, "takes 2 arguments"),
        (((x,), 2.0), ad.DTypeError, r"must be a tuple with the items \[0, 1\]"),
        (((x, 1), 2.0), ad.DTypeError, r"argument 0\[1\] must be a float32\[3\] tensor"),
        (((x, x[1:]), 2.0), ad.ShapeError, r"not a float32\[2\]"),
        (((x, x.double()), 2.0), ad.DTypeError, r"not a float64\[3\]"),
        (((x, x.clone()), 2.0), ad.ArgumentError, "the same tensor"),
        (((x, x), 3.0), ad.ArgumentError, r"fixed at 2\.0"),
        (((x.clone().requires_grad_(),) * 2, 2.0), ad.GradientError, "no gradient"),
    ]:
        with pytest.raises(error, match=words):
            loaded(*arguments)


def unsaveable():
    layer, generator = nn.Linear(2, 2), ad.Generator()
    return {
        "can be differentiated": layer,
        r"it sets .*last": lambda x: setattr(layer, "last", x + 1),
        r"adds to a \.grad": lambda x: layer(x).sum().backward(),
        "generator of its own": lambda x: x + ad.rand(2, generator=generator),
        "a bytes is among": lambda x: (x + 1, b"raw"),
    }


@pytest.mark.parametrize("words", unsaveable())
def test_what_a_file_cannot_carry_is_refused(words, path):
    with pytest.raises(ad.UnsupportedError, match=words):
        reloaded(unsaveable()[words], path, ad.ones(2))
    assert not list(path.parent.iterdir())


def test_users_kernels_are_found_by_name(device, path):
    def function(x):
        return softmax(x * 2), histogram(x, 4, -1.0, 1.0)

    x = ad.randn(3, 5)
    ad.compile(function).plan(x).save(path)
    assert_close([y.cpu() for y in ad.load_plan(path, device)(x.to(device))], list(function(x)))
    metadata, description, arrays = opened(path)
    next(node for node in description["nodes"] if "kernel" in node)["kernel"] = "hardmax"
    rewrite(path, metadata, description, arrays)
    with pytest.raises(ad.FileFormatError, match=r"'hardmax', which is not defined.*'softmax'"):
        ad.load_plan(path, replan=True)


def test_a_users_provider_is_needed_unless_the_plan_is_made_again(path):
    x = ad.randn(9)
    ad.fusion.register(Swish())
    try:
        assert "swish" in str(reloaded(lambda x: x * x.sigmoid(), path, x).plan)
    finally:
        ad.fusion.remove("swish")
    with pytest.raises(ad.FileFormatError, match=r"provider 'swish'.*'elementwise'.*replan=True"):
        ad.load_plan(path)
    assert_close(ad.load_plan(path, replan=True)(x), x * x.sigmoid())


def test_a_file_names_no_source_and_its_built_in_fusions_are_only_hints(path):
    reloaded(lambda x: x.exp() + 1, path, ad.zeros(2))
    assert b".py" not in path.read_bytes()
    metadata, description, arrays = opened(path)
    assert description["kernels"] == [["exp", "add"]]
    description["providers"].append({"name": "retired", "built_in": True})
    rewrite(path, metadata, description | {"kernels": []}, arrays)
    assert ad.load_plan(path)(ad.zeros(2)).tolist() == [2, 2]
