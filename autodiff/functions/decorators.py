"""What many functions do alike around their own work: widening 16-bit floats, and taking `out=`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from autodiff.base.variants import complex_form, has_complex_form
from autodiff.functions.arguments import as_float, not_a_tensor
from autodiff.tape.modes import mode
from dispatch.errors import ArgumentError, ComplexError, DTypeError, GradientError, ShapeError
from dispatch.tensor import DispatchTensor
from dispatch.wording import not_for_complex

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor


Function = TypeVar("Function", bound=Callable[..., Any])

_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}
_are_all_its_own = frozenset({"out", *_NUMPY_NAMES}).isdisjoint


def floating(function: Function) -> Function:
    """Run a function on its first argument as float32 or float64, and give a 16-bit float its dtype back."""

    @functools.wraps(function)
    def call(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        x = as_float(input)
        if x.dtype.is_complex:
            return complex_form(function.__name__, x, *args, **kwargs)
        result: Tensor = function(x.to(x.dtype.computed), *args, **kwargs)
        return result.to(x.dtype)

    return call  # type: ignore[return-value]


def rounded_once(function: Function) -> Function:
    """If all of a function's tensors are one 16-bit float, compute in float32 and round only its result."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Tensor:
        found = {x.dtype for x in (*args, *kwargs.values()) if isinstance(x, DispatchTensor)}
        if len(found) != 1 or (dtype := found.pop()).computed is dtype:
            return function(*args, **kwargs)

        def wide(x: Any) -> Any:
            return x.to(dtype.computed) if getattr(x, "dtype", None) is dtype else x

        return function(*map(wide, args), **{name: wide(x) for name, x in kwargs.items()}).to(dtype)

    return call  # type: ignore[return-value]


def keywords(function: Function) -> Function:
    """Let a function take `out`, and NumPy's `axis` and `keepdims` for `dim` and `keepdim`.

    An argument that turns out not to be a tensor is reported as such, and a complex one goes to the complex form.
    """

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        out, renamed = None, kwargs
        try:
            if not kwargs:
                return function(*args)
            if _are_all_its_own(kwargs):
                return function(*args, **kwargs)
            out = kwargs.pop("out", None)
            renamed = {_NUMPY_NAMES.get(name, name): value for name, value in kwargs.items()}
            if len(renamed) != len(kwargs):
                raise ArgumentError(f"{function.__name__}: {', '.join(kwargs)} name one argument twice")
            return stored(function(*args, **renamed), out)
        except ComplexError:
            if not has_complex_form(function.__name__):
                raise not_for_complex(function.__name__) from None
            return stored(complex_form(function.__name__, *args, **renamed), out)
        except AttributeError as error:  # finding this out afterwards costs a good call nothing
            was_given = any(x is error.obj for x in (*args, *kwargs.values()))
            if was_given and not isinstance(error.obj, DispatchTensor) and _is_of_tensors(error.name):
                raise not_a_tensor(function.__name__, error.obj) from None
            raise

    return call  # type: ignore[return-value]


def _is_of_tensors(attribute: str | None) -> bool:
    from autodiff.tensor_class import Tensor  # which imports this module

    return hasattr(Tensor, attribute or "")


def stored(result: Any, out: Any) -> Any:
    """`result`, written to `out` if that is given. An empty `out` takes the result's shape."""
    if out is None:
        return result
    if isinstance(result, tuple):
        return tuple(stored(*pair) for pair in zip(result, out, strict=True))
    if mode.enabled and (result.requires_grad or out.requires_grad):
        raise GradientError("out= cannot be tracked for gradients; use the returned tensor, or work inside no_grad")
    if result.dtype.category > out.dtype.category:
        raise DTypeError(f"a {result.layout} result cannot be stored in out={out.layout}")
    if out.shape == result.shape:
        return out.copy_(result)
    if out.layout.size:
        raise ShapeError(f"a {result.layout} result does not fit out={out.layout}; give it the same shape")
    out.data = result.to(out)
    return out
