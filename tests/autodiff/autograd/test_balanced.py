import weakref

import numpy as np
import pytest

import autodiff as ad
from autodiff import nn
from autodiff.autograd import gradcheck, gradgradcheck
from autodiff.tape import balanced
from autodiff.tape.composites import composite
from tests.autodiff.autograd.helpers import close, doubles, host, leaf, traced_memory

F = nn.functional
VOCAB, WIDTH, HEADS, LAYERS, CONTEXT, BATCH = 96, 128, 4, 4, 64, 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        parts = self.qkv(self.norm1(x)).split(WIDTH, 2)
        q, k, v = (part.reshape(BATCH, CONTEXT, HEADS, -1).transpose(1, 2) for part in parts)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(x.shape))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


def gpt_step(checkpointing):
    """The peak bytes of one forward and backward pass, and its gradients."""
    ad.default_generator.manual_seed(0)
    blocks = [Block() for _ in range(LAYERS)]
    model = nn.Sequential(nn.Embedding(VOCAB, WIDTH), *blocks, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCAB))
    model.requires_grad_(True, checkpointing=checkpointing)
    x, y = ad.tensor(np.random.default_rng(0).integers(0, VOCAB, (2, BATCH, CONTEXT)))

    def step():
        F.cross_entropy(model(x).reshape(-1, VOCAB), y.reshape(-1)).backward()

    step()  # fills the library's caches
    model.zero_grad()
    with traced_memory() as memory:
        step()
        return memory()[1], [host(p.grad) for p in model.parameters()]


@pytest.mark.eager
def test_a_gpt_needs_a_quarter_less_memory_for_the_same_gradients():
    (light, found), (heavy, expected) = gpt_step("balanced"), gpt_step("none")
    assert light <= 0.75 * heavy, (light, heavy)
    for got, wanted in zip(found, expected):
        np.testing.assert_array_equal(got, wanted)


def survives(make, x):
    """Whether the graph keeps the storage of `make(x)` once an operation has saved it."""
    middle = make(x)
    storage, loss = weakref.ref(middle.storage), middle.sin().sum()
    del middle
    return storage() is not None, ad.autograd.grad(loss, x)[0]


def steps(count):
    def make(x):
        for _ in range(count):
            x = x + 0.25
        return x

    return make


@composite(x=lambda g, x: g @ x.mT + x.mT @ g)
def matrix_square(x):
    return x @ x


@pytest.mark.parametrize(
    ("make", "kept"),
    [
        (lambda x: x * 2 + 1, False),
        (lambda x: (x * 2).mT[1:], False),
        (lambda x: x.exp() * 2, False),  # exp keeps its result anyway
        (lambda x: x - x.mean(), False),  # a small operand
        (lambda x: x.relu(), False),
        (lambda x: F.gelu(x @ x), False),
        (lambda x: F.layer_norm(x @ x, 8, x[0], x[1]), False),
        (steps(balanced.MOST_STEPS), False),
        (steps(balanced.MOST_STEPS + 1), True),
        (lambda x: x @ x + x.mT @ x, True),  # its ingredients would cost twice as much
        (lambda x: (x * 2).add_(1), True),
        (lambda x: x.clone(), True),
        (lambda x: x.cos(), True),
        (matrix_square, True),
    ],
)
def test_what_is_recomputed(make, kept):
    values = np.random.default_rng(0).normal(size=(8, 8))
    (plain, expected), (light, found) = (survives(make, leaf(values, checkpointing=c)) for c in ("none", "balanced"))
    assert (plain, light) == (True, kept)
    np.testing.assert_array_equal(host(found), host(expected))


def test_on_each_device(device):
    kept, gradient = survives(lambda x: x * 2, leaf([0, 0], device, "balanced"))
    assert not kept
    close(gradient, [2, 2])


def test_one_balanced_operand_makes_a_balanced_result():
    light, plain = leaf([1], checkpointing="balanced"), leaf([1])
    results = [plain * light, ad.cat([plain, light]), light[0], (plain * 1).copy_(light), plain * plain]
    assert [y.autodiff.checkpointing for y in results] == ["balanced"] * 4 + ["none"]


def test_higher_derivatives():
    def smooth(x):
        return (F.gelu(x * 2 + 1)[1:] * (x[1:] - 3)).sin()

    x = doubles(4).requires_grad_(checkpointing="balanced")
    assert gradcheck(smooth, x) and gradgradcheck(smooth, x)


def test_a_live_result_does_not_hold_its_ingredients():
    grown = leaf([1, 2], checkpointing="balanced").exp()
    storage, doubled = weakref.ref(grown.storage), grown * 2
    loss = doubled.sin().sum()
    del grown
    loss.backward()
    assert storage() is None and id(doubled.storage) in balanced.recipes


def test_changes_in_place_are_still_caught():
    x = leaf([1, 2], checkpointing="balanced")
    middle = x + 1
    changed, stale = middle.sin().sum(), (x + 1).sin().sum()
    middle.mul_(2)
    with pytest.raises(ad.GradientError, match=r"through sin .* changed in place"):
        changed.backward()
    x.detach().mul_(2)
    with pytest.raises(ad.GradientError, match=r"through sin .* changed in place"):
        stale.backward()


@pytest.mark.parametrize("changed", ["ingredient", "result"])
def test_a_change_before_the_value_is_saved_cancels_its_recipe(changed):
    x = leaf([1, 2], checkpointing="balanced")
    middle = x + 1
    (x if changed == "ingredient" else middle).detach().mul_(2)
    expected, loss = np.cos(host(middle)), middle.sin().sum()
    del middle
    loss.backward()
    close(x.grad, expected)


def test_a_change_to_a_value_that_is_only_a_step_of_a_recipe_is_harmless():
    x = leaf([1, 2], checkpointing="balanced")
    middle = x * 2
    loss = (middle + 1).sin().sum()
    middle.zero_()
    loss.backward()
    close(x.grad, 2 * np.cos([3, 5]))


def test_a_constant_made_from_a_balanced_value_is_recomputed_too():
    x = leaf([-1, 2], checkpointing="balanced")
    grown = x.exp()
    mask = grown > 1
    storage, loss = weakref.ref(mask.storage), ad.where(mask, x, 0).sum()
    del mask
    assert storage() is None
    loss.backward()
    close(x.grad, [0, 1])


def test_recipes_go_with_their_storages():
    before = set(balanced.recipes)
    (leaf([1], checkpointing="balanced") * 2).exp().sum().backward()
    assert set(balanced.recipes) <= before
