"""A sample of kernels, small enough for a simulator or a sanitizer: `python -m tests.parity.simulated DEVICE`."""

import sys
from functools import partial
from unittest import mock

import autodiff as ad
from autodiff import nn
from autodiff.testing import check_program, properties, random_program
from autodiff.testing.table import ROWS
from backends import building
from backends.codegen.grid import tiling
from dispatch import registry
from dispatch.ir.lowering import indexing
from tests.parity.plugins import ModestBackend

OPERATIONS = "add sum argmax cumsum sort softmax cat gather scatter_add mv rand F.pad F.layer_norm F.cross_entropy"


def main(device):
    print(registry.discover(device.type)[device.index].name)
    for name in OPERATIONS.split():
        drawn = [x for x in properties.examples_of(ROWS[name], 18) if x.dtype is not ad.float64]
        small = [x for x in drawn if sum(tensor.numel() for tensor in x.tensors) < 800][:2]
        for example in small:
            properties.check_values(example, device)
        properties.check_compiled(small, device)
    for seed in range(8):
        check_program(random_program(seed, 10, long=False), device, most_shrinks=0)
    product = [ad.testing.make_tensor(shape, requires_grad=True) for shape in ((17, 33), (33, 9))]
    ad.testing.assert_parity(lambda x, w: (x @ w).relu(), *product, devices=[device], compiled=True)
    table, rows, index = ad.randn(9, 2), ad.randn(520, 2), ad.randint(5, (520,))
    with mock.patch.multiple(indexing, _SORT_COST=0, _SORT_COST_EACH=0):  # to sort even so few
        for scatter in (ad.index_add, ad.index_copy):
            ad.testing.assert_parity(scatter, table, 0, index, rows, devices=[device], compiled=True)
    if registry.backend_for(device).target().gpu:
        check_templates(device)
        check_halos(device)


def check_templates(device):
    """Attention, a recurrence, a transposed layout and a row chain. NVIDIA's cards add their tensor cores."""

    def attend(x):
        return nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)

    perceptron = nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 9), nn.Tanh(), nn.Linear(9, 3))
    cases = [
        (attend, (1, 19, 8)),
        (nn.GRU(3, 5), (2, 2, 3)),
        (nn.Conv1d(8, 8, 3, 1, 1), (2, 8, 7)),
        (perceptron, (6, 8)),
    ]
    cases = [(function, ad.randn(shape)) for function, shape in cases]
    if device.type == "cuda":
        cases += [(attend, ad.randn(1, 70, 24).bfloat16())]
        cases += [(lambda x: x @ x.T, ad.randint(-2, 3, (600, 264)).to(dtype)) for dtype in (ad.float32, ad.float16)]
    for function, x in cases:
        ad.testing.assert_parity(function, x.requires_grad_(), devices=[device], compiled=True)


def check_halos(device):
    """Their first and last tiles overhang the image."""
    convolve, channels = partial(nn.functional.conv2d, padding=1), 16 if device.type == "cuda" else 8
    for dtype in (ad.float32, ad.bfloat16) if device.type == "cuda" else (ad.float32,):
        x, weight = (ad.randint(-2, 3, shape).to(dtype) for shape in ((2, channels, 5, 6), (8, channels, 3, 3)))
        with mock.patch.object(tiling, "_HALO_PENALTY", 0):
            compiled, moved = ad.compile(convolve), (x.to(device), weight.to(device))
            assert ad.equal(compiled(*moved).cpu(), convolve(x, weight))
            assert "halo_rows" in compiled.plan(*moved).kernels[-1].source


if __name__ == "__main__":
    ad.register_backend("modest", ModestBackend)
    with mock.patch.object(building, "available_cores", return_value=1):  # two builds at once crash Oclgrind
        main(ad.device(sys.argv[1]))
