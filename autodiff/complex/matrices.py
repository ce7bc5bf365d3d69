"""Functions of complex matrices, through the real ones of twice the size that add and multiply as they do."""

from __future__ import annotations

from autodiff.complex.operands import joined
from autodiff.functions.arguments import require_ndim, require_tensors
from autodiff.functions.shapes import cat
from autodiff.tensor_class import Tensor
from dispatch.errors import DTypeError, ShapeError


def _embedded(operation: str, A: Tensor) -> Tensor:
    require_ndim(operation, A, 2)
    if A.shape[-1] != A.shape[-2]:
        raise ShapeError(f"{operation} needs square matrices, not a {A.layout}")
    return cat((cat((A.real, -A.imag), -1), cat((A.imag, A.real), -1)), -2)


def _recovered(real: Tensor) -> Tensor:
    n = real.shape[-1] // 2
    return joined(real[..., :n, :n], real[..., n:, :n])


def inv(A: Tensor) -> Tensor:
    return _recovered(_embedded("inv", A).inverse())


def matrix_exp(A: Tensor) -> Tensor:
    return _recovered(_embedded("matrix_exp", A).matrix_exp())


def _solved(A: Tensor, B: Tensor) -> Tensor:
    from autodiff import linalg  # here, since most complex programs never need it

    real, n = _embedded("solve", A), A.shape[-1]
    if B.shape[-2:-1] != (n,):
        raise ShapeError(f"solve: the right side {B.layout} does not fit a {A.layout}")
    both = cat((B.real, B.imag), -2)
    # Given as many dimensions as the matrices, the right side cannot be taken for a batch of vectors.
    X = linalg.solve(real, both.reshape(*[1] * (A.ndim - B.ndim), *both.shape))
    return joined(X[..., :n, :], X[..., n:, :])


def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    require_tensors("solve", A, B)
    if A.dtype is not B.dtype:
        raise DTypeError(f"solve: {A.layout} and {B.layout} must have one dtype; convert one with .to(dtype)")
    if not left:
        require_ndim("solve", B, 2)
        return _solved(A.mT, B.mT).mT
    is_vectors = B.ndim == 1 or B.shape == A.shape[:-1]
    return _solved(A, B.unsqueeze(-1)).squeeze(-1) if is_vectors else _solved(A, B)
