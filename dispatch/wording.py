"""How an error names a value of the wrong type, what it suggests, and which of the user's lines a message names."""

import contextlib
import functools
import os
import re
import sys
import warnings
from typing import Any

from dispatch.errors import ComplexError

_ROOT = os.path.dirname(os.path.dirname(__file__))
OWN_CODE = tuple(os.path.join(_ROOT, package, "") for package in ("autodiff", "backends", "dispatch"))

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
    """The outermost public function of these modules, on the call stack between the user's code and here."""
    name, frame = None, sys._getframe(1)
    while (module := frame.f_globals.get("__name__", "")).startswith(("autodiff.", "dispatch.")) and frame.f_back:
        code, frame = frame.f_code, frame.f_back
        if module.startswith(modules) and not re.search(r"(^|\.)[_<]", code.co_qualname):
            name = code.co_qualname
    return name


def not_for_complex(operation: str | None = None) -> ComplexError:
    """The error for a complex value in real-only code. It names the function the user called, or else `operation`."""
    name = called_function() or operation or called_function("autodiff.") or "this operation"
    return ComplexError(f"{name} does not take complex numbers; work on .real, .imag, .abs() or view_as_real()")


def _user_frame() -> tuple[Any, int]:
    """The innermost frame that is not the project's own, and how far it is from the caller's."""
    frame: Any = sys._getframe(1)
    distance = 0
    while _is_passed_over(frame.f_code.co_filename) and frame.f_back:
        frame, distance = frame.f_back, distance + 1
    return frame, distance


@functools.lru_cache(maxsize=1 << 10)
def _is_passed_over(filename: str) -> bool:
    return filename.startswith(OWN_CODE) or filename == contextlib.__file__


def user_line() -> str:
    """The file and line of the user's call."""
    frame, _ = _user_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def warn_user(message: str) -> None:
    """Warn at the user's call, however many wrappers lie between. A compiled function that warns runs lazily."""
    warnings.warn(message, stacklevel=1 + _user_frame()[1])
