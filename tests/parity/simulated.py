"""A sample of kernels, small enough for a simulator or a sanitizer: `python -m tests.parity.simulated DEVICE`."""

import sys
from unittest import mock

import autodiff as ad
from autodiff.testing import check_program, properties, random_program
from autodiff.testing.table import ROWS
from backends import building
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


if __name__ == "__main__":
    ad.register_backend("modest", ModestBackend)
    with mock.patch.object(building, "available_cores", return_value=1):  # two builds at once crash Oclgrind
        main(ad.device(sys.argv[1]))
