"""The sparse tensor: two dense ones, of coordinates and of entries.

All of its work is gathers and scatters on those, so gradients, lazy mode and every backend need know nothing of it. It
is a dataclass so that a compiled function takes it apart, and serves all tensors with as many entries from one plan.
A CSR matrix is held in the same way, with its entries in order of rows.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, NoReturn

from autodiff.base.variants import SparseBase
from autodiff.functions.arguments import Dims, as_dim, as_dims
from autodiff.functions.autocasting import follow_autocast
from autodiff.functions.shapes import broadcast_shapes, cat, stack
from autodiff.sparse.coordinates import compressed, distinct, flattened, matches, summed, unflattened
from autodiff.tape.composites import composite
from autodiff.tensor_class import Tensor
from dispatch import dtypes
from dispatch.devices import Device
from dispatch.dtypes import DType
from dispatch.errors import ArgumentError, DTypeError, MissingAttributeError, ShapeError, UnsupportedError
from dispatch.layout import Size
from dispatch.wording import type_name


class Format(Enum):
    """What PyTorch calls a sparse tensor's layout."""

    COO = "sparse_coo"
    CSR = "sparse_csr"

    def __repr__(self) -> str:
        return f"autodiff.{self.value}"

    __str__ = __repr__

    def __getattr__(self, name: str) -> NoReturn:
        """A function of dense tensors begins by asking their `layout` for something."""
        raise MissingAttributeError("this operation does not take a sparse tensor; convert it with .to_dense()")


sparse_coo, sparse_csr = Format.COO, Format.CSR


