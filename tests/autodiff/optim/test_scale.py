"""Building an optimizer and stepping it take work in proportion to the number of parameters."""

import gc
import sys

import pytest

import autodiff as ad
from backends import building


class Rebinding(ad.optim.Optimizer):
    """Gives each parameter new `.data`, as many older optimizers do."""

    def __init__(self, params):
        super().__init__(params, {})

    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                p.data = p.data - self.state[p].setdefault("rate", 0.1) * p.grad


def lines_run(kind, count, grouped, lazy, file=None):
    params, lines = [ad.ones(2, requires_grad=True) for _ in range(count)], 0
    for p in params:
        p.grad = ad.ones(2)

    def note(frame, event, argument):
        nonlocal lines
        if file not in (None, frame.f_code.co_filename):
            return None
        lines += 1
        return note

    gc.collect()  # or the finalizers of earlier tests would be counted
    outer = sys.gettrace()
    sys.settrace(note)
    try:
        with ad.lazy(lazy):
            kind([{"params": [p]} for p in params] if grouped else params).step()
    finally:
        sys.settrace(outer)
    return lines


@pytest.mark.parametrize("kind", [ad.optim.Adam, ad.optim.Adagrad, Rebinding])
@pytest.mark.parametrize("grouped", [False, True], ids=["one group", "a group each"])
@pytest.mark.parametrize("lazy", [False, True], ids=["eager", "lazy"])
@pytest.mark.eager
def test_the_first_step_is_linear(kind, grouped, lazy, monkeypatch):
    # The planner's count depends on what earlier tests have left in its caches.
    monkeypatch.setattr("dispatch.settings.compiles_always", False)
    _, few, many = (lines_run(kind, count, grouped, lazy) for count in (2, 50, 200))
    assert many < 4.2 * few


@pytest.mark.eager
def test_binding_the_kernels_of_a_step_is_linear(monkeypatch):
    monkeypatch.setattr("dispatch.settings.compiles_always", True)
    few, many = (lines_run(ad.optim.Adagrad, count, True, True, building.__file__) for count in (21, 84))
    assert 2 * few < many < 6 * few
