"""`share_memory_`: CPU tensors whose writes other processes see, as Hogwild and A3C need."""

from __future__ import annotations

import os
import weakref
from multiprocessing.heap import Arena
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np

from autodiff.compat.unsupported import refuse
from autodiff.functions.conversion import adopt
from autodiff.functions.creation import from_numpy
from autodiff.nn import Module
from autodiff.tensor_class import Tensor
from dispatch.dtypes import DType
from dispatch.tensor import Storage

_arenas: weakref.WeakKeyDictionary[Storage, Arena] = weakref.WeakKeyDictionary()


def is_shared(self: Tensor) -> bool:
    return self.storage in _arenas


def share_memory_(self: Tensor) -> Tensor:
    """Move the values into shared memory. Views that were taken earlier stay behind."""
    if not self.is_cpu:
        refuse(f"share_memory on {self.device}", "share a model on the CPU, or use DistributedDataParallel")
    if self.numel() and not is_shared(self):
        self.data = _vector_in(Arena(self.nbytes), self.dtype).view(self.shape).copy_(self.detach())
        ForkingPickler.register(type(self), _sent)
    return self


def share_memory(self: Module) -> Module:
    for tensor in (*self.parameters(), *self.buffers()):
        share_memory_(tensor)
    return self


def _vector_in(arena: Arena, dtype: DType) -> Tensor:
    vector = from_numpy(np.frombuffer(arena.buffer, dtype.numpy))
    _arenas[vector.storage] = arena
    ForkingPickler.register(Tensor, _sent)
    return vector


def _sent(x: Tensor) -> Any:
    if not is_shared(x):
        return x.__reduce__()
    place = (_arenas[x.storage], x.dtype, tuple(x.shape), x.stride(), x.offset)
    return _received, (type(x), x.autodiff.checkpointing, *place), vars(x) or None


def _received(cls: type[Tensor], checkpointing: Any, arena: Arena, dtype: DType, *view: Any) -> Tensor:
    if hasattr(arena, "fd"):  # only the arena that opened a file closes it
        weakref.finalize(arena, os.close, arena.fd)
    ForkingPickler.register(cls, _sent)
    return adopt(cls, _vector_in(arena, dtype).as_strided(*view), checkpointing)
