import pytest

import autodiff as ad
from dispatch import settings
from dispatch.graph import schedule
from dispatch.tiering import eager_plans
from tests.autodiff.lazy.helpers import forget_everything


@pytest.fixture(autouse=True)
def nothing_seen_yet(monkeypatch):
    """Each test starts eager, with lazy mode's own policy and no history, whatever the environment says."""
    monkeypatch.setattr(settings, "compiles_always", False)
    with ad.lazy(False):
        forget_everything()
        yield


@pytest.fixture
def always(monkeypatch):
    monkeypatch.setattr(settings, "compiles_always", True)


@pytest.fixture
def schedules_at_once(monkeypatch):
    """Eager mode decomposes every composite at first sight, runs it by a script where it can, and compiles none."""
    monkeypatch.setattr(schedule, "_RUNS_BEFORE_SCRIPT", 0)
    monkeypatch.setattr(eager_plans, "_WEIGHT", 0)
    monkeypatch.setattr(eager_plans, "_STRIDES", (1,))
    monkeypatch.setattr(eager_plans, "_FEWEST_CALLS", 0)
    monkeypatch.setattr(eager_plans, "_break_even", lambda *_: float("inf"))


@pytest.fixture
def plans_at_once(schedules_at_once, monkeypatch):
    """Eager mode compiles every composite at first sight."""
    monkeypatch.setattr(eager_plans, "_break_even", lambda *_: 0)
