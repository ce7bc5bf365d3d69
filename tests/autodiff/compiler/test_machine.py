"""Random interleavings of calls and changes, applied to an eager and a compiled twin."""

import copy
import types
import warnings
from unittest import mock

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

import autodiff as ad
from autodiff import nn
from autodiff.compiler.budget import Budget
from autodiff.nn import functional as F
from tests.autodiff.compiler.twins import assert_close, assert_replayed, batch, snapshot
from tests.profiles import LONG

calls = {"rows": st.sampled_from([4, 4, 3]), "seed": st.integers(0, 3), "times": st.integers(1, 3)}


class Twin:
    def __init__(self, compile):
        ad.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.25), nn.LayerNorm(4), nn.Linear(4, 2))
        self.optimizer = ad.optim.SGD(self.model.parameters(), 0.05, momentum=0.5)
        self.schedule = ad.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.config, self.options = types.SimpleNamespace(weight=1.0), {"power": 1}
        self.shift, self.model.trend, self.dtype = ad.zeros(3), ad.zeros(()), ad.float32
        self.forward = compile(self.model)
        self.steps = {name: compile(getattr(self, name)) for name in ("step", "carry", "accumulate", "update")}
        self.saved = copy.deepcopy(self.optimizer.state_dict())
        self.random = ad.get_rng_state()

    def accumulate(self, x, y, scale):
        logits = self.forward(x + self.shift)
        loss = (F.cross_entropy(logits, y) * scale * self.config.weight + 0.1).sqrt() ** self.options["power"]
        loss.backward()
        self.model.trend.mul_(0.5).add_(loss.detach().float())
        return loss

    def update(self):
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def step(self, x, y, scale):
        self.optimizer.zero_grad()
        loss = self.accumulate(x, y, scale)
        self.optimizer.step()
        return {"loss": loss}

    def carry(self, x, y, scale):
        self.model.trend = self.model.trend + self.step(x, y, scale)["loss"].detach().float()

    def batch(self, rows, seed):
        x, y = batch(rows, seed)
        return x.to(self.dtype), y

    def convert(self, dtype):
        self.dtype = dtype
        self.model.to(dtype)

    def replace_layer(self):
        self.model[0] = nn.Linear(3, 4).to(self.dtype)
        self.optimizer.param_groups[0]["params"][:2] = self.model[0].parameters()


CHANGES = {
    "schedule": lambda twin, n: twin.schedule.step(),
    "group": lambda twin, n: twin.optimizer.param_groups[0].update(lr=0.01 * n, weight_decay=0.1 * n),
    "mode": lambda twin, n: twin.model.train(not twin.model.training),
    "freeze": lambda twin, n: twin.model[0].requires_grad_(not twin.model[0].bias.requires_grad),
    "replace": lambda twin, n: twin.replace_layer(),
    "add": lambda twin, n: twin.model.append(nn.Tanh()),
    "load model": lambda twin, n: twin.model.load_state_dict({k: v / 2 for k, v in twin.model.state_dict().items()}),
    "load optimizer": lambda twin, n: twin.optimizer.load_state_dict(twin.saved),
    "convert": lambda twin, n: twin.convert(ad.float64 if n else ad.float32),
    "seed": lambda twin, n: ad.manual_seed(n),
    "eager step": lambda twin, n: twin.step(*twin.batch(4, n), 1.0),
    "clear": lambda twin, n: twin.optimizer.zero_grad(set_to_none=bool(n)),
    "attribute": lambda twin, n: setattr(twin.model[1], "p", 0.1 * n),
    "config": lambda twin, n: setattr(twin.config, "weight", 0.5 + n),
    "option": lambda twin, n: twin.options.update(power=n),
    "rebind": lambda twin, n: setattr(twin, "shift", ad.full((3,), n / 4)),
    "reset": lambda twin, n: setattr(twin.model, "trend", ad.zeros(())),
    "read gradients": lambda twin, n: [p.grad for p in twin.model.parameters()],
}


class Twins(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.twins = Twin(lambda function: function), Twin(ad.compile)
        self.call("step", 4, 0, 3, 1.0)
        assert_replayed(self.twins[1].steps["step"])

    def both(self, action):
        seen = []
        for twin in self.twins:
            ad.set_rng_state(twin.random)
            result = action(twin)
            twin.random = ad.get_rng_state()
            seen.append(snapshot((result, twin.model.state_dict(), twin.model.trend, twin.random)))
        assert_close(seen[1], seen[0])

    @rule(
        name=st.sampled_from(["step", "step", "carry", "accumulate"]),
        scale=st.sampled_from([1.0, 1.0, 0.5, 2.0]),
        **calls,
    )
    def call(self, name, rows, seed, times, scale):
        for _ in range(times):
            self.both(lambda twin: twin.steps[name](*twin.batch(rows, seed), scale))

    @rule(**calls)
    def eager_backward(self, rows, seed, times):
        self.both(lambda twin: sum(twin.forward(twin.batch(rows, seed)[0]).mean() for _ in range(times)).backward())

    @rule()
    def update(self):
        self.both(lambda twin: twin.steps["update"]())

    @rule(name=st.sampled_from(list(CHANGES)), n=st.integers(0, 2))
    def change_and_call(self, name, n):
        self.both(lambda twin: [result] if isinstance(result := CHANGES[name](twin, n), list) else None)
        self.call("step", 4, n, 2, 1.0)
        assert_replayed(self.twins[1].steps["step"])

    @rule(name=st.sampled_from(list(CHANGES)), n=st.integers(0, 2))
    def change(self, name, n):
        self.both(lambda twin: [result] if isinstance(result := CHANGES[name](twin, n), list) else None)

    def teardown(self):
        self.both(lambda twin: [p.grad for p in twin.model.parameters()])


def test_the_twins_never_part():
    """With no budget, so that no call that could be replayed escapes the guards by being lazy."""
    options = settings(
        max_examples=200 if LONG else 8, stateful_step_count=25, deadline=None, derandomize=True, database=None
    )
    with mock.patch.object(Budget, "allows", return_value=True), warnings.catch_warnings():
        warnings.simplefilter("error")
        # A false alarm about Hypothesis's own generator, for which `gc.get_referrers` finds no owner.
        warnings.filterwarnings("ignore", "It looks like `register_random`")
        run_state_machine_as_test(Twins, settings=options)
