"""Between complex tensors and their real parts. `autodiff.complex` does the work."""

from __future__ import annotations

from typing import TYPE_CHECKING

from autodiff.base.variants import Paired, complex_form
from autodiff.functions.arguments import require_tensors
from dispatch import dtypes
from dispatch.errors import DTypeError, MissingAttributeError, ShapeError

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor

__all__ = [
    "complex", "conj", "conj_physical", "imag", "imag_of", "polar", "real", "resolve_conj", "resolve_neg",
    "view_as_complex", "view_as_real",
]  # fmt: skip


def _require_parts(operation: str, *parts: Tensor) -> None:
    require_tensors(operation, *parts)
    if parts[0].dtype not in (dtypes.float32, dtypes.float64) or parts[0].dtype is not parts[-1].dtype:
        given = " and ".join(str(x.layout) for x in parts)
        raise DTypeError(f"{operation} needs one dtype, float32 or float64, not {given}; convert with .float()")


def _pairs(operation: str, input: Tensor) -> Tensor:
    require_tensors(operation, input)
    if not isinstance(input, Paired):
        raise DTypeError(f"{operation} needs a complex tensor, not a {input.layout}; convert it with .cfloat()")
    return input.pairs


def complex(real: Tensor, imag: Tensor) -> Tensor:
    """`real + 1j * imag`."""
    _require_parts("complex", real, imag)
    return complex_form("complex", real, imag)


def polar(abs: Tensor, angle: Tensor) -> Tensor:
    """The complex numbers with these sizes and angles."""
    _require_parts("polar", abs, angle)
    return complex_form("complex", abs * angle.cos(), abs * angle.sin())


def view_as_complex(input: Tensor) -> Tensor:
    """A view that takes a last dimension of size 2 for the real and imaginary parts."""
    _require_parts("view_as_complex", input)
    if input.shape[-1:] != (2,):
        raise ShapeError(f"view_as_complex needs a last dimension of size 2, not a {input.layout}")
    if input.stride(-1) != 1 and input.numel():
        raise ShapeError(f"view_as_complex: the parts in this {input.layout} are not adjacent; use .contiguous()")
    return complex_form("paired", input.expand(input.shape))


def view_as_real(input: Tensor) -> Tensor:
    """A view with a new last dimension, of the real and imaginary parts."""
    pairs = _pairs("view_as_real", input)
    return pairs.expand(pairs.shape)


def real(input: Tensor) -> Tensor:
    """A view of the real parts. A real tensor gives itself."""
    return input.pairs.select(-1, 0) if isinstance(input, Paired) else input


def imag(input: Tensor) -> Tensor:
    """A view of a complex tensor's imaginary parts."""
    return _pairs("imag", input).select(-1, 1)


def imag_of(self: Tensor) -> Tensor:
    """A view of a complex tensor's imaginary parts."""
    if not isinstance(self, Paired):
        raise MissingAttributeError(f"a {self.layout} is real, and has no .imag; convert it with .cfloat()")
    return imag(self)


def conj(input: Tensor) -> Tensor:
    """The complex conjugates, in a new tensor. A real tensor gives itself."""
    return complex_form("complex", real(input), -imag(input)) if isinstance(input, Paired) else input


def resolve_conj(input: Tensor) -> Tensor:
    """`input` itself, since no conjugation or negation is ever put off."""
    return input


conj_physical, resolve_neg = conj, resolve_conj
