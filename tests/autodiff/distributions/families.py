"""An example of each family, as text that builds it in this project or in PyTorch. Every batch has the shape [2, 3]."""

import numpy as np

rng = np.random.default_rng(0)
ARRAYS = {
    "real": rng.normal(size=(2, 3)),
    "pos": rng.uniform(0.5, 2, 3),
    "shape": np.array([[0.4, 1.3, 2.5], [5.5, 9.0, 40.0]]),
    "unit": rng.uniform(0.1, 0.9, (2, 3)),
    "vec": rng.normal(size=(2, 3, 4)),
    "weights": rng.uniform(0.3, 3, (2, 3, 4)),
    "root": np.tril(rng.normal(size=(3, 4, 4)), -1) / 2 + np.eye(4),
}

CONTINUOUS = [
    *(f"{name}(real, pos)" for name in ("Normal", "Laplace", "Cauchy", "Gumbel")),
    *(f"{name}(shape, pos)" for name in ("Gamma", "InverseGamma", "Beta")),
    *(f"{name}(shape)" for name in ("Exponential", "Chi2", "HalfNormal", "HalfCauchy")),
    "Uniform(-unit, pos)",
    "LogNormal(real, pos / 3)",
    "StudentT(shape, real, pos)",
    "Weibull(pos, shape + 0.7)",
    "Pareto(pos, shape)",
    "RelaxedBernoulli(pos[0] + 1, unit)",
    "RelaxedBernoulli(pos[0] + 1, logits=real)",
    "MixtureSameFamily(Categorical(weights), Normal(vec, weights))",
    "TransformedDistribution(Normal(real / 3, pos / 3), [TanhTransform(), AffineTransform(1.0, -2.0)])",
]
DISCRETE = [
    *(f"{name}({chance})" for name in ("Bernoulli", "Geometric") for chance in ("unit", "logits=real")),
    *(f"{name}, {chance})" for name in ("Binomial(7", "NegativeBinomial(pos") for chance in ("unit", "logits=real")),
    "Poisson(shape)",
    "Categorical(weights)",
    "Categorical(logits=vec)",
]
VECTORS = [
    "Dirichlet(weights)",
    "OneHotCategorical(weights)",
    "OneHotCategoricalStraightThrough(logits=vec)",
    "Multinomial(6, weights)",
    "RelaxedOneHotCategorical(pos[0], weights)",
    "Independent(Gamma(weights, 2.0), 1)",
    "MultivariateNormal(vec, root @ root.mT)",
    "MultivariateNormal(vec, precision_matrix=root[0] @ root[0].mT)",
    "MultivariateNormal(vec, scale_tril=root.tril())",
    "LowRankMultivariateNormal(vec, root[..., :2], weights[0, 0])",
    "MixtureSameFamily(Categorical(weights), MultivariateNormal(vec[:, :, None] + root[0], root[0] @ root[0].mT))",
    "TransformedDistribution(Normal(vec, 0.5), StickBreakingTransform())",
]
FAMILIES = CONTINUOUS + DISCRETE + VECTORS


def parameters(library, stretch=1.0, **options):
    return {name: library.tensor(array * stretch, **options) for name, array in ARRAYS.items()}


def built(library, text, tensors):
    return eval(text, {**vars(library.distributions), **tensors})
