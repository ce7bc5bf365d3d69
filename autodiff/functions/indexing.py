"""Reading and writing by index."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from autodiff.autograd.mutation import assign
from autodiff.autograd.record import apply, apply_view
from autodiff.functions.arguments import as_dim
from autodiff.functions.creation import full
from dispatch import primitives as P
from dispatch.dtypes import Scalar
from dispatch.layout import replaced
from dispatch.tensor import DispatchTensor

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor


def checked(index: Tensor, size: int, *, from_end: bool = False) -> Tensor:
    """Report an index outside `range(size)`, before `gather` or `scatter` quietly passes over it."""
    apply(P.check_range, (index,), (-size if from_end else 0, size))
    return index


def gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    dim = as_dim(dim, input.ndim)
    return apply(P.gather, (input, checked(index, input.shape[dim])), (dim,))


def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    dim, count = as_dim(dim, input.ndim), index.layout.size
    spread = checked(index, input.shape[dim]).to(input.device).reshape(replaced([1] * input.ndim, dim, count))
    return apply(P.gather, (input, spread.expand(replaced(input.shape, dim, count))), (dim,))


def getitem(self: Tensor, key: Any) -> Tensor:
    key, dim = key if isinstance(key, tuple) else (key,), 0
    for item in key:
        if item is Ellipsis:
            dim = self.ndim - sum(other is not None for other in key[key.index(item) + 1 :])
        elif item is None:
            self, dim = self.unsqueeze(dim), dim + 1
        elif isinstance(item, slice):
            span = range(*item.indices(self.shape[dim]))
            self, dim = apply_view(P.slice, self, (dim, span.start, len(span), span.step)), dim + 1
        else:
            self = self.select(dim, item)
    return self


def setitem(self: Tensor, key: Any, value: Tensor | Scalar) -> None:
    fill_(getitem(self, key), value)


def fill_(self: Tensor, value: Tensor | Scalar) -> Tensor:
    if not isinstance(value, DispatchTensor):
        value = full((), value, dtype=self.dtype, device=self.device)
    return assign(self, value, "fill_")


def zero_(self: Tensor) -> Tensor:
    return fill_(self, 0)


def copy_(self: Tensor, src: Tensor, non_blocking: bool = False) -> Tensor:
    return assign(self, src)
