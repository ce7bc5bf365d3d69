"""The complex tensor. It has `Tensor`'s methods, and overrides those that would reach for its memory."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from autodiff.base.variants import Paired, unpaired
from autodiff.functions.arguments import MemoryFormat, as_dim, as_ints, strided
from autodiff.functions.conversion import capsules, view_as_complex, view_as_real
from autodiff.functions.creation import from_numpy
from autodiff.tensor_class import Tensor
from dispatch.dtypes import DType, as_dtype
from dispatch.errors import ArgumentError, DTypeError, GradientError, ShapeError, UnsupportedError
from dispatch.layout import Layout
from dispatch.tensor import Checkpointing, DispatchTensor
from dispatch.wording import not_for_complex


def _refuse(*arguments: Any) -> NoReturn:
    raise not_for_complex()


class Outline:
    """What a complex tensor has for a layout: enough for shape checks and messages, but nothing about memory.

    Every operation looks its operands' layouts up in a cache, so an outline cannot be hashed.
    """

    __slots__ = ("device", "dtype", "nbytes", "ndim", "shape", "size")

    def __init__(self, pairs: Layout) -> None:
        self.shape, self.ndim, self.size = pairs.shape[:-1], pairs.ndim - 1, pairs.size // 2
        self.dtype, self.device, self.nbytes = pairs.dtype.to_complex(), pairs.device, pairs.nbytes

    __hash__ = _refuse
    strides = byte_strides = contiguous = dense = span = before = overlaps = property(_refuse)

    def __eq__(self, other: object) -> bool:
        return other is strided

    def __repr__(self) -> str:
        return f"{self.dtype.name}{list(self.shape)}"


def _of_pairs(name: str) -> Any:
    return property(lambda self: getattr(self.pairs, name), doc=getattr(Tensor, name).__doc__)


class ComplexTensor(Paired, Tensor):
    """A tensor of complex numbers. It holds the same `pairs` all its life, and they have its history and gradient."""

    __slots__ = ()
    pairs = vars(DispatchTensor)["storage"]  # reuses the `storage` slot, which a complex tensor does not need
    storage = offset = context = origin = _stored_grad = property(_refuse, _refuse)

    autodiff, grad_fn, kind = _of_pairs("autodiff"), _of_pairs("grad_fn"), _of_pairs("kind")
    retains_grad, _version = _of_pairs("retains_grad"), _of_pairs("_version")

    @property
    def layout(self) -> Any:  # type: ignore[override]
        return Outline(self.pairs.layout)

    @property
    def real(self) -> Tensor:
        return self.pairs.select(-1, 0)

    @real.setter
    def real(self, values: Any) -> None:
        self.pairs[..., 0] = values

    @property
    def imag(self) -> Tensor:
        return self.pairs.select(-1, 1)

    @imag.setter
    def imag(self, values: Any) -> None:
        self.pairs[..., 1] = values

    # Gradients

    @property
    def requires_grad(self) -> bool:
        return self.pairs.requires_grad

    @requires_grad.setter
    def requires_grad(self, enabled: bool) -> None:
        self.pairs.requires_grad = enabled

    def requires_grad_(self, requires_grad: bool = True, *, checkpointing: Checkpointing | None = None) -> Tensor:
        self.pairs.requires_grad_(requires_grad, checkpointing=checkpointing)
        return self

    @property
    def grad(self) -> Tensor | None:
        return paired(self.pairs.grad)

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        if grad is not None and not self._is_like(grad):
            raise ArgumentError(f".grad must be None or a {self.layout} on {self.device}, not {_shown(grad)}")
        self.pairs.grad = unpaired(grad)

    @property
    def data(self) -> Tensor:
        return paired(self.pairs.data)

    @data.setter
    def data(self, values: Tensor) -> None:
        if not isinstance(values, ComplexTensor):
            raise DTypeError(f"a {self.layout} can take only a complex tensor as .data, not {_shown(values)}")
        self.pairs.data = values.pairs

    def detach_(self) -> Tensor:
        self.pairs.detach_()
        return self

    def retain_grad(self) -> None:
        self.pairs.retain_grad()

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> Any:
        def on_pairs(pairs: Tensor) -> Tensor | None:
            gradient = paired(pairs)
            if (changed := hook(gradient)) is not None and not gradient._is_like(changed):
                raise GradientError(f"a hook must return None or a {gradient.layout}, not {_shown(changed)}")
            return unpaired(changed)

        return self.pairs.register_hook(on_pairs if callable(hook) else hook)

    def _is_like(self, other: Any) -> bool:
        return isinstance(other, ComplexTensor) and other.pairs.layout.dense is self.pairs.layout.dense

    # Memory

    def is_contiguous(self, memory_format: MemoryFormat | None = None) -> bool:
        return _is_row_major(memory_format) and self.pairs.is_contiguous()

    def contiguous(self, memory_format: MemoryFormat | None = None) -> Tensor:
        if not _is_row_major(memory_format):
            raise UnsupportedError("a complex tensor cannot have its channels last; leave memory_format out")
        return self if (pairs := self.pairs.contiguous()) is self.pairs else paired(pairs)

    def _is_aligned(self) -> bool:
        """Whether the memory is an array of complex numbers, as other libraries see one."""
        *outer, inner = self.pairs.layout.strides
        return inner == 1 and not any(stride % 2 for stride in outer)

    def stride(self, dim: int | None = None) -> Any:
        if not self._is_aligned():
            raise ShapeError(f"the numbers of this {self.layout} are not a whole stride apart; use .contiguous()")
        strides = tuple(stride // 2 for stride in self.pairs.layout.strides[:-1])
        return strides if dim is None else strides[as_dim(dim, self.ndim)]

    def storage_offset(self) -> int:
        return self.pairs.storage_offset() // 2

    def view(self, *sizes: Any, size: Any = None, dtype: DType | None = None) -> Tensor:
        if dtype is None and not (sizes and isinstance(sizes[0], DType)):
            return paired(self.pairs.view(*self.real.detach().reshape(as_ints(sizes, size)).shape, 2))
        if as_dtype(dtype or sizes[0]) is self.dtype:
            return view_as_complex(view_as_real(self))
        return self.pairs.flatten(-2).view(*sizes, size=size, dtype=dtype)

    def uniform_(self, *args: Any, **kwargs: Any) -> Tensor:
        self.pairs.uniform_(*args, **kwargs)
        return self

    def normal_(self, mean: float = 0.0, std: float = 1.0, **kwargs: Any) -> Tensor:
        self.pairs.normal_(mean, std * 0.5**0.5, **kwargs)  # the two parts share the variance
        return self

    # The host, and other libraries

    def _on_host(self, pairs: Any) -> np.ndarray:
        pairs = np.asarray(pairs, self.pairs.dtype.numpy).reshape(self.pairs.shape)
        return (pairs if pairs.strides[-1] == pairs.itemsize else pairs.copy()).view(self.dtype.numpy)[..., 0]

    def numpy(self, *, force: bool = False) -> np.ndarray:
        return self._on_host(self.pairs.numpy(force=force))

    def tolist(self) -> Any:
        return self._on_host(self.pairs.tolist()).tolist()

    def item(self) -> Any:
        if self.numel() != 1:
            raise ShapeError(f"a {self.layout} is not one number; index it, or reduce it with .sum()")
        return self.reshape(()).tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Tensor:
        return from_numpy(np.array(array))

    def __float__(self) -> NoReturn:
        raise DTypeError(f"a {self.layout} is not a real number; use complex(), .item() or .real")

    __int__ = __float__

    def __dlpack__(self, **options: Any) -> Any:
        if not (is_aligned := self._is_aligned()) and options.get("copy") is False:
            raise capsules.ExchangeError(f"this {self.layout} can only be copied, and copy=False was given")
        capsule = (self.pairs if is_aligned else self.pairs.clone()).__dlpack__(**options)
        described = capsules.opened(capsule).tensor
        described.ndim, described.code, described.bits = self.ndim, capsules.COMPLEX, 8 * self.itemsize
        for dim in range(self.ndim) if described.strides else ():
            described.strides[dim] //= 2
        return capsule

    def __reduce__(self) -> tuple[Any, ...]:
        return paired, (self.pairs,), vars(self) or None

    def __copy__(self) -> Tensor:
        twin = paired(copy.copy(self.pairs), type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        memo[id(self)] = twin = paired(copy.deepcopy(self.pairs, memo))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


def _is_row_major(memory_format: MemoryFormat | None) -> bool:
    return memory_format in (None, MemoryFormat.CONTIGUOUS, MemoryFormat.PRESERVE)


def _shown(value: Any) -> str:
    return f"{value.layout} on {value.device}" if isinstance(value, Tensor) else type(value).__name__


def paired(pairs: Tensor | None, cls: type = ComplexTensor) -> Any:
    """The complex tensor that holds `pairs`, which must be its alone. None gives None, as for a gradient."""
    if pairs is None:
        return None
    tensor: Any = object.__new__(cls)
    tensor.pairs = pairs
    return tensor


@functools.cache
def _complex_class(cls: Any) -> type:
    """The complex kind of a subclass of `Tensor`, such as `Parameter`. It has no name, so a pickle names `cls`."""

    def reduced(self: Any, protocol: Any) -> tuple[Any, ...]:
        return adopt, (cls, self.detach(), self.autodiff.checkpointing), vars(self) or None

    def copied(self: Any, memo: dict[int, Any]) -> Tensor:
        memo[id(self)] = twin = adopt(cls, self.detach().clone(), self.autodiff.checkpointing)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    members = {"__reduce_ex__": reduced, "__deepcopy__": copied, "__module__": __name__}
    return type(cls.__name__, (cls, ComplexTensor), members)


def adopt(cls: Any, data: Tensor, checkpointing: Checkpointing | None = None) -> Tensor:
    """A leaf that is an instance of `cls`, and shares the memory of `data`."""
    kind = ComplexTensor if cls is Tensor else cls if Paired in cls.__mro__ else _complex_class(cls)
    pairs = unpaired(data).detach()
    return paired(pairs.requires_grad_(checkpointing=checkpointing) if checkpointing else pairs, kind)
