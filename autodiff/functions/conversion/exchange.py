"""Sharing memory with other libraries, by DLPack and `__cuda_array_interface__`.

All of the project's work on a GPU is queued on the legacy default stream, which both protocols call 1.
"""

from __future__ import annotations

import contextlib
import weakref
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from autodiff.functions.conversion import capsules
from autodiff.functions.conversion.capsules import ExchangeError
from autodiff.functions.conversion.complexes import view_as_complex
from autodiff.functions.conversion.host import on_loan
from dispatch import dtypes, execute, registry
from dispatch.backend import Backend
from dispatch.devices import CPU, Device, DeviceLike
from dispatch.errors import DeviceUnavailableError, DTypeError, MissingAttributeError
from dispatch.layout import layout_of, row_major
from dispatch.registry import backend_for
from dispatch.tensor import DispatchTensor, Storage, new_tensor

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor

__all__ = ["from_dlpack", "to_dlpack"]

_HOST, _GPU, _PINNED_HOST = 1, 2, 3  # DLPack's device types
_OUR_STREAM, _NO_WAITING = 1, -1
# Out


def _exported(tensor: Tensor) -> Any:
    execute.refuse_capture("sharing a tensor with another library", "return the tensor and share it outside")
    if tensor.requires_grad:
        raise ExchangeError("a tensor that requires grad cannot be shared with another library; .detach() it")
    loan = execute.lend(tensor)
    array = backend_for(tensor.device).export((tensor.storage.buffer, tensor.offset), tensor.layout)
    if isinstance(array, np.ndarray):
        return on_loan(array, loan)
    if array is not None:
        weakref.finalize(array, lambda loan: None, loan).atexit = False  # a capsule keeps its array alive
    return array


def dlpack_device(self: Tensor) -> tuple[int, int]:
    """What DLPack calls to learn where a tensor is."""
    if (device_type := backend_for(self.device).dlpack_type) is None:
        raise ExchangeError(f"a tensor on {self.device} cannot be shared by DLPack; use .cpu() first")
    return device_type, self.device.index


def dlpack(
    self: Tensor, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
) -> Any:
    """What another library's `from_dlpack` calls. Work that it queues on `stream` sees all that was queued here."""
    moves = dl_device is not None and tuple(dl_device) == (_HOST, 0) and self.device is not CPU
    # Some libraries abort on a negative stride, and none knows of a storage that refuses writes.
    unshareable = self.storage.refusal or min(self.layout.strides, default=0) < 0
    if (moves or unshareable) and copy is False:
        raise ExchangeError(f"this {self.layout} on {self.device} can only be copied, and copy=False was given")
    if copied := (moves or unshareable or copy) and not self.requires_grad:
        self = execute.move(self, CPU) if moves else execute.copy(self)
    array, where = _exported(self), dlpack_device(self)
    if dl_device is not None and tuple(dl_device) != where:
        raise ExchangeError(f"a tensor on {self.device} cannot be shared as DLPack device {dl_device}; move it first")
    if where[0] != _HOST:
        if stream not in (None, _OUR_STREAM, _NO_WAITING):
            backend_for(self.device).synchronize()  # the array's library would wait for its own current stream
        stream = _NO_WAITING
    capsule = array.__dlpack__(stream=stream, **({"max_version": max_version} if max_version else {}))
    if self.dtype is dtypes.bfloat16:
        capsules.opened(capsule).tensor.code = capsules.BFLOAT
    if copied and isinstance(managed := capsules.opened(capsule), capsules.Versioned):
        managed.flags |= capsules.IS_COPIED
    return capsule


def to_dlpack(tensor: Tensor) -> Any:
    """A DLPack capsule that shares a tensor's memory. Most libraries take the tensor itself."""
    return tensor.__dlpack__()


def cuda_array_interface(self: Tensor) -> dict[str, Any]:
    """What CuPy and Numba read. Only a tensor on a CUDA device has it."""
    if backend_for(self.device).dlpack_type != _GPU:
        raise MissingAttributeError(f"a tensor on {self.device} has no __cuda_array_interface__; use .cuda() first")
    if self.dtype is dtypes.bfloat16:
        raise DTypeError("__cuda_array_interface__ cannot describe bfloat16; use DLPack, or .float()")
    interface = _exported(self).__cuda_array_interface__
    self.storage.loans += 1  # for good, since this protocol never says that the other library has finished
    return {**interface, "version": 3, "stream": _OUR_STREAM}


# In


