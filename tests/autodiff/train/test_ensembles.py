"""`fit` on an Ensemble gives each member the run that it would have had alone."""

import csv

import pytest

import autodiff as ad
from autodiff import nn
from autodiff.testing import assert_close
from autodiff.utils.data import DataLoader, TensorDataset

RATES = [0.01, 0.1, 0.6]


def members(count=3):
    ad.manual_seed(0)
    return [nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 2)) for _ in range(count)]


def run(model, lr=RATES, own=None, loss=nn.functional.cross_entropy, **options):
    """With `own`, the data has a column for each member, and that index picks from them."""
    ad.manual_seed(1)
    x = ad.randn(70, 3, 4)[:, 0 if own is None else own]
    y = (x.sum(-1) + ad.randn(70, 3)[:, 0 if own is None else own] > 0).long()
    loaders = DataLoader(TensorDataset(x[:40], y[:40]), 10, shuffle=True), [(x[40:60], y[40:60]), (x[60:], y[60:])]
    optimizer = ad.optim.SGD(model.parameters(), lr, momentum=0.5)
    scheduler = ad.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    options = {"epochs": 5, "metrics": {"accuracy": ad.train.accuracy}, "max_grad_norm": 1.0, **options}
    return ad.train.fit(model, loss, optimizer, *loaders, scheduler=scheduler, **{"compile": False, **options})


@pytest.mark.parametrize("in_dims", [None, 1])
def test_each_member_has_the_history_and_best_weights_that_it_has_alone(in_dims, tmp_path):
    ensemble = nn.Ensemble(members(), in_dims)
    history = run(ensemble, own=in_dims and slice(None), out=tmp_path / "all", epochs=12, compile=True)
    best = ad.load(tmp_path / "all" / "best.safetensors")
    assert len(set(history.best_epoch)) > 1
    for n, (model, ours) in enumerate(zip(members(), history.members())):
        alone = run(model, RATES[n], own=in_dims and n, epochs=12, out=tmp_path / str(n))
        assert ours.best_epoch == alone.best_epoch
        for name in ("loss", "lr", "val_loss", "val_accuracy"):
            assert ours[name] == pytest.approx(alone[name], rel=1e-5)
        assert_close(ensemble[n].state_dict(), model.state_dict())
        assert_close({name: x[n] for name, x in best.items()}, dict(ad.load(tmp_path / str(n) / "best.safetensors")))
    rows = list(csv.DictReader((tmp_path / "all" / "metrics.csv").read_text().splitlines()))
    assert [float(row["loss"]) for row in rows if row["member"] == "2"] == history.members()[2]["loss"]


def test_it_resumes_in_mid_epoch(tmp_path):
    calls = []

    def interrupt(batch):
        calls.append(None)
        if len(calls) == 22:
            raise KeyboardInterrupt
        return batch

    whole = run(nn.Ensemble(members()), out=tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        run(nn.Ensemble(members()), out=tmp_path / "cut", checkpoint_every=2, prepare=interrupt)
    assert ad.load(tmp_path / "cut" / "last.safetensors")["step"] == 2
    resumed = run(nn.Ensemble(members()), out=tmp_path / "cut", resume=True)
    assert (resumed["loss"], resumed["lr"], resumed.best_epoch) == (whole["loss"], whole["lr"], whole.best_epoch)
    assert_close(*(ad.load(tmp_path / name / "best.safetensors") for name in ("cut", "whole")), rtol=0, atol=0)
    with pytest.warns(UserWarning, match="the schedule goes on with"):
        longer = run(nn.Ensemble(members()), RATES[::-1], out=tmp_path / "cut", resume=True, epochs=6)
    assert longer["lr"][-1] == pytest.approx([rate * 0.9**5 for rate in RATES[::-1]])
    for other, message in ((members()[0], "of an Ensemble"), (nn.Ensemble(members(2)), "3 saved members")):
        with pytest.raises(ValueError, match=message):
            run(other, 0.1, out=tmp_path / "cut", resume=True)


def test_the_others_go_on_when_one_diverges(tmp_path):
    sound = run(nn.Ensemble(members()), epochs=3)
    for epochs in (2, 3):
        with pytest.warns(UserWarning, match=r"members \[1\] became NaN"):
            rates = [0.01, 1e38, 0.6]
            history = run(nn.Ensemble(members()), rates, out=tmp_path, resume=True, epochs=epochs, progress=True)
    assert history.best_epoch[1] is None
    assert [row[::2] for row in history["val_loss"]] == [row[::2] for row in sound["val_loss"]]
    with pytest.raises(ad.AutodiffError, match="every member"):
        run(nn.Ensemble(members()), 1e38)


def test_patience_waits_for_every_member():
    history = run(nn.Ensemble(members()), epochs=60, patience=2)
    assert history.stopped_early and len(history) == max(history.best_epoch) + 2
    assert history.plot().axes[0].get_legend_handles_labels()[1] == ["training", "validation"]


def test_what_would_be_ambiguous_is_refused():
    with pytest.raises(ValueError, match="samples first"):
        run(nn.Ensemble(members(), in_dims=0))
    with pytest.raises(ValueError, match="one number"):
        run(nn.Ensemble(members()), loss=nn.CrossEntropyLoss(reduction="none"))
    ensemble = nn.Ensemble(members())
    with pytest.raises(ValueError, match="outside the Ensemble"):
        ad.train.fit(ensemble, nn.MSELoss(), ad.optim.SGD([*ensemble.parameters(), nn.Parameter(ad.ones(1))]), [])
