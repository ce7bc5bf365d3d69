"""Checkpointing, blocked attention and the planner's own rematerialisation: eager's values, in less memory."""

import functools
import math

import pytest

import autodiff as ad
from autodiff import nn
from autodiff.nn import functional as F
from autodiff.nn.functional import attention
from autodiff.utils.checkpoint import checkpoint, checkpoint_sequential
from dispatch.fusion.providers import providers
from dispatch.ir.kernel import Target
from dispatch.plan import memory, rematerialisation
from dispatch.plan.plan import Plan
from tests.autodiff.compiler.twins import as_eager, assert_lazy, assert_replayed

TARGETS = {"cpu": Target(gpu=False, units=2, packs=False), "gpu": Target(gpu=True, units=100, packs=True)}


def scratch_bytes(target, function, *args):
    """A GPU's plan starts all that it can at once, so its order is another matter than a CPU's."""
    plan = Plan(ad.capture(function, *args), (), generate=False)
    plan.graph = rematerialisation.rematerialised(functools.reduce(lambda g, p: p.rewrite(g), providers(), plan.graph))
    plan._generate(providers(), {ad.device("cpu"): TARGETS[target]})
    return plan.scratch_bytes


def residual_step(blocks, call=lambda block, x: block(x)):
    def step(x):
        blocks.zero_grad()
        for block in blocks:
            x = x + call(block, x)
        x.square().mean().backward()

    return step


def perceptrons(count, *middle):
    return nn.ModuleList(
        nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 256), nn.GELU(), *middle, nn.Linear(256, 16))
        for _ in range(count)
    )


@pytest.mark.parametrize("target", TARGETS)
def test_each_way_lowers_the_peak(target, monkeypatch):
    blocks, x = perceptrons(12), ad.randn(1024, 16)
    plain = scratch_bytes(target, residual_step(blocks), x)
    assert scratch_bytes(target, residual_step(blocks, checkpoint), x) < 0.25 * plain
    with monkeypatch.context() as patch:
        patch.setattr(rematerialisation, "_LARGE", 1 << 16)
        patch.setattr(rematerialisation, "_HIGH_PEAK", 1 << 20)
        assert scratch_bytes(target, residual_step(blocks), x) < 0.55 * plain
    blocks.requires_grad_(True, checkpointing="balanced")
    assert scratch_bytes(target, residual_step(blocks), x) < 0.75 * plain


@pytest.mark.parametrize("way", ["checkpoint", "nested", "sequential", "balanced", "planner"])
@as_eager
def test_a_replayed_step_has_the_eager_gradients_and_draws(compile, way, device, monkeypatch):
    monkeypatch.setattr(rematerialisation, "_LARGE", 1 << 8 if way == "planner" else 1 << 30)
    monkeypatch.setattr(rematerialisation, "_HIGH_PEAK", 1 << 8)
    monkeypatch.setattr(memory, "_LARGE", 1 << 8)
    blocks = perceptrons(2, nn.Dropout(0.3)).to(device)
    blocks.requires_grad_(True, checkpointing="balanced" if way == "balanced" else "none")
    call = {
        "checkpoint": checkpoint,
        "nested": lambda block, x: checkpoint(lambda x: F.dropout(checkpoint(block, F.dropout(x))), x),
        "sequential": lambda block, x: checkpoint_sequential(block, 2, x),
    }.get(way, lambda block, x: block(x))
    step = compile(residual_step(blocks, call))
    for _ in range(4):
        step(ad.randn(8, 16).to(device))
        yield [p.grad for p in blocks.parameters()], ad.rand(2)
    assert_replayed(step)


@pytest.mark.parametrize("reads", ["before", "inside", "between", "in the second run", "outside"])
@as_eager
def test_the_second_run_draws_the_same_wherever_the_capture_ends(compile, reads):
    w, runs = ad.ones(64, requires_grad=True), ad.zeros(())

    def block(x):
        x = F.dropout(x * w)
        if reads == "inside" or (reads == "in the second run" and ad.is_grad_enabled() and backward_began):
            x.sum().item()
        return F.dropout(x * w) * w

    def forward():
        nonlocal backward_began
        backward_began = False
        x = ad.rand(64) + (runs.item() if reads == "before" else 0)
        y = F.dropout(checkpoint(block, x))
        backward_began = True
        return y.sum() + (y.sum().item() if reads == "between" else 0)

    def whole():
        return ad.autograd.grad(forward(), w), ad.rand(2)

    backward_began = False
    step = compile(forward if reads == "outside" else whole)
    for _ in range(3):
        yield ad.autograd.grad(step(), w) if reads == "outside" else step(), ad.rand(2)
    if reads != "in the second run":
        assert_lazy(step)


@as_eager
def test_a_compiled_backward_pass_through_an_eager_checkpoint(compile):
    w = ad.ones(64, requires_grad=True)
    gradient = compile(lambda: (ad.rand(2), ad.autograd.grad(loss, w), ad.rand(2)))
    for _ in range(3):
        loss = checkpoint(lambda: F.dropout(w) * w).sum()
        yield gradient(), ad.rand(2)


@as_eager
def test_batch_norm_counts_both_runs(compile):
    block = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh())
    step = compile(lambda x: checkpoint(block, x).sum().backward())
    for _ in range(4):
        block.zero_grad()
        step(ad.randn(8, 4))
        yield list(block.buffers())
    assert_replayed(step)


# Attention


@pytest.fixture
def short_blocks(monkeypatch):
    monkeypatch.setattr(attention, "_BLOCK", 4)
    monkeypatch.setattr(attention, "_LONG", 4)


