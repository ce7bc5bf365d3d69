"""Mixed precision: `autocast`, and loss scaling."""

from autodiff.amp.blocks import autocast, custom_bwd, custom_fwd, get_autocast_dtype, is_autocast_enabled
from autodiff.amp.scaler import GradScaler
from autodiff.base.missing import explain_missing as _explain_missing

__all__ = ["GradScaler", "autocast", "custom_bwd", "custom_fwd", "get_autocast_dtype", "is_autocast_enabled"]

__getattr__ = _explain_missing(__name__)
