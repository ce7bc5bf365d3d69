"""Sparse tensors in compiled steps, at scale and misused. Their values are compared in `tests/torch_parity`."""

import copy
import inspect
import pickle

import numpy as np
import pytest

import autodiff as ad
from autodiff.base import trees
from tests.autodiff.compiler.twins import as_eager, assert_lazy, assert_replayed


def matrix(shift=0, device="cpu"):
    indices = (ad.tensor([[2, 0, 2, 1], [1, 2, 1, 0]]) + shift) % 3
    return ad.sparse_coo_tensor(indices, [1.0, -2.0, 3.0, 0.5 + shift], (3, 3), device=device)


@pytest.mark.parametrize("way", ["argument", "closure"])
@pytest.mark.parametrize("layout", [ad.sparse_coo, ad.sparse_csr], ids=str)
@as_eager
def test_a_replayed_step_follows_its_matrix(compile, way, layout):
    weight, held = ad.nn.Parameter(ad.eye(3, 2)), [None]
    optimizer = ad.optim.SGD([weight], lr=0.01)

    @compile
    def step(given):
        optimizer.zero_grad()
        (loss := ad.spmm(held[0] if given is None else given, weight).sin().sum()).backward()
        optimizer.step()
        return loss.detach()

    for shift in range(3):
        s = matrix(shift).to_sparse(layout=layout)
        given, held[0] = (s, None) if way == "argument" else (None, s)
        for _ in range(4):
            yield step(given), weight
            s.mul_(0.9)
        assert_replayed(step)


def test_one_capture_serves_matrices_with_as_many_entries_and_may_return_one():
    double = ad.compile(lambda s: s.t().clone() * 2)
    for shift in range(6):
        assert double(matrix(shift)).to_dense().tolist() == (matrix(shift).to_dense().T * 2).tolist()
    assert "5 replayed, 0 lazy" in double.explain()


@as_eager
def test_what_reads_the_indices_is_lazy(compile):
    merged = compile(lambda s: s.coalesce().values())
    for shift in range(4):
        yield merged(matrix(shift))
    assert_lazy(merged, "merging")


@pytest.mark.parametrize("wrap", [lambda f: f, ad.compile], ids=["eager", "compiled"])
def test_work_follows_the_entries(wrap):
    """Dense, this matrix would take four terabytes."""
    size = 1 << 20
    values, x = ad.tensor([2.0, 3.0], requires_grad=True), ad.ones(size, 1, requires_grad=True)
    indices = ad.tensor([[5, size - 1], [size - 1, 7]])

    def run():
        product = ad.sparse_coo_tensor(indices, values, (size, size)) @ x
        return product.detach(), *ad.autograd.grad(product.sum(), [values, x])

    product, of_values, of_x = wrap(run)()
    assert (product[5].item(), product.sum().item(), of_values.tolist(), of_x[7].item()) == (2, 5, [1, 1], 3)
    s = ad.sparse_coo_tensor(indices, values, (size, size))
    assert (s @ s).to_sparse_csr().values().tolist() == [6]


@pytest.mark.parametrize("shape", [(3,), (3, 0), (2, 3, 4), (2, 1, 3, 3)], ids=str)
def test_vectors_and_batches_on_both_sides(shape, device):
    s, x = matrix(device=device), ad.randn(shape, device=device)
    flipped = x.mT if x.ndim > 1 else x
    ad.testing.assert_close([s @ x, flipped @ s], [s.to_dense() @ x, flipped @ s.to_dense()])


def test_a_long_row_of_16_bit_floats_adds_up_in_float32():
    s = ad.ones(1, 3000, dtype=ad.float16).to_sparse()
    assert (s @ ad.ones(3000, dtype=ad.float16)).item() == 3000


def test_repeats_add_up_before_a_cast_to_integers():
    assert ad.sparse_coo_tensor([[0, 0]], [0.5, 0.5]).to(ad.int64).to_dense().tolist() == [1]


def test_an_update_in_place_reaches_the_dense_tensor():
    x = alias = ad.zeros(3, 3)
    x -= np.float32(2) * matrix()
    assert alias.tolist() == (matrix().to_dense() * -2).tolist()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), lambda x: x.clone()])