@dataclass(eq=False, repr=False, match_args=False)
class SparseTensor(SparseBase):
    """A tensor that is zero except at some coordinates. Entries at the same coordinates add up.

    Make one with `sparse_coo_tensor`, `sparse_csr_tensor` or `Tensor.to_sparse`.
    """

    coordinates: Tensor
    entries: Tensor  # the first dimension counts them, and the others are the tensor's dense ones
    shape: Size
    layout: Format = Format.COO
    coalesced: bool = False  # whether the coordinates are known to be distinct and in order

    __array_ufunc__ = None  # so that `numpy_scalar * tensor` comes here

    def __getattr__(self, name: str) -> NoReturn:
        raise MissingAttributeError(f"a sparse tensor has no {name!r}; work on its .values(), or on .to_dense()")

    def __repr__(self) -> str:
        parts = f"indices={self.coordinates!r},\n       values={self.entries!r}"
        return f"tensor({parts},\n       size={tuple(self.shape)}, nnz={self._nnz()}, layout={self.layout})"

    # Facts

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self.entries.dtype

    @property
    def device(self) -> Device:
        """Where the indices and the values are."""
        return self.entries.device

    @property
    def is_cuda(self) -> bool:
        """Whether this tensor is on a CUDA device."""
        return self.entries.is_cuda

    @property
    def is_sparse(self) -> bool:
        """Whether the layout is COO."""
        return self.layout is Format.COO

    @property
    def is_sparse_csr(self) -> bool:
        """Whether the layout is CSR."""
        return self.layout is Format.CSR

    def dim(self) -> int:
        """The number of dimensions."""
        return len(self.shape)

    ndim = property(dim)

    def sparse_dim(self) -> int:
        """How many of the first dimensions the indices cover."""
        return len(self.coordinates)

    def dense_dim(self) -> int:
        """How many of the last dimensions each value covers."""
        return self.entries.ndim - 1

    def size(self, dim: int | None = None) -> Any:
        """The shape, or the size of one dimension."""
        return self.shape if dim is None else self.shape[as_dim(dim, self.dim())]

    def numel(self) -> int:
        """The number of elements, zeros included."""
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return bool(self.to_dense())

    def __eq__(self, other: object) -> NoReturn:
        raise UnsupportedError("sparse tensors cannot be compared; convert them with .to_dense()")

    __hash__ = object.__hash__

    def __getitem__(self, key: Any) -> NoReturn:
        raise UnsupportedError("a sparse tensor cannot be indexed; work on its .values(), or on .to_dense()")

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise DTypeError("NumPy has no sparse arrays; convert the tensor with .to_dense()")

    # Parts

    def is_coalesced(self) -> bool:
        """Whether the indices are known to be distinct and in order."""
        return self.coalesced

    def coalesce(self) -> SparseTensor:
        """The same tensor with its indices in order, and repeats added up. This reads the indices."""
        if self.coalesced:
            return self
        positions, slots = distinct(self._positions())
        coordinates = unflattened(positions, self.shape[: self.sparse_dim()])
        return SparseTensor(coordinates, summed(self.entries, slots, len(positions)), self.shape, self.layout, True)

    def indices(self) -> Tensor:
        """Of a coalesced COO tensor: a row for each sparse dimension, and a column for each value."""
        self._require_layout(Format.COO, "indices")
        self._require_coalesced("indices")
        return self.coordinates

    def values(self) -> Tensor:
        """The stored values, which gradients flow through. A COO tensor must be coalesced."""
        self._require_coalesced("values")
        return self.entries

    def crow_indices(self) -> Tensor:
        """Of a CSR matrix: where each row starts among the values, and where the last ends."""
        self._require_layout(Format.CSR, "crow_indices")
        return compressed(self.coordinates[0], self.shape[0])

    def col_indices(self) -> Tensor:
        """Of a CSR matrix: the column of each value."""
        self._require_layout(Format.CSR, "col_indices")
        return self.coordinates[1]

    def _indices(self) -> Tensor:
        return self.coordinates

    def _values(self) -> Tensor:
        return self.entries.detach()

    def _nnz(self) -> int:
        return len(self.entries)

    def _positions(self) -> Tensor:
        return flattened(self.coordinates, self.shape)

    def _holding(self, entries: Tensor) -> SparseTensor:
        return replace(self, entries=entries)

    def _require_layout(self, layout: Format, name: str) -> None:
        if self.layout is not layout:
            raise ArgumentError(f"{name}() needs the layout {layout}; convert with .to_{layout.value}()")

    def _require_coalesced(self, name: str) -> None:
        if self.is_sparse and not self.coalesced:
            raise ArgumentError(f"this tensor's indices may repeat; call .coalesce() before .{name}()")

    # Conversion

    def to_dense(self) -> Tensor:
        """An ordinary tensor with the same elements."""
        return summed(self.entries, self._positions(), math.prod(self.shape[: self.sparse_dim()])).reshape(self.shape)

    def to_sparse(self, sparse_dim: int | None = None, *, layout: Format | None = None) -> SparseTensor:
        """This tensor in a layout, by default COO."""
        if sparse_dim not in (None, self.sparse_dim()):
            raise UnsupportedError(f"to_sparse: this tensor already has {self.sparse_dim()} sparse dimensions")
        if not isinstance(layout := layout or Format.COO, Format):
            raise ArgumentError(f"to_sparse: layout is sparse_coo or sparse_csr, not {layout!r}")
        if layout is Format.CSR:
            self._require_matrix("CSR")
        return self if layout is self.layout else replace(self.coalesce(), layout=layout)

    def to_sparse_coo(self) -> SparseTensor:
        """This tensor in the COO layout."""
        return self.to_sparse()

    def to_sparse_csr(self) -> SparseTensor:
        """This matrix in the CSR layout."""
        return self.to_sparse(layout=Format.CSR)

    def to(self, *args: Any, **kwargs: Any) -> SparseTensor:
        """This tensor on a device or in a dtype, as for `Tensor.to`."""
        if args and isinstance(args[0], SparseTensor):
            args = (args[0].entries, *args[1:])
        if (entries := self.entries.to(*args, **kwargs)) is self.entries:
            return self
        if entries.dtype.category != self.dtype.category and not (entries.is_floating_point() or self.coalesced):
            return self.coalesce().to(entries)  # 0.5 twice is 1, not 0
        return replace(self, coordinates=self.coordinates.to(entries.device), entries=entries)

    def cpu(self) -> SparseTensor:
        """This tensor on the CPU."""
        return self.to("cpu")

    def cuda(self, *args: Any, **kwargs: Any) -> SparseTensor:
        """This tensor on a CUDA device."""
        return self.to(self.entries[:0].cuda(*args, **kwargs))

    def float(self) -> SparseTensor:
        """This tensor as float32."""
        return self.to(dtypes.float32)

    def double(self) -> SparseTensor:
        """This tensor as float64."""
        return self.to(dtypes.float64)

    def clone(self) -> SparseTensor:
        """A copy, which gradients flow through."""
        return replace(self, coordinates=self.coordinates.clone(), entries=self.entries.clone())

    def new(self, indices: Tensor, values: Tensor, size: Sequence[int] | None = None) -> SparseTensor:
        """The older spelling of `sparse_coo_tensor`, on this tensor's device."""
        from autodiff.sparse.creation import sparse_coo_tensor  # which imports this module

        self._require_layout(Format.COO, "new")
        if not isinstance(values, Tensor):
            raise DTypeError(f"a sparse tensor's new takes a tensor of values, not {type_name(values)}")
        return sparse_coo_tensor(indices, values, size, device=self.device)

    # Gradients

    def detach(self) -> SparseTensor:
        """A disabled tensor that shares these values."""
        return self._holding(self.entries.detach())

    @property
    def data(self) -> SparseTensor:
        """`detach`, except that a backward pass takes no notice of writes through it."""
        return self._holding(self.entries.data)

    @property
    def requires_grad(self) -> bool:
        """Whether the values are enabled."""
        return self.entries.requires_grad

    @requires_grad.setter
    def requires_grad(self, enabled: bool) -> None:
        self.requires_grad_(enabled)

    def requires_grad_(self, requires_grad: bool = True) -> SparseTensor:
        """Enable or disable the values. The dense tensor that they came from is left as it is."""
        if requires_grad != self.requires_grad:
            self.entries = (self.entries.detach() if self.entries.is_leaf else self.entries).requires_grad_(
                requires_grad
            )
        return self

    @property
    def grad(self) -> SparseTensor | None:
        """The gradient at the stored coordinates, or None."""
        if (grad := self.entries.grad) is None or self.coalesced:
            return None if grad is None else self._holding(grad)
        total, repeats = (self._holding(x).coalesce() for x in (grad, grad.new_ones(grad.shape)))
        return total._holding(total.entries / repeats.entries)  # each repeated entry got the whole gradient

    @grad.setter
    def grad(self, grad: None) -> None:
        if grad is not None:
            raise UnsupportedError("a sparse tensor's .grad can only be set to None; optimize its values instead")
        self.entries.grad = None

    # Shapes and sums

    def transpose(self, dim0: int, dim1: int) -> SparseTensor:
        """Two sparse dimensions swapped. The result is COO."""
        order, a, b = list(range(self.dim())), as_dim(dim0, self.dim()), as_dim(dim1, self.dim())
        if a == b:
            return self
        if max(a, b) >= self.sparse_dim():
            raise UnsupportedError("transpose: both dimensions must be sparse; convert with .to_dense()")
        order[a], order[b] = b, a
        coordinates = stack([self.coordinates[dim] for dim in order[: self.sparse_dim()]])
        return SparseTensor(coordinates, self.entries, Size(self.shape[dim] for dim in order))

    def t(self) -> SparseTensor:
        """The transpose of a matrix."""
        if self.dim() > 2:
            raise ShapeError(f"t() takes a matrix, not a tensor of shape {list(self.shape)}; use transpose")
        return self.transpose(0, -1)

    T = property(t)

    @property
    def mT(self) -> SparseTensor:
        """The last two dimensions swapped."""
        return self.transpose(-2, -1)

    def sum(self, dim: Dims = None, *, dtype: DType | None = None) -> Any:
        """The sum over some dimensions, or all. It is dense if no sparse dimension remains."""
        dims, count = as_dims(dim, self.dim()), self.sparse_dim()
        within = [d - count + 2 for d in dims if d >= count]
        entries = self.entries.unsqueeze(1).sum([1, *within], dtype=dtype)  # which also widens integers
        if not (kept := [d for d in range(count) if d not in dims]):
            return entries.sum(0, dtype=dtype)
        shape = Size(n for d, n in enumerate(self.shape) if d not in dims)
        return SparseTensor(stack([self.coordinates[d] for d in kept]), entries, shape).coalesce()

    # Arithmetic

    def __neg__(self) -> SparseTensor:
        return self._holding(-self.entries)

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, Tensor | SparseTensor):
            raise DTypeError(f"a sparse tensor plus a {type_name(other)} is not sparse; convert it with .to_dense()")
        if isinstance(other, Tensor):
            return self.to_dense() + other
        if (self.shape, self.sparse_dim()) != (other.shape, other.sparse_dim()):
            raise ShapeError(f"sparse tensors of shapes {list(self.shape)} and {list(other.shape)} cannot be added")
        joined = cat([self.coordinates, other.coordinates], 1), cat([self.entries, other.entries])
        return SparseTensor(*joined, self.shape).to_sparse(layout=self.layout)

    def __sub__(self, other: Any) -> Any:
        return self.to_dense() - other if isinstance(other, Tensor) else self + -other

    def __rsub__(self, other: Any) -> Any:
        return other - self.to_dense() if isinstance(other, Tensor) else -self + other

    def __mul__(self, other: Any) -> SparseTensor:
        return self._holding(self.entries * self._at_entries(other))

    def __truediv__(self, other: Any) -> SparseTensor:
        return self._holding(self.entries / _divisor(other))

    def _at_entries(self, other: Any) -> Any:
        """A number as it is, or the elements of a dense tensor at these coordinates."""
        if isinstance(other, SparseTensor):
            raise UnsupportedError("two sparse tensors have no elementwise product here; convert one with .to_dense()")
        if not getattr(other, "ndim", 0):
            return other
        if not isinstance(other, Tensor) or broadcast_shapes(self.shape, other.shape) != self.shape:
            raise ShapeError(f"a sparse tensor's factor must be a tensor that broadcasts to {list(self.shape)}")
        aligned = other.reshape(*[1] * (self.dim() - other.ndim), *other.shape)
        return aligned[tuple(index * (n > 1) for index, n in zip(self.coordinates, aligned.shape))]

    def mul_(self, other: Any) -> SparseTensor:
        """Multiply the values in place."""
        self.entries.mul_(self._at_entries(other))
        return self

    def div_(self, other: Any) -> SparseTensor:
        """Divide the values by a number, in place."""
        self.entries.div_(_divisor(other))
        return self

    def zero_(self) -> SparseTensor:
        """Drop every entry."""
        self.coordinates, self.entries = self.coordinates[:, :0], self.entries.detach()[:0]
        self.coalesced = True
        return self

    __radd__, __rmul__, __imul__ = __add__, __mul__, mul_

    # Products

    def matmul(self, other: Any) -> Any:
        """This matrix times a vector, a matrix or a batch of matrices. It is sparse if `other` is."""
        self._require_factors(other)
        if isinstance(other, SparseTensor):
            return self._times_sparse(other)
        dim = max(other.ndim - 2, 0)
        operand = other.movedim(dim, 0)
        columns = operand.reshape(len(operand), math.prod(operand.shape[1:]))
        product = _product(self.coordinates, self.entries, columns, self.shape[0])
        return product.reshape(self.shape[0], *operand.shape[1:]).movedim(0, dim)

    __matmul__ = matmul

    def __rmatmul__(self, other: Any) -> Tensor:
        if not (isinstance(other, Tensor) and other.ndim and other.shape[-1] == self.shape[0]):
            raise ShapeError(f"matmul: a {_shown(other)} cannot multiply a {_shown(self)}")
        self._require_matrix("matmul")
        return self.t() @ other if other.ndim == 1 else (self.t() @ other.mT).mT

    def mm(self, mat2: Any) -> Any:
        """This matrix times another."""
        if getattr(mat2, "ndim", None) != 2:
            raise ShapeError(f"mm takes two matrices, not a {_shown(mat2)}; use matmul")
        return self @ mat2

    def _times_sparse(self, other: SparseTensor) -> SparseTensor:
        other._require_matrix("matmul")
        other = other.coalesce()
        ours, theirs = matches(self.coordinates[1], other.coordinates[0])
        coordinates = stack([self.coordinates[0][ours], other.coordinates[1][theirs]])
        wide = self.dtype.computed
        terms = self.entries[ours].to(wide) * other.entries[theirs].to(wide)
        shape = checked_shape((self.shape[0], other.shape[1]))
        return SparseTensor(coordinates, terms, shape, self.layout).coalesce().to(self.dtype)

    def _require_matrix(self, purpose: str) -> None:
        if (self.sparse_dim(), self.dense_dim()) != (2, 0):
            raise ShapeError(f"{purpose} needs two dimensions, both sparse, not a {_shown(self)}")

    def _require_factors(self, other: Any) -> None:
        self._require_matrix("matmul")
        if not (isinstance(other, Tensor | SparseTensor) and other.ndim) or other.shape[-2:][0] != self.shape[1]:
            raise ShapeError(f"matmul: a {_shown(self)} cannot multiply a {_shown(other)}")
        if other.dtype is not self.dtype or self.dtype is dtypes.bool:
            raise DTypeError(f"matmul: a {_shown(self)} and a {_shown(other)} need one numeric dtype; use .to(dtype)")


