"""Primitives that make or rearrange elements without arithmetic."""

from __future__ import annotations

from typing import Any

import numpy as np

from dispatch import dtypes
from dispatch.devices import Device
from dispatch.errors import DTypeError, IndexingError, ShapeError
from dispatch.layout import Layout, replaced
from dispatch.primitives import numpy_forms
from dispatch.primitives.base import Operand, Primitive, Result

Padding = tuple[tuple[int, int, int], ...]
"""For each dimension, how many elements go before, after and between."""


def _pad_rule(a: Layout, value: Operand, padding: Padding) -> Result:
    shape = tuple(before + n + max(n - 1, 0) * between + after for n, (before, after, between) in zip(a.shape, padding))
    return Result(shape, a.dtype, (a.dtype, a.dtype))


def _concat_rule(*arguments: Any) -> Result:
    *parts, dim = arguments
    first = parts[0]
    for position, part in enumerate(parts):
        if part.ndim != first.ndim or replaced(part.shape, dim, 0) != replaced(first.shape, dim, 0):
            raise ShapeError(
                f"cat: tensor {position} has shape {list(part.shape)} and the first has {list(first.shape)}; "
                f"they may differ only in dimension {dim}"
            )
    dtype = dtypes.promote_ranked((0, part.dtype) for part in parts)
    return Result(replaced(first.shape, dim, sum(part.shape[dim] for part in parts)), dtype, (dtype,) * len(parts))


def _check_index(name: str, a: Layout, index: Layout, dim: int) -> None:
    if index.dtype not in (dtypes.int32, dtypes.int64):
        raise DTypeError(f"{name}: indices must be int64 or int32, not {index.dtype.name}; convert them with .long()")
    if index.ndim != a.ndim or replaced(index.shape, dim, 0) != replaced(a.shape, dim, 0):
        raise ShapeError(f"{name}: indices {list(index.shape)} must match {list(a.shape)} except in dimension {dim}")
    if index.size and not a.size:
        raise IndexingError(f"{name}: dimension {dim} of {a} is empty, so every index is out of range")


def _gather_rule(a: Layout, index: Layout, dim: int) -> Result:
    _check_index("gather", a, index, dim)
    return Result(index.shape, a.dtype)


def _scatter_rule(a: Layout, index: Layout, source: Layout, dim: int) -> Result:
    _check_index("scatter", a, index, dim)
    if source.shape != index.shape:
        raise ShapeError(f"scatter: values {list(source.shape)} and indices {list(index.shape)} must have one shape")
    if source.dtype is not a.dtype:
        raise DTypeError(f"scatter: values {source} must have the dtype of {a}; convert them with .to(dtype)")
    return Result(a.shape, a.dtype)


def _random_rule(seed: Operand, counter: Operand, blocks: int, device: Device) -> Result:
    return Result((blocks, 8), dtypes.int32, (dtypes.int64, dtypes.int64), device)


full = Primitive(
    "full",
    "value",
    "shape dtype device",
    lambda value, shape, dtype, device: Result(shape, dtype, (dtype,), device),
    lambda value, shape, dtype, device: np.full(shape, value),
    numbers="value",
)
arange = Primitive(
    "arange",
    "",
    "size device",
    lambda size, device: Result((size,), dtypes.int64, (), device),
    lambda size, device: np.arange(size),
)
random_bits = Primitive(
    "random_bits", "seed counter", "blocks device", _random_rule, numpy_forms.random_bits, numbers="seed counter"
)
"""Philox4x64-10 at the counters after `counter`, each block as eight 32-bit words."""

pad = Primitive("pad", "a value", "padding", _pad_rule, numpy_forms.pad, numbers="value")
concat = Primitive("concat", "parts", "dim", _concat_rule, lambda *args: np.concatenate(args[:-1], args[-1]))

# A negative index counts from the end. One out of range touches no memory outside `a`; `check_range` reports it.
gather = Primitive("gather", "a index", "dim", _gather_rule, numpy_forms.gather)
scatter = Primitive("scatter", "a index source", "dim", _scatter_rule, numpy_forms.scatter)
"""A copy of `a` with `source` written at `index`. The last of repeated indices wins."""
scatter_add = Primitive("scatter_add", "a index source", "dim", _scatter_rule, numpy_forms.scatter_add)

# Only a captured graph holds these two. Eagerly they are a write in place and a route of the transfer matrix.
splice = Primitive("splice", "a source", "strides offset", lambda a, *_: Result(a.shape, a.dtype), None)
"""A copy of `a` with `source` written through a view."""
transfer = Primitive("transfer", "a", "device", lambda a, device: Result(a.shape, a.dtype, None, device), None)

window = Primitive("window", "a start", "size sparse", lambda a, start, size, sparse: Result((size,), a.dtype), None)
"""`size` elements from a run-time `start` on: a slice whose offset changes between the flushes of a lazy trace.

If `sparse`, a strided view will read only some of them.
"""
