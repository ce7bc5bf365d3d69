"""From samples to tensors."""

from __future__ import annotations

import copy
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from autodiff.functions.creation import tensor
from autodiff.functions.shapes import stack
from autodiff.tensor_class import Tensor
from dispatch.errors import DTypeError, ShapeError

_TEXT = str | bytes


def default_collate(batch: Sequence[Any]) -> Any:
    """Stack samples along a new first dimension, keeping the tuples, lists and dicts around their values."""
    first = batch[0]
    if isinstance(first, _TEXT):
        return batch
    if isinstance(first, Tensor):
        _require_equal([tuple(sample.shape) for sample in batch], "shapes")
        return stack(list(batch))
    if _is_array(first):
        arrays = [_as_array(sample) for sample in batch]
        _require_equal([array.shape for array in arrays], "shapes")
        return tensor(np.stack(arrays))
    if isinstance(first, int | float | complex):
        return tensor(np.array(batch))
    if isinstance(first, Mapping):
        return _like(first, {key: default_collate([sample[key] for sample in batch]) for key in first})
    if isinstance(first, Sequence):
        _require_equal([len(sample) for sample in batch], "lengths")
        return _like(first, [default_collate(column) for column in zip(*batch)])
    raise DTypeError(
        f"default_collate: cannot batch a {type(first).__name__}; return tensors, arrays, numbers or strings, "
        "in tuples, lists or dicts, or give the loader a collate_fn"
    )


def default_convert(data: Any) -> Any:
    """One sample with its arrays as tensors, for a loader that does not batch."""
    if isinstance(data, Tensor | _TEXT):
        return data
    if _is_array(data):
        array = _as_array(data)
        return data if array.dtype.kind in "SUO" else tensor(array)
    if isinstance(data, Mapping):
        return _like(data, {key: default_convert(value) for key, value in data.items()})
    return _like(data, [default_convert(item) for item in data]) if isinstance(data, Sequence) else data


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) or hasattr(value, "__dlpack__")


def _as_array(value: Any) -> np.ndarray:
    return (
        np.from_dlpack(value)
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
        else np.asarray(value)
    )


def _like(container: Any, contents: Any) -> Any:
    """New contents in a named tuple or a mapping of the sample's own type. Other sequences become lists."""
    if isinstance(container, MutableMapping):
        container = copy.copy(container)
        container.update(contents)
        return container
    return type(container)(*contents) if hasattr(container, "_fields") else contents


def _require_equal(sizes: list[Any], what: str) -> None:
    for position, size in enumerate(sizes):
        if size != sizes[0]:
            raise ShapeError(
                f"default_collate: samples 0 and {position} of a batch have {what} {sizes[0]} and {size}; "
                "pad them in a collate_fn"
            )
