"""`fit` does what a plain loop does."""

import copy
import csv
import math

import pytest

import autodiff as ad
import autodiff.nn.functional as F
from autodiff import nn
from autodiff.train import fit
from dispatch import execute


def line(lr=0.1):
    """One weight, which starts at 0."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    return model, F.mse_loss, ad.optim.SGD(model.parameters(), lr=lr)


def towards(target):
    return [(ad.ones(2, 1), ad.full((2, 1), target))]


@pytest.mark.parametrize("compile", [True, False])
def test_it_matches_a_plain_loop_on_uneven_batches(compile):
    x, y = ad.randn(11, 3), ad.randint(2, (11,))
    batches, model = list(zip(x.split(8), y.split(8))), nn.Linear(3, 2)
    twin, losses = copy.deepcopy(model), []
    optimizer = ad.optim.Adam(twin.parameters(), lr=0.1)
    for inputs, target in batches * 3:
        optimizer.zero_grad()
        (loss := F.cross_entropy(twin(inputs), target)).backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 0.1)
        optimizer.step()
        losses.append(loss.item() * len(target) / 11)
    options = {"epochs": 3, "metrics": {"accuracy": ad.train.accuracy}, "max_grad_norm": 0.1, "compile": compile}
    history = fit(model, F.cross_entropy, ad.optim.Adam(model.parameters(), lr=0.1), batches, batches, **options)
    assert model.weight.allclose(twin.weight, atol=1e-5) and history["epoch"] == [1, 2, 3]
    assert history["loss"] == pytest.approx([sum(losses[n : n + 2]) for n in (0, 2, 4)], abs=1e-5)
    assert history["val_loss"][-1] == pytest.approx(F.cross_entropy(twin(x), y).item(), abs=1e-5)
    assert history["val_accuracy"][-1] == pytest.approx((twin(x).argmax(1) == y).sum().item() / 11)


def test_early_stopping_and_the_files(tmp_path):
    """The weight goes 0.2, 0.36, 0.488, ..., past the 0.35 that validation wants."""
    history = fit(*line(), towards(1.0), towards(0.35), epochs=20, patience=2, out=tmp_path / "run")
    assert (len(history), history.best_epoch, history.stopped_early) == (4, 2, True)
    assert ad.load(tmp_path / "run/best.safetensors")["weight"].item() == pytest.approx(0.36)
    with (tmp_path / "run/metrics.csv").open() as file:
        assert [float(row["val_loss"]) for row in csv.DictReader(file)] == history["val_loss"]


def test_the_best_can_be_the_highest_and_is_never_nan():
    metrics = {"height": lambda output, target: output.mean()}
    assert (
        fit(*line(), *[towards(1.0)] * 2, epochs=3, metrics=metrics, monitor="val_height", mode="max").best_epoch == 3
    )
    history = fit(*line(), towards(1.0), towards(math.nan), epochs=5, patience=2)
    assert (len(history), history.best_epoch) == (2, None)


def test_schedules():
    model, loss, optimizer = line()
    schedule = ad.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    assert fit(model, loss, optimizer, towards(1.0) * 2, epochs=3, scheduler=schedule)["lr"] == [0.1, 0.05, 0.025]
    plateau = ad.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
    history = fit(model, loss, optimizer, towards(1.0), towards(-1.0), epochs=3, scheduler=plateau)
    assert history["lr"] == [0.0125, 0.0125, 0.00625]


def test_a_frozen_part_stays_frozen_and_modes_are_put_back():
    model = nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1), nn.BatchNorm1d(1).eval())
    fit(model, F.mse_loss, ad.optim.SGD(model.parameters()), towards(1.0), towards(1.0), epochs=2)
    assert [(part.training, part.num_batches_tracked.item()) for part in model[1:]] == [(True, 2), (False, 0)]


def test_it_seldom_reads_the_device_and_shows_a_bar(monkeypatch, capsys):
    reads, to_host = [], execute.to_host
    monkeypatch.setattr(execute, "to_host", lambda *given: reads.append(given) or to_host(*given))
    fit(*line(), towards(1.0) * 500, epochs=2, progress=True)
    assert 2 <= len(reads) < 50 and "1000/1000" in capsys.readouterr().err
    fit(*line(), towards(1.0))
    assert capsys.readouterr() == ("", "")


def test_the_history_plots_itself(tmp_path):
    pytest.importorskip("matplotlib")
    history = fit(*line(), towards(1.0), towards(1.0), epochs=2, metrics={"error": F.l1_loss})
    panels = history.plot(tmp_path / "curve.png").axes
    assert [(axes.get_ylabel(), len(axes.lines)) for axes in panels] == [("loss", 2), ("error", 1)]
    assert list(panels[0].lines[0].get_ydata()) == dict(history)["loss"]
    assert history._repr_png_()[:4] == (tmp_path / "curve.png").read_bytes()[:4] == b"\x89PNG"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 0}, "epochs must be a positive integer"),
        ({"monitor": "val_loss"}, r"monitor must be one of \['loss'\]"),
        ({"resume": True}, "need a folder"),
        ({"metrics": {"error": F.l1_loss}}, "val_loader"),
        ({"train_loader": []}, "gave no batches"),
        ({"val_loader": []}, "gave no batches"),
        ({"train_loader": [ad.ones(2, 1)]}, "see the prepare option"),
        ({"val_loader": towards(1.0), "metrics": {"all": ad.sub}}, "one number"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ad.ArgumentError, match=message):
        fit(*line(), **{"train_loader": towards(1.0)} | options)


def test_a_plateau_schedule_must_share_the_mode():
    model, loss, optimizer = line()
    plateau = ad.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=0)
    with pytest.raises(ad.ArgumentError, match="ReduceLROnPlateau has mode='max'"):
        fit(model, loss, optimizer, towards(1.0), scheduler=plateau)
    assert fit(model, loss, optimizer, towards(1.0), epochs=3, scheduler=plateau, mode="max")["lr"] == [0.1, 0.1, 0.05]


def test_a_resumed_run_has_the_new_patience(tmp_path):
    def stops(patience):
        history = fit(*line(), towards(1.0), towards(0.35), epochs=8, patience=patience, out=tmp_path, resume=True)
        return len(history), history.stopped_early

    assert [stops(patience) for patience in (2, 2, 4, None)] == [(4, True), (4, True), (6, True), (8, False)]


@pytest.mark.parametrize("change", [{"monitor": "loss"}, {"mode": "max"}])
def test_a_resumed_run_cannot_change_what_is_best(change, tmp_path):
    fit(*line(), towards(1.0), towards(0.35), out=tmp_path)
    with pytest.raises(ad.ArgumentError, match="monitor='val_loss' and mode='min'"):
        fit(*line(), towards(1.0), towards(0.35), epochs=2, out=tmp_path, resume=True, **change)


def test_the_epoch_reaches_a_sampler_inside_a_sampler():
    rows = ad.utils.data.TensorDataset(*towards(1.0)[0])
    inner = ad.utils.data.DistributedSampler(rows)
    fit(*line(), ad.utils.data.DataLoader(rows, None, sampler=ad.utils.data.BatchSampler(inner, 2, False)), epochs=3)
    assert inner.epoch == 2
