"""Random programs that read and overwrite their state. Their values are integers, so every plan must be exact."""

import operator
from dataclasses import replace
from random import Random

import numpy as np
import pytest

import autodiff as ad
from dispatch.fusion import grouping, loop_fusion, tasks
from dispatch.fusion.providers import providers
from dispatch.ir import splitting
from dispatch.plan import memory, updates
from dispatch.plan.plan import Plan
from dispatch.plan.replay import bind

SIZE, STATES = 12, 3
# Each takes two square matrices. Between them they merge, block a merge, and read at other places than they write.
OPERATIONS = [
    lambda a, b: a + b,
    lambda a, b: a * b % 97,
    lambda a, b: a.T - b,
    lambda a, b: a.flip(0).maximum(b),
    lambda a, b: a - b.sum(1, True),
    lambda a, b: a.amax(0) + b.T,
    lambda a, b: a @ b % 97,
    lambda a, b: a.cumsum(1) % 97,
    lambda a, b: a.gather(0, b % SIZE),
    lambda a, b: ad.cat([a[:, 5:], b[:, :5]], 1),
    lambda a, b: a.reshape(3, 4, SIZE).transpose(0, 1).reshape(SIZE, SIZE) + b,
    lambda a, b: a.repeat(1, 2).cumsum(1)[:, ::2] % 97,
]
WRITES = [
    lambda state, x: state.copy_(x),
    lambda state, x: state.add_(x),
    lambda state, x: state.copy_(state.T + x),
    lambda state, x: state[3:7].copy_(x[:4]),
]


def program(seed, states):
    """Its choices are drawn beforehand, since a function that draws them is lazy, and may find an earlier plan."""
    draws = Random(seed).choices(range(1 << 20), k=100)

    def run():
        unused, values = iter(draws), list(states)

        def choice(options):
            return options[next(unused) % len(options)]

        for _ in range(14):
            values.append(choice(OPERATIONS)(choice(values[-3:]), choice(values)))
            if choice(range(3)) == 0:
                choice(WRITES)(choice(states), choice(values))
        return choice(values).clone(), choice(values).clone()

    return run


def new_states():
    return [ad.tensor(x) for x in np.random.default_rng(0).integers(0, 97, (STATES, SIZE, SIZE))]


@pytest.mark.parametrize("seed", range(24))
def test_results_and_state_are_the_eager_ones(seed):
    ours, theirs = new_states(), new_states()
    compiled = ad.compile(program(seed, ours))
    assert max(len(kernel.operations) for kernel in compiled.plan().kernels) > 1
    for _ in range(2):
        actual, expected = [*compiled(), *ours], [*program(seed, theirs)(), *theirs]
        assert [x.tolist() for x in actual] == [x.tolist() for x in expected]
    assert "is replayed" in compiled.explain()


@pytest.mark.parametrize("large", [0, 200, 1 << 30])
def test_temporaries_share_a_slot_only_if_they_fit_and_are_never_alive_together(large, monkeypatch):
    monkeypatch.setattr(memory, "_LARGE", large)
    shared = 0
    for seed in range(40):
        plan, spans = Plan(ad.capture(program(seed, new_states())), providers()), {}
        for position, step in enumerate(plan.steps):
            for buffer in (*step.reads, *step.writes):
                spans[buffer] = spans.get(buffer, (position,))[0], position
        for slot, (_, size) in plan.memory.scratch.items():
            tenants = sorted((x for x in spans if plan.memory.slots.get(x) == slot), key=spans.get)
            assert all(x.size * x.dtype.itemsize <= size for x in tenants)
            assert all(spans[tenants[n]][1] < spans[tenants[n + 1]][0] for n in range(len(tenants) - 1))
            shared += len(tenants) - 1
    assert shared > 20


def test_a_failed_check_leaves_the_state_alone():
    first, second, index = ad.zeros(SIZE), ad.zeros(SIZE), ad.tensor([0])

    @ad.compile
    def step():
        first.add_(1)
        second.add_(second[index])

    step(), step()
    index.fill_(SIZE)
    with pytest.raises(ad.IndexingError):
        step(), first.tolist()
    assert first.tolist() == [2] * SIZE


@pytest.mark.parametrize("length", [2, 97, 100, 101, 1000, 1009])
@pytest.mark.parametrize("chunk", [7, 50])
def test_a_split_reduction_counts_each_element_once(length, chunk, monkeypatch):
    def reductions(x):
        return x.sum(1), x.amax(1), (x - x.amin(1, True)).sum()

    x = ad.tensor(np.random.default_rng(length).integers(-(10**6), -1, (3, length)))
    whole = Plan(ad.capture(reductions, x), providers())
    monkeypatch.setattr(splitting, "_reduction_chunk", lambda kernel, _: chunk if kernel.columns > chunk else None)
    plan = Plan(ad.capture(reductions, x), providers())
    assert length < chunk or len(plan.kernels) > len(whole.kernels)
    assert [y.ravel().tolist() for y in bind(plan, ())([x.storage.buffer])] == [
        y.ravel().tolist() for y in reductions(x)
    ]


def takes_a_live_slot(plan_memory, buffer, device, free, take=memory._take):
    take(plan_memory, buffer, device, free or [(size, slot) for slot, (_, size) in plan_memory.scratch.items()][:1])


def merges_without_forwarding(first, second, merged=loop_fusion.merged):
    """Runs two maps in one loop, wherever the second reads what the first stores."""
    are_alike = first.inner is second.inner is None and first.axes == second.axes
    return merged(first, second) or (replace(first, stores=first.stores + second.stores) if are_alike else None)


def waits_only_for_its_inputs(task, others, wait_for=tasks.Task.wait_for):
    wait_for(task, [x for x in others if x.checks or not {*x.work.writes}.isdisjoint(tasks.inputs_of(task))])


def random_programs(monkeypatch):
    for seed in range(24):
        test_results_and_state_are_the_eager_ones(seed)


FAULTS = {
    "state is overwritten while it is read": (updates, "_overwrites_safely", lambda *_: True, random_programs),
    "a write does not wait for readers": (tasks.Task, "wait_for", waits_only_for_its_inputs, random_programs),
    "a slot is reused too early": (memory, "_take", takes_a_live_slot, random_programs),
    "loops are fused across a dependence": (grouping, "merged", merges_without_forwarding, random_programs),
    "a split drops its tail": (
        splitting,
        "ceil_div",
        operator.floordiv,
        lambda monkeypatch: test_a_split_reduction_counts_each_element_once(101, 7, monkeypatch),
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_gives_a_wrong_value_above(fault, monkeypatch):
    *patch, check = FAULTS[fault]
    monkeypatch.setattr(*patch)
    with pytest.raises((AssertionError, ad.IndexingError), match=r"assert \[\[|out of range"):  # as a value or an index
        check(monkeypatch)
