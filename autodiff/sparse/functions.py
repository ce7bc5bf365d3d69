"""The functions of `autodiff.sparse`. The products take dense matrices too."""

from __future__ import annotations

from typing import Any

from autodiff.functions import linalg
from autodiff.functions.arguments import Dims
from autodiff.functions.autocasting import follow_autocast
from autodiff.sparse.tensor import SparseTensor
from autodiff.tensor_class import Tensor
from dispatch.dtypes import DType, Scalar
from dispatch.errors import DTypeError, UnsupportedError
from dispatch.wording import type_name


def mm(mat1: Any, mat2: Any, reduce: str = "sum") -> Any:
    """A matrix times a matrix, where either may be sparse. The result is sparse if both are."""
    if reduce != "sum":
        raise UnsupportedError(f"sparse.mm: reduce={reduce!r} is not supported; use scatter_reduce on the indices")
    return linalg.mm(mat1, mat2)


def spmm(input: Any, mat2: Any) -> Any:
    """The older spelling of `sparse.mm`."""
    return linalg.mm(input, mat2)


def addmm(mat: Tensor, mat1: Any, mat2: Tensor, *, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    """`beta * mat + alpha * mm(mat1, mat2)`, where `mat1` may be sparse."""
    return linalg.addmm(mat, mat1, mat2, beta=beta, alpha=alpha)


def sum(input: SparseTensor, dim: Dims = None, dtype: DType | None = None) -> Any:
    """The sum over some dimensions, or all. It is dense if no sparse dimension remains."""
    if not isinstance(input, SparseTensor):
        raise DTypeError(f"sparse.sum takes a sparse tensor, not a {type_name(input)}; use autodiff.sum")
    return input.sum(dim, dtype=dtype)


follow_autocast(__name__)
