"""Seeded draws against SciPy's distributions, and their gradients against those of the moments."""

import numpy as np
import pytest
from scipy import special, stats

import autodiff as ad
from autodiff import distributions as D
from autodiff.distributions.continuous import standard_gamma
from dispatch import settings
from tests.autodiff.distributions.families import FAMILIES, VECTORS, built, parameters

COUNT = 40_000
UNLIKELY = 1e-4  # there are about a hundred such tests

CONTINUOUS = {
    "Normal(1, 2)": stats.norm(1, 2),
    "Uniform(-1, 2)": stats.uniform(-1, 3),
    "Laplace(1, 2)": stats.laplace(1, 2),
    "Cauchy(1, 2)": stats.cauchy(1, 2),
    "Gumbel(1, 2)": stats.gumbel_r(1, 2),
    "Exponential(3)": stats.expon(0, 1 / 3),
    "LogNormal(0, 0.7)": stats.lognorm(0.7),
    "HalfNormal(2)": stats.halfnorm(0, 2),
    "HalfCauchy(2)": stats.halfcauchy(0, 2),
    "Weibull(2, 0.7)": stats.weibull_min(0.7, 0, 2),
    "Pareto(2, 3)": stats.pareto(3, 0, 2),
    "Chi2(3)": stats.chi2(3),
    "InverseGamma(3, 2)": stats.invgamma(3, 0, 2),
    "RelaxedBernoulli(1, 0.5)": stats.uniform(),
    **{f"Gamma({a}, 2)": stats.gamma(a, 0, 0.5) for a in (0.1, 0.99, 1, 2.5, 100, 1e6)},
    **{f"Beta({a}, {b})": stats.beta(a, b) for a, b in ((0.1, 2), (0.5, 0.5), (3, 200))},
    **{f"StudentT({df}, 1, 2)": stats.t(df, 1, 2) for df in (0.5, 4, 1000)},
}
DISCRETE = {
    "Bernoulli(0.3)": stats.bernoulli(0.3),
    "Geometric(0.2)": stats.geom(0.2, -1),
    "NegativeBinomial(2.5, 0.6)": stats.nbinom(2.5, 0.4),
    **{f"Poisson({rate})": stats.poisson(rate) for rate in (0.1, 4, 1e4)},
    **{f"Binomial({n}, {p})": stats.binom(n, p) for n, p in ((5, 0.3), (10**5, 0.9))},
}


@pytest.fixture(params=[ad.float32, ad.float64], ids=str)
def dtype(request):
    ad.set_default_dtype(request.param)
    yield request.param
    ad.set_default_dtype(ad.float32)


@pytest.mark.parametrize("text", CONTINUOUS)
def test_continuous_draws_pass_a_kolmogorov_smirnov_test(text, dtype):
    draws = built(ad, text, {}).sample((COUNT,))
    assert draws.dtype is dtype
    assert stats.kstest(draws.double().numpy(), CONTINUOUS[text].cdf).pvalue > UNLIKELY


@pytest.mark.parametrize("text", DISCRETE)
def test_discrete_draws_pass_a_chi_squared_test(text, dtype):
    draws, reference = built(ad, text, {}).sample((COUNT,)).numpy(), DISCRETE[text]
    edges = np.unique(reference.ppf(np.linspace(0.01, 0.99, 30)))
    edges = edges[reference.cdf(edges) < 1]
    counts = np.bincount(np.searchsorted(edges, draws), minlength=len(edges) + 1)
    assert stats.chisquare(counts, COUNT * np.diff([0, *reference.cdf(edges), 1])).pvalue > UNLIKELY


def assert_mean(values, expected):
    values = values.detach().numpy()
    assert np.all(np.abs(values.mean(0) - expected) <= 4.5 * values.std(0) / np.sqrt(len(values)) + 1e-9)


@pytest.mark.parametrize("text", FAMILIES)
def test_draws_of_a_batch_follow_its_density(text):
    """The ratio of any two densities has the mean 1 under the second. Draws for two members are not alike."""
    p, q = (built(ad, text, parameters(ad, stretch)) for stretch in (1, 0.97))
    draws = q.sample((20_000,))
    assert q.support.check(draws).all()
    if not text.startswith(("Uniform", "Pareto")):  # whose supports move
        assert_mean((p.log_prob(draws) - q.log_prob(draws)).exp(), 1)
    twins = q.expand((2, 2, 3)).sample((5000,)).double().numpy().reshape(5000, 2, -1)
    assert stats.spearmanr(twins[:, 0, 0], twins[:, 1, 0]).pvalue > UNLIKELY


@pytest.mark.parametrize("text", [text for text in VECTORS if not text.startswith(("Relaxed", "Transformed"))])
def test_vectors_have_their_moments(text):
    p = built(ad, text, parameters(ad))
    draws = p.sample((20_000,))
    offsets = draws - p.mean
    assert_mean(offsets, 0)
    assert_mean(offsets**2, p.variance.numpy())
    if hasattr(p, "covariance_matrix"):
        assert_mean(offsets.unsqueeze(-1) * offsets.unsqueeze(-2), p.covariance_matrix.numpy())
    if text.startswith("Multinomial"):
        assert_mean(-p.log_prob(draws), p.entropy().numpy())


