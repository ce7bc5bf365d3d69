"""The older spellings of `autodiff.amp`, without a device."""

from __future__ import annotations

from functools import partial
from typing import Any

from autodiff import amp
from dispatch.dtypes import DType, float16

custom_fwd, custom_bwd = (partial(function, device_type="cuda") for function in (amp.custom_fwd, amp.custom_bwd))


class autocast(amp.autocast):
    """`autodiff.autocast("cuda")`."""

    def __init__(self, enabled: bool = True, dtype: DType = float16, cache_enabled: bool = True) -> None:
        super().__init__("cuda", dtype, enabled, cache_enabled)


class GradScaler(amp.GradScaler):
    """`autodiff.GradScaler("cuda")`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("cuda", *args, **kwargs)
