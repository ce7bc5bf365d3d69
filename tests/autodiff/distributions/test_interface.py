"""Draws and checks. Densities and their gradients are compared with PyTorch's in `tests/torch_parity`."""

import math
import pickle

import numpy as np
import pytest

import autodiff as ad
from autodiff import distributions as D
from autodiff.distributions import Bernoulli, Categorical, Normal, Uniform, constraints, kl_divergence
from tests.autodiff.distributions.families import FAMILIES, built, parameters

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
        (lambda: kl_divergence(Categorical(ad.ones(1)), Categorical(ad.ones(3))), "1 classes in p"),
        (lambda: kl_divergence(D.Dirichlet(ad.ones(1)), D.Dirichlet(ad.ones(3))), "different shapes"),
        (lambda: kl_divergence(*[D.TransformedDistribution(Normal(0, 1), D.AbsTransform())] * 2), "invertible"),
        (lambda: D.register_kl(Normal(0, 1), Normal), "subclasses of Distribution"),
        (lambda: D.Gamma(0, 1), "concentration must be positive"),
        (lambda: D.Gamma([1, 2], 1), "expected a tensor or a number"),
        (lambda: D.Beta(1, 1).log_prob(ad.tensor(1.5)), r"each value must be in \[0, 1\]"),
        (lambda: D.Poisson(1).log_prob(ad.tensor(0.5)), "whole number"),
        (lambda: D.Poisson(1).rsample(), "no rsample"),
        (lambda: D.Geometric(0), "probs must be positive"),
        (lambda: D.Binomial(ad.tensor([1, 2]), 0.5).entropy(), "one total_count"),
        (lambda: D.Dirichlet(ad.ones(3)).log_prob(ad.ones(2) / 2), r"must end in \[3\]"),
        (lambda: D.Dirichlet(ad.ones(3)).log_prob(ad.ones(3)), "sum to 1"),
        (lambda: D.RelaxedOneHotCategorical(0, ad.ones(3)), "temperature must be positive"),
        (lambda: D.RelaxedOneHotCategorical(ad.ones(3), ad.ones(3, 3)), r"broadcast to \[3, 1\]"),
        (lambda: D.MultivariateNormal(ad.ones(2)), "exactly one of"),
        (lambda: D.MultivariateNormal(ad.ones(2), ad.eye(3)), "must be square, and fit"),
        (lambda: D.MultivariateNormal(ad.ones(2), ad.ones(2, 2).tril()), "must be symmetric"),
        (lambda: D.MultivariateNormal(ad.ones(2), scale_tril=ad.ones(2, 2)), "must be lower triangular"),
        (lambda: D.MultivariateNormal(ad.ones(2), ad.stack([ad.eye(2), -ad.eye(2)])), "batch element 1 is not pos"),
        (lambda: D.Independent(Normal(0, 1), 1), "does not have 1 batch"),
        (lambda: D.MixtureSameFamily(Categorical(ad.ones(2)), Normal(ad.ones(3), 1)), "must end in 2"),
        (lambda: D.TransformedDistribution(Normal(0, 1), ad.exp), "expected a Transform"),
        (lambda: D.TransformedDistribution(Normal(0, 1), D.StickBreakingTransform()), "need values of 1"),
        (lambda: D.biject_to(constraints.boolean), "no transform is registered"),
        (lambda: Normal(ad.ones(3), 1).expand((2,)), "do not broadcast"),
        (lambda: Normal(ad.ones(3), 1).expand(()), "cannot become"),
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


class Shifted(D.Distribution):
    """Written as PyTorch's users write theirs."""

    arg_constraints = {"loc": constraints.real, "rate": constraints.positive}
    has_rsample = True

    def __init__(self, loc, rate, validate_args=None):
        self.loc, self.rate = D.utils.broadcast_all(loc, rate)
        super().__init__(self.loc.shape, validate_args=validate_args)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self):
        return constraints.greater_than(self.loc)

    def rsample(self, sample_shape=()):
        return self.loc - ad.rand(self._extended_shape(sample_shape)).log() / self.rate

    def log_prob(self, value):
        self._validate_sample(value)
        return self.rate.log() - self.rate * (value - self.loc)


def test_a_users_distribution_is_checked_and_combines():
    p = D.TransformedDistribution(D.Independent(Shifted(ad.ones(3), 2), 1), D.AffineTransform(0, 2))
    assert p.log_prob(ad.full((3,), 4.0)).item() == pytest.approx(-6) and p.sample((5,)).shape == (5, 3)
    with pytest.raises(ValueError, match="rate must be positive"):
        Shifted(0, -1)
    with pytest.raises(ValueError, match="each value must be above"):
        Shifted(0, 1).log_prob(ad.tensor(-1.0))
    with pytest.raises(NotImplementedError, match="must define expand"):
        p.expand((2,))


def test_a_subclass_expands_as_in_pytorch():
    class Squashed(D.TransformedDistribution):
        def __init__(self, loc):
            self.loc = loc
            super().__init__(Normal(loc, 1), D.TanhTransform(cache_size=1))

        def expand(self, batch_shape, _instance=None):
            return super().expand(batch_shape, _instance=self._get_checked_instance(Squashed, _instance))

    p = Squashed(ad.tensor([0.0, 30.0])).expand((4, 2))
    draws = p.rsample()
    assert p.loc.shape == draws.shape == (4, 2) and len(draws[:, 0].unique()) == 4
    assert (draws[:, 1] == 1).all() and p.log_prob(draws).isfinite().all()


