"""A checkpoint goes on only as the run that wrote it, whether this release wrote it or the last."""

import math
import shutil
from pathlib import Path

import pytest

import autodiff as ad
import autodiff.nn.functional as F
from autodiff import nn, optim
from autodiff.cli import main
from autodiff.optim import lr_scheduler as schedules
from autodiff.train import fit
from autodiff.utils.data import DataLoader, TensorDataset
from tests.autodiff.train import job
from tests.autodiff.train.test_folder import contents

pytestmark = pytest.mark.filterwarnings("error:fit")

# Written by release 0.1.0, and never to be written again. `two_epochs` is `job.train(epochs=2)`, `mid_epoch` is that
# job after six steps, and `command` is `autodiff train --device cpu --epochs 2` after its first epoch.
RELEASED = Path(__file__).with_name("release_0_1")
X = ad.linspace(-1, 1, 160).reshape(40, 4)
ROWS = TensorDataset(X, (X[:, 0] > 0).long())


def decay(optimizer):
    return schedules.ExponentialLR(optimizer, 0.95)


def parts(optimizer=optim.Adam, schedule=decay, order=list, **settings):
    """The model and the optimizer of `job.train`, and its scheduler."""
    ad.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 2))
    optimizer = optimizer(order(list(model.parameters())), **{"lr": 0.05} | settings)
    return model, optimizer, schedule and schedule(optimizer)


def train(out, made, loader=None, **options):
    model, optimizer, scheduler = made
    loaders = DataLoader(ROWS, 10, shuffle=True) if loader is None else loader, DataLoader(ROWS, 20)
    settings = {"epochs": 3, "scheduler": scheduler, "schedule_every": "step", "resume": True, "compile": False}
    return fit(model, F.cross_entropy, optimizer, *loaders, out=out, **settings | options)


@pytest.fixture(params=["this release", "the last release"])
def mid_epoch(request, tmp_path):
    if request.param == "the last release":
        return shutil.copytree(RELEASED / "mid_epoch", tmp_path / "run")
    with pytest.raises(job.Crash):
        job.train(tmp_path, on_read=job.crash_after(65), checkpoint_every=1, compile=False)
    return tmp_path


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *[({"optimizer": kind}, "the optimizer") for kind in (optim.SGD, optim.RMSprop, optim.AdamW, optim.Adagrad)],
        ({"amsgrad": True}, "amsgrad was False and is now True"),
        ({"schedule": lambda optimizer: schedules.StepLR(optimizer, 1, 0.95)}, "is now 'StepLR'"),
    ],
)
def test_another_optimizer_or_schedule_is_refused_and_nothing_changes(change, message, mid_epoch):
    made, files = parts(**change), contents(mid_epoch)
    weights = made[0][0].weight.tolist()
    with pytest.raises(ad.ArgumentError, match=message):
        train(mid_epoch, made)
    assert made[0][0].weight.tolist() == weights and contents(mid_epoch) == files


@pytest.mark.parametrize(("lr", "gamma", "message"), [(0.01, 0.95, "initial_lr=0.01"), (0.05, 0.5, "gamma=0.5")])
def test_a_changed_schedule_is_taken_and_said_once(lr, gamma, message, mid_epoch):
    def made():
        return parts(lr=lr, schedule=lambda optimizer: schedules.ExponentialLR(optimizer, gamma))

    with pytest.warns(UserWarning, match=f"{message} in place of the checkpoint's") as caught:
        train(mid_epoch, made())
    assert [each.filename for each in caught] == [__file__]
    assert train(mid_epoch, made(), epochs=4)["lr"][1:] == pytest.approx([lr * gamma**n for n in (8, 12, 16)])


@pytest.mark.parametrize("size", [5, 16, 40])
def test_another_batch_size_is_refused_in_mid_epoch(size, mid_epoch):
    files = contents(mid_epoch)
    with pytest.raises(ad.ArgumentError, match="mid-epoch"):
        train(mid_epoch, parts(), DataLoader(ROWS, size, shuffle=True))
    assert contents(mid_epoch) == files


def test_a_changed_number_is_taken_and_said(mid_epoch):
    with pytest.warns(UserWarning, match=r"weight_decay=0\.1"):
        train(mid_epoch, parts(weight_decay=0.1))
    train(mid_epoch, made := parts(weight_decay=0.1), epochs=4)
    assert made[1].param_groups[0]["weight_decay"] == 0.1


@pytest.mark.parametrize(
    ("made", "options", "message"),
    [
        ({}, {"loader": DataLoader(ROWS, 10)}, "order of the samples"),
        ({}, {"loader": DataLoader(TensorDataset(*ROWS[:30]), 10, shuffle=True)}, "was 40 and is now 30"),
        ({}, {"schedule_every": "epoch"}, "schedule_every was 'step'"),
        ({"order": lambda p: [p[0], p[2], p[1], *p[3:]]}, {}, "list of its parameters"),
    ],
)
def test_other_changes_that_would_spoil_the_run(made, options, message, tmp_path):
    with pytest.raises(job.Crash):
        job.train(tmp_path, on_read=job.crash_after(25), checkpoint_every=1, compile=False)
    with pytest.raises(ad.ArgumentError, match=message):
        train(tmp_path, parts(**made), **options)


