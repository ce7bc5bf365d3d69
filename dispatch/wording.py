"""How an error names a value of the wrong type, what it suggests, and which line a warning names."""

import re
import sys
import warnings
from typing import Any

from dispatch.errors import ComplexError

# The modules whose formulas may hold only for real numbers.
_MATHEMATICS = tuple(
    f"autodiff.{name}"
    for name in (
        "amp", "compat", "distributed", "distributions", "functions", "kernels", "linalg", "nn.functional", "nn.init",
        "nn.utils", "optim", "sparse", "special",
    )
)  # fmt: skip


def type_name(value: Any) -> str:
    """A value's type for a message, with its package, since another library's `Tensor` is not ours."""
    kind = type(value)
    package = kind.__module__.partition(".")[0]
    return kind.__name__ if package in ("builtins", "autodiff", "__main__") else f"{package}.{kind.__name__}"


def is_from_torch(value: Any) -> bool:
    """Whether a value is one of PyTorch's classes, or an instance of one."""
    kind = value if isinstance(value, type) else type(value)
    return any(base.__module__.partition(".")[0] == "torch" for base in kind.__mro__)


def conversion_hint(value: Any) -> str:
    """What to do with something that was given in place of a tensor."""
    if hasattr(type(value), "sparse_dim") and not is_from_torch(value):
        return "convert it with .to_dense()"
    return "use autodiff.tensor()" + (", or replace a leftover import of torch" if is_from_torch(value) else "")


def called_function(modules: str | tuple[str, ...] = _MATHEMATICS) -> str | None:
    """The outermost public function of these modules, among those that the user's code is waiting for."""
    name, frame = None, sys._getframe(1)
    while (module := frame.f_globals.get("__name__", "")).startswith(("autodiff.", "dispatch.")) and frame.f_back:
        code, frame = frame.f_code, frame.f_back
        if module.startswith(modules) and not re.search(r"(^|\.)[_<]", code.co_qualname):
            name = code.co_qualname
    return name


def not_for_complex(operation: str | None = None) -> ComplexError:
    """The error of real code. It names the function that the user called, or else `operation`."""
    name = called_function() or operation or called_function("autodiff.") or "this operation"
    return ComplexError(f"{name} does not take complex numbers; work on .real, .imag, .abs() or view_as_real()")


def warn_user(message: str) -> None:
    """Warn at the innermost line that is not the project's own, however many wrappers lie between."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("autodiff", "dispatch"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
