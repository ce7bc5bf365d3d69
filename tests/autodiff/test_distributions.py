"""Draws and checks. Densities and their gradients are compared with PyTorch's in `tests/torch_parity`."""

import math

import numpy as np
import pytest

import autodiff as ad
from autodiff.distributions import Bernoulli, Categorical, Normal, Uniform, kl_divergence

PAIRS = {
    "normal": lambda: (Normal(ad.tensor([1.0, -2.0]), 0.5), Normal(0, 2)),
    "uniform": lambda: (Uniform(ad.tensor([0.0, 1.0]), 3), Uniform(-1, 4)),
    "bernoulli": lambda: (Bernoulli(ad.tensor([0.2, 0.7])), Bernoulli(logits=0.3)),
    "categorical": lambda: (Categorical(ad.tensor([[1.0, 0, 3], [5, 4, 1]])), Categorical(logits=ad.zeros(3))),
}


@pytest.mark.parametrize("name", PAIRS)
def test_draws_agree_with_the_closed_forms(name):
    p, q = PAIRS[name]()
    draws = p.sample((100, 200))
    assert draws.shape == (100, 200, 2) and p.sample().shape == p.batch_shape == (2,)
    log_p, log_q = (d.log_prob(draws).mean((0, 1)).numpy() for d in (p, q))
    np.testing.assert_allclose(-log_p, p.entropy().numpy(), atol=0.02)
    np.testing.assert_allclose(log_p - log_q, kl_divergence(p, q).numpy(), atol=0.02)


def test_only_rsample_carries_gradients():
    loc, scale = ad.tensor(1.0, requires_grad=True), ad.tensor(2.0, requires_grad=True)
    assert not Normal(loc, scale).sample().requires_grad
    draw = Normal(loc, scale).rsample()
    draw.backward()
    assert (loc.grad.item(), scale.grad.item()) == pytest.approx((1, (draw.item() - 1) / 2))


def test_a_masked_class_is_never_drawn_and_gives_no_nan():
    logits = ad.tensor([0.0, 0.0, 0.0], requires_grad=True)
    policy = Categorical(logits=logits + ad.tensor([0, -math.inf, 0]))
    assert set(policy.sample((200,)).tolist()) == {0, 2}
    total = 10 * policy.entropy() + kl_divergence(policy, policy)
    total.backward()
    assert total.item() == pytest.approx(10 * math.log(2))
    assert logits.grad.tolist() == pytest.approx([0, 0, 0], abs=1e-6)


def test_a_compiled_policy_draws_as_an_eager_one(device):
    def act(logits):
        policy = Categorical(logits=logits)
        action = policy.sample()
        return policy.log_prob(action) + Normal(logits[:, 0], 1).sample()

    def twice(function, logits):
        ad.manual_seed(1)
        return [function(logits).tolist() for _ in range(2)]

    logits = ad.randn(6, 4)
    np.testing.assert_allclose(twice(ad.compile(act), logits.to(device)), twice(act, logits), atol=1e-5)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Normal(0, -1), "scale must be positive"),
        (lambda: Normal(math.nan, 1), "NaN"),
        (lambda: Uniform(1, 1), "low must be below"),
        (lambda: Bernoulli(1.5), r"in \[0, 1\]"),
        (lambda: Categorical(), "either probs or logits"),
        (lambda: Categorical(ad.tensor([2.0, -1.0])), "not negative"),
        (lambda: Categorical(ad.zeros(2)), "not all 0"),
        (lambda: Categorical(logits=ad.tensor([0, math.nan])), "NaN"),
        (lambda: Categorical(ad.ones(2)).log_prob(ad.tensor(2)), "only 2 classes"),
        (lambda: kl_divergence(Normal(0, 1), Uniform(0, 1)), "no closed form"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(ad.AutodiffError, match=message):
        build()


def test_checks_can_be_turned_off():
    assert math.isnan(Normal(0, -1, validate_args=False).entropy().item())


@pytest.mark.parametrize("mode", [ad.no_grad, ad.inference_mode])
@pytest.mark.parametrize("given", ["probs", "logits"])
@pytest.mark.parametrize("kind", [Bernoulli, Categorical])
def test_a_first_use_without_gradients_loses_none_later(kind, given, mode):
    used, fresh = (ad.tensor([0.1, 0.3, 0.6], requires_grad=True) for _ in range(2))
    p = kind(**{given: used})
    with mode():
        p.log_prob(p.sample())
    p.entropy().sum().backward()
    kind(**{given: fresh}).entropy().sum().backward()
    assert used.grad.tolist() == fresh.grad.tolist()


def test_a_subclass_gives_its_batch_and_event_shapes():
    p = ad.distributions.Distribution((2,), (3,), False)
    assert (p.batch_shape, p.event_shape, p._validate_args) == ((2,), (3,), False)
    assert all(pair()[0].event_shape == () for pair in PAIRS.values())
    Normal(0, -1, False), Uniform(1, 0, False), Bernoulli(2, None, False), Categorical(ad.zeros(2), None, False)
