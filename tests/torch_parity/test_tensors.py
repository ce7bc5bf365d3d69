"""Every sample gives PyTorch's types, dtypes, shapes, values and gradients, or is refused by both."""

import numpy as np
import pytest
import torch

import autodiff as ad
from tests.autodiff.functions import samples

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
TOLERANCES = {"float64": 1e-11, "float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}


def dtype_name(tensor):
    return str(tensor.dtype).split(".")[1]


def assert_same(got, want, atol=None):
    if not isinstance(want, torch.Tensor):
        assert not isinstance(got, ad.Tensor)
        assert got == want
        return
    assert (dtype_name(got), tuple(got.shape)) == (dtype_name(want), tuple(want.shape))
    assert got.requires_grad == want.requires_grad
    if want.is_floating_point():
        rtol = TOLERANCES[dtype_name(want)]
        mine, theirs = got.detach().double().numpy(), want.detach().double().numpy()
        np.testing.assert_allclose(mine, theirs, rtol=rtol, atol=rtol if atol is None else atol)
    else:
        assert got.tolist() == want.tolist()


def run(T, expression, dtype):
    """The results, and the gradients of a weighted sum of them."""
    tensors = samples.inputs(T, expression, getattr(T, dtype), requires_grad=True)
    results = samples.leaves(samples.evaluate(T, expression, tensors))
    tracked = [result for result in results if getattr(result, "requires_grad", False)]
    weights = [T.tensor(np.cos(np.arange(r.numel())).reshape(tuple(r.shape)), dtype=r.dtype) for r in tracked]
    wanted = [x for x in tensors.values() if x.requires_grad]
    if not tracked or "floor_divide" in expression or "//" in expression.replace("j //", "").replace("i //", ""):
        return results  # PyTorch has no gradient for floor division
    gradients = T.autograd.grad(tracked, wanted, weights, allow_unused=True)
    return results + [T.zeros_like(x) if g is None else g for x, g in zip(wanted, gradients)]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("expression", samples.SMOOTH + samples.ROUGH)
def test_sample(expression, dtype):
    for got, want in zip(run(ad, expression, dtype), run(torch, expression, dtype), strict=True):
        # PyTorch's derivative of digamma has about eight digits; ours is checked against exact values elsewhere.
        assert_same(got, want, atol=1e-6 if "digamma" in expression and dtype == "float64" else None)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("expression", samples.SMOOTH)
def test_narrow_floats_keep_their_dtype(expression, dtype):
    """PyTorch lacks many narrow kernels on the CPU, so its float32 on the same numbers is the reference."""
    narrow = samples.inputs(ad, expression, getattr(ad, dtype))
    wide = {name: torch.tensor(x.float().numpy() if x.is_floating_point() else x.numpy()) for name, x in narrow.items()}
    results = (samples.leaves(samples.evaluate(T, expression, given)) for T, given in ((ad, narrow), (torch, wide)))
    for got, want in zip(*results, strict=True):
        assert dtype_name(got) == dtype_name(want).replace("float32", dtype)
        scale = 4 * TOLERANCES[dtype] * max([1, *want.double().abs().flatten().tolist()])
        np.testing.assert_allclose(got.double().numpy(), want.double().numpy(), atol=scale)


@pytest.mark.parametrize("expression", samples.REFUSED)
def test_refused_by_pytorch_too(expression):
    tensors = samples.inputs(torch, expression, torch.float32, requires_grad=True)
    with pytest.raises((RuntimeError, TypeError, ValueError, IndexError, OverflowError)):
        samples.evaluate(torch, expression, tensors)


SIZES = np.concatenate([np.geomspace(1e-30, 1e30, 241), np.linspace(0.01, 12, 1200)])
WIDE = np.concatenate([SIZES, -SIZES])
UNIT = np.concatenate([np.geomspace(1e-30, 1, 200), np.linspace(0, 1, 500), 1 - np.geomspace(1e-15, 1, 200)])
RANGES = {
    **dict.fromkeys(["asinh", "log2", "log10", "exp2", "rsqrt"], WIDE),
    "special.log_ndtr": WIDE[WIDE < 9],  # further out, rounding the square of the input costs digits
    "erfc": WIDE[np.abs(WIDE) < 9],
    "special.erfcx": WIDE[WIDE > -5],
    "acosh": 1 + SIZES,
    "lgamma": SIZES,
    **dict.fromkeys(["special.i0e", "special.i1e"], np.concatenate([WIDE, 5 * SIZES])),
    **dict.fromkeys(["i0", "special.i1"], 7 * WIDE[np.abs(WIDE) < 13]),
    **dict.fromkeys(["atanh", "erfinv"], np.concatenate([UNIT, -UNIT])),
    "special.ndtri": UNIT,
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", RANGES)
def test_relative_accuracy_over_the_whole_range(name, dtype):
    points = RANGES[name].astype(dtype)
    got = samples.evaluate(ad, f"T.{name}(x)", {"x": ad.tensor(points)})
    want = samples.evaluate(torch, f"T.{name}(x)", {"x": torch.tensor(points).double()}).to(getattr(torch, dtype))
    assert_same(got, want, atol=1e-37)


@pytest.mark.parametrize(
    "data",
    [1.5, 3, [], [[], []], [1.0, 20.0], [[0.5, -12.25], [3, np.nan]], [1e-6, 1.0], [True, False], [[1, -20], [300, 4]],
     [np.inf, 1.0], [0.0], np.arange(2000).reshape(40, 50).tolist(), np.ones((2, 2, 2)).tolist()],
    ids=lambda data: str(data)[:30],
)  # fmt: skip
def test_repr(data):
    """The text is the same but for padding, which PyTorch does not always align."""
    assert repr(ad.tensor(data)).replace(" ", "") == repr(torch.tensor(data)).replace(" ", "")


def random_key(rng, shape):
    key = []
    for n in shape[: rng.integers(1, len(shape) + 1)]:
        choices = [
            int(rng.integers(-n, n)),
            slice(int(rng.integers(-n - 1, n)), None, int(rng.integers(1, 3))),
            slice(None),
            rng.integers(-n, n, 2),
            rng.integers(-n, n, (3, 1)),
            np.array(rng.integers(-n, n)),
            rng.permutation(n) < 2,
        ]
        key += [None] * (rng.random() < 0.15) + [choices[rng.integers(len(choices))]]
    return key + [...] * (rng.random() < 0.3)


@pytest.mark.parametrize("seed", range(300))
def test_random_subscripts(seed):
    key = random_key(np.random.default_rng(seed), (3, 4, 2, 5))

    def read_and_write(T):
        x = T.arange(120.0).reshape(3, 4, 2, 5).requires_grad_()
        index = tuple(T.tensor(item) if isinstance(item, np.ndarray) else item for item in key)
        picked, written = x[index], x.detach().clone()
        written[index] = -picked.detach()
        return picked, written, *T.autograd.grad(picked.square().sum(), x)

    for got, want in zip(read_and_write(ad), read_and_write(torch), strict=True):
        assert_same(got, want)
