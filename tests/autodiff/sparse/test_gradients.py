"""A sparse embedding trains as a dense one does, with all that touches a `.grad`."""

import math

import pytest

import autodiff as ad
from autodiff.utils.checkpoint import checkpoint
from dispatch import settings
from tests.autodiff.compiler.twins import as_eager, assert_lazy

IDS = [[1, 3], [1, 0]]


def table_of(sparse):
    return ad.nn.Embedding.from_pretrained(ad.arange(10.0).reshape(5, 2) / 7, freeze=False, sparse=sparse)


def loss_of(table):
    return table(ad.tensor(IDS)).mul_(2).sin().sum()


def backward(table):
    loss_of(table).backward()


def tied(table):
    table.weight.square().sum().backward()


def penalty(table):
    (grad,) = ad.autograd.grad(loss_of(table), table.weight, create_graph=True)
    grad.square().sum().backward()


def scaled(table):
    scaler, optimizer = ad.GradScaler(), ad.optim.SGD(table.parameters(), lr=0.1)
    for factor in (math.inf, 1):
        optimizer.zero_grad()
        scaler.scale(loss_of(table) * factor).backward()
        scaler.step(optimizer), scaler.update()


def search(table):
    ad.optim.LBFGS(table.parameters(), max_iter=2).step(lambda: (table.zero_grad(), backward(table), loss_of(table))[2])


USES = {  # each with whether the gradient is then sparse
    "twice": (True, backward, backward),
    "then dense": (False, backward, tied),
    "after dense": (False, tied, backward),
    "with dense": (False, lambda table: (loss_of(table) + table.weight[1:3].sum()).backward()),
    "zeroed": (True, backward, lambda table: table.zero_grad(set_to_none=False), backward),
    "clipped": (True, backward, lambda table: ad.nn.utils.clip_grad_norm_(table.parameters(), 0.5)),
    "clamped": (True, backward, lambda table: ad.nn.utils.clip_grad_value_(table.parameters(), 1.5)),
    "converted": (True, backward, lambda table: table.double(), backward),
    "hooked": (True, lambda table: table.weight.register_hook(lambda grad: grad * 3), backward),
    "checkpointed": (True, lambda table: checkpoint(loss_of, table, use_reentrant=False).backward()),
    "Adam": (True, backward, lambda table: ad.optim.Adam(table.parameters(), weight_decay=0.1).step()),
    "LBFGS": (True, search),
    "scaled": (True, scaled),
    "penalty": (True, penalty),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("lazy", [False, True], ids=["eager", "lazy"])
def test_it_is_the_dense_gradient(use, lazy, monkeypatch):
    monkeypatch.setattr(settings, "compiles_always", True)
    (is_sparse, *actions), sparse, dense = USES[use], table_of(True), table_of(False)
    with ad.lazy(lazy):
        for action in actions:
            action(sparse), action(dense)
    assert sparse.weight.grad.is_sparse == is_sparse
    ad.testing.assert_close([sparse.weight, sparse.weight.grad.to_dense()], [dense.weight, dense.weight.grad])


def test_it_owns_its_indices():
    table, ids = table_of(True), ad.tensor([4, 2])
    table(ids).sum().backward()
    ids.zero_()
    assert table.weight.grad.to_dense()[:, 0].tolist() == [0, 0, 1, 0, 1]


def test_a_table_that_is_not_a_leaf_gets_a_dense_gradient():
    weight = ad.ones(3, 1, requires_grad=True)
    ad.nn.functional.embedding(ad.tensor([2]), weight * 2, sparse=True).sum().backward()
    assert weight.grad.tolist() == [[0], [0], [2]]


@pytest.mark.parametrize("inside", ["all", "update"])
@as_eager
def test_a_compiled_step_is_lazy(compile, inside):
    table = table_of(True)
    optimizer = ad.optim.SparseAdam(table.parameters(), lr=0.1)

    def differentiate():
        optimizer.zero_grad()
        backward(table)

    step = compile(lambda: (inside == "all" and differentiate(), optimizer.step()))
    for _ in range(6):
        if inside == "update":
            differentiate()
        yield step(), table.weight
    assert_lazy(step, "sparse .grad")


def test_sparse_adam_refuses_a_dense_gradient_and_changes_nothing():
    tables = [table_of(True), table_of(False)]
    optimizer = ad.optim.SparseAdam([{"params": table.parameters()} for table in tables])
    for table in tables:
        backward(table)
    with pytest.raises(ad.ArgumentError, match="sparse=True"):
        optimizer.step()
    assert not optimizer.state and tables[0].weight.equal(tables[1].weight)


def test_a_scaler_skips_a_step_of_sparse_adam():
    table, scaler = table_of(True), ad.GradScaler()
    optimizer = ad.optim.SparseAdam(table.parameters())
    scaler.scale(loss_of(table) * math.inf).backward()
    scaler.step(optimizer)
    assert table.weight.equal(table_of(True).weight) and optimizer.state_dict()["state"][0]["step"] == 0


def test_an_optimizer_written_for_sparse_gradients(device):
    """Adagrad, in the words of programs that have their own."""
    ours, built_in = table_of(sparse=True).to(device), table_of(sparse=False).to(device)
    optimizer, total = ad.optim.Adagrad(built_in.parameters(), lr=0.1), ad.zeros(5, 2, device=device)
    for _ in range(3):
        for table in (ours, built_in):
            table.zero_grad()
            table(ad.tensor(IDS, device=device)).sin().sum().backward()
        optimizer.step()
        grad = ours.weight.grad.data.coalesce()
        total.add_(grad.new(grad._indices(), grad._values().pow(2), grad.size()))
        root = total.sparse_mask(grad)._values().sqrt_().add_(1e-10)
        ours.weight.data.add_(grad.new(grad._indices(), grad._values() / root, grad.size()), alpha=-0.1)
    ad.testing.assert_close(ours.weight, built_in.weight)
