"""Convolutions on a GPU, whose temporaries the planner transposes, beside the CPU."""

import copy
import random

import pytest

import autodiff as ad
from autodiff import nn
from backends.codegen.grid.matmul import problem_of
from dispatch.ir.kernel import Form
from dispatch.registry import backend_for
from tests.profiles import thorough

pytestmark = pytest.mark.filterwarnings("error:.*will run unfused")


class Residual(nn.Module):
    def __init__(self, channels, stride):
        super().__init__()
        self.first, self.second = nn.Conv2d(channels, 24, 3, stride, 1), nn.Conv2d(24, 24, 3, 1, 1)
        self.norm, self.shortcut = nn.BatchNorm2d(24), nn.Conv2d(channels, 24, 1, stride)

    def forward(self, x):
        return (self.second(self.norm(self.first(x)).tanh()) + self.shortcut(x)).tanh()


def step_of(model):
    def step(x):
        result = model(x := x.detach().requires_grad_())
        return result.detach(), *ad.autograd.grad(result.sin().sum(), [x, *model.parameters()])

    return step


def check(model, x, device):
    expected = step_of(copy.deepcopy(model).double())(x.double())
    found = ad.compile(step_of(model.to(device)))(x.to(device))
    scale = max(y.abs().max().item() for y in expected)
    for x, y in zip(found, expected, strict=True):
        ad.testing.assert_close(x.cpu().double(), y, rtol=0, atol=1e-5 * scale, msg=lambda text: f"{text}\n{model}")


def test_a_residual_network(gpu):
    head = nn.MaxPool2d(2), nn.Flatten(), nn.Linear(24 * 6, 5)
    check(nn.Sequential(nn.Conv2d(3, 8, 3, 1, 1), Residual(8, 2), *head), ad.randn(3, 3, 9, 12), gpu)


def random_convolution(draw, rank, inputs):
    groups = draw.choice([n for n in (1, 1, 1, 2, inputs) if inputs % n == 0])
    outputs = groups * draw.choice([1] if groups == inputs else [8, 9, 12])
    kernel, stride, dilation = (
        [draw.choice(sizes) for _ in range(rank)] for sizes in ([1, 2, 3], [1, 1, 2], [1, 1, 2])
    )
    padding = [draw.randint(0, size // 2) for size in kernel]
    kind = getattr(nn, f"Conv{draw.choice(['', '', 'Transpose'])}{rank}d")
    return kind(inputs, outputs, kernel, stride, padding, dilation=dilation, groups=groups), outputs


def check_random_network(seed, device):
    draw = random.Random(seed)
    rank, channels = draw.choice([1, 2, 2, 2, 3]), draw.choice([8, 16, 18])
    first, middle = random_convolution(draw, rank, channels)
    between = draw.choice([nn.GroupNorm(1, middle), getattr(nn, f"BatchNorm{rank}d")(middle), nn.PReLU(middle)])
    model = nn.Sequential(first, between, nn.Tanh(), random_convolution(draw, rank, middle)[0])
    check(model, ad.randn(draw.randint(1, 2), channels, *(draw.randint(13, 15) for _ in range(rank))), device)


@pytest.mark.parametrize("share", range(4))
def test_random_networks(gpu, share):
    for seed in range(share, 12 if thorough(gpu) else 4, 4):
        check_random_network(seed, gpu)


def test_every_convolution_of_a_step_loads_vectors(emulated):
    step = ad.compile(step_of(nn.Sequential(Residual(16, 1), Residual(24, 1)).to(emulated)))
    plan, machine = step.plan(ad.randn(4, 16, 8, 8).to(emulated)), backend_for(emulated).machine
    matmuls = [part for launch in plan.kernels for part in launch.parts if part.form is Form.MATMUL]
    assert len(matmuls) >= 18 and {problem_of(matmul, machine).widths for matmul in matmuls} == {(4, 4)}
