"""The usual ways to write a training step are replayed."""

import dataclasses

import pytest

import autodiff as ad
from autodiff import nn
from autodiff.compiler import CompiledFunction
from autodiff.nn import functional as F
from autodiff.train import fit
from tests.autodiff.compiler.twins import Job, as_eager, assert_close, assert_replayed, batch, snapshot


@dataclasses.dataclass
class Config:
    lr: float = 0.05
    smoothing: float = 0.1
    max_norm: float = 1.0


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenConfig:
    lr: float = 0.05
    smoothing: float = 0.1
    max_norm: float = 1.0


class Trainer:
    def __init__(self, config, device):
        self.config, self.steps, self.history = config, 0, []
        self.model = nn.Sequential(nn.Linear(3, 4), nn.GELU(), nn.Dropout(0.1), nn.Linear(4, 2)).to(device)
        self.optimizer = ad.optim.AdamW(self.model.parameters(), config.lr)
        self.schedule = ad.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 20)

    def loss(self, x, y):
        return F.cross_entropy(self.model(x), y, label_smoothing=self.config.smoothing)

    def step(self, x, y):
        self.optimizer.zero_grad()
        loss = self.loss(x, y)
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), self.config.max_norm)
        self.optimizer.step()
        return loss


class Subclass(Trainer):
    def step(self, x, y):
        return {"loss": super().step(x, y)}


@pytest.mark.parametrize(("kind", "config"), [(Trainer, Config), (Trainer, FrozenConfig), (Subclass, Config)])
@as_eager
def test_a_method_of_a_trainer(compile, kind, config, device):
    trainer = kind(config(), device)
    step = compile(trainer.step)
    for n in range(12):
        if n == 6:
            trainer.config = dataclasses.replace(trainer.config, smoothing=0.3)
        trainer.history.append(step(*batch(seed=n, device=device)))
        trainer.steps += 1
        trainer.schedule.step()
        yield trainer.history[-1], trainer.model.state_dict()
    if compile is ad.compile:
        assert_replayed(step)
        assert "9 replayed, 0 lazy, 3 captured" in step.explain()


@as_eager
def test_a_step_that_zeroes_its_gradients_in_place(compile):
    job = Job(compile)

    @compile
    def step(x, y):
        job.optimizer.zero_grad(set_to_none=False)
        F.cross_entropy(job.model(x), y).backward()
        job.optimizer.step()

    for n in range(6):
        yield step(*batch(seed=n)), job.state()
    assert_replayed(step)


def test_fit(device, monkeypatch):
    def trained(compile, device):
        ad.manual_seed(0)
        job, loader = Job(lambda f: f, nn.Dropout(0.2), device=device), [batch(seed=n) for n in range(6)]
        schedule = ad.optim.lr_scheduler.ExponentialLR(job.optimizer, 0.9)
        options = {"scheduler": schedule, "schedule_every": "step", "max_grad_norm": 1.0, "progress": False}
        fit(job.model, F.cross_entropy, job.optimizer, loader, loader, epochs=3, compile=compile, **options)
        return snapshot(job.model.state_dict())

    called, call = set(), CompiledFunction._capture
    monkeypatch.setattr(CompiledFunction, "_capture", lambda self, *args: called.add(self) or call(self, *args))
    assert_close(trained(True, device), trained(False, "cpu"))
    assert sorted(step.explain().splitlines()[-1] for step in called) == [
        "Calls so far: 16 replayed, 0 lazy, 2 captured.",
        "Calls so far: 17 replayed, 0 lazy, 1 captured.",
    ]
