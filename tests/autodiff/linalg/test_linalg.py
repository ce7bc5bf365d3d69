"""Bad matrices, awkward gradients and plans. Ordinary values are in the parity table and in `tests/torch_parity`."""

import math
import sys

import numpy as np
import pytest

import autodiff as ad
from autodiff import linalg
from autodiff.testing import assert_close
from dispatch import settings
from tests.parity.plugins import HostBackend, registered

MODES = {"eager": lambda f: f, "lazy": ad.lazy, "compiled": ad.compile}


@pytest.fixture(params=MODES)
def mode(request, monkeypatch):
    monkeypatch.setattr(settings, "compiles_always", True)
    return MODES[request.param]


def batch_with(value, device="cpu"):
    """Identity matrices, of which one has another last element."""
    A = np.tile(np.eye(3, dtype=np.float32), (2, 3, 1, 1))
    A[1, 2, 2, 2] = value
    return ad.tensor(A, device=device)


def doubles(*shape):
    return ad.randn(*shape, dtype=ad.float64, requires_grad=True)


FAILURES = {
    "solve": (lambda A: linalg.solve(A, A.new_ones(5, 1, 1, 3, 2)), 0, "is singular"),
    "solve_triangular": (lambda A: linalg.solve_triangular(A, A, upper=False), 0, "is singular"),
    "inv": (linalg.inv, 0, "is singular"),
    "lu_factor": (lambda A: linalg.lu_factor(A).LU, 0, "is singular"),
    "cholesky": (linalg.cholesky, -1, "is not positive definite.*order 3"),
    "cholesky of NaN": (linalg.cholesky, math.nan, "is not positive definite.*not finite"),
    "eigh": (lambda A: linalg.eigh(A).eigenvalues, math.nan, "holds NaN"),
    "svd": (lambda A: linalg.svd(A).S, math.inf, "holds NaN or an infinity"),
}


@pytest.mark.parametrize("name", FAILURES)
@pytest.mark.parametrize("good_calls", [0, 3])
def test_an_error_names_the_batch_element(name, good_calls, mode, device):
    function, value, problem = FAILURES[name]
    run = mode(lambda A: function(A * 1).sum())
    expected = function(batch_with(2)).sum().item()
    for _ in range(good_calls):
        assert run(batch_with(2, device)).item() == pytest.approx(expected)
    with pytest.raises(linalg.LinAlgError, match=rf"{name.split()[0]}: batch element \(1, 2\) {problem}"):
        run(batch_with(value, device))
    assert run(batch_with(2, device)).item() == pytest.approx(expected)


def test_a_failed_step_changes_nothing_even_if_the_factor_is_unused(mode, device):
    weight = ad.nn.Parameter(ad.ones(3, device=device))
    optimizer = ad.optim.SGD([weight], lr=1)

    @mode
    def step(A):
        linalg.cholesky((A @ A @ A).tanh())
        optimizer.zero_grad()
        weight.sum().backward()
        optimizer.step()

    for _ in range(3):
        step(batch_with(1, device))
    with pytest.raises(linalg.LinAlgError):
        step(batch_with(-1, device))
    assert weight.tolist() == [-2] * 3


def test_an_error_in_a_backward_pass_names_the_batch_element(mode, device):
    @mode
    def slope(A):
        A = A.detach().requires_grad_()
        A.logdet().sum().backward()
        return A.grad

    assert [slope(batch_with(2, device))[1, 2, 2, 2].item() for _ in range(3)] == [0.5] * 3
    with pytest.raises(linalg.LinAlgError, match=r"log-determinant: batch element \(1, 2\) is singular"):
        slope(batch_with(0, device)).tolist()


def test_a_function_may_handle_the_error(mode, device):
    @mode
    def factor(A):
        try:
            return linalg.cholesky(A * 2)
        except linalg.LinAlgError:
            return linalg.cholesky(A * 2 + 6 * ad.eye(3, device=A.device))

    found = [factor(batch_with(value, device))[1, 2, 2, 2].item() for value in (0.5, 0.5, 0.5, -1, 0.5)]
    assert found == [1, 1, 1, 2, 1]


