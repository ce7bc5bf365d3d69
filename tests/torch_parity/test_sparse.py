"""Sparse tensors and sparse gradients give PyTorch's values, in every mode."""

import numpy as np
import pytest
import torch

import autodiff as ad
from tests.torch_parity.optim.test_optimizers import converted
from tests.torch_parity.optim.test_training import plain, wrap  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PyTorch's, on CSR and on unchecked indices

INDICES = [[2, 0, 2, 0, 3], [1, 2, 1, 0, 2]]  # out of order, with a repeat and an empty row


def drawn(L, *shape, **options):
    return L.tensor(np.random.default_rng(sum(shape)).normal(size=shape).astype("f4"), **options)


def coo(L, values=None):
    values = drawn(L, 5) if values is None else values
    return L.sparse_coo_tensor(INDICES, values, (4, 3), device=values.device)


def csr(L, values=None):
    values = drawn(L, 5) if values is None else values
    return L.sparse_csr_tensor([0, 2, 2, 3, 5], [0, 2, 1, 0, 1], values, (4, 3), device=values.device)


def shown(x):
    """The layout, the dtype and the elements."""
    kind = "coo" if x.is_sparse else "csr" if x.is_sparse_csr else "dense"
    return kind, str(x.dtype).split(".")[-1], x.detach().to_dense().cpu().numpy()


def assert_same(ours, theirs):
    for a, b in zip(map(shown, ours), map(shown, theirs), strict=True):
        assert a[:2] == b[:2] and a[2].shape == b[2].shape
        np.testing.assert_allclose(a[2], b[2], rtol=1e-5, atol=1e-6)


def parts(s):
    return [s, s.indices(), s.values()] if s.is_sparse else [s, s.crow_indices(), s.col_indices(), s.values()]


