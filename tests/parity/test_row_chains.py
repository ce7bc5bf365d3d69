"""Kernels that one block runs in turn for its own rows."""

import itertools

import pytest

import autodiff as ad
import autodiff.nn.functional as F

pytestmark = pytest.mark.filterwarnings("error:.*will run unfused")


def check(function, operands, device):
    """Gives the plan's chains."""
    compiled, moved = ad.compile(function), [x.to(device) for x in operands]
    for found, expected in zip(compiled(*moved), function(*operands), strict=True):
        ad.testing.assert_close(found.cpu(), expected, rtol=1e-4, atol=1e-5)
    chains = [[part for part in launch.parts if part.row_groups] for launch in compiled.plan(*moved).kernels]
    return list(filter(None, chains))


def weights(*sizes):
    return [ad.randn(a, b) / a**0.5 for a, b in itertools.pairwise(sizes)]


@pytest.mark.parametrize("batch", [5, 24, 27])
def test_a_perceptron_its_loss_and_its_input_gradients_are_one_chain(gpu, batch):
    def step(x, target, *layers):
        hidden = x = x.detach().requires_grad_()
        for weight in layers:
            hidden = hidden.tanh() @ weight if hidden is not x else x @ weight
        loss = -(F.log_softmax(hidden, 1) * target).sum()
        return loss.detach(), *ad.autograd.grad(loss, x)

    (chain,) = check(step, [ad.randn(batch, 19), ad.rand(batch, 11), *weights(19, 33, 20, 11)], gpu)
    assert [stage.form.value for stage in chain] == ["matmul"] * 3 + ["reduce"] + ["matmul"] * 3


MIXING = {
    "reversed rows": lambda x: x.flip(0),
    "shifted rows": lambda x: x.roll(1, 0),
    "transposed": lambda x: x.T,
    "one row for all": lambda x: x + x[3],
    "a sum over the batch": lambda x: x - x.mean(0),
    "chosen rows": lambda x: x[(ad.arange(16, device=x.device) * 5) % 16],
}


@pytest.mark.parametrize("mixing", MIXING)
def test_no_stage_reads_another_blocks_rows(gpu, mixing):
    def function(x, *layers):
        for n, weight in enumerate(layers):
            x = ((MIXING[mixing](x) if n == 3 else x) @ weight).tanh()
        return [x]

    assert check(function, [ad.randn(16, 16), *weights(*[16] * 7)], gpu)