def test_a_transform_that_broadcasts_gets_a_draw_for_each_element():
    p = D.TransformedDistribution(Normal(0, 1), D.AffineTransform(ad.zeros(5), 1))
    assert p.batch_shape == (5,) and len(p.sample().unique()) == 5


def test_a_batch_of_mixtures_may_share_its_weights():
    p = D.MixtureSameFamily(Categorical(ad.tensor([0.0, 1.0])), Normal(ad.arange(6.0).view(3, 2), 1e-3))
    assert p.sample((2,)).round().tolist() == [[1, 3, 5]] * 2


def test_the_most_specific_divergence_is_used_even_by_a_compiled_function(monkeypatch):
    monkeypatch.setattr(D.kl, "_rules", dict(D.kl._rules))
    divergence = ad.compile(lambda x: kl_divergence(D.Chi2(x), D.Gamma(1, 0.5)))
    assert [divergence(ad.tensor(2.0)).item() for _ in range(3)] == pytest.approx([0] * 3, abs=1e-6)
    D.register_kl(D.Chi2, D.Gamma)(lambda p, q: p.df + 5)
    assert divergence(ad.tensor(2.0)).item() == 7


@pytest.mark.parametrize(
    "loss",
    [
        lambda x: kl_divergence(D.Beta(x.exp(), 2), D.Beta(1, 1)) + D.Poisson(x.exp()).sample(),
        lambda x: (p := D.TransformedDistribution(Normal(x, 1), D.TanhTransform(1))).log_prob(p.rsample()),
        lambda x: D.Dirichlet(ad.ones(4)).expand((2,)).log_prob(D.biject_to(constraints.simplex)(x)),
        lambda x: D.MultivariateNormal(x, x.exp().diag()).rsample() + ad.linalg.eigh(x.outer(x)).eigenvalues,
    ],
)
def test_a_step_is_replayed(loss):
    x = ad.nn.Parameter(ad.zeros(3))
    optimizer = ad.optim.SGD([x], lr=0.01)

    @ad.compile
    def step():
        optimizer.zero_grad()
        loss(x).sum().backward()
        optimizer.step()

    for _ in range(3):
        step()
    with ad.profile() as profile:
        step()
    assert profile.events and profile.lazy.fused_operations == profile.lazy.unfused_operations == 0


def test_a_compiled_function_sees_a_new_parameter_of_a_prior_that_it_expands():
    first, second = ad.zeros(3), ad.ones(3)
    prior = D.Independent(Normal(first, 1), 1)
    density = ad.compile(lambda x: prior.expand((2,)).log_prob(x + first + 0 * second))
    before = [density(ad.zeros(3))[0].item() for _ in range(3)]
    prior.base_dist.loc = second
    assert density(ad.zeros(3))[0].item() == pytest.approx(before[-1] - 1.5)


@pytest.mark.parametrize("text", FAMILIES)
def test_a_family_pickles_has_a_graph_and_draws_nothing(text):
    p = pickle.loads(pickle.dumps(built(ad, text, parameters(ad))))
    assert p.sample((0,)).shape == (0, *p.batch_shape, *p.event_shape)
    assert ad.capture(lambda: p.log_prob(p.sample())).results[0].layout.size == 6


def test_a_pickle_of_the_first_release_keeps_its_batch():
    p = object.__new__(Categorical)
    p.__setstate__({"batch_shape": ad.Size([4]), "event_shape": ad.Size([]), "probs": ad.eye(4)})
    assert p.sample().tolist() == [0, 1, 2, 3]


def test_outcomes_that_are_certain_have_finite_gradients():
    x = ad.tensor([0.0, 1.0], requires_grad=True)
    zero, masked = ad.tensor(0), ad.tensor([0, -math.inf])
    log_probs = [
        D.Poisson(x[0]).log_prob(zero),
        D.Geometric(x[1]).log_prob(zero),
        D.Gamma(x[1], 1).log_prob(zero * 0.0),
    ]
    log_probs += [D.Binomial(3, logits=masked[1]).log_prob(zero), D.NegativeBinomial(0, 0.0).log_prob(zero)]
    log_probs += [D.Multinomial(2, logits=x + masked).log_prob(ad.tensor([2, 0]))]
    sum(log_probs).backward()
    assert [value.item() for value in log_probs] == pytest.approx([0] * 6, abs=1e-6) and x.grad.isfinite().all()


@pytest.mark.parametrize(
    ("name", "inside", "outside"),
    [
        ("positive_definite", [[2, 1], [1, 2]], [[1, 1], [1, 1]]),
        ("positive_definite", [[2, 1], [1, 2]], [[2, 0], [1, 2]]),
        ("positive_semidefinite", [[1, 1], [1, 1]], [[1, 2], [2, 1]]),
        ("positive_semidefinite", [[0, 0], [0, 0]], [[1, 0], [0, math.nan]]),
        ("corr_cholesky", [[1, 0], [0.6, 0.8]], [[1, 0], [1, 1]]),
        ("lower_triangular", [[0, 0], [1, -1]], [[1, 1], [0, 1]]),
        ("positive_integer", 3, math.inf),
        ("one_hot", [0, 1], [0.5, 0.5]),
    ],
)
def test_a_constraint(name, inside, outside):
    assert getattr(constraints, name).check(ad.tensor([inside, outside]).float()).tolist() == [True, False]
