"""Each member of an Ensemble ends where it would have alone."""

import copy
import functools
import math
import pickle

import numpy as np
import pytest

import autodiff as ad
from autodiff import nn, optim
from autodiff.base import trees
from autodiff.optim import lr_scheduler
from autodiff.testing import assert_close

RATES, DECAYS, MOMENTA = [0.01, 0.03, 0.002], [0.0, 0.1, 0.02], [0.9, 0.0, 0.5]


def models(count=3, bias=True):
    return [nn.Sequential(nn.Linear(4, 5, bias), nn.Tanh(), nn.Linear(5, 3, bias)).double() for _ in range(count)]


def stepper(model, optimizer, clip=None):
    def step(x):
        optimizer.zero_grad()
        (model(x) - 1).square().sum().backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()

    return step


def trained(model, optimizer, batches, schedule=None, clip=None, mode="eager"):
    step = ad.compile(stepper(model, optimizer, clip), disable=mode != "compiled")
    scheduler = schedule and schedule(optimizer)
    with ad.lazy(mode == "lazy"):
        for x in batches:
            step(x)
            if scheduler:
                scheduler.step()
    assert mode != "compiled" or "is replayed" in step.explain(), step.explain()
    return model


def check_training(make, settings, members=None, device="cpu", **options):
    members = [model.to(device) for model in members or models()]
    ensemble, batches = nn.Ensemble(members), ad.randn(6, 8, 4).to(device, members[0][0].weight.dtype)
    trained(ensemble, make(ensemble.parameters(), **settings), batches, **options)
    for n, model in enumerate(members):
        optimizer = make(model.parameters(), **{name: float(values[n]) for name, values in settings.items()})
        trained(model, optimizer, batches, **options | {"mode": "eager"})
        assert_close(ensemble[n].state_dict(), model.state_dict())


DECAYING = "Adam AdamW Adamax NAdam RAdam Adagrad Adadelta Adafactor"


@pytest.mark.parametrize("name", [*DECAYING.split(), "ASGD", "SGD", "RMSprop", "Rprop", "Muon"])
def test_each_optimizer_keeps_the_members_apart(name):
    settings = {"lr": RATES} | ({} if name == "Rprop" else {"weight_decay": np.array(DECAYS)})
    settings |= {"momentum": ad.tensor(MOMENTA, dtype=ad.float64)} if name in ("SGD", "RMSprop", "Muon") else {}
    check_training(getattr(optim, name), settings, models(bias=name != "Muon"))


def test_a_member_without_momentum_is_not_dampened():
    check_training(functools.partial(optim.SGD, dampening=0.5), {"lr": RATES, "momentum": MOMENTA})


@pytest.mark.parametrize("mode", ["lazy", "compiled"])
def test_a_scheduled_and_clipped_step(mode, device):
    schedule = functools.partial(lr_scheduler.CosineAnnealingLR, T_max=5, eta_min=1e-4)
    settings, members = {"lr": RATES, "weight_decay": DECAYS, "momentum": MOMENTA}, [x.float() for x in models()]
    check_training(optim.SGD, settings, members, device, schedule=schedule, clip=20.0, mode=mode)


SCHEDULES = {
    "step": lambda o: lr_scheduler.StepLR(o, 2),
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda n: 1 / (n + 1)),
    "restarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 2),
    "cycle": lambda o: lr_scheduler.CyclicLR(o, [o.param_groups[0]["lr"]], 0.05, 2),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, [o.param_groups[0]["lr"]], 10),
    "swa": lambda o: optim.swa_utils.SWALR(o, 0.001, 3),
    "sequence": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.ExponentialLR(o, 0.5)], [2]
    ),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_schedules_follow_each_rate_and_resume(name, tmp_path):
    check_training(optim.Adam, {"lr": RATES}, schedule=SCHEDULES[name])
    first, second = (SCHEDULES[name](optim.Adam(nn.Ensemble(models()).parameters(), RATES)) for _ in range(2))
    first.step()
    ad.save([first.optimizer.state_dict(), first.state_dict()], tmp_path / "saved")
    for holder, state in zip((second.optimizer, second), ad.load(tmp_path / "saved")):
        holder.load_state_dict(state)
    for scheduler in (first, second, first, second):
        scheduler.step()
    assert first.get_last_lr() == second.get_last_lr()


def test_a_replayed_step_follows_rates_that_are_assigned():
    x, results = ad.randn(8, 4).double(), []
    for ensemble, disable in zip(map(nn.Ensemble, [models()] * 2), (True, False)):
        optimizer = optim.Adam(ensemble.parameters(), 0.01)
        step = ad.compile(stepper(ensemble, optimizer), disable=disable)
        for rate in [0.01] * 3 + [RATES] * 3 + [np.array(RATES[::-1])] * 20 + [0.02] * 20 + [ad.tensor(RATES)] * 2:
            optimizer.param_groups[0]["lr"] = rate
            step(x)
        results.append(ensemble.state_dict())
    assert_close(*results)


