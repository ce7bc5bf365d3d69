"""A run whose loss or weights stop being finite ends with an error, and its checkpoint stays sound."""

import itertools
import math

import pytest

import autodiff as ad
import autodiff.nn.functional as F
from autodiff.train import fit
from tests.autodiff.train.test_fit import line, towards


class Spoiled:
    """Five batches an epoch. The third of the second epoch has the target `bad`."""

    def __init__(self, bad):
        self.bad = bad

    def set_epoch(self, epoch):
        self.targets = [1.0, 2.0, self.bad if epoch == 1 else 3.0, 4.0, 5.0]

    def __iter__(self):
        return (towards(target)[0] for target in self.targets)


@pytest.mark.parametrize(
    ("bad", "every", "compile"), [(math.nan, None, True), (math.inf, 2, True), (math.nan, 1, False)]
)
def test_the_step_is_named_and_the_run_resumes(bad, every, compile, device, tmp_path):
    def train(target, **options):
        model, loss, optimizer = line()
        history = fit(model.to(device), loss, optimizer, Spoiled(target), epochs=3, compile=compile, **options)
        return model.weight.item(), history["loss"]

    with pytest.raises(ad.GradientError, match=r"at step 3 of epoch 2.*last\.safetensors is kept"):
        train(bad, out=tmp_path, checkpoint_every=every)
    saved = ad.load(tmp_path / "last.safetensors")
    assert (len(saved["history"]["rows"]), saved["step"]) == (1, 2 if every else 0)
    with pytest.raises(ad.GradientError, match="at step 3 of epoch 2"):
        train(bad, out=tmp_path, resume=True)
    assert train(3.0, out=tmp_path, resume=True) == train(3.0)


def test_an_endless_epoch_stops_too():
    endless = itertools.chain(towards(1.0) * 300, towards(math.nan), itertools.cycle(towards(1.0)))
    with pytest.raises(ad.GradientError, match=r"at step 301 of epoch 1.*no checkpoint"):
        fit(*line(), endless)


@pytest.mark.parametrize("saving", [None, {}, {"checkpoint_every": 1}])
def test_a_finite_loss_with_a_nan_gradient(saving, tmp_path):
    model, _, optimizer = line()
    options = {} if saving is None else {"out": tmp_path, **saving}
    with pytest.raises(ad.GradientError, match="weight became NaN or infinite by step 1 of epoch 1"):
        fit(model, lambda output, target: F.mse_loss(output, target).sqrt(), optimizer, towards(0.0), **options)
    assert list(tmp_path.iterdir()) == []


def test_an_infinite_mask_is_no_divergence(tmp_path):
    model, loss, optimizer = line()
    model.register_buffer("mask", ad.tensor([0, -math.inf]))
    for epochs in (1, 2):
        assert len(fit(model, loss, optimizer, towards(1.0), epochs=epochs, out=tmp_path, resume=True)) == epochs


def test_a_lower_rate_gets_past_a_divergence(tmp_path):
    """A rate of 2 triples the distance to the target at each step, and one of 0.5 lands on it."""
    options = {"epochs": 12, "out": tmp_path, "resume": True}
    with pytest.raises(ad.GradientError, match="epoch 9"):
        fit(*line(lr=2), towards(1.0) * 5, **options)
    model, loss, optimizer = line(lr=0.5)
    with pytest.warns(UserWarning, match=r"lr=0\.5, in place of the checkpoint's 2") as caught:
        history = fit(model, loss, optimizer, towards(1.0) * 5, **options)
    assert history["lr"] == [2] * 8 + [0.5] * 4 and model.weight.item() == 1 and caught[0].filename == __file__


def test_a_sum_too_large_for_the_default_dtype_is_no_divergence():
    ad.set_default_dtype(ad.float16)
    try:
        assert fit(*line(lr=0), towards(100.0) * 8)["loss"] == [10_000]
    finally:
        ad.set_default_dtype(ad.float32)
