"""The tensor that users hold. Most of its methods are listed in `autodiff.functions.methods`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, overload

from autodiff.autograd import hooks
from autodiff.autograd.passes import backward
from autodiff.functions import absent, conversion, pointwise
from autodiff.functions.arguments import as_dim
from autodiff.functions.creation.legacy import constructed
from autodiff.functions.methods import Methods
from autodiff.tape import grads, mutation
from autodiff.tape.composites.patches import tensor_methods
from autodiff.tape.graph import DataAlias, GradNode, Leaf
from autodiff.tape.record import alias_of, aliased, context_of
from dispatch import dtypes, execute
from dispatch.devices import CPU, META, Device, DeviceLike
from dispatch.errors import DTypeError, IndexingError
from dispatch.layout import Shape, Size
from dispatch.tensor import Checkpointing, Disabled, Enabled, use_tensor_class


class Tensor(Methods):
    """An array on a device, with an autodiff context.

    `Tensor(data)` and `Tensor(2, 3)` make one of the default floating dtype; `autodiff.tensor` keeps the data's own.
    `Tensor(tensor)` is a view of it.
    """

    __slots__ = ("__dict__", "_stored_grad")
    _stored_grad: Tensor | grads.Lent | None

    def __new__(cls, *args: Any, device: DeviceLike | None = None) -> Any:
        if len(args) == 1 and isinstance(args[0], Tensor):
            return conversion.as_subclass(conversion.to(args[0], device), cls)
        return conversion.adopt(cls, constructed(args, dtypes.default_float(), device))

    as_subclass = conversion.as_subclass
    _make_subclass = staticmethod(conversion.make_subclass)

    # Gradients

    @property
    def autodiff(self) -> Disabled | Enabled:
        """The context: `Enabled` if operations on this tensor are recorded, or else `Disabled`."""
        return context_of(self)

    @property
    def requires_grad(self) -> bool:
        """Whether the context is enabled."""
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
        """The gradient that backward passes have added up, or None."""
        return grads.read(self)

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        grads.write(self, grad)

    @property
    def _grad(self) -> Tensor | None:
        """PyTorch's other name for `grad`, which programs that share gradients between models assign to."""
        return self.grad

    @_grad.setter
    def _grad(self, grad: Tensor | None) -> None:
        self.grad = grad

    @property
    def grad_fn(self) -> GradNode | None:
        """The node of the operation that made this tensor, or None for a leaf."""
        node = context_of(self).node
        return None if isinstance(node, Leaf) else node

    @property
    def is_leaf(self) -> bool:
        """Whether no recorded operation made this tensor."""
        return self.grad_fn is None

    @property
    def data(self) -> Tensor:
        """A disabled tensor on the same storage. A backward pass takes no notice of writes through it."""
        return aliased(self.detach(), DataAlias())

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
        backward(self, gradient, retain_graph, create_graph, inputs)

    register_hook = hooks.register_hook
    retain_grad = hooks.retain_grad
    retains_grad = property(hooks.retains_grad)
    grad_dtype = absent.AbsentSetting("grad_dtype")

    # Shape, dtype and device

    numel = nelement = conversion.numel
    is_floating_point = conversion.is_floating_point
    is_complex = conversion.is_complex
    is_signed, is_nonzero, is_same_size = conversion.is_signed, conversion.is_nonzero, conversion.is_same_size
    is_sparse = is_sparse_csr = is_nested = is_quantized = is_mkldnn = False
    is_xpu = is_mps = is_xla = False

    def dim(self) -> int:
        """The number of dimensions."""
        return self.layout.ndim

    ndimension = dim

    @overload
    def size(self, dim: None = None) -> Size: ...
    @overload
    def size(self, dim: int) -> int: ...
    def size(self, dim: int | None = None) -> Size | int:
        """The shape, or the size of one dimension."""
        shape = self.layout.shape
        if dim is not None and not shape:
            raise IndexingError(f"a 0-d tensor has no dimension {dim}; use .numel(), or .unsqueeze(0) it")
        return shape if dim is None else shape[as_dim(dim, len(shape))]

    def stride(self, dim: int | None = None) -> Shape | int:
        """How many elements apart neighbours lie, along every dimension or along one."""
        return self.layout.strides if dim is None else self.layout.strides[as_dim(dim, self.ndim)]

    def storage_offset(self) -> int:
        """How many elements into its storage this tensor starts."""
        execute.refuse_capture("storage_offset", "read it outside")
        return self.offset

    @property
    def _version(self) -> int:
        """PyTorch's name for a count that moves with each write, except through another tensor's `.data`."""
        execute.refuse_capture("reading a tensor's _version", "read it outside")
        alias = alias_of(self)
        return self.storage.version + (alias.writes if alias else 0)

    def element_size(self) -> int:
        """The bytes of one element."""
        return self.dtype.itemsize

    itemsize = property(element_size)

    @property
    def nbytes(self) -> int:
        """The bytes that the elements would take if they were contiguous."""
        return self.layout.nbytes

    @property
    def is_cpu(self) -> bool:
        """Whether this tensor is on the CPU."""
        return self.device is CPU

    @property
    def is_cuda(self) -> bool:
        """Whether this tensor is on a CUDA device, or on what `autodiff run` has put in its place."""
        return self.device.type == Device("cuda").type

    @property
    def is_meta(self) -> bool:
        """Whether this tensor is on the `meta` device, where it has a shape and a dtype but no values."""
        return self.device is META

    def get_device(self) -> int:
        """The device's index, or -1 on the CPU."""
        return -1 if self.is_cpu or self.is_meta else self.device.index

    @property
    def T(self) -> Tensor:
        """A view with the dimensions in reverse order."""
        return self.permute(range(self.ndim)[::-1])

    @property
    def mT(self) -> Tensor:
        """A view with the last two dimensions swapped."""
        return self.transpose(-2, -1)

    @property
    def H(self) -> Tensor:
        """The conjugate transpose of a matrix."""
        return self.T.conj()

    def where(self, condition: Tensor, other: Tensor | float) -> Tensor:
        """This tensor where `condition` holds, and `other` elsewhere."""
        return pointwise.where(condition, self, other)

    # Python's and NumPy's protocols

    __repr__ = conversion.describe
    __format__ = conversion.formatted
    __index__ = conversion.as_index
    __reduce__ = conversion.pickled
    __copy__ = conversion.shallow_copy
    __deepcopy__ = conversion.deep_copy
    __array__ = conversion.as_array
    __array_wrap__ = conversion.from_array
    __array_priority__ = 1000  # so that `numpy_scalar * tensor` comes here

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __len__(self) -> int:
        if not self.ndim:
            raise DTypeError("a 0-d tensor has no length and cannot be iterated; use .item()")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self.select(0, i) for i in range(len(self)))

    def __reversed__(self) -> Tensor:
        return self.flip(0)

    def __contains__(self, value: Tensor | float) -> bool:
        return bool(self.eq(value).any())


for _name in absent.NAMES:
    setattr(Tensor, _name, absent.Absent(_name))

use_tensor_class(Tensor)
tensor_methods.trust(Tensor)
