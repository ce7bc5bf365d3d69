"""The names that a checkpoint may use, what each stands for here, and what to do about any other."""

from __future__ import annotations

import datetime
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from functools import partial
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import Any
from uuid import UUID

import numpy as np

from autodiff.saving.plain import FACTORIES, with_attributes
from autodiff.saving.pytorch import arrays, tensors
from dispatch import dtypes
from dispatch.devices import Device
from dispatch.errors import FileFormatError
from dispatch.layout import Size


def _by_name(*kinds: type) -> dict[str, Any]:
    return {f"{kind.__module__}.{kind.__name__}": kind for kind in kinds}


def _path(flavour: type[PurePath], *parts: str) -> PurePath:
    """Another system's path can only be a pure one."""
    return Path(*parts) if isinstance(Path(), flavour) else flavour(*parts)


_STORAGES = "Bool Byte Char Short Int Long Half BFloat16 Float Double ComplexFloat ComplexDouble"
_DTYPES = (*dtypes.ALL, dtypes.complex64, dtypes.complex128)  # in the order of `_STORAGES`
STORAGE_NAMES = {dtype: f"torch.{name}Storage" for name, dtype in zip(_STORAGES.split(), _DTYPES)}
CONSTANTS: dict[str, Any] = {
    **{name: dtype for dtype, name in STORAGE_NAMES.items()},
    **{f"torch.{dtype.name}": dtype for dtype in _DTYPES},
    **_by_name(*FACTORIES.values(), np.ndarray, *(np.dtype(code).type for code in "?bhilqBHILQefd")),
    "torch.storage.UntypedStorage": dtypes.uint8,
    "torch.Tensor": None,
}

# These are called with a record's arguments.
CALLS: dict[str, Callable[..., Any]] = {
    **_by_name(set, frozenset, range, slice, complex, OrderedDict, Counter, defaultdict, deque, Decimal, Fraction),
    **_by_name(datetime.datetime, datetime.date, datetime.time, datetime.timedelta, datetime.timezone),
    "builtins.bytes": lambda: b"",
    "builtins.bytearray": lambda data=b"": bytearray(memoryview(data)),
    "_codecs.encode": lambda text, encoding: text.encode("latin1"),  # how protocol 2 spells bytes
    "pathlib.PosixPath": partial(_path, PurePosixPath),
    "pathlib.WindowsPath": partial(_path, PureWindowsPath),
    "pathlib.PurePosixPath": PurePosixPath,
    "pathlib.PureWindowsPath": PureWindowsPath,
    "numpy._core.multiarray.scalar": arrays.scalar,
    "numpy._core.numeric._frombuffer": arrays.from_buffer,
    "numpy._core._internal._convert_to_stringdtype_kwargs": lambda coerce: np.dtypes.StringDType(coerce=bool(coerce)),
    "torch.Size": Size,
    "torch.device": Device,
    "torch.torch_version.TorchVersion": str,
    "torch._utils._rebuild_tensor": tensors.view,
    "torch._utils._rebuild_tensor_v2": tensors.tensor,
    "torch._utils._rebuild_parameter": tensors.parameter,
    "torch._utils._rebuild_parameter_with_state": tensors.parameter,
}

# These are called with a record's state, and then its arguments.
CALLS_WITH_STATE: dict[str, Callable[..., Any]] = {
    "argparse.Namespace": lambda state: with_attributes(Namespace(), state),
    "types.SimpleNamespace": lambda state: with_attributes(SimpleNamespace(), state),
    "uuid.UUID": lambda state: UUID(int=state["int"]),
    "numpy.dtype": arrays.dtype,
    "numpy._core.multiarray._reconstruct": arrays.array,
    "torch.nn.parameter.Parameter": tensors.early_parameter,
}

# Advice for a refused name, by the start of that name.
_REMEDIES = {
    "torch.nn.": "save state_dict()s and not whole objects",
    "torch.optim.": "save state_dict()s and not whole objects",
    "torch._utils._rebuild_sparse": "save a sparse tensor's to_dense()",
    "torch._utils._rebuild_qtensor": "save a quantized tensor's dequantize()",
    "torch._utils._rebuild_meta": "give values to the tensors on the meta device",
    "torch._utils._rebuild_tensor_v3": "convert 8-bit floats with float(), and wide unsigned integers with long()",
}


_IF_TRUSTED = (
    ". Or give that name's class to serialization.add_safe_globals. Or, if you trust the file to run code, pass "
    "allow_pickle=True, which under `autodiff run` is weights_only=False"
)


def knows(name: str) -> bool:
    """Whether a name is on the list."""
    return name in CONSTANTS or name in CALLS or name in CALLS_WITH_STATE


def constant(name: str) -> Any:
    """What a name stands for where it is not called."""
    if name not in CONSTANTS:
        raise refusal(name)
    return CONSTANTS[name]


def refusal(name: str, state: Any = None) -> FileFormatError:
    """The error for a name that is off the list. A module of the user's own is known by its state."""
    subject = "torch.nn." if isinstance(state, dict) and "_parameters" in state else name
    can_unpickle = not name.startswith("torch.") or name.startswith("torch.nn.")
    return FileFormatError(
        f"it refers to {name}, and only dense tensors and plain values are loaded; in PyTorch, {remedy(subject)}"
        + _IF_TRUSTED * can_unpickle
    )


def remedy(name: str) -> str:
    """What to save in place of a value that needs this name."""
    return next(
        (remedy for start, remedy in _REMEDIES.items() if name.startswith(start)),
        "replace that value with dicts, lists, numbers or strings, or save the state_dict() without it",
    )
