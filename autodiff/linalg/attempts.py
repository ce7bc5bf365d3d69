"""Solvers that report a singular matrix instead of raising, so that the rest of its batch is still of use.

Each `info` is 0, or the first step of the elimination that found no pivot, counted from 1.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from autodiff.functions.pointwise import where
from autodiff.linalg.factorisations import lu_factor, lu_with_info
from autodiff.linalg.operands import identity, is_vectors, require_matrices, require_square
from autodiff.linalg.solvers import inv, solve
from autodiff.tensor_class import Tensor
from dispatch import dtypes


class AttemptedLU(NamedTuple):
    """The results of `lu_factor`, and `info`."""

    LU: Tensor
    pivots: Tensor
    info: Tensor


class AttemptedInverse(NamedTuple):
    """The result of `inv`, and `info`."""

    inverse: Tensor
    info: Tensor


class AttemptedSolution(NamedTuple):
    """The result of `solve`, and `info`."""

    result: Tensor
    info: Tensor


def _no_failures(A: Tensor) -> Tensor:
    return A.new_zeros(A.shape[:-2], dtype=dtypes.int32)


def _made_regular(A: Tensor) -> tuple[Tensor, Tensor]:
    """The matrices with the identity in place of each singular one, and `info`."""
    info = lu_with_info(A.detach(), pivot=True, get_infos=True)[2]
    return where(info[..., None, None] > 0, identity(A.shape[-1], A.shape[-1], A), A), info


def lu_factor_ex(A: Tensor, *, pivot: bool = True, check_errors: bool = False) -> AttemptedLU:
    """`lu_factor`, which reports a zero pivot in `info`, unless `check_errors`. It needs SciPy."""
    require_matrices("lu_factor_ex", A)
    if check_errors:
        return AttemptedLU(*lu_factor(A, pivot=pivot), _no_failures(A))
    return AttemptedLU(*lu_with_info(A, pivot, get_infos=True))


def inv_ex(A: Tensor, *, check_errors: bool = False) -> AttemptedInverse:
    """`inv`, which gives NaN and a positive `info` for a singular matrix, unless `check_errors`. It needs SciPy."""
    require_square("inv_ex", A)
    if check_errors:
        return AttemptedInverse(inv(A), _no_failures(A))
    regular, info = _made_regular(A)
    return AttemptedInverse(inv(regular).masked_fill(info[..., None, None] > 0, math.nan), info)


def solve_ex(A: Tensor, B: Tensor, *, left: bool = True, check_errors: bool = False) -> AttemptedSolution:
    """`solve`, which gives NaN and a positive `info` for a singular matrix, unless `check_errors`. It needs SciPy."""
    require_square("solve_ex", A)
    if check_errors:
        return AttemptedSolution(solve(A, B, left=left), _no_failures(A))
    regular, info = _made_regular(A)
    failed = info[..., None] > 0 if left and is_vectors("solve_ex", A, B) else info[..., None, None] > 0
    return AttemptedSolution(solve(regular, B, left=left).masked_fill(failed, math.nan), info)
