"""The methods of a dense tensor that need `autodiff.sparse`, which is imported when one is first called."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from autodiff.sparse.tensor import Format, SparseTensor
    from autodiff.tensor_class import Tensor


def to_sparse(self: Tensor, sparse_dim: int | None = None, *, layout: Format | None = None) -> SparseTensor:
    """The elements that are not zero, as a sparse tensor, or with `sparse_dim` the slices. This reads the values."""
    from autodiff.sparse.creation import from_dense

    return from_dense(self, sparse_dim, layout)


def to_sparse_coo(self: Tensor) -> SparseTensor:
    """`to_sparse`, in the COO layout."""
    return to_sparse(self)


def to_sparse_csr(self: Tensor) -> SparseTensor:
    """`to_sparse`, in the CSR layout."""
    return to_sparse(self).to_sparse_csr()


def sparse_mask(self: Tensor, mask: SparseTensor) -> SparseTensor:
    """A sparse tensor with the indices of `mask`, and this tensor's elements there as its values."""
    from autodiff.sparse.tensor import masked

    return masked(self, mask)


def to_dense(self: Tensor) -> Tensor:
    """This tensor, which is dense already."""
    return self
