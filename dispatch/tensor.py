"""The dispatch tensor: a view of a storage, with a backend kind and an autodiff context."""

from __future__ import annotations

from typing import Any, Literal

from dispatch.devices import Device, Kind
from dispatch.dtypes import DType
from dispatch.errors import CaptureError
from dispatch.layout import Layout, Size

Checkpointing = Literal["none", "balanced"]


class Disabled:
    """The context of a tensor that gradients treat as a constant."""

    __slots__ = ()
    enabled = False
    node = None
    checkpointing = None

    def __repr__(self) -> str:
        return "Disabled"


class Enabled:
    """The context of a tracked tensor. It owns the tensor's graph node, which is opaque here."""

    __slots__ = ("checkpointing", "node")
    enabled = True

    def __init__(self, node: Any, checkpointing: Checkpointing = "none") -> None:
        self.node = node
        self.checkpointing = checkpointing

    def __repr__(self) -> str:
        return f"Enabled(checkpointing={self.checkpointing!r})"


DISABLED = Disabled()


class Storage:
    """A backend's buffer, shared by views. `layout` is the row-major one that it was made for."""

    __slots__ = ("__weakref__", "buffer", "data_writes", "layout", "loans", "refusal", "slot", "trace", "writes")
    trace: Any  # these two are set only by lazy mode; see `dispatch.storages.pending`
    slot: int

    def __init__(self, buffer: Any, layout: Layout, loans: int = 0) -> None:
        self.buffer = buffer
        self.layout = layout
        self.writes = 0  # moves whenever the contents may have changed
        self.data_writes = 0  # how many of those came through `.data`, which a backward pass overlooks
        self.loans = loans  # how many arrays of other libraries share the memory
        self.refusal: str | None = None  # why writes are refused, if they are

    @property
    def version(self) -> int:
        """Moves with each write that makes a value saved for a backward pass out of date."""
        return self.writes - self.data_writes

    @property
    def actual(self) -> Storage:
        """This storage or, if it is only an alias, the storage that it aliases, so that a graph sees the two as one."""
        return self


class CapturedStorage(Storage):
    """The storage of a value that has been recorded but not computed."""

    __slots__ = ()

    def __init__(self, layout: Layout) -> None:
        self.layout, self.refusal = layout, None
        self.writes = self.data_writes = self.loans = 0

    @property
    def buffer(self) -> Any:
        raise CaptureError(
            "this tensor was made while a call was captured for `ad.capture` or `.plan()`, and has no values"
        )

    def fill(self, buffer: Any) -> None:
        """Become an ordinary storage, for every tensor that views this one."""
        storage: Storage = self
        storage.__class__ = Storage
        storage.buffer = buffer


class DispatchTensor:
    """What every operation dispatches on. `autodiff.Tensor` adds gradients and methods."""

    __slots__ = ("__weakref__", "context", "layout", "offset", "origin", "storage")
    storage: Storage
    layout: Layout
    offset: int
    context: Disabled | Enabled
    origin: Any  # for a view, how it was made; opaque here

    @property
    def shape(self) -> Size:
        """The size of each dimension."""
        return self.layout.shape

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return self.layout.ndim

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self.layout.dtype

    @property
    def device(self) -> Device:
        """Where the values are."""
        return self.layout.device

    @property
    def kind(self) -> str:
        """The kind of backend that holds the values, or `"capture"` while they are only recorded."""
        return Kind.CAPTURE if isinstance(self.storage, CapturedStorage) else self.layout.device.type

    @property
    def autodiff(self) -> Disabled | Enabled:
        return self.context


_result_class: type[DispatchTensor] = DispatchTensor
_new = object.__new__


def use_tensor_class(cls: type[DispatchTensor]) -> None:
    """Make every result an instance of `cls`, so that a tensor is one object and not a wrapper."""
    global _result_class
    _result_class = cls


def new_tensor(storage: Storage, layout: Layout, offset: int = 0) -> Any:
    """A tensor that views `storage` and does not require grad."""
    tensor = _new(_result_class)
    tensor.storage = storage
    tensor.layout = layout
    tensor.offset = offset
    tensor.context = DISABLED
    tensor.origin = None
    return tensor


def shown_by(tensor: DispatchTensor) -> tuple[Storage, Layout, int]:
    """Which elements a tensor shows. Setting `.data`, or a reshape in place, changes that."""
    return tensor.storage, tensor.layout, tensor.offset


def fills_storage(tensor: DispatchTensor) -> bool:
    """Whether a tensor is all of its storage, in the same order."""
    return tensor.layout.contiguous and tensor.layout.size == tensor.storage.layout.size


def wrap(buffer: Any, layout: Layout) -> Any:
    """A tensor that owns a new row-major buffer. Every operation ends here, so both constructors are inlined."""
    tensor, storage = _new(_result_class), _new(Storage)
    storage.buffer = buffer
    storage.layout = tensor.layout = layout
    storage.writes = storage.data_writes = storage.loans = tensor.offset = 0
    storage.refusal = tensor.origin = None
    tensor.storage = storage
    tensor.context = DISABLED
    return tensor