def test_a_step_of_many_factorisations_trains_alike_in_every_mode(mode, device):
    def train(wrap, device):
        ad.manual_seed(0)
        weight = ad.nn.Parameter(ad.randn(2, 4, 3).to(device))
        optimizer = ad.optim.SGD([weight], lr=0.01)

        def step():
            gram = weight.mT @ weight + ad.eye(3, device=device)
            parts = [gram.logdet(), gram.cholesky(), linalg.solve(gram, weight.mT), linalg.qr(weight).Q, gram.det()]
            parts += [linalg.eigh(gram).eigenvectors ** 4, linalg.svdvals(weight), linalg.lu(weight).U, gram.pinverse()]
            optimizer.zero_grad()
            sum(x.mean() for x in parts).log().backward()
            optimizer.step()

        step = wrap(step)
        for _ in range(4):
            step()
        return weight.detach().cpu()

    assert_close(train(mode, device), train(lambda f: f, "cpu"))


def test_a_compiled_step_is_replayed_and_shows_where_it_leaves_its_device(device):
    compiled, A = ad.compile(lambda A: (A * 4).cholesky().sum()), batch_with(1, device)
    assert [compiled(A).item() for _ in range(3)] == [36] * 3
    with ad.profile() as replayed:
        compiled(A)
    with ad.profile() as eager:
        linalg.cholesky(A)
    assert not replayed.lazy.unfused_operations and "call of cholesky(float32[2, 3, 3, 3])" in str(compiled.plan(A))
    for text in map(str, (compiled.plan(A), replayed, eager)):
        (line,) = (line for line in text.splitlines() if "cholesky" in line and "µs" not in line and ".py" not in line)
        assert line.endswith("through the host") == (device.type != "cpu")


def test_a_plug_in_backend_needs_nothing_new():
    A = ad.randn(2, 3, 3)
    with registered("plain", HostBackend) as plain:
        assert_close(ad.compile(lambda A: linalg.inv(A.mT))(A.to(plain)).cpu(), linalg.inv(A.mT))


def test_the_meta_device_gives_shapes():
    assert [x.shape for x in linalg.svd(ad.ones(2, 5, 3, device="meta"))] == [(2, 5, 5), (2, 3), (2, 3, 3)]


def test_a_plan_that_calls_a_library_is_not_saved(tmp_path):
    with pytest.raises(ad.UnsupportedError, match="calls a library for inv"):
        ad.compile(linalg.inv).plan(ad.eye(2)).save(tmp_path / "plan")
    assert list(tmp_path.iterdir()) == []


def test_the_determinant_of_a_singular_matrix_has_a_gradient():
    A = ad.tensor([[[1.0, 2], [2, 4]], [[0, 0], [0, 0]], [[1, 2], [3, 4]]], requires_grad=True)
    A.det().sum().backward()
    assert_close(A.grad, ad.tensor([[[4.0, -2], [-2, 1]], [[0, 0], [0, 0]], [[4, -3], [-2, 1]]]))


@pytest.mark.parametrize(
    "values", [linalg.eigvalsh, linalg.svdvals, lambda A: linalg.eigh(A)[0], lambda A: linalg.svd(A).S]
)
def test_repeated_values_have_a_gradient_if_their_vectors_are_unused(values):
    A = ad.eye(3, requires_grad=True)
    values(A).square().sum().backward()
    assert_close(A.grad, 2 * ad.eye(3))


@pytest.mark.parametrize("shape", [(5, 3), (2, 3), (2, 4)])
def test_the_null_space_of_a_full_svd_has_a_gradient(shape):
    def projectors(A):
        (U, _, Vh), k = linalg.svd(A), min(shape)
        return U[:, k:] @ U[:, k:].mT, Vh[k:].mT @ Vh[k:]

    assert ad.autograd.gradcheck(projectors, doubles(*shape))


def test_forward_mode_agrees_with_reverse_mode():
    def function(A):
        return linalg.svd(A).S + linalg.eigh(A @ A.mT).eigenvalues + linalg.lu(A).U[0] + linalg.qr(A).R[0]

    A = doubles(3, 3).detach()
    assert_close(ad.func.jacfwd(function)(A), ad.func.jacrev(function)(A))


