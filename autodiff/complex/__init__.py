"""Complex tensors. Each holds one real tensor, its `pairs`, whose last dimension has the real and imaginary parts.

Their operations are compositions of real ones, so no kernel or backend knows of them. Code that reaches for a complex
tensor's memory gets a `ComplexError`. The few places that every operation passes catch it and call `complex_form`,
which costs a real program nothing.

`autodiff.complex` itself is the function of that name, so import from this package with `from`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from dispatch.errors import ComplexError

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor


class Paired:
    """The base of `ComplexTensor`, by which real code knows one without importing it."""

    __slots__ = ()
    pairs: Tensor


def unpaired(value: Any) -> Any:
    """A complex tensor's pairs, and anything else as it is."""
    return value.pairs if isinstance(value, Paired) else value


def paired_if(is_complex: bool, value: Any) -> Any:
    """Undoes `unpaired`, for the pairs themselves or for their gradient."""
    return complex_form("paired", value) if is_complex else value


def is_plain_complex(value: Any) -> bool:
    """Whether it is a complex tensor and no more. A parameter has an identity and attributes too."""
    return isinstance(value, Paired) and not hasattr(value, "__dict__")


def has_complex_form(name: str) -> bool:
    from autodiff.complex.forms import FORMS  # here, to keep `import autodiff` quick

    return name in FORMS


def complex_form(operation: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run the complex form of a primitive, a view or a named function."""
    from autodiff.complex.forms import form_of

    try:
        return form_of(operation)(*args, **kwargs)
    except Exception as error:
        error.__suppress_context__ |= isinstance(error.__context__, ComplexError)  # which only led here
        raise
