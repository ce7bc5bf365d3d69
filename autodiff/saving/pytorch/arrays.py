"""Makes NumPy's values from what it pickles for them, without trusting its own unpickling with a stranger's bytes."""

from __future__ import annotations

from typing import Any

import numpy as np

from autodiff.saving.plain import object_array
from dispatch.errors import FileFormatError


def dtype(state: Any, code: str, *_: Any) -> np.dtype[Any]:
    result = np.dtype(str(code))
    if result.kind not in "biufcUSO":
        raise FileFormatError(
            f"it holds NumPy values of {result.name}, and only numbers, strings and objects are loaded; "
            "in PyTorch, save their tolist()"
        )
    return np.dtype(result.newbyteorder(state[1]).str)  # which marks this machine's byte order as native


def array(state: Any, *_: Any) -> np.ndarray:
    _version, shape, kind, column_major, data = state
    if isinstance(data, list):  # objects, which are listed row by row in either order
        return object_array(data).astype(kind).reshape(shape)
    return from_buffer(data, kind, shape, "F" if column_major else "C")


def from_buffer(data: Any, kind: np.dtype[Any], shape: Any, order: Any, axes: Any = None) -> np.ndarray:
    """Protocol 5 gives an array's memory as it lies, with the order of its axes if that is not C's or Fortran's."""
    values = np.frombuffer(data.encode(errors="surrogateescape") if isinstance(data, str) else data, kind)
    return (values.reshape(shape, order=order) if axes is None else values.reshape(shape).transpose(axes)).copy()


def scalar(kind: np.dtype[Any], data: Any) -> Any:
    return from_buffer(data, kind, (), "C")[()] if kind.itemsize else kind.type()  # an empty string has no bytes
