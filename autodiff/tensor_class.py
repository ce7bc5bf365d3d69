"""The tensor that users hold. Its methods are the functions in `autodiff.functions`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from autodiff.autograd import engine, grads, mutation
from autodiff.autograd.graph import Leaf, Node
from autodiff.autograd.mutation import in_place
from autodiff.autograd.record import context_of
from autodiff.functions import conversion, creation, indexing, linalg, pointwise, reductions, shapes
from dispatch.tensor import Checkpointing, Disabled, DispatchTensor, Enabled, use_tensor_class


def _reflected(function: Callable[[Any, Any], Tensor]) -> Callable[[Tensor, Any], Tensor]:
    return lambda self, other: function(other, self)


class Tensor(DispatchTensor):
    """An array on a device, with an autodiff context."""

    __slots__ = ("_grad",)
    _grad: Tensor | grads.Lent | None
    __array_ufunc__ = None  # so that `numpy_scalar * tensor` comes here

    # Gradients

    @property
    def autodiff(self) -> Disabled | Enabled:
        return context_of(self)

    @property
    def requires_grad(self) -> bool:
        return context_of(self).enabled

    @requires_grad.setter
    def requires_grad(self, enabled: bool) -> None:
        mutation.set_requires_grad(self, bool(enabled))

    def requires_grad_(self, requires_grad: bool = True, *, checkpointing: Checkpointing | None = None) -> Tensor:
        """Enable or disable the context. `"balanced"` recomputes cheap results instead of keeping them."""
        mutation.set_requires_grad(self, bool(requires_grad), checkpointing)
        return self

    @property
    def grad(self) -> Tensor | None:
        return grads.read(self)

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        grads.write(self, grad)

    @property
    def grad_fn(self) -> Node | None:
        node = context_of(self).node
        return None if isinstance(node, Leaf) else node

    @property
    def is_leaf(self) -> bool:
        return self.grad_fn is None

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        mutation.rebind(self, values)

    def backward(
        self,
        gradient: Tensor | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Any = None,
    ) -> None:
        """Add this tensor's gradient to the `.grad` of the leaves that it was computed from."""
        engine.backward(self, gradient, retain_graph, create_graph, inputs)

    # Shape

    def dim(self) -> int:
        return self.layout.ndim

    def numel(self) -> int:
        return self.layout.size

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    @property
    def mT(self) -> Tensor:
        return self.transpose(-2, -1)

    def __repr__(self) -> str:
        return f"tensor({self.layout})"

    __hash__ = DispatchTensor.__hash__

    to = conversion.to
    clone = conversion.clone
    contiguous = conversion.contiguous
    detach = conversion.detach
    numpy = conversion.numpy
    item = conversion.item
    new_zeros = creation.new_zeros

    reshape = shapes.reshape
    view = shapes.view
    flatten = shapes.flatten
    unsqueeze = shapes.unsqueeze
    permute = shapes.permute
    transpose = shapes.transpose
    movedim = shapes.movedim
    expand = shapes.expand
    narrow = shapes.narrow
    select = shapes.select
    unfold = shapes.unfold
    flip = shapes.flip
    split = shapes.split
    unbind = shapes.unbind

    __getitem__ = indexing.getitem
    __setitem__ = indexing.setitem
    gather = indexing.gather
    index_select = indexing.index_select
    fill_ = indexing.fill_
    zero_ = indexing.zero_
    copy_ = indexing.copy_

    sum = reductions.sum
    mean = reductions.mean
    amax = reductions.amax
    amin = reductions.amin
    argmax = reductions.argmax
    cumsum = reductions.cumsum
    cumprod = reductions.cumprod
    softmax = reductions.softmax
    log_softmax = reductions.log_softmax
    matmul = __matmul__ = linalg.matmul

    neg = __neg__ = pointwise.neg
    abs = __abs__ = pointwise.abs
    sign = pointwise.sign
    sqrt = pointwise.sqrt
    exp = pointwise.exp
    expm1 = pointwise.expm1
    log = pointwise.log
    tanh = pointwise.tanh
    erf = pointwise.erf
    sigmoid = pointwise.sigmoid
    relu = pointwise.relu
    add = __add__ = __radd__ = pointwise.add
    sub = __sub__ = pointwise.sub
    mul = __mul__ = __rmul__ = pointwise.mul
    div = __truediv__ = pointwise.div
    pow = __pow__ = pointwise.pow
    __rsub__ = _reflected(pointwise.sub)
    __rtruediv__ = _reflected(pointwise.div)
    __rpow__ = _reflected(pointwise.pow)
    add_ = __iadd__ = in_place(pointwise.add)
    sub_ = __isub__ = in_place(pointwise.sub)
    mul_ = __imul__ = in_place(pointwise.mul)
    div_ = __itruediv__ = in_place(pointwise.div)
    __eq__ = pointwise.eq  # type: ignore[assignment]
    __ne__ = pointwise.ne  # type: ignore[assignment]
    __lt__ = pointwise.lt
    __le__ = pointwise.le
    __gt__ = pointwise.gt
    __ge__ = pointwise.ge
    __and__ = pointwise.bitwise_and
    __or__ = pointwise.bitwise_or
    __invert__ = pointwise.bitwise_not

    def __bool__(self) -> bool:
        return bool(self.item())


use_tensor_class(Tensor)
