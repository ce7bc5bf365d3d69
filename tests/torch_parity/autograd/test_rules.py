"""Each primitive's gradient agrees with PyTorch's at kinks, zeros, infinities and empty shapes."""

import itertools

import numpy as np
import pytest
import torch

import autodiff as ad

EDGES = np.array([-np.inf, -2.5, -1, -0.5, 0, 0.5, 1, 2, 2.5, np.inf, np.nan])
FINITE = EDGES[np.isfinite(EDGES)]

UNARY = [
    *(f"a.{name}()" for name in ("neg", "abs", "floor", "ceil", "trunc", "round", "sign", "relu", "sqrt", "exp")),
    *(f"a.{name}()" for name in ("expm1", "log", "log1p", "sin", "cos", "tan", "asin", "acos", "atan", "sinh")),
    *(f"a.{name}()" for name in ("cosh", "tanh", "erf", "sigmoid", "clone", "float")),
    *(f"a ** {power}" for power in (0, 1, 2, 3, 4, 0.5, 1.5, -1, -0.5)),
    *(f"{base} ** a" for base in (0, 1, 2, -2)),
    "2 / a",
    "a % 1",
]
BINARY = [
    *(f"a {operator} b" for operator in ("+", "-", "*", "/", "**", "%")),
    *(f"T.{name}(a, b)" for name in ("atan2", "fmod", "maximum", "minimum")),
    "T.where(a > b, a, b)",
]
SHAPED = [
    *(f"a.{name}({dim})" for name in ("sum", "prod", "cumsum", "cumprod", "amax", "amin") for dim in (0, -1)),
    "a.sum()",
    "a.prod()",
    "a.amax()",
    "a @ a.mT",
    "a.mT @ a",
    "a[1:, ::2]",
    "a[5:]",
    "a.flip(0, 1)",
    "a.expand(2, *a.shape)",
    "a.mT.reshape(-1)",
    "a.diagonal()",
    "a.diagonal(1)",
    "a.unfold(1, 2, 1)",
    "a.unfold(1, 1, 3)",
    "a.unfold(1, 3, 2)",
    "a.unfold(1, 0, 1)",
    "T.cat([a, a[:0], a * a])",
    "T.cat([a.float(), a], 1)",
    "T.stack([a[:, 1:], a[:, :-1], a[:, 1:]])",
    "a.gather(1, T.zeros(a.shape, dtype=T.int64))",
    "a.scatter_add(1, T.zeros(a.shape, dtype=T.int64), a * a)",
    "a.scatter(1, T.zeros(a.shape, dtype=T.int64)[:, :1], a[:, -1:] * a[:, -1:])",
]
MATRICES = {
    "ties and zeros": np.array([[0.0, 2, 2, -1], [0, 0, 3, 3], [1, 2, 0.5, -1]]),
    "one element": np.array([[0.0]]),
    "no rows": np.zeros((0, 4)),
    "no columns": np.zeros((3, 0)),
}


def derivatives(T, expression, arrays, order):
    inputs = [T.tensor(array, requires_grad=True) for array in arrays]
    results, found = [eval(expression, {"T": T, **dict(zip("ab", inputs))})], []
    for _ in range(order):
        weights = [T.tensor(1.0 + np.arange(y.numel()).reshape(tuple(y.shape)) % 3) for y in results]
        total = sum((y * weight).sum() for y, weight in zip(results, weights)) + sum(x.sum() for x in inputs)
        results = T.autograd.grad(total, inputs, create_graph=True)
        found += [g.detach().numpy() for g in results]
    return found


def compare(expression, arrays, order, *, where_finite=False):
    """Elementwise derivatives are compared wherever the function has a value."""
    value = eval(expression, {"T": torch, **dict(zip("ab", map(torch.tensor, arrays)))}).numpy()
    for got, wanted in zip(derivatives(ad, expression, arrays, order), derivatives(torch, expression, arrays, order)):
        kept = np.isfinite(wanted) if where_finite else np.ones(wanted.shape, bool)
        if value.shape == wanted.shape:
            kept &= ~np.isnan(value)
        wrong = kept & ~np.isclose(got, wanted, 1e-9, 1e-12, equal_nan=True)
        assert not wrong.any(), (got[wrong], wanted[wrong], [a[wrong] for a in arrays if a.shape == wrong.shape])


def pairs(values):
    return list(np.array(list(itertools.product(values, values))).T)


@pytest.mark.parametrize("expression", UNARY)
def test_unary(expression):
    compare(expression, [EDGES], 1)
    compare(expression, [FINITE], 3, where_finite=True)
    compare(expression, [np.zeros((0, 2))], 2)


@pytest.mark.parametrize("expression", BINARY)
def test_binary(expression):
    compare(expression, pairs(EDGES), 1)
    a, b = pairs(FINITE)
    # A negative base has no derivative by its exponent, and PyTorch drops mixed ones once the exponent reaches 0.
    smooth = (a >= 0) & (b != 0) & (b != 1) if "**" in expression else ...
    compare(expression, [a[smooth], b[smooth]], 3, where_finite=True)
    compare(expression, [np.ones((0, 1)), np.ones(3)], 2)
    compare(expression, [np.array(1.5), np.full((2, 1), 0.7)], 3)


@pytest.mark.parametrize("expression", SHAPED)
def test_shaped(expression):
    for name, matrix in MATRICES.items():
        try:
            eval(expression, {"T": torch, "a": torch.tensor(matrix)})
        except (RuntimeError, IndexError):
            assert name != "ties and zeros"
        else:
            compare(expression, [matrix], 3)
