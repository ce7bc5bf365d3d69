"""After a write through `.data`, backward sees the new values just where PyTorch's does."""

import numpy as np
import pytest
import torch

import autodiff as ad
from tests.autodiff.functions.conftest import in_mode  # noqa: F401
from tests.torch_parity.test_tensors import assert_same

LAYERS = {
    "nn.Linear(4, 3)": (2, 4),
    "nn.Linear(4, 2)": (2, 3, 4),
    "nn.Bilinear(4, 4, 2)": (2, 4),
    "nn.Conv2d(2, 3, 2)": (2, 2, 4, 4),
    "nn.Conv1d(4, 4, 2, groups=2)": (2, 4, 5),
    "nn.ConvTranspose2d(2, 3, 2, stride=2)": (2, 2, 3, 3),
    "nn.BatchNorm1d(4)": (3, 4),
    "nn.LayerNorm(4)": (3, 4),
    "nn.GroupNorm(2, 4)": (2, 4, 3),
    "nn.RMSNorm(4)": (3, 4),
    "nn.PReLU(4)": (3, 4),
    "nn.GRU(4, 3)": (2, 2, 4),
    "nn.LSTMCell(4, 3)": (2, 4),
    "nn.RNN(4, 3)": (2, 2, 4),
    "nn.MultiheadAttention(4, 2)": (3, 2, 4),
}


def wave(T, shape, phase):
    return T.tensor(np.sin(np.arange(np.prod(shape)) * 1.3 + phase).reshape(shape).astype(np.float32))


def gradients(T, text, wrap):
    layer, x = eval(text, {"nn": T.nn}), T.nn.Parameter(wave(T, LAYERS[text], 0.3))
    parameters, copies = list(layer.parameters()), {"Bil": 2, "Mul": 3}.get(text[3:6], 1)
    starts = [wave(T, p.shape, n) for n, p in enumerate(parameters)]

    @wrap
    def step():
        for p, start in zip(parameters, starts):
            p.data[...] = start
        y = layer(*[x] * copies)
        loss = (y[0] if isinstance(y, tuple) else y).sin().sum()
        for p in parameters:
            p.data.clamp_(-0.5, 0.5).add_(0.25)
        return [gradient.clone() for gradient in T.autograd.grad(loss, [x, *parameters])]

    return [step() for _ in range(3)][-1]


@pytest.mark.parametrize("text", LAYERS)
def test_weights_changed_between_forward_and_backward(text, in_mode):  # noqa: F811
    for got, want in zip(gradients(ad, text, in_mode), gradients(torch, text, lambda f: f), strict=True):
        assert_same(got, want, atol=1e-4)
