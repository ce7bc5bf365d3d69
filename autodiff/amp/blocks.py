"""Turns `autocast` on and off. `functions/autocasting.py` has its rules."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from autodiff.functions.autocasting import converted
from autodiff.tape.modes import Autocast, Function, autocasting, entering, mode
from dispatch.devices import Device
from dispatch.dtypes import DType, bfloat16, float16, float32
from dispatch.errors import ArgumentError
from dispatch.wording import warn_user


def _block_for(device_type: str) -> Autocast | None:
    meant = Device(device_type).type
    return next((block for block in mode.autocast if block.device_type == meant), None)


def is_autocast_enabled(device_type: str = "cuda") -> bool:
    """Whether this thread is inside an `autocast` block for this type of device."""
    return _block_for(device_type) is not None


def get_autocast_dtype(device_type: str) -> DType:
    """The dtype of the `autocast` block for this type of device, or the one that such a block has by default."""
    if (block := _block_for(device_type)) is not None:
        return block.dtype
    return bfloat16 if device_type == "cpu" else float16


class autocast:
    """A block or decorator in which matmuls, convolutions and attention take 16-bit operands, on one type of device.

    Losses, and whatever else needs the range, are computed in float32. `cache_enabled` is only a hint.
    """

    _guarded = ("_block", "_is_enabled")  # see `compiler.guards.discovery`

    def __init__(
        self, device_type: str, dtype: DType | None = None, enabled: bool = True, cache_enabled: bool | None = None
    ) -> None:
        dtype = get_autocast_dtype(device_type) if dtype is None else dtype
        if not isinstance(dtype, DType):
            raise ArgumentError(f"autocast: dtype must be autodiff.bfloat16 or autodiff.float16, not {dtype!r}")
        if enabled and dtype not in (bfloat16, float16, float32):
            warn_user(f"autocast stays off: it takes bfloat16 or float16, not {dtype.name}")
            enabled = False
        self._block, self._is_enabled = Autocast(Device(device_type).type, dtype, str(device_type)), bool(enabled)

    def __enter__(self) -> autocast:
        mode.outer_autocast.append(mode.autocast)
        others = tuple(block for block in mode.autocast if block.device_type != self._block.device_type)
        mode.autocast = (*others, self._block) if self._is_enabled else others
        return self

    def __exit__(self, *exception: object) -> None:
        mode.autocast = mode.outer_autocast.pop()

    def __call__(self, function: Function) -> Function:
        return entering(self, function)


def custom_fwd(fwd: Any = None, *, device_type: str, cast_inputs: DType | None = None) -> Any:
    """Decorates a `Function`'s `forward`. Under `autocast`, `cast_inputs` casts its operands and turns autocast off."""
    if fwd is None:
        return functools.partial(custom_fwd, device_type=device_type, cast_inputs=cast_inputs)

    @functools.wraps(fwd)
    def forward(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        if cast_inputs is None or not is_autocast_enabled(device_type):
            ctx._autocast = mode.autocast
            return fwd(ctx, *args, **kwargs)
        args, kwargs = converted((args, kwargs), Device(device_type).type, cast_inputs)
        with autocast(device_type, enabled=False):
            ctx._autocast = mode.autocast
            return fwd(ctx, *args, **kwargs)

    return forward


def custom_bwd(bwd: Callable[..., Any] | None = None, *, device_type: str) -> Any:
    """Decorates a `Function`'s `backward`, which then runs under the same `autocast` as its `custom_fwd` did."""
    if bwd is None:
        return functools.partial(custom_bwd, device_type=device_type)

    @functools.wraps(bwd)
    def backward(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(ctx, "_autocast"):
            raise ArgumentError("custom_bwd needs the Function's forward to be decorated with custom_fwd")
        with autocasting(ctx._autocast):
            return bwd(ctx, *args, **kwargs)

    return backward
