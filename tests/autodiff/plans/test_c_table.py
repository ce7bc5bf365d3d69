"""Every operation and its gradient, every template, and users' kernels, exported as C."""

import numpy as np
import pytest

import autodiff as ad
from autodiff import kernels as kl
from autodiff.base import trees
from autodiff.testing import properties
from autodiff.testing.parity import Trial
from autodiff.testing.references import Expected
from autodiff.testing.table import ROWS
from dispatch.primitives.routines import Routine
from tests.autodiff.plans.in_c import BAD_INDEX, CLANG, GCC, OK, SANITIZED, Exported
from tests.backends.steps import STEPS, arguments
from tests.parity.effort import LONG

SHARDS = 24
PLAIN = [*SANITIZED, "-DAUTODIFF_PLAIN_C"]  # as on a processor without vectors
COMPILERS = [GCC, CLANG, PLAIN]


def rows_of(shard):
    return [row for row in ROWS.values() if row.compiles][shard::SHARDS]


def compilers_of(shard):
    """Building is the cost, so the shards take turns unless the run is long."""
    return COMPILERS if LONG else [COMPILERS[shard % len(COMPILERS)]]


def outputs_in_c(function, inputs, folder, compilers):
    exported = Exported(ad.compile(function).plan(*inputs), folder)
    for compiler in compilers:
        (call,), _ = exported.build(compiler).run(trees.tensors(inputs))
        assert call.status == OK
        yield call.outputs


def assert_as_in_python(function, inputs, folder, compilers=COMPILERS):
    trial = Trial(function, inputs)
    for outputs in outputs_in_c(function, inputs, folder, compilers):
        assert not trial.compare(trial.expected | {f"output {n}": x for n, x in enumerate(outputs)}).problem


def values(example, tensors):
    return example.run(tensors, ad.device("cpu"))


def gradients(example, tensors):
    leaves = [x.detach().requires_grad_(like.requires_grad) for x, like in zip(tensors, example.tensors)]
    if not (outputs := [y for y in trees.tensors(values(example, leaves)) if y.requires_grad]):
        return []
    total = sum((y * ad.arange(y.numel()).reshape(y.shape).cos()).sum() for y in outputs)
    return [x.detach() for x in ad.autograd.grad(total, [x for x in leaves if x.requires_grad], materialize_grads=True)]


def together(function, examples):
    """One function for all the examples, and its arguments."""
    groups = [[x.detach().clone() for x in example.tensors] for example in examples]
    return lambda *groups: list(map(function, examples, groups)), groups


def is_exportable(function, example):
    """A vendor's routine is refused, and a result that is not a tensor is left out."""
    alone, groups = together(function, [example])
    primitives = [node.call.primitive for node in ad.capture(alone, *groups).nodes if node.call]
    return not any(isinstance(x, Routine) for x in primitives) and all(map(ad.is_tensor, *alone(*groups)))


@pytest.mark.parametrize("shard", range(SHARDS))
def test_values(shard, tmp_path):
    drawn = [x for row in rows_of(shard) if not row.random for x in properties.examples_of(row, 6 if LONG else 3)[1:]]
    examples = [x for x in drawn if is_exportable(values, x)]
    assert len(examples) > len(drawn) / 2
    for outputs in map(iter, outputs_in_c(*together(values, examples), tmp_path, compilers_of(shard))):
        for example in examples:
            expected = Expected(example)
            assert not expected.compare([next(outputs) for _ in expected.answers]).problem, example


@pytest.mark.parametrize("shard", range(SHARDS))
def test_gradients(shard, tmp_path):
    drawn = [x for row in rows_of(shard) for x in properties.examples_of(row, 1) if properties.differentiable(x)]
    examples = [x for x in drawn if is_exportable(gradients, x)]
    assert len(examples) > len(drawn) / 2
    assert_as_in_python(*together(gradients, examples), tmp_path, compilers_of(shard + 1))


def test_random_draws(tmp_path):
    examples = [x for row in ROWS.values() if row.random and row.compiles for x in properties.examples_of(row, 1)]
    assert_as_in_python(*together(values, examples), tmp_path)


@pytest.mark.parametrize("step", STEPS)
def test_templates_at_odd_sizes(step, tmp_path):
    assert_as_in_python(step, arguments(), tmp_path)


@ad.kernel(dtypes=[ad.int64], grid=2, outputs=lambda bins: kl.Like(4, fill=0))
def tally(bins: kl.In, counts: kl.Out):
    kl.atomic_add(counts, kl.load(bins, kl.program_id() * 3 + kl.arange(3)), 1)


def test_a_users_kernel_has_its_accesses_checked(tmp_path):
    bins = ad.tensor([0, 3, 3, 1, 3, 0])
    exported = Exported(ad.compile(lambda bins: tally(bins)).plan(bins), tmp_path)
    for compiler in COMPILERS:
        calls, _ = exported.build(compiler).run([bins], [bins + 1], [bins - 2**40])
        assert [call.status for call in calls] == [OK, BAD_INDEX, BAD_INDEX]
        np.testing.assert_equal(calls[0].outputs[0], [2, 1, 0, 3])
