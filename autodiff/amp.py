"""Mixed precision is accepted, so that scripts run, but every operation keeps its operands' dtype."""

from __future__ import annotations

import warnings
from contextlib import ContextDecorator
from typing import TYPE_CHECKING, Any

from autodiff.missing import explain_missing
from dispatch.dtypes import DType

if TYPE_CHECKING:
    from autodiff.optim import Optimizer

_warned = False


def _warn_once() -> None:
    global _warned
    if not _warned:
        _warned = True
        warnings.warn("autocast and GradScaler change nothing here: float32 models stay in float32", stacklevel=3)


class autocast(ContextDecorator):
    """A block or decorator that changes no dtype."""

    def __init__(
        self, device_type: str, dtype: DType | None = None, enabled: bool = True, cache_enabled: bool | None = None
    ) -> None:
        if enabled:
            _warn_once()

    def __enter__(self) -> autocast:
        return self

    def __exit__(self, *exception: object) -> None:
        return None


class GradScaler:
    """A scaler whose scale is always 1, as float32 gradients need no other. It never skips a step."""

    def __init__(
        self,
        device: str = "cuda",
        init_scale: float = 65536.0,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        if enabled:
            _warn_once()

    def scale(self, outputs: Any) -> Any:
        """`outputs`, unchanged."""
        return outputs

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Step the optimizer, whatever its gradients hold."""
        return optimizer.step(*args, **kwargs)

    def unscale_(self, optimizer: Optimizer) -> None:
        """The gradients were never scaled."""

    def update(self, new_scale: Any = None) -> None:
        """The scale stays 1."""

    def get_scale(self) -> float:
        """Always 1."""
        return 1.0

    def is_enabled(self) -> bool:
        """Always false."""
        return False

    def state_dict(self) -> dict[str, Any]:
        """Empty, since there is no scale to save."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """A saved scale is of no use."""


__getattr__ = explain_missing(__name__)
