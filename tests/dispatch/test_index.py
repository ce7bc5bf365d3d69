"""Index arithmetic in its normal form gives the integers that plain arithmetic gives, within its stated bounds."""

import math
import operator
from random import Random

import numpy as np
import pytest

from dispatch.ir import index as ix

SEEDS = range(20)


def evaluate(x, values):
    if x.op == "var":
        return values[x]
    args = [evaluate(arg, values) for arg in x.args]
    if x.op == "sum":
        return x.data[1] + sum(map(operator.mul, args, x.data[0]))
    if x.op == "digit":
        assert np.min(args[0]) >= 0, "C's division would round this the other way"
        return args[0] // x.data[0] % (x.data[1] or 2**62)
    return {"times": np.multiply, "least": np.minimum}[x.op](*args)


def variables_over(extents):
    """Each loop variable, with its value at every point of the loops."""
    return {ix.var(f"i{n}", size): x for n, (size, x) in enumerate(zip(extents, np.indices(extents)))}


def random_index(source, values, depth):
    """An index, and its value at every point as NumPy computes it. Small divisors make the rewrites apply."""
    if not depth:
        return source.choice(list(values.items()))
    (a, x), (b, y) = (random_index(source, values, source.choice([depth - 1, source.randrange(depth)])) for _ in "ab")
    n, shift = source.choice([1, 2, 2, 3, 4, 4, 6, 8, 12]), source.randint(-5, 5)
    return source.choice([
        lambda: (ix.floordiv(a, n), x // n),
        lambda: (ix.modulo(a, n), x % n),
        lambda: (ix.linear([(a, n), (b, 1)]), x * n + y),
        lambda: (ix.linear([(a, -n), (b, shift)], shift), y * shift - x * n + shift),
        lambda: (ix.linear([(ix.floordiv(a, n), n), (ix.modulo(a, n), 1)]), x),
        lambda: (ix.greatest(a, ix.mul(b, a)), np.maximum(x, x * y)),
    ])()  # fmt: skip


@pytest.mark.parametrize("seed", SEEDS)
def test_values_and_bounds(seed):
    source = Random(seed)
    for _ in range(100):
        values = variables_over([source.choice([1, 2, 3, 4, 6, 12, 24]) for _ in range(3)])
        index, expected = random_index(source, values, 4)
        assert (evaluate(index, values) == expected).all(), index
        assert index.low <= expected.min() and expected.max() <= index.high, index


@pytest.mark.parametrize("seed", SEEDS)
def test_a_reshape_and_its_inverse_cancel(seed):
    source = Random(seed)
    sizes = [source.randint(1, 6) for _ in range(4)]
    flat = ix.var("i", math.prod(sizes))
    strides = [math.prod(sizes[dim + 1 :]) for dim in range(4)]
    assert ix.linear(zip(ix.unravel(flat, sizes), strides)) is ix.normal(flat)


@pytest.mark.parametrize("seed", SEEDS)
def test_solving_inverts_a_transposition_and_nothing_else(seed):
    source = Random(seed)
    sizes = [source.randint(2, 5) for _ in range(3)]
    variables, target = list(variables_over(sizes)), ix.var("t", math.prod(sizes))
    address, places = ix.ravel(source.sample(variables, 3)), np.arange(math.prod(sizes))
    solved = {variable: evaluate(x, {target: places}) for variable, x in ix.solve(address, variables, target).items()}
    assert (evaluate(address, solved) == places).all()
    for other in (ix.mul(address, 2), ix.add(address, 1), ix.ravel(variables[1:]), ix.add(*variables)):
        assert ix.solve(other, variables, target) is None
