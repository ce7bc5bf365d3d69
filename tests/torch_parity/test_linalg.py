"""Solvers and factorisations give PyTorch's values, shapes, dtypes and first and second derivatives."""

import numpy as np
import pytest
import torch

import autodiff as ad

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")
rng = np.random.default_rng(0)
SHAPES = {"A": (2, 4, 4), "big": (70, 70), "tall": (2, 5, 3), "wide": (2, 3, 5), "B": (3, 1, 4, 2), "v": (4,)}
ARRAYS = {name: rng.normal(size=shape) for name, shape in SHAPES.items()}
ARRAYS["P"] = ARRAYS["A"] @ ARRAYS["A"].mT + np.eye(4) + 0.01 * ARRAYS["A"]  # whose triangles differ
ARRAYS["big"] += 12 * np.eye(70)
ARRAYS["low"] = rng.normal(size=(5, 2)) @ rng.normal(size=(2, 4))

CASES = """
    L.solve(A, B) | L.solve(A, v) | L.solve(A, A[..., 0]) | L.solve(A[0], B) | L.solve(A, B.mT, left=False)
    L.solve(A[:, None], B[:, 0]) | L.solve(A[:1], B[:1]) | L.solve(A[0], v)
    L.solve_triangular(A, B, upper=True) | L.solve_triangular(A, B, upper=False, unitriangular=True)
    L.solve_triangular(A, B.mT, upper=True, left=False) | L.solve_triangular(big, big, upper=False)
    L.solve_triangular(big, big[:, :3], upper=True)
    L.inv(A) | A.inverse() | L.matrix_power(A, -2) | L.det(A) | L.slogdet(A) | P.logdet() | L.matrix_exp(A)
    L.cholesky(P) | L.cholesky(P, upper=True) | L.cholesky_ex(P) | P.cholesky() | L.cholesky_ex(A).info
    T.cholesky_solve(B, L.cholesky(P)) | B.cholesky_solve(L.cholesky(P).mT, True) | L.cholesky(P).cholesky_inverse()
    L.qr(A) | L.qr(tall) | L.qr(wide) | L.qr(wide, 'complete') | L.qr(tall.detach(), 'complete')
    L.qr(tall.detach(), 'r') | T.qr(tall) | L.qr(tall).R
    L.lu(A) | L.lu(tall) | L.lu(wide) | L.lu_factor(A) | T.lu_unpack(*L.lu_factor(tall), unpack_pivots=False)
    L.lu_solve(*L.lu_factor(A), B) | L.lu_solve(*L.lu_factor(A), B, adjoint=True)
    L.lu_solve(*L.lu_factor(A), B.mT, left=False)
    T.lu(A) | B.lu_solve(*A.lu()) | T.lu(wide.detach().tril(-1), get_infos=True)[2] | T.lu(A, get_infos=True)
    T.triangular_solve(B, A.detach()) | T.triangular_solve(B, A, False, True, True).solution
    L.eigvalsh(A) | L.eigvalsh(A, 'U') | squares(L.eigh(A)) | squares(L.eigh(A, 'U')) | L.eigh(A).eigenvalues
    L.svdvals(tall) | squares(L.svd(A)) | squares(L.svd(tall, False)) | squares(L.svd(wide, False)) | L.svd(tall).S
    squares(T.svd(wide)) | T.svd(tall, compute_uv=False)
    L.pinv(tall) | L.pinv(wide) | L.pinv(low) | L.pinv(A + A.mT, hermitian=True) | tall.pinverse() | L.pinv(A, atol=1)
    L.pinv(A, rtol=T.tensor([0.1, 0.5])) | L.pinv(A.detach(), hermitian=True)
    L.matrix_rank(low) | L.matrix_rank(A, atol=1.0) | L.matrix_rank(A, rtol=0.4) | L.matrix_rank(A, hermitian=True)
    L.matrix_rank(A, atol=T.tensor([0.0, 2.0])) | L.matrix_rank(A, 1.5)
    L.lstsq(tall, wide.mT) | L.lstsq(wide, tall.mT) | L.lstsq(tall, wide[:, 0]) | L.lstsq(tall, wide.mT, driver='gels')
    L.lstsq(tall.detach(), wide.mT.detach(), driver='gelsd') | L.lstsq(low.detach(), low.detach(), driver='gelss')
    L.matrix_norm(tall, 2) | L.matrix_norm(tall, -2, (2, 0), True) | L.norm(low, 2) | L.norm(tall, 'nuc', (0, 1))
    T.norm(tall[0], 'nuc') | L.cond(tall) | L.cond(A, -2)
    L.cond(A.detach(), 'fro') | L.cond(A.detach(), 1)
    L.det(A[:, :0, :0]) | L.slogdet(A[:0]) | L.svd(tall[..., :0].detach()) | L.qr(wide[:, :0].detach())
    L.inv_ex(A) | L.inv_ex(A, check_errors=True) | L.inv_ex(A.detach().tril(-1)).info | L.lu_factor_ex(wide)
    L.solve_ex(A, B) | L.solve_ex(A, v) | L.solve_ex(A, B.mT, left=False) | L.solve_ex(A.detach().triu(1), v).info
    L.vander(v) | L.vander(A.tril(), N=3) | L.householder_product(tall, wide[:, 0, :2])
    L.tensorinv(A[0].view(2, 2, 4)) | L.tensorsolve(A[0].view(2, 4, 2), v, dims=(2, 0))
    L.pinv(tall[..., :0]) | L.matrix_rank(tall[:, :0])
"""


def flattened(value):
    return [leaf for part in value for leaf in flattened(part)] if isinstance(value, tuple | list) else [value]


def measure(T, case):
    tensors = {name: T.tensor(array, requires_grad=True) for name, array in ARRAYS.items()}
    results = flattened(eval(case, {"T": T, "L": T.linalg, "squares": lambda xs: [x * x for x in xs], **tensors}))
    found = list(results)
    for _ in range(2):
        if not (results := [x for x in results if x.requires_grad]):
            break
        total = sum((x * T.tensor(np.sin(1 + np.arange(x.numel())).reshape(x.shape))).sum() for x in results)
        results = T.autograd.grad(total, list(tensors.values()), create_graph=True, materialize_grads=True)
        found += results
    return [x.detach().numpy() for x in found]


@pytest.mark.parametrize("case", [case.strip() for line in CASES.strip().splitlines() for case in line.split("|")])
def test_values_and_derivatives_match(case):
    for found, expected in zip(measure(ad, case), measure(torch, case), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-8, atol=1e-9, strict=True)
