"""The switches of `torch.backends`. The real backends are in the top-level package `backends`."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from autodiff.base import runtime
from autodiff.base.missing import explain_missing


class _Absent:
    """A library or a kind of device that is never used here."""

    enabled = False

    def is_available(self) -> bool:
        return False

    is_built = is_available


class _Cudnn(_Absent):
    """Convolutions are generated kernels, so all but `deterministic` are hints."""

    benchmark = allow_tf32 = False

    def version(self) -> None:
        return None

    @contextlib.contextmanager
    def flags(self, enabled: bool = False, *, deterministic: bool = False, **hints: Any) -> Iterator[None]:
        before, self.deterministic = self.deterministic, deterministic
        try:
            yield
        finally:
            runtime.use_deterministic_algorithms(before)

    @property
    def deterministic(self) -> bool:
        return runtime.are_deterministic_algorithms_enabled()

    @deterministic.setter
    def deterministic(self, required: bool) -> None:
        if required:  # False only permits, so it does not undo `use_deterministic_algorithms(True)`
            runtime.use_deterministic_algorithms(True)


class _Matmul:
    """`set_float32_matmul_precision`, as one switch."""

    @property
    def allow_tf32(self) -> bool:
        return runtime.get_float32_matmul_precision() != "highest"

    @allow_tf32.setter
    def allow_tf32(self, allowed: bool) -> None:
        runtime.set_float32_matmul_precision("high" if allowed else "highest")

    @property
    def fp32_precision(self) -> str:
        return "tf32" if self.allow_tf32 else "ieee"

    @fp32_precision.setter
    def fp32_precision(self, precision: str) -> None:
        self.allow_tf32 = precision == "tf32"


class _Cuda:
    """The attention switches choose among PyTorch's kernels, so here they are hints."""

    matmul = _Matmul()

    def is_built(self) -> bool:
        return True

    def enable_flash_sdp(self, enabled: bool) -> None:
        """There is one attention."""

    enable_mem_efficient_sdp = enable_math_sdp = enable_flash_sdp


cuda, cudnn, mps, mkl, mkldnn = _Cuda(), _Cudnn(), _Absent(), _Absent(), _Absent()

# Scripts import these as modules, as in `import torch.backends.cudnn as cudnn`, but a module cannot have properties.
_as_modules: dict[str, Any] = {"cuda": cuda, "cudnn": cudnn, "mps": mps, "mkl": mkl, "mkldnn": mkldnn}
sys.modules.update({f"{__name__}.{name}": switches for name, switches in _as_modules.items()})

__getattr__ = explain_missing(__name__)