class Stream:
    """It shows neither a length nor a batch size. A size of 0 is a crash."""

    def __init__(self, *sizes):
        self.sizes = sizes

    def __iter__(self):
        for size in self.sizes:
            if not size:
                raise job.Crash
            yield ROWS[:size]


def test_a_stream_is_judged_by_its_samples(tmp_path):
    with pytest.raises(job.Crash):
        train(tmp_path, parts(), Stream(4, 4, 4, 0), checkpoint_every=1)
    for other in (Stream(8, 8, 8, 8), Stream(6, 6)):
        with pytest.raises(ad.ArgumentError, match="after 12 samples in 3 batches"):
            train(tmp_path, parts(), other)
    with pytest.warns(UserWarning, match="may miss or repeat") as caught:
        assert len(train(tmp_path, parts(), Stream(3, 5, 6, 2))) == 3
    assert caught[0].filename == __file__


@pytest.mark.parametrize("steps", [1, 2])
def test_batches_of_varying_size_resume_at_the_start_of_an_epoch(steps, tmp_path):
    with pytest.raises(job.Crash):
        train(tmp_path, parts(), Stream(*[4, 7][:steps], 0), checkpoint_every=1)
    with pytest.warns(UserWarning, match="may miss or repeat"):
        train(tmp_path, made := parts(), Stream(3, 5, 6, 2, 9), epochs=1)
    assert made[2].last_epoch == 5


def test_a_count_that_the_last_release_rounded_to_half_precision_is_put_right(tmp_path):
    with pytest.raises(job.Crash):
        train(tmp_path, parts(), Stream(*[37] * 7, 0), checkpoint_every=7)
    saved = ad.load(path := tmp_path / "last.safetensors")
    ad.save(saved | {"totals": [total.bfloat16() for total in saved["totals"]]}, path)
    with pytest.raises(job.Crash):
        train(tmp_path, parts(), Stream(*[37] * 8, 0), checkpoint_every=1)
    assert ad.load(path)["totals"][1].item() == 37 * 8


def test_the_batch_size_and_the_metrics_may_change_between_epochs(tmp_path):
    train(tmp_path, parts(), epochs=1)
    history = train(tmp_path, made := parts(), DataLoader(ROWS, 20), metrics={"accuracy": ad.train.accuracy})
    assert made[2].last_epoch == 4 + 2 + 2
    assert [math.isnan(value) for value in dict(history)["val_accuracy"]] == [True, False, False]


SCHEDULES = {
    "ChainedScheduler": lambda o: [[decay(o), schedules.ConstantLR(o)]],
    "ConstantLR": lambda o: [o],
    "CosineAnnealingLR": lambda o: [o, 3],
    "CosineAnnealingWarmRestarts": lambda o: [o, 1, 2],
    "CyclicLR": lambda o: [o, o.param_groups[0]["lr"], 4 * o.param_groups[0]["lr"], 2],
    "ExponentialLR": lambda o: [o, 0.5],
    "LambdaLR": lambda o: [o, lambda n: 0.5**n],
    "LinearLR": lambda o: [o],
    "MultiStepLR": lambda o: [o, [1, 2]],
    "MultiplicativeLR": lambda o: [o, lambda n: 0.5],
    "OneCycleLR": lambda o: [o, 0.1, 10],
    "PolynomialLR": lambda o: [o],
    "ReduceLROnPlateau": lambda o: [o, "min", 0.5, 0, 0.9],
    "SequentialLR": lambda o: [o, [schedules.LinearLR(o), decay(o)], [1]],
    "StepLR": lambda o: [o, 1],
}


@pytest.mark.parametrize("name", sorted(set(schedules.__all__) - {"LRScheduler"}))
def test_every_schedule_resumes_as_itself_from_new_objects_or_the_same(name, tmp_path):
    def made():
        return parts(schedule=lambda optimizer: getattr(schedules, name)(*SCHEDULES[name](optimizer)))

    same = made()
    for epochs, objects in [(2, same), (3, same), (4, made()), (5, made())]:
        history = train(tmp_path, objects, epochs=epochs, schedule_every="epoch")
    assert history["lr"] == train(tmp_path / "unbroken", made(), epochs=5, schedule_every="epoch")["lr"]


class Halving(schedules.LRScheduler):
    """A user's own, which moves another setting too."""

    def get_lr(self):
        self.optimizer.param_groups[0]["eps"] = 1e-8 * 0.5**self.last_epoch
        return [base * 0.5**self.last_epoch for base in self.base_lrs]