@composite()
def _product(coordinates: Tensor, entries: Tensor, dense: Tensor, rows: int) -> Tensor:
    """Each entry scales one row of `dense`, and adds it to one row of the result."""
    wide = dense.dtype.computed
    terms = entries.to(wide).unsqueeze(1) * dense.to(wide).index_select(0, coordinates[1])
    return summed(terms, coordinates[0], rows).to(dense.dtype)


def _divisor(x: Any) -> Any:
    if getattr(x, "ndim", 0):
        raise UnsupportedError("a sparse tensor can be divided only by a number; multiply by the reciprocal")
    return x


def masked(dense: Tensor, mask: SparseTensor) -> SparseTensor:
    if not isinstance(mask, SparseTensor):
        raise DTypeError(f"sparse_mask: the mask must be sparse, not a {_shown(mask)}; use .to_sparse()")
    if dense.shape != mask.shape:
        raise ShapeError(f"sparse_mask: a {_shown(dense)} and a {_shown(mask)} differ in shape")
    coordinates = mask.coordinates.to(dense.device)
    return replace(mask, coordinates=coordinates, entries=dense[tuple(coordinates)])


def _shown(x: Any) -> str:
    if isinstance(x, SparseTensor):
        return f"sparse {x.dtype.name}{list(x.shape)}"
    return str(x.layout) if isinstance(x, Tensor) else type_name(x)


def checked_shape(sizes: tuple[int, ...]) -> Size:
    """Positions are flattened, so they must fit int64."""
    if min(sizes, default=0) < 0 or math.prod(sizes) >= 2**63:
        raise ShapeError(f"a sparse tensor cannot have the shape {list(sizes)}")
    return Size(sizes)


follow_autocast(SparseTensor)
