"""`step.plan` and `ad.capture` show what a call would run, and run nothing."""

import functools
import itertools
import re
from xml.etree import ElementTree

import autodiff as ad
from dispatch.graph.drawing import MOST_NODES
from tests.autodiff.compiler.twins import Job, assert_close, assert_replayed, batch, snapshot
from tests.autodiff.plans.samples import training_step


def test_a_plan_lists_its_kernels_and_its_memory(device):
    job, data = Job(ad.compile, ad.nn.Dropout(0.3), device=device), batch(device=device)
    before = snapshot([job.state(), ad.get_rng_state()])
    plan = job.step.plan(*data)
    assert_close(snapshot([job.state(), ad.get_rng_state()]), before)
    first, *kernels, memory = str(plan).splitlines()
    assert first == f"Plan on {device}: {len(plan.kernels)} kernels"
    assert re.match(r"Memory in bytes: [\d,]+ scratch, [\d,]+ state", memory)
    for line, kernel in zip(kernels, plan.kernels, strict=True):
        assert all(operation in line for operation in kernel.operations)
        assert {"cpu": "void", "opencl": "reqd_work_group_size", "cuda": "__global__"}[device.type] in kernel.source
    assert any({"matmul", "tanh"} <= set(kernel.operations) for kernel in plan.kernels)
    job.step(*data)
    assert str(job.step.plan(*data)) == str(plan)


def test_every_call_makes_one_update(device):
    total = ad.zeros(11).to(device)
    step, x = ad.compile(lambda x: total.add_(x)), ad.ones(11).to(device)
    step.plan(x)
    assert [step(x).tolist() for _ in range(4)] == [[n] * 11 for n in (1, 2, 3, 4)]
    assert_replayed(step)


def test_a_module_and_a_method_have_plans():
    class Net(ad.nn.Module):
        @ad.compile
        def forward(self, x):
            return x.exp()

    assert "exp" in str(Net().forward.plan(ad.ones(2))) and "exp" in str(ad.compile(Net()).plan(ad.ones(2)))


def test_planning_leaves_a_cached_mask_usable():
    mask = functools.lru_cache(lambda: ad.arange(2) + 1)
    assert "mul" in str(ad.capture(lambda x: x * mask(), ad.ones(2)))
    assert mask().tolist() == [1, 2]


def test_planning_leaves_a_list_argument_alone():
    ad.compile(lambda items: items.pop() * 2).plan(items := [ad.ones(1)])
    assert len(items) == 1


def test_constants_that_are_equal_in_python_do_not_share_a_plan():
    step = ad.compile(lambda x: 1 / (x * ad.tensor(zero[0]) * zero[1]))
    for zero in [(0.0, 1), (-0.0, 1), (0.0, -1), (0.0, 1)]:
        assert [step(ad.ones(())).item() for _ in range(2)] == [(1 / (ad.tensor(zero[0]) * zero[1])).item()] * 2
        assert_replayed(step)


def test_every_node_has_a_box_of_its_own():
    step, _, arguments = training_step()
    graph = ad.capture(step, *arguments)
    groups = ElementTree.fromstring(graph._repr_svg_()).findall("{*}g")
    assert {group.find("{*}title").text for group in groups} >= set(repr(graph).splitlines()[: len(graph.nodes)])
    boxes = sorted([float(group.find("{*}rect").get(key)) for key in ("y", "x", "width")] for group in groups)
    for (y, x, width), (next_y, next_x, _) in itertools.pairwise(boxes):
        assert y < next_y or x + width < next_x


def test_an_empty_graph_is_drawn_and_a_huge_one_is_left_as_text():
    def long(x):
        for _ in range(MOST_NODES):
            x = x + 1
        return x

    assert ElementTree.fromstring(ad.capture(lambda: None)._repr_svg_()).findall("{*}g") == []
    assert ad.capture(long, ad.ones(1))._repr_svg_() is None
