"""What must hold of every sample, with no other library to compare against."""

import numpy as np
import pytest

import autodiff as ad
from tests.autodiff.functions import samples


def results(expression, tensors):
    return samples.leaves(samples.evaluate(ad, expression, tensors))


def arrays(tensors):
    return [x.numpy(force=True) for x in tensors]


def total(outputs):
    """One number that depends on every element of the floating outputs, and not linearly."""
    return sum(
        (x * ad.arange(x.numel()).to(x).cos().view_as(x) + 0.3).sin().sum() for x in outputs if x.is_floating_point()
    )


@pytest.mark.parametrize("expression", samples.SMOOTH)
def test_first_and_second_derivatives_match_differences(expression):
    rng, step = np.random.default_rng(1), 1e-6
    start = samples.inputs(ad, expression, ad.float64)
    direction = {name: ad.tensor(rng.normal(size=x.shape)) for name, x in start.items() if x.is_floating_point()}

    def derivatives(distance):
        """The value and two derivatives along `direction`."""
        t = ad.tensor(distance, dtype=ad.float64, requires_grad=True)
        moved = start | {name: start[name] + t * way for name, way in direction.items()}
        found = [total(results(expression, moved)) + t**3]
        for _ in range(2):
            found += ad.autograd.grad(found[-1], t, create_graph=True)
        return np.array([x.item() for x in found])

    differences = (derivatives(step) - derivatives(-step)) / (2 * step)
    np.testing.assert_allclose(derivatives(0.0)[1:], differences[:2], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("expression", samples.SMOOTH + samples.ROUGH)
def test_answer_ignores_memory_order_and_leaves_operands_alone(expression):
    plain = samples.inputs(ad, expression, ad.float64)
    strided = {name: ad.stack([x, x], -1)[..., 1] if name != "z" else x for name, x in plain.items()}
    for got, want in zip(results(expression, strided), results(expression, plain), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-12) if ad.is_tensor(want) else np.testing.assert_equal(got, want)
    for name in plain:
        np.testing.assert_array_equal(plain[name], samples.ARRAYS[name])


@pytest.mark.parametrize("expression", samples.REFUSED)
def test_refusal_is_one_of_our_errors_or_pythons_own(expression):
    with pytest.raises((ad.AutodiffError, TypeError)) as caught:
        results(expression, samples.inputs(ad, expression, ad.float32, requires_grad=True))
    assert isinstance(caught.value, ad.AutodiffError) or "unsupported operand" in str(caught.value)


ON_DEVICES = [
    "z[[0, 1, 0], :, i]",
    "c = x.clone(); c[m] = s; c",
    "c = x.clone(); c[i, i] = s; c",
    "x[m]",
    "z.sort(descending=True)",
    "z.max(1)",
    "z.std((0, 1))",
    "T.einsum('bij,bkj->bki', z, z)",
    "z.tril()",
]


@pytest.mark.parametrize("expression", ON_DEVICES)
def test_device_agrees_with_cpu(expression, device):
    found = []
    for place in (device, ad.device("cpu")):
        tensors = samples.inputs(ad, expression, ad.float32, place, requires_grad=True)
        outputs = results(expression, tensors)
        gradients = ad.autograd.grad(outputs[0], [x for x in tensors.values() if x.requires_grad], outputs[0].detach())
        assert {x.device for x in outputs} == {place}
        found.append(arrays([*outputs, *gradients]))
    for got, want in zip(*found, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)