def test_relaxed_draws_round_to_discrete_ones():
    probs = ad.tensor([0.1, 0.6, 0.3])
    draws = D.RelaxedOneHotCategorical(0.5, probs).sample((COUNT,))
    assert_mean((draws == draws.amax(-1, True)).double(), probs.numpy())
    assert_mean((D.RelaxedBernoulli(0.5, probs).sample((COUNT,)) > 0.5).double(), probs.numpy())


@pytest.mark.parametrize(
    "text",
    [
        *("Gamma(x, 2)", "Gamma(2, x)", "Beta(x, 2)", "Beta(0.5, x)", "InverseGamma(x + 5, 1)", "StudentT(x + 9)"),
        *("Laplace(1, x)", "Gumbel(x, x)", "Exponential(x)", "Weibull(1, x + 1)", "Pareto(1, x + 5)", "HalfNormal(x)"),
        "Dirichlet(x[..., None] ** powers)",
    ],
)
def test_the_gradient_of_draws_is_unbiased(text):
    x, powers = ad.tensor([0.2, 1.0, 6.0]).double().repeat(COUNT, 1).requires_grad_(), ad.arange(3)
    p = built(ad, text, {"x": x, "powers": powers})
    (expected,) = ad.autograd.grad((p.variance + p.mean**2).sum(), x, retain_graph=True)
    assert_mean(ad.autograd.grad((p.rsample() ** 2).sum(), x)[0], expected[0].numpy())


def test_gamma_slopes_and_cdf_are_accurate_far_into_the_tails(dtype):
    a, probs = np.meshgrid([0.2, 0.5, 1, 1.5, 4, 29, 31, 1000, 1e5], [1e-6, 0.01, 0.3, 0.5, 0.7, 0.99, 1 - 1e-6])
    x, concentration, single = special.gammaincinv(a, probs), ad.tensor(a, dtype=dtype), dtype is ad.float32
    above, below = (np.log(special.gammaincinv(a * (1 + step), probs)) for step in (1e-5, -1e-5))
    slope = standard_gamma._slope(concentration, ad.tensor(np.log(x), dtype=dtype))
    np.testing.assert_allclose(slope.numpy(), (above - below) / (2e-5 * a), rtol=1e-3 if single else 1e-7)
    value = ad.tensor(x, dtype=dtype)
    exact = special.gammainc(concentration.double().numpy(), value.double().numpy())
    np.testing.assert_allclose(D.Gamma(concentration, 1).cdf(value).numpy(), exact, rtol=2e-4 if single else 1e-11)
    assert D.Gamma(2, 1).cdf(ad.tensor([0, np.inf])).tolist() == [0, 1]


def test_the_gamma_cdf_has_gradients():
    a, x = (ad.tensor(v).double().requires_grad_() for v in ([0.3, 2, 2, 5, 50], [0.5, 1.5, 3, 1, 45]))
    assert ad.autograd.gradcheck(lambda a, x: D.Gamma(a, 1).cdf(x), (a, x))


@pytest.mark.parametrize("dtype", [ad.float32, ad.bfloat16, ad.float16], ids=str)
@pytest.mark.parametrize("text", ["Gamma(x, 1)", "Beta(x, x)", "Dirichlet(x)", "RelaxedOneHotCategorical(0.01, x)"])
def test_draws_stay_inside_their_support_where_they_underflow(text, dtype):
    x = ad.full((3,), 1e-3, dtype=dtype, requires_grad=True)
    p = built(ad, text, {"x": x})
    draws = p.rsample((500,))
    draws.float().square().mean().backward()
    assert draws.dtype is dtype and p.log_prob(draws).isfinite().all() and x.grad.isfinite().all()


@pytest.mark.parametrize(
    "text",
    [
        "Beta(shape, pos)",
        "NegativeBinomial(pos, unit)",
        "Binomial(7, unit)",
        "MultivariateNormal(vec, root @ root.mT)",
        "MixtureSameFamily(Categorical(weights), Laplace(vec, weights))",
    ],
)
@pytest.mark.parametrize("mode", [lambda f: f, ad.lazy, ad.compile], ids=["eager", "lazy", "compiled"])
def test_a_seed_gives_the_same_draws_and_gradients_everywhere(text, mode, device, monkeypatch):
    monkeypatch.setattr(settings, "compiles_always", True)
    build = eval(f"lambda {', '.join(parameters(ad))}: {text}", dict(vars(D)))

    def step(*tensors):
        p = build(*tensors)
        draws = p.rsample((2,)) if p.has_rsample else p.sample((2,))
        return draws.detach(), *ad.autograd.grad(p.log_prob(draws).sum(), tensors, materialize_grads=True)

    def thrice(function, device):
        ad.manual_seed(3)
        tensors = parameters(ad, dtype=ad.float32, device=device, requires_grad=True).values()
        return [function(*tensors) for _ in range(3)]

    ad.testing.assert_close(thrice(mode(step), device), thrice(step, "cpu"), rtol=1e-3, atol=1e-3, check_device=False)