def whole_attention(q, k, v, mask, is_causal):
    scores = q @ k.repeat_interleave(2, 1).mT / math.sqrt(q.shape[-1])
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype is ad.bool else scores + mask
    if is_causal:
        scores = scores.masked_fill(ad.ones(scores.shape[-2:]).triu(1).bool(), -math.inf)
    no_keys = scores.isneginf().all(-1, True)
    return scores.masked_fill(no_keys, 0).softmax(-1).masked_fill(no_keys, 0) @ v.repeat_interleave(2, 1)


MASKS = {
    "none": lambda queries, keys: None,
    "bool": lambda queries, keys: ad.rand(2, 1, queries, keys) > 0.6,
    "of keys": lambda queries, keys: ad.rand(keys) > 0.3,
    "of queries": lambda queries, keys: ad.rand(queries, 1) > 0.3,
    "learned": lambda queries, keys: ad.randn(4, queries, keys, dtype=ad.float64, requires_grad=True),
}


@pytest.mark.parametrize("lengths", [(19, 19), (7, 22), (22, 7)])
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("masked", MASKS)
def test_attention_in_blocks_and_two_derivatives(lengths, is_causal, masked, short_blocks):
    (queries, keys), mask = lengths, MASKS[masked](*lengths)
    shapes = (2, 4, queries, 3), (2, 2, keys, 3), (2, 2, keys, 5)
    operands = [ad.randn(shape, dtype=ad.float64, requires_grad=True) for shape in shapes]
    inputs = operands + [mask] * (masked == "learned")

    def with_derivatives(y):
        first = ad.autograd.grad(y.sin().sum(), inputs, create_graph=True)
        return y, first, ad.autograd.grad(sum(g.square().sum() for g in first), inputs)

    found = F.scaled_dot_product_attention(*operands, mask, is_causal=is_causal, enable_gqa=True)
    ad.testing.assert_close(with_derivatives(found), with_derivatives(whole_attention(*operands, mask, is_causal)))


@pytest.mark.parametrize("mode", ["compiled", "lazy", "mapped"])
def test_backward_drops_the_weights_that_forward_dropped(mode, device, short_blocks):
    def step(q, v):
        v = v.detach().requires_grad_()
        y = F.scaled_dot_product_attention(q, q, v, dropout_p=0.5, is_causal=True)
        return y.sum().detach(), (ad.autograd.grad(y.sum(), v)[0] * v).sum().detach()  # equal, since y is linear in v

    def mapped(q, v):
        total = functools.partial(F.scaled_dot_product_attention, dropout_p=0.5, is_causal=True)
        gradient, y = ad.vmap(ad.func.grad_and_value(lambda v, q: total(q, q, v).sum()), randomness="different")(v, q)
        return y.sum(), (gradient * v).sum()

    run = {"compiled": ad.compile(step), "lazy": ad.lazy()(step), "mapped": mapped}[mode]
    q, v = ad.randn(2, 2, 7, 3).to(device)
    totals = [run(q, v) for _ in range(3)]
    ad.testing.assert_close(*map(ad.stack, zip(*totals)), rtol=1e-4, atol=1e-5)
    assert len({total.item() for total, _ in totals}) == 3
    if mode == "compiled":
        assert_replayed(run)


@pytest.mark.parametrize("mapped", [False, True])
def test_a_batch_of_cotangents_meets_the_one_set_of_draws(mapped, short_blocks):
    attend = functools.partial(F.scaled_dot_product_attention, dropout_p=0.5)
    q, v = ad.randn(2, 7, 3), ad.randn(2, 7, 3, requires_grad=True)
    y = (ad.vmap(attend, randomness="different") if mapped else attend)(q, q, v)
    ones = ad.ones(2, *y.shape)
    (batched,) = ad.autograd.grad(y, v, ones, retain_graph=True, is_grads_batched=True)
    (drawing,) = ad.vmap(lambda g: ad.autograd.grad(y, v, g, retain_graph=True), randomness="different")(ones)
    (single,) = ad.autograd.grad(y.sum(), v)
    ad.testing.assert_close([batched, drawing], [single.expand_as(batched)] * 2)


def test_operands_may_change_before_backward(short_blocks):
    def gradient(changes):
        ad.manual_seed(0)
        q, k, v = (ad.randn(2, 7, 3, requires_grad=True) for _ in range(3))
        mask = ad.randn(7).numpy()
        y = F.scaled_dot_product_attention(q, k, v, ad.from_numpy(mask).expand(2, 7, 7))
        if changes:
            mask[:] = 0
            k.requires_grad_(False)
        return ad.autograd.grad(y.square().sum(), [q, v])

    ad.testing.assert_close(gradient(True), gradient(False))


def test_a_layer_gives_the_same_without_its_weights(short_blocks):
    layer, x = nn.MultiheadAttention(8, 2, add_bias_kv=True), ad.randn(11, 3, 8)
    options = {"key_padding_mask": ad.rand(3, 11) > 0.7, "is_causal": True}
    ad.testing.assert_close(layer(x, x, x, need_weights=False, **options)[0], layer(x, x, x, **options)[0])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("trains", [False, True])
def test_memory_grows_with_the_context_and_not_its_square(target, trains):
    def step(x):
        x = x.detach().requires_grad_(trains)
        y = F.scaled_dot_product_attention(x, x * 2, x * 3, is_causal=True)
        return ad.autograd.grad(y.square().sum(), x) if trains else y

    short, long = (scratch_bytes(target, step, ad.zeros(1, 4, length, 64)) for length in (1024, 4096))
    assert long < 5 * short
