"""Carries objects between the training process and a worker.

A message is a list of *frames*: a pickle, and then its large arrays, which pickle's protocol 5 leaves out of band.
Each frame is read from the socket straight into the memory that its tensor will keep. A `multiprocessing` pipe would
have the training process copy each batch several times, and that process is the one that feeds the GPU.
"""

from __future__ import annotations

import io
import pickle
import socket
import struct
from multiprocessing.connection import wait
from typing import Any

import numpy as np

from autodiff.tensor_class import Tensor
from dispatch.devices import CPU
from dispatch.dtypes import as_dtype
from dispatch.layout import layout_of
from dispatch.tensor import wrap

Frames = list[Any]

_LEAST_FRAME = 1 << 16  # bytes; a smaller array is not worth system calls of its own
_WORD = struct.Struct("Q")


class _Pickler(pickle.Pickler):
    def reducer_override(self, x: Any) -> Any:
        is_plain = type(x) is Tensor and x.device is CPU and not x.requires_grad and not vars(x)
        return (_owning, (x.contiguous().numpy(),)) if is_plain else NotImplemented


def _owning(array: np.ndarray) -> Tensor:
    """A tensor on an array that has just been unpickled, and that nothing else refers to."""
    layout = layout_of(array.shape, as_dtype(array.dtype), CPU)
    return wrap(np.require(array, requirements=["C", "WRITEABLE", "ALIGNED"]), layout)


def packed(value: Any) -> Frames:
    """The frames of a value. They are copies, since a dataset may reuse its arrays before the frames are sent."""
    arrays: Frames = []

    def stays_in_band(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _LEAST_FRAME:
            return True
        arrays.append(np.array(buffer.raw()))
        return False

    _Pickler(file := io.BytesIO(), 5, buffer_callback=stays_in_band).dump(value)
    return [file.getvalue(), *arrays]


def unpacked(frames: Frames) -> Any:
    return pickle.loads(frames[0], buffers=frames[1:])


class Channel:
    """One end of a socket pair. Reading raises `EOFError` once the other end has closed."""

    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        end.setblocking(True)  # whatever `socket.setdefaulttimeout` was given

    def send(self, frames: Frames) -> None:
        header = struct.pack(f"{len(frames) + 1}Q", len(frames), *map(len, frames))
        for part in (header + frames[0], *frames[1:]):
            self._socket.sendall(part)

    def has_message(self, timeout: float | None) -> bool:
        return bool(wait([self._socket], timeout))

    def receive(self) -> Frames:
        (count,) = _WORD.unpack(self._read(_WORD.size))
        return [self._read(size) for (size,) in _WORD.iter_unpack(self._read(count * _WORD.size))]

    def _read(self, size: int) -> Any:
        unfilled = frame = np.empty(size, np.uint8).data
        while unfilled:
            if not (count := self._socket.recv_into(unfilled, len(unfilled), socket.MSG_WAITALL)):
                raise EOFError
            unfilled = unfilled[count:]
        return frame

    @property
    def closed(self) -> bool:
        return self._socket.fileno() < 0

    def close(self) -> None:
        self._socket.close()
