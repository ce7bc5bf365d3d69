"""Linear algebra on batches of matrices, under the names of `torch.linalg`."""

from typing import TYPE_CHECKING

from autodiff.base.missing import explain_missing
from autodiff.functions.autocasting import follow_autocast as _follow_autocast
from autodiff.functions.linalg import matmul, matrix_power
from autodiff.functions.reductions import vector_norm
from autodiff.linalg.attempts import inv_ex, lu_factor_ex, solve_ex
from autodiff.linalg.eigen import eig, eigvals
from autodiff.linalg.factorisations import lu, lu_factor, lu_solve, qr
from autodiff.linalg.norms import cond, cross, diagonal, matrix_norm, multi_dot, norm, vecdot
from autodiff.linalg.solvers import cholesky, cholesky_ex, det, inv, matrix_exp, slogdet, solve, solve_triangular
from autodiff.linalg.spectral import eigh, eigvalsh, lstsq, matrix_rank, pinv, svd, svdvals
from autodiff.linalg.structured import householder_product, tensorinv, tensorsolve, vander
from dispatch.errors import LinAlgError

__all__ = [
    "LinAlgError", "cholesky", "cholesky_ex", "cond", "cross", "det", "diagonal", "eig", "eigh", "eigvals", "eigvalsh",
    "householder_product", "inv", "inv_ex", "lstsq", "lu", "lu_factor", "lu_factor_ex", "lu_solve", "matmul",
    "matrix_exp", "matrix_norm", "matrix_power", "matrix_rank", "multi_dot", "norm", "pinv", "qr", "slogdet", "solve",
    "solve_ex", "solve_triangular", "svd", "svdvals", "tensorinv", "tensorsolve", "vander", "vecdot", "vector_norm",
]  # fmt: skip

if not TYPE_CHECKING:
    __getattr__ = explain_missing(__name__)


_follow_autocast(__name__)