@pytest.mark.parametrize("name", [*sorted(SCHEDULES.keys() - {"ReduceLROnPlateau"}), "Halving"])
def test_every_schedule_goes_on_from_a_lower_rate(name, tmp_path):
    def made(lr):
        if name in ("OneCycleLR", "Halving"):
            return parts(lr=lr, schedule=Halving if name == "Halving" else lambda o: schedules.OneCycleLR(o, lr, 10))
        return parts(lr=lr, schedule=lambda optimizer: getattr(schedules, name)(*SCHEDULES[name](optimizer)))

    train(tmp_path, made(0.05), epochs=2, schedule_every="epoch")
    with pytest.warns(UserWarning, match="the schedule goes on with"):
        history = train(tmp_path, made(0.01), epochs=5, schedule_every="epoch")
    assert history["lr"][2:] == train(tmp_path / "low", made(0.01), epochs=5, schedule_every="epoch")["lr"][2:]


@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.parametrize(
    "lasting",
    [
        schedules.CosineAnnealingLR,
        lambda o, steps: schedules.OneCycleLR(o, 0.1, steps),
        lambda o, steps: schedules.SequentialLR(o, [schedules.LinearLR(o), schedules.CosineAnnealingLR(o, steps)], [3]),
    ],
)
def test_a_run_whose_schedule_is_sized_by_its_epochs_can_be_made_longer(lasting, in_memory, tmp_path):
    train(tmp_path, first := parts(schedule=lambda optimizer: lasting(optimizer, 8)), epochs=2)
    model, optimizer, _ = first if in_memory else parts(schedule=None)
    with pytest.warns(UserWarning, match=r"(T_max|total_steps)=20 in place of the checkpoint's 8"):
        history = train(tmp_path, (model, optimizer, lasting(optimizer, 20)), epochs=5)
    unbroken = parts(schedule=lambda optimizer: lasting(optimizer, 20))
    assert history["lr"][2:] == train(tmp_path / "long", unbroken, epochs=5)["lr"][2:]
    assert optimizer.param_groups[0]["betas"] == unbroken[1].param_groups[0]["betas"]


def test_a_plateau_keeps_its_rate_and_takes_new_settings(tmp_path):
    def made(**settings):  # only the first epoch counts as better
        return parts(schedule=lambda o: schedules.ReduceLROnPlateau(o, patience=0, threshold=0.999, **settings))

    train(tmp_path, made(factor=0.5), epochs=2, schedule_every="epoch")
    with pytest.warns(UserWarning, match=r"factor=0\.1"):
        history = train(tmp_path, made(factor=0.1, min_lr=[0.001]), epochs=5, schedule_every="epoch")
    assert history["lr"] == pytest.approx([0.05, 0.05, 0.025, 0.0025, 0.001])


def test_what_a_users_schedule_moved_in_the_last_release_is_no_change(tmp_path):
    train(tmp_path, parts(schedule=Halving), epochs=1)
    saved = ad.load(tmp_path / "last.safetensors")
    del saved["recipe"]
    ad.save(saved, tmp_path / "last.safetensors")
    assert train(tmp_path, parts(schedule=Halving))["loss"] == train(tmp_path / "b", parts(schedule=Halving))["loss"]


def test_objects_that_went_on_past_the_checkpoint_go_back_to_it(tmp_path):
    made = parts()
    with pytest.raises(job.Crash):
        train(tmp_path, made, Stream(4, 4, 4, 0), checkpoint_every=2)
    history = train(tmp_path, made, Stream(4, 4, 4, 4))
    assert history["loss"] == train(tmp_path / "unbroken", parts(), Stream(4, 4, 4, 4))["loss"]


def test_a_checkpoint_that_the_last_release_filled_with_nan_is_refused(tmp_path):
    saved = ad.load(RELEASED / "two_epochs/last.safetensors")
    saved["history"]["rows"][-1]["loss"] = math.nan
    saved["model"]["0.weight"].fill_(math.nan)
    ad.save(saved, tmp_path / "last.safetensors")
    with pytest.raises(ad.ArgumentError, match=r"start a run from best\.safetensors"):
        job.train(tmp_path, resume=True)


@pytest.mark.parametrize("name", ["two_epochs", "mid_epoch"])
def test_a_folder_of_the_last_release_resumes(name, tmp_path):
    """It was written on one machine, so on another the ends differ by rounding."""
    _, history = job.train(shutil.copytree(RELEASED / name, tmp_path / name), seed=1, resume=True)
    _, unbroken = job.train()
    assert history["lr"] == pytest.approx(unbroken["lr"])
    assert history["loss"] + history["val_loss"] == pytest.approx(unbroken["loss"] + unbroken["val_loss"], abs=1e-4)


def test_the_command_resumes_a_folder_of_the_last_release_even_one_named_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(RELEASED / "command", tmp_path / "~/run")
    with pytest.warns(UserWarning, match="move that folder"):
        assert main(["train", "--device", "cpu", "--epochs", "2", "--out=~/run", "--resume"]) == 0
    before, after = ((each / "metrics.csv").read_text().splitlines() for each in (RELEASED / "command", folder))
    assert after[:2] == before and len(after) == 3 and (folder / "model.safetensors").exists()