def test_one_that_diverges_harms_no_other():
    members, batches = models(), ad.randn(3, 8, 4).double()
    members[1][0].weight.data.fill_(math.nan)
    ensemble = nn.Ensemble(members)
    trained(ensemble, optim.Adafactor(ensemble.parameters()), batches, clip=1.0)
    trained(members[2], optim.Adafactor(members[2].parameters()), batches, clip=1.0)
    assert_close(ensemble[2].state_dict(), members[2].state_dict())


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.total = nn.Parameter(ad.randn(())), nn.Buffer(ad.zeros(()))
        self.first, self.second, self.act = nn.Linear(4, 4), nn.Linear(4, 4), lambda x: x.relu()
        self.second.weight = self.first.weight

    def forward(self, x):
        y = self.second(self.act(self.first(x))) * self.scale
        self.total = self.total + y.detach().sum()
        return y if self.training else -y


LAYERS = {
    "own": Counting,
    "norm": lambda: nn.BatchNorm1d(3),
    "lstm": lambda: nn.LSTM(4, 2),
    "transformer": lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0),
    "parametrized": lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 2, 2)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_calls_match_the_members(name):
    members, x = [LAYERS[name]() for _ in range(3)], ad.randn(3, 3, 3, 4)
    ensemble = copy.deepcopy(nn.Ensemble(members))
    for training in (True, False):
        shared, own = ensemble.train(training)(x[0]), ensemble(x, in_dims=1)
        for n, model in enumerate(members):
            expected = model.train(training)(x[0]), model(x[:, n])
            assert_close(trees.mapped(lambda y, n=n: y[n], (shared, own)), expected)
            assert_close(ensemble[n].state_dict(), model.state_dict())
    assert list(ensemble.state_dict()) == list(members[0].state_dict())
    assert {type(p) for p in ensemble[-1].parameters()} == {nn.Parameter}


def test_members_draw_their_own_dropout():
    first, second = nn.Ensemble([nn.Sequential(nn.Linear(4, 64), nn.Dropout())] * 2)(ad.ones(4))
    assert not first.equal(second)


def test_parameters_stay_stacked_through_copies_and_loads():
    ensemble = pickle.loads(pickle.dumps(nn.Ensemble([nn.Linear(2, 2) for _ in range(3)]))).double()
    ensemble.load_state_dict(state := {k: x + 1 for k, x in ensemble.state_dict().items()}, assign=True)
    assert type(ensemble.weight) is nn.parameter.StackedParameter and len(list(ensemble)) == 3
    assert_close(ensemble(ad.zeros(2).double()), state["bias"])


def holding(make):
    model = nn.Linear(2, 2)
    model.extra = make(model)
    return model


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda n: nn.Linear(2, 2 + n), "member 1"),
        (lambda n: nn.Sequential(nn.Linear(2, 2), nn.Dropout(n / 2)), r"1\.p of member 1"),
        (lambda n: nn.Sequential(nn.Linear(2, 2), (nn.ReLU, nn.Tanh)[n]()), "class of 1"),
        (lambda n: nn.Linear(2, 2).train(n == 0), "training"),
        (lambda n: holding(lambda _: ad.randn(2)), "extra"),
        (lambda n: holding(lambda _: lambda x: x * n), "extra"),
        (lambda n: holding(lambda model: lambda x: x * model.weight), "extra"),
        (lambda n: holding(lambda model: [model.weight]), "extra"),
        (lambda n: nn.LazyLinear(2), "lazy"),
    ],
)
def test_members_that_differ_otherwise_are_refused(make, named):
    with pytest.raises(ValueError, match=named):
        nn.Ensemble([make(0), make(1)])


def scaled_step(ensemble):
    scaler = ad.amp.GradScaler()
    scaler.scale(ensemble(ad.ones(4).double()).sum()).backward()
    scaler.step(optim.SGD(ensemble.parameters()))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda e: optim.LBFGS(e.parameters()), "one direction"),
        (scaled_step, "skip a step"),
        (lambda e: lr_scheduler.ReduceLROnPlateau(optim.SGD(e.parameters())), "one metric"),
        (lambda e: lr_scheduler.OneCycleLR(optim.SGD(e.parameters(), RATES), 0.1, 10), "each member's lr"),
        (lambda e: optim.SGD(e.parameters(), [0.1, 0.2]), "2 values"),
        (lambda e: optim.SGD(e.parameters(), [0.1, -0.2, 0.1]), "0 or more"),
        (lambda e: optim.SGD(e[0].parameters(), RATES), "not an Ensemble's"),
        (lambda e: optim.Adam(e.parameters(), eps=RATES), "one number"),
        (lambda e: nn.utils.clip_grad_norm_([*e.parameters(), *e[0].parameters()], 1), "apart"),
        (lambda e: nn.utils.clip_grads_with_norm_(e.parameters(), 1, ad.ones(())), "3 norms"),
        (lambda e: nn.Ensemble([nn.Linear(2, 2, dtype=ad.complex64)]), "complex"),
        (lambda e: optim.Adam(e.parameters(), betas=(MOMENTA, 0.9)), "share their betas"),
        (lambda e: optim.SGD(e.parameters(), dampening=DECAYS), "one number"),
        (lambda e: e[3], "no member 3"),
        (lambda e: nn.Ensemble(e[0]), "list of modules"),
    ],
)
def test_what_would_mix_the_members_is_refused(use, message):
    with pytest.raises(ad.AutodiffError, match=message):
        use(nn.Ensemble(models()))