def test_least_squares_leaves_a_small_residual_when_ill_conditioned():
    A = ad.tensor(np.vander(np.linspace(0, 1, 40), 14))
    b = A.sum(1)
    assert (A @ linalg.lstsq(A, b).solution - b).abs().max() < 1e-12


def test_nan_stays_in_its_own_matrix():
    A = batch_with(math.nan)
    for result in (A.inverse(), A.matrix_exp(), linalg.solve(A, A), linalg.solve_triangular(A, A, upper=True)):
        assert result.isnan().any((-2, -1)).tolist() == [[False] * 3, [False, False, True]]
    assert linalg.cholesky_ex(A).info.tolist() == [[0, 0, 0], [0, 0, 3]]
    assert linalg.cond(batch_with(0), 1).tolist() == [[1, 1, 1], [1, 1, math.inf]]


def test_only_lu_and_the_exponential_need_scipy(monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy.linalg", None)
    A = ad.eye(11)
    assert_close(ad.cholesky_solve(A, A.cholesky()), linalg.pinv(A))
    for function in (linalg.lu, linalg.matrix_exp):
        with pytest.raises(ImportError, match=r"autodiff-dispatch\[linalg\]"):
            function(A)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: linalg.inv(ad.ones(2, 3)), "square"),
        (lambda: linalg.svd(ad.ones(3)), "2 or more dimensions"),
        (lambda: linalg.det(ad.eye(2).half()), "float32 or float64"),
        (lambda: linalg.qr(np.eye(2)), "expected a tensor"),
        (lambda: linalg.solve(ad.eye(2), [1, 2]), "expected a tensor"),
        (lambda: linalg.solve(ad.eye(2), ad.ones(3)), "equally many rows"),
        (lambda: linalg.solve(ad.eye(2), ad.ones(2).double()), "one dtype"),
        (lambda: linalg.solve(ad.ones(2, 4, 4), ad.ones(3, 4, 1)), "do not broadcast"),
        (lambda: linalg.qr(ad.eye(2), "full"), "mode must be"),
        (lambda: linalg.qr(doubles(3, 2), "complete").Q.sum().backward(), "mode='reduced'"),
        (lambda: linalg.eigh(ad.eye(2), "X"), "UPLO"),
        (lambda: linalg.lu(ad.eye(2), pivot=False), "without pivoting"),
        (lambda: linalg.lu_solve(ad.eye(2), ad.tensor([0, 1]).int(), ad.eye(2)), "between 1 and 2"),
        (lambda: linalg.lu_solve(ad.eye(2), ad.tensor([1]).int(), ad.eye(2)), r"have shape \[2\]"),
        (lambda: linalg.pinv(ad.eye(2), 0.1, atol=1), "either rcond"),
        (lambda: linalg.lstsq(ad.eye(2), ad.eye(2), driver="qr"), "driver must be"),
        (lambda: linalg.matrix_norm(ad.eye(2), 3), "order 3"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ad.AutodiffError, match=message):
        call()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("right", [None, (2,), (3, 2), (3, 2, 4)])
def test_an_attempt_marks_a_singular_matrix_and_solves_the_rest(device, right, compiled):
    def attempt(A, **options):
        return linalg.solve_ex(A, ad.ones(right, device=device), **options) if right else linalg.inv_ex(A, **options)

    A = ad.stack([2 * ad.eye(2), ad.ones(2, 2), 4 * ad.eye(2)]).to(device).requires_grad_()
    result, info = (ad.compile(attempt) if compiled else attempt)(A)
    assert info.tolist() == [0, 2, 0] and result[1].isnan().all()
    assert result[::2].flatten(1).amax(1).tolist() == [0.5, 0.25]
    result[::2].sum().backward()
    assert (A.grad[::2] < 0).all() and (A.grad[1] == 0).all()
    with pytest.raises(linalg.LinAlgError, match="batch element 1"):
        attempt(A, check_errors=True)
