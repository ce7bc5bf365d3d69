"""PyTorch's choice among attention kernels. It is a hint about speed, and here there is only one kernel."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator

from autodiff.base.missing import explain_missing as _explain_missing
from dispatch.errors import DTypeError

__all__ = ["SDPBackend", "sdpa_kernel"]
__getattr__ = _explain_missing(__name__)


class SDPBackend(enum.Enum):
    """PyTorch's kernels for `scaled_dot_product_attention`."""

    ERROR = -1
    MATH = 0
    FLASH_ATTENTION = 1
    EFFICIENT_ATTENTION = 2
    CUDNN_ATTENTION = 3
    OVERRIDEABLE = 4


@contextlib.contextmanager
def sdpa_kernel(backends: SDPBackend | list[SDPBackend], set_priority: bool = False) -> Iterator[None]:
    """A block in which PyTorch would use only these kernels. It changes nothing."""
    if not all(isinstance(backend, SDPBackend) for backend in (backends if isinstance(backends, list) else [backends])):
        raise DTypeError(f"sdpa_kernel takes an SDPBackend or a list of them, not {backends!r}")
    yield
