"""A tensor as text."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from dispatch import dtypes, execute
from dispatch import primitives as P
from dispatch.devices import CPU, Kind
from dispatch.errors import ArgumentError, DTypeError

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor

_PREFIX = "tensor("
_DEFAULTS: dict[str, Any] = {"precision": 4, "threshold": 1000, "edgeitems": 3, "linewidth": 80, "sci_mode": None}
_PROFILES = {"default": {}, "short": {"precision": 2, "edgeitems": 2}, "full": {"threshold": sys.maxsize}}
_options = dict(_DEFAULTS)


def set_printoptions(
    precision: int | None = None,
    threshold: float | None = None,
    edgeitems: int | None = None,
    linewidth: int | None = None,
    profile: str | None = None,
    sci_mode: bool | None = None,
) -> None:
    """Choose how tensors print. `profile` is `"default"`, `"short"` or `"full"`."""
    execute.refuse_capture("set_printoptions", "call it outside")
    if profile is not None:
        if profile not in _PROFILES:
            raise ArgumentError(f"set_printoptions: profile must be one of {', '.join(_PROFILES)}, not {profile!r}")
        _options.update(_DEFAULTS | _PROFILES[profile])
    given = {"precision": precision, "threshold": threshold, "edgeitems": edgeitems, "linewidth": linewidth}
    _options.update({name: value for name, value in given.items() if value is not None}, sci_mode=sci_mode)


def _shown(tensor: Tensor) -> np.ndarray:
    """Of a large tensor only the edges are read, and one more element to stand where the `...` goes."""
    edge = _options["edgeitems"]
    for dim, n in enumerate(tensor.shape) if tensor.layout.size > _options["threshold"] else ():
        if n > 2 * edge + 1:
            ends = (tensor.narrow(dim, 0, edge), tensor.narrow(dim, n - edge, edge))
            tensor = execute.run(P.concat, (ends[0], tensor.narrow(dim, 0, 1), ends[1]), (dim,))
    array = execute.to_host(tensor)
    return array.astype(np.float64) if tensor.dtype.is_floating_point else array


def _float_format(array: np.ndarray) -> Callable[[Any], str]:
    sizes = np.abs(array[np.isfinite(array) & (array != 0)])
    scientific = _options["sci_mode"]
    if scientific is None and sizes.size:
        scientific = sizes.max() > min(1e8, 1000 * sizes.min()) or sizes.min() < 1e-4
    spec = (
        f".{_options['precision']}e"
        if scientific
        else "#.0f"
        if np.all(sizes % 1 == 0)
        else f".{_options['precision']}f"
    )
    return lambda value: format(value, spec)


def _shown_complex(tensor: Tensor) -> tuple[np.ndarray, Callable[[Any], str]]:
    array = _shown(tensor.real).astype(complex)
    array.imag = _shown(tensor.imag)
    first, second = _float_format(array.real), _float_format(array.imag)
    return array, lambda value: f"{first(value.real)}+{second(value.imag)}j".replace("+-", "-")


def _body(tensor: Tensor) -> str:
    if tensor.dtype.is_complex:
        array, text = _shown_complex(tensor.detach())
    else:
        array = _shown(tensor.detach())
        text = _float_format(array) if tensor.dtype.is_floating_point else str
    width = max((len(text(value)) for value in array.flat), default=0)
    return np.array2string(
        array,
        max_line_width=_options["linewidth"] + 1,
        separator=", ",
        prefix=_PREFIX,
        formatter={"all": lambda value: text(value).rjust(width)},
        threshold=0 if tensor.layout.size > _options["threshold"] else sys.maxsize,
        edgeitems=_options["edgeitems"],
    )


def describe(self: Tensor) -> str:
    """`repr`: the values, then whatever of the device, dtype and context is not the default."""
    if self.kind == Kind.CAPTURE or execute.is_dry_run():
        return f"{_PREFIX}{self.layout})"
    has_values = self.layout.size and not self.is_meta
    default = dtypes.default_float()
    implied = (default, default.to_complex(), dtypes.int64, dtypes.bool) if has_values else (default,)
    notes = [
        self.device is not CPU and f"device='{self.device}'",
        (self.is_meta or (not has_values and self.ndim > 1)) and f"size={tuple(self.shape)}",
        self.dtype not in implied and f"dtype={self.dtype}",
        self.requires_grad and ("requires_grad=True" if self.is_leaf else f"grad_fn={self.grad_fn}"),
    ]
    return f"{_PREFIX}{', '.join(['...' if self.is_meta else _body(self), *(note for note in notes if note)])})"


def formatted(self: Tensor, spec: str) -> str:
    """`format`: a 0-d tensor formats as its number, and so does any of one element given a `spec`."""
    if not spec and (self.ndim or self.kind in (Kind.CAPTURE, Kind.META) or execute.is_dry_run()):
        return repr(self)
    if self.layout.size != 1:
        raise DTypeError(
            f"the format {spec!r} needs one number, not a {self.layout}; use set_printoptions or .tolist()"
        )
    return format(self.item(), spec)
