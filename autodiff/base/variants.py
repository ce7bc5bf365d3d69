"""How code for dense, real tensors knows a complex or a sparse one, before either package has been imported."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dispatch.errors import ComplexError

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor


class Paired:
    """The base of `ComplexTensor`."""

    __slots__ = ()
    pairs: Tensor


class SparseBase:
    """The base of `SparseTensor`."""

    to_dense: Callable[..., Tensor]


def unpaired(value: Any) -> Any:
    """A complex tensor's pairs, and anything else as it is."""
    return value.pairs if isinstance(value, Paired) else value


def paired_if(is_complex: bool, value: Any) -> Any:
    """Undoes `unpaired`, for the pairs themselves or for their gradient."""
    return complex_form("paired", value) if is_complex else value


def is_plain_complex(value: Any) -> bool:
    """Whether it is a complex tensor and no more. A parameter, or one with attributes, has an identity too."""
    return isinstance(value, Paired) and Paired in type(value).__bases__ and not vars(value)


def has_complex_form(name: str) -> bool:
    from autodiff.complex.forms import FORMS  # here, to keep `import autodiff` quick

    return name in FORMS


def complex_form(operation: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run the complex form of a primitive, a view or a named function."""
    from autodiff.complex.forms import form_of

    try:
        return form_of(operation)(*args, **kwargs)
    except Exception as error:
        error.__suppress_context__ |= isinstance(error.__context__, ComplexError)  # that error only routed the call
        raise