EXPRESSIONS = {
    "coalesce": lambda L: parts(coo(L).coalesce()),
    "to csr": lambda L: parts(coo(L).to_sparse_csr()),
    "to coo": lambda L: parts(csr(L).to_sparse_coo()),
    "from dense": lambda L: [
        *parts(drawn(L, 3, 4, 2).relu().to_sparse()),
        *parts(drawn(L, 5, 4).relu().to_sparse_csr()),
    ],
    "rows from dense": lambda L: parts((drawn(L, 3, 2) * L.tensor([[1], [0], [2]])).to_sparse(1)),
    "inferred size": lambda L: [L.sparse_coo_tensor(INDICES, drawn(L, 5, 2)), L.sparse_csr_tensor([0, 1], [4], [7])],
    "empty": lambda L: [s := L.sparse_coo_tensor(size=(2, 3)), s @ drawn(L, 3, 2), *parts(s.to_sparse_csr())],
    "legacy": lambda L: [L.sparse.FloatTensor(L.tensor(INDICES), drawn(L, 5), L.Size([4, 3]))],
    "transposes": lambda L: [coo(L).t(), coo(L).T, coo(L).transpose(-1, 0), coo(L).t() @ drawn(L, 4, 2)],
    "scaling": lambda L: [-coo(L), coo(L) * 2, 2 * csr(L), coo(L) / 4, coo(L) * drawn(L, 4, 1), drawn(L, 3) * coo(L)],
    "adding": lambda L: [coo(L) + coo(L), coo(L) - coo(L) * 3, csr(L) + csr(L), drawn(L, 4, 3) - coo(L)],
    "sums": lambda L: [L.sparse.sum(coo(L)), L.sparse.sum(coo(L), 1), L.sparse.sum(coo(L), [0, 1]), coo(L).sum()],
    "hybrid sums": lambda L: [
        L.sparse.sum(L.sparse_coo_tensor(INDICES, drawn(L, 5, 2)), d) for d in (2, [0, 2], [0, 1])
    ],
    "casts": lambda L: [coo(L).double(), csr(L).to(L.float64), coo(L).clone().float()],
    "vectors": lambda L: [coo(L) @ drawn(L, 3), L.mv(csr(L), drawn(L, 3))],
    "dense first": lambda L: [drawn(L, 2, 4) @ coo(L), L.mm(drawn(L, 2, 4), csr(L))],
    "both sparse": lambda L: [*parts(L.sparse.mm(coo(L), coo(L).t())), coo(L).t() @ coo(L)],
    "addmm": lambda L: [f(drawn(L, 4, 2), coo(L), drawn(L, 3, 2), beta=2, alpha=3) for f in (L.addmm, L.sparse.addmm)],
    "integers": lambda L: [L.eye(4, 3) + (s := coo(L, L.arange(5))), L.spmm(s, L.arange(6).reshape(3, 2))],
    "masks": lambda L: [
        *(drawn(L, 4, 3).sparse_mask(s) for s in (coo(L), csr(L))),
        drawn(L, 4, 3).sparse_mask(coo(L))._values(),
        *parts(L.arange(8).view(4, 2).sparse_mask(L.sparse_coo_tensor([[3, 1, 3]], drawn(L, 3, 2)).coalesce())),
    ],
    "into a dense one": lambda L: [
        drawn(L, 4, 3).add_(coo(L), alpha=-2),
        drawn(L, 4, 3).sub_(coo(L)),
        L.add(drawn(L, 4, 3), csr(L)),
    ],
    "new": lambda L: [coo(L).new(L.tensor([[0, 2]]), drawn(L, 2, 3), *size) for size in ([], [[5, 3]])],
    "dividing in place": lambda L: [(s := coo(L)).data.div_(4), s],
    "dense spmm": lambda L: [L.spmm(drawn(L, 2, 3), drawn(L, 3, 2))],
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_an_expression(name):
    assert_same(EXPRESSIONS[name](ad), EXPRESSIONS[name](torch))


@pytest.mark.parametrize("make", [coo, csr])
def test_a_product_and_its_gradients(make, wrap, device):  # noqa: F811
    def run(L, wrap, device):
        values, dense = (drawn(L, *shape, device=device, requires_grad=True) for shape in ((5,), (3, 2)))

        @wrap
        def step(scale):
            product = L.sparse.mm(make(L, values), dense * scale)
            return product.detach(), *L.autograd.grad(product.sin().sum(), [values, dense])

        return [x for n in range(4) for x in step(L.tensor(n + 1.0, device=device))]

    assert_same(run(ad, wrap, device), run(torch, plain, "cpu"))


@pytest.mark.parametrize("make", [coo, csr])
def test_the_gradient_of_a_sparse_leaf(make):
    def run(L):
        L.sparse.mm(s := make(L).requires_grad_(), drawn(L, 3, 2)).sin().sum().backward()
        return [s.grad]

    assert_same(run(ad), run(torch))


def table_and_optimizer(L, name, options, device="cpu", **layer):
    table = L.nn.Embedding.from_pretrained(drawn(L, 6, 3, device=device), freeze=False, sparse=True, **layer)
    return table, getattr(L.optim, name)(table.parameters(), lr=0.1, **options)


def train(L, table, optimizer, steps, wrap=plain):  # noqa: F811
    """Rows repeat, come from two passes, and are sometimes named with a gradient of zero."""

    @wrap
    def step(ids):
        optimizer.zero_grad()
        (table(ids).sin().sum() + table(ids[0]).square().sum()).backward()
        (table(ids[1] // 2) * 0).sum().backward()
        optimizer.step()

    for n in steps:
        step(L.tensor(np.random.default_rng(n).integers(0, 6, (2, 2)), device=table.weight.device))
    return [table.weight, *parts(table.weight.grad.coalesce())]


@pytest.mark.parametrize(
    ("name", "options", "layer"),
    [
        ("SparseAdam", {}, {}),
        ("SparseAdam", {"betas": (0.5, 0.6), "eps": 0.1, "maximize": True}, {"padding_idx": -2, "max_norm": 1.0}),
        ("SGD", {"momentum": 0.5}, {}),
        ("Adagrad", {}, {}),
    ],
)
def test_training_a_sparse_embedding(name, options, layer, wrap, device):  # noqa: F811
    found = train(ad, *table_and_optimizer(ad, name, options, device, **layer), range(6), wrap)
    assert_same(found, train(torch, *table_and_optimizer(torch, name, options, **layer), range(6)))


@pytest.mark.parametrize(("source", "target"), [(ad, torch), (torch, ad)], ids=["to-torch", "from-torch"])
def test_sparse_adam_resumes_in_the_other_library(source, target):
    (table, optimizer), (twin, resumed) = (table_and_optimizer(L, "SparseAdam", {}) for L in (source, target))
    train(source, table, optimizer, range(3))
    assert type(optimizer.state_dict()["state"][0]["step"]) is int
    twin.load_state_dict(converted(table.state_dict(), target))
    resumed.load_state_dict(converted(optimizer.state_dict(), target))
    assert_same(train(target, twin, resumed, range(3, 6)), train(source, table, optimizer, range(3, 6)))


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_training_sparse_bags(mode, wrap):  # noqa: F811
    def run(L, wrap):
        bags = L.nn.EmbeddingBag.from_pretrained(drawn(L, 6, 3), freeze=False, mode=mode, sparse=True, padding_idx=0)
        optimizer, offsets = L.optim.SparseAdam(bags.parameters(), lr=0.1), L.tensor([0, 1, 1])
        step = wrap(lambda ids: (optimizer.zero_grad(), bags(ids, offsets).sin().sum().backward(), optimizer.step()))
        for ids in ([1, 2, 2, 0], [3, 0, 1, 5], [4, 4, 4, 2]):
            step(L.tensor(ids))
        return [bags.weight, *parts(bags.weight.grad.coalesce())]

    assert_same(run(ad, wrap), run(torch, plain))