def test_a_copy_is_equal_and_apart(duplicate):
    s = matrix().to_sparse_csr()
    twin = duplicate(s)
    s.mul_(0)
    assert twin.layout is ad.sparse_csr and twin.to_dense().tolist() == matrix().to_dense().tolist()
    assert "nnz=3, layout=autodiff.sparse_csr" in repr(twin)


def outcome(function, arguments):
    ad.manual_seed(0)
    return [x.to_dense().tolist() if ad.is_tensor(x) else x for x in trees.leaves(function(*arguments))]


def test_a_dense_function_refuses_a_sparse_tensor_or_is_right():
    served = set()
    for module in (ad, ad.linalg, ad.special, ad.nn.functional):
        for name in module.__all__ if hasattr(module, "__all__") else dir(module):
            function = getattr(module, name)
            if not inspect.isfunction(function) or name.startswith(("set_", "register_", "manual_", "_")):
                continue
            for form in ("s", "sd", "ds"):
                try:
                    found = outcome(function, [matrix() if c == "s" else ad.eye(3) + 1 for c in form])
                except (ad.AutodiffError, AttributeError, TypeError, ValueError):
                    continue
                expected = outcome(function, [matrix().to_dense() if c == "s" else ad.eye(3) + 1 for c in form])
                assert found == expected, name
                served.add(name)
    assert served >= {"mm", "matmul", "linear"}


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: ad.sparse_coo_tensor([[3]], [1.0], (3,)), "out of range"),
        (lambda: ad.ones(3).sparse_mask(matrix()), "differ in shape"),
        (lambda: ad.ones(3).sparse_mask(ad.ones(3)), "must be sparse"),
        (lambda: matrix().new(3, 3), "a tensor of values"),
        (lambda: matrix().div_(ad.ones(3)), "only by a number"),
        (lambda: ad.sparse_coo_tensor([[-1]], [1.0], (3,)), "out of range"),
        (lambda: ad.sparse_coo_tensor([[0.5]], [1.0]), "must be integers"),
        (lambda: ad.sparse_coo_tensor([0, 1], [1.0, 2.0]), "a row for each dimension"),
        (lambda: ad.sparse_coo_tensor([[0], [1]], [1.0], (2,)), "do not fit"),
        (lambda: ad.sparse_coo_tensor([[0], [1]], [1.0], (2**40, 2**40)), "cannot have the shape"),
        (lambda: ad.sparse_coo_tensor([[1, 1]], [1.0, 2.0], is_coalesced=True), "repeat"),
        (lambda: ad.sparse_csr_tensor([0, 2, 1, 2], [0, 1], [1.0, 2.0]), "must rise"),
        (lambda: ad.sparse_csr_tensor([0, 1], [0, 1], [1.0, 2.0]), "must rise"),
        (lambda: ad.sparse_csr_tensor([0, 1], [0], [1.0], (2, 2)), "do not fit"),
        (lambda: ad.ones(2, 2, 2).to_sparse_csr(), "two dimensions"),
        (lambda: ad.ones(2).to_sparse(2), "sparse dimensions"),
        (lambda: matrix() @ ad.ones(2, 2), r"sparse float32\[3, 3\] cannot multiply"),
        (lambda: ad.ones(2, 2) @ matrix(), "cannot multiply"),
        (lambda: matrix() @ ad.ones(3, 2).double(), "one numeric dtype"),
        (lambda: ad.sparse.mm(matrix(), ad.ones(3, 2), "amax"), "reduce"),
        (lambda: matrix().values(), "coalesce"),
        (lambda: matrix().crow_indices(), "to_sparse_csr"),
        (lambda: matrix() + 1, "to_dense"),
        (lambda: matrix() == 0, "to_dense"),
        (lambda: matrix()[0], "to_dense"),
        (lambda: matrix().exp(), "to_dense"),
        (lambda: ad.exp(matrix()), "to_dense"),
        (lambda: ad.any(ad.tensor([True]).to_sparse()), "any: expected a tensor"),
        (lambda: ad.cat([matrix(), matrix()]), "only tensors"),
        (lambda: ad.ones(3, 3).mul_(matrix()), "to_dense"),
        (lambda: np.asarray(matrix()), "to_dense"),
    ],
)
def test_misuse_is_named(misuse, message):
    with pytest.raises(ad.AutodiffError, match=message):
        misuse()
