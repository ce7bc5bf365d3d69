"""The eigenvalues and eigenvectors of general square matrices, which are complex."""

from __future__ import annotations

from typing import NamedTuple

from autodiff.base.variants import complex_form, unpaired
from autodiff.functions.arguments import require_tensors
from autodiff.functions.creation import arange
from autodiff.functions.decorators import keywords
from autodiff.functions.pointwise import where
from autodiff.linalg.operands import require_square
from autodiff.linalg.solvers import solve
from autodiff.tape.record import apply, gradient
from autodiff.tensor_class import Tensor
from dispatch.primitives import lapack


class Eigen(NamedTuple):
    """Eigenvalues in no particular order, and in each column an eigenvector of length 1."""

    eigenvalues: Tensor
    eigenvectors: Tensor


def _unpacked(packed: Tensor) -> Eigen:
    both = complex_form("paired", packed)
    return Eigen(both[..., 0, :], both[..., 1:, :])


def _with_phases_fixed(g: Tensor, V: Tensor) -> Tensor:
    """LAPACK picks each vector's phase to make its largest element real, which undoes any phase change in `g`."""
    largest = where(V.imag == 0, V.real.abs(), -1).argmax(-2, True)
    is_largest = arange(V.shape[-1], device=V.device).unsqueeze(1) == largest
    turn = (V.conj() * g).imag.sum(-2, True) / V.real.gather(-2, largest)
    return g - 1j * where(is_largest, turn, 0)


def _eig_gradient(g: Tensor, out: Tensor, is_complex: bool) -> Tensor:
    (of_values, of_vectors), (values, V) = _unpacked(g), _unpacked(out)
    mixing = V.mH @ (_with_phases_fixed(of_vectors, V) if V.numel() else of_vectors)
    mixing = mixing - V.mH @ (V * mixing.real.diagonal(0, -2, -1).unsqueeze(-2))  # lengths stay 1
    gaps = (values.unsqueeze(-2) - values.unsqueeze(-1)).conj()
    rows = arange(V.shape[-1], device=V.device)
    is_diagonal = rows.unsqueeze(1) == rows
    # Equal eigenvalues do no harm as long as nothing depends on their vectors.
    gaps = where(is_diagonal | ((gaps == 0) & (mixing == 0)), 1, gaps)
    whole = solve(V.mH, where(is_diagonal, of_values.unsqueeze(-2), mixing / gaps) @ V.mH)
    return unpaired(whole) if is_complex else whole.real


gradient(lapack.eig, a=_eig_gradient)


def _decomposed(operation: str, A: Tensor) -> Eigen:
    require_tensors(operation, A)
    require_square(operation, A.real)
    return _unpacked(apply(lapack.eig, (unpaired(A),), (A.is_complex(),)))


@keywords
def eig(A: Tensor) -> Eigen:
    """The complex eigenvalues and eigenvectors of each matrix. For symmetric ones use `eigh`."""
    return Eigen(*(x.clone() for x in _decomposed("eig", A)))


@keywords
def eigvals(A: Tensor) -> Tensor:
    """The complex eigenvalues of each matrix, in no particular order."""
    return _decomposed("eigvals", A).eigenvalues.clone()
