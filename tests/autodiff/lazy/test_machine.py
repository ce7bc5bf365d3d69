"""Random interleavings of operations, writes, reads, backward passes and updates, lazy beside eager."""

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

import autodiff as ad
from autodiff.nn import functional as F
from autodiff.tape.composites import folding
from dispatch import execute
from dispatch.lazy import fused, policy, trace
from dispatch.storages import pending
from tests.autodiff.lazy.helpers import assert_same, forget_everything, on_host, wave
from tests.profiles import LONG

pytestmark = pytest.mark.usefixtures("always")
SLOTS = 3


class World:
    """Each action takes two slots and a number. Values stay bounded, so that rounding is all that differs."""

    def __init__(self, device, mode):
        self.mode, self.generator_state = mode, ad.get_rng_state()
        self.values = [wave(device, 3, 3, phase=n) for n in range(SLOTS)]
        self.weight, self.bias = wave(device, 3, 3, phase=5).requires_grad_(), wave(device, 3).requires_grad_()
        self.optimizer = ad.optim.SGD([self.weight, self.bias], lr=0.1, momentum=0.5)
        self.array, self.slopes = np.ones((3, 3), np.float32), 0

    def do(self, action, *arguments):
        """Lazy mode is switched without the flush that leaving a `with` block has."""
        ad.set_rng_state(self.generator_state)
        execute.active.lazy, execute.active.eager_plans.is_paused = self.mode == "lazy", self.mode != "eager plans"
        try:
            return on_host([getattr(self, action)(*arguments)])
        except ad.GradientError as error:
            return [type(error)]
        finally:
            execute.active.lazy = False
            self.generator_state = ad.get_rng_state()

    def layer(self, a, b, k):
        self.values[a] = F.linear(self.values[b], self.weight, self.bias).tanh()

    def classify(self, a, b, k):
        self.values[a] = F.linear(self.values[b].detach(), self.weight).softmax(1)

    def mix(self, a, b, k):
        self.values[a] = (self.values[a] * (k / 4) + self.values[b]).sin()

    def drop(self, a, b, k):
        self.values[a] = F.dropout(self.values[b], 0.25).softmax(1)

    def row(self, a, b, k):
        self.values[a] = (self.values[a] - self.values[b][k % 3]).cos()

    def view(self, a, b, k):
        self.values[a] = self.values[b].detach().T

    def adopt(self, a, b, k):
        self.values[a] = (ad.from_numpy(self.array).to(self.weight.device) * self.values[b]).sin()
        self.array[:] = k

    def scale(self, a, b, k):
        self.values[a].detach().mul_(k / 4)

    def write_row(self, a, b, k):
        self.values[a].detach()[k % 3] = self.values[b].detach()[0]

    def hook(self, a, b, k):
        self.values[a].register_hook(lambda g: g * 0.5)

    def backward(self, a, b, k):
        (self.values[a].square().sum() * (k / 8)).backward(retain_graph=bool(b))

    def backward_twice(self, a, b, k):
        self.classify(a, b, k), self.backward(a, b, k), self.backward(a, b, k)

    def backward_after_write(self, a, b, k):
        self.classify(a, b, k), self.scale(b, a, k), self.backward(a, b, k)

    def slope(self, a, b, k):
        """Each derivative multiplies the size of the graph, so only the first few are recorded."""
        self.slopes += 1
        loss = self.values[b].square().sum()
        (slope,) = ad.autograd.grad(loss, self.weight, retain_graph=True, create_graph=self.slopes <= 3)
        self.values[a] = slope.tanh()

    def update(self, a, b, k):
        self.optimizer.param_groups[0]["lr"] = k / 20
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=bool(a))

    def train(self, a, b, k):
        self.values[b] = self.values[b].detach()
        self.layer(a, b, k), self.backward(a, 0, k), self.update(1, b, k)

    def read(self, a, b, k):
        return self.values[a]

    def read_all(self, a, b, k):
        return self.values, self.weight, self.bias, self.weight.grad, self.bias.grad


ACTIONS = [name for name in vars(World) if not name.startswith("_") and name != "do"]


def machine(device, mode):
    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            forget_everything()
            self.eager, self.lazy, self.recent = World(device, "parts"), World(device, mode), []

        def both(self, *action):
            assert_same(self.lazy.do(*action), self.eager.do(*action))

        @rule(actions=st.lists(st.tuples(st.sampled_from(ACTIONS), *[st.integers(0, SLOTS - 1)] * 2), min_size=2))
        def act(self, actions):
            self.recent = actions[:8]
            self.repeat([2])

        @precondition(lambda self: self.recent)
        @rule(numbers=st.lists(st.integers(0, 4), min_size=2, max_size=3, unique=True))
        def repeat(self, numbers):
            """The same trace with other numbers and offsets, which is what finds a plan again."""
            for k in numbers:
                for action in self.recent:
                    self.both(*action, k)
                self.both("read", 0, 0, 0)

        def teardown(self):
            self.both("read_all", 0, 0, 0)

    return Machine


def explore(device, examples, phases=tuple(Phase), mode="lazy"):
    options = {"database": None, "deadline": None, "suppress_health_check": list(HealthCheck), "phases": phases}
    chosen = settings(max_examples=examples, stateful_step_count=6, derandomize=not LONG, **options)
    run_state_machine_as_test(machine(device, mode), settings=chosen)


@pytest.fixture
def unfused(monkeypatch):
    """Everything is recorded and nothing compiled, which allows many more examples."""
    monkeypatch.setattr(policy.TraceCompiler, "_compile", lambda *_: None)


def test_recording(device, unfused):
    explore(device, 3000 if LONG else 150)


def test_plans(device):
    explore(device, 200 if LONG else 8)


def test_eager_plans(device, plans_at_once):
    explore(device, 200 if LONG else 8, mode="eager plans")
    assert execute.active.eager_plans._plans


def test_schedules(device, schedules_at_once):
    explore(device, 1000 if LONG else 60, mode="eager plans")


def fits_any_offsets(plan, results, offsets):
    offsets[:] = plan._offsets
    return not any(map(results.__getitem__, plan._unstored))


def enrols_without_copying(self, operation, storage, *_):
    self.inputs[storage] = ~len(self.inputs)
    return storage.layout


RECORDING_FAULTS = {
    "a write in place is dropped": (trace.Trace, "write", lambda *_: True),
    "a shared array is read late": (trace.Trace, "_enrol_unusual", enrols_without_copying),
    "a fold ignores writes": (folding.Fold, "is_intact", lambda fold: fold.kept is not None),
    "a fold is never freed": (folding.Fold, "release", lambda *_: None),
}
PLAN_FAULTS = {
    "a plan keeps its offsets": (fused.FusedTrace, "fits", fits_any_offsets),
    "a plan reuses live results": (fused.FusedTrace, "_free_buffers", lambda plan: plan._buffers),
}


@pytest.mark.parametrize("fault", [*RECORDING_FAULTS, *PLAN_FAULTS])
def test_a_planted_fault_is_found(fault, monkeypatch, request):
    if fault in RECORDING_FAULTS:
        request.getfixturevalue("unfused")
    monkeypatch.setattr(*(RECORDING_FAULTS | PLAN_FAULTS)[fault])
    with pytest.raises((AssertionError, ExceptionGroup)):
        explore(ad.device("cpu"), 150, [Phase.generate])
    pending.settle_all()