def from_dlpack(ext_tensor: Any, *, device: DeviceLike | None = None, copy: bool | None = None) -> Tensor:
    """A tensor that shares the memory of another library's array, or of a DLPack capsule.

    Read-only or reversed memory is copied. An object with only `__cuda_array_interface__` is taken too.
    """
    execute.refuse_capture("from_dlpack", "convert outside, and pass the tensor in")
    is_ours = isinstance(ext_tensor, DispatchTensor)
    tensor, shareable = (ext_tensor.detach(), True) if is_ours else _taken(_capsule(ext_tensor))
    target = tensor.device if device is None else Device(device)
    if target is tensor.device and shareable and not copy:
        return tensor
    if copy is False:
        raise ExchangeError(f"from_dlpack: this {tensor.layout} can only be copied to {target}, and copy is False")
    return tensor.to(target, copy=True)


def _capsule(source: Any) -> Any:
    """A capsule whose memory is ready for work on our stream."""
    if type(source).__name__ == "PyCapsule":
        return source
    if not hasattr(source, "__dlpack__"):
        if not hasattr(source, "__cuda_array_interface__"):
            raise DTypeError(f"from_dlpack: a {type(source).__name__} has no __dlpack__; use autodiff.tensor()")
        address = source.__cuda_array_interface__["data"][0]
        index = _gpu_arrays(0).cuda.runtime.pointerGetAttributes(address).device if address else 0
        source = _gpu_arrays(max(index, 0)).asarray(source)  # negative for the host's memory
    (device_type, index), stream = source.__dlpack_device__(), {}
    if device_type == _GPU:
        _gpu_arrays(index)  # a producer takes the stream to be its current device's
        stream = {"stream": _OUR_STREAM}
    try:
        return source.__dlpack__(**stream, max_version=(1, 0))
    except TypeError:  # from before DLPack had versions
        return source.__dlpack__(**stream)


def _gpu_arrays(index: int) -> Any:
    """Makes a GPU the current one, and gives its array library."""
    return _backend(_GPU, index).array_module()


def _backend(device_type: int, index: int) -> Backend:
    if device_type in (_HOST, _PINNED_HOST):
        return backend_for(CPU)
    for kind in registry.kinds():
        with contextlib.suppress(DeviceUnavailableError):
            if (backend := backend_for(Device(kind, index))).dlpack_type == device_type:
                return backend
    raise ExchangeError(f"from_dlpack: no device here is DLPack's ({device_type}, {index}); see `autodiff devices`")


class _Borrowed(SimpleNamespace):
    """Another library's memory, described for an array module. It is given back when this is dropped."""


def _taken(capsule: Any) -> tuple[Tensor, bool]:
    """A view of a capsule's memory, and whether it may be shared. Read-only or reversed memory must be copied."""
    managed = capsules.opened(capsule)
    described = managed.tensor
    dtype, backend = capsules.dtype_of(described), _backend(described.device_type, described.device_index)
    shape = tuple(described.shape[n] for n in range(described.ndim))
    strides = tuple(described.strides[: len(shape)]) if described.strides else row_major(shape)
    if is_complex := dtype.is_complex:
        dtype, shape, strides = dtype.to_real(), (*shape, 2), (*(2 * stride for stride in strides), 1)
    finished = view_as_complex if is_complex else lambda tensor: tensor
    address = (described.data or 0) + described.byte_offset
    if address % dtype.itemsize:
        raise ExchangeError(f"from_dlpack: the memory is not aligned for {dtype.name}; copy the array first")
    capsules.take(capsule, loan := _Borrowed())

    layout = layout_of(shape, dtype, backend.device, strides)
    if not layout.size:
        return finished(new_tensor(Storage(backend.allocate(layout.dense), layout.dense), layout.dense)), True
    reaches = [(n - 1) * stride for n, stride in zip(shape, strides)]
    before, span = -sum(reach for reach in reaches if reach < 0), 1 + sum(map(abs, reaches))
    interface = {"version": 3, "shape": (span * dtype.itemsize,), "typestr": "|u1"}
    interface["data"] = (address - before * dtype.itemsize, False)
    setattr(loan, "__array_interface__" if backend.dlpack_type == _HOST else "__cuda_array_interface__", interface)
    array = backend.array_module().asarray(loan)  # type: ignore[union-attr]
    buffer = backend.adopt(array.view(dtype.numpy) if backend.dlpack_type == _HOST else array)
    storage = Storage(buffer, layout_of((span,), dtype, backend.device), loans=1)
    tensor = new_tensor(storage, layout.dense if layout.contiguous else layout, before)
    return finished(tensor), not before and not managed.flags & capsules.READ_ONLY
