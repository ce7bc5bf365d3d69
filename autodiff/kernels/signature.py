"""A kernel's parameters, and the check of a call against them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from autodiff.kernels.blocks import mistake
from autodiff.kernels.tracing import Pointer
from autodiff.tensor_class import Tensor
from dispatch.dtypes import DType, Scalar, default_float
from dispatch.errors import ArgumentError, DeviceError, DTypeError


class In(Pointer):
    """Annotates an input. Its dtype is the one that the kernel is specialised for, or with `In[dtype]` a fixed one."""

    def __class_getitem__(cls, dtype: DType) -> DType:
        return dtype


class Out(Pointer):
    """Annotates an output, which the call makes and returns instead of taking."""


class constexpr:
    """Annotates any hashable value that is fixed when the kernel is built, as an `int` or a `bool` also is."""


@dataclass(frozen=True)
class Like:
    """An output like a tensor, or of a shape. With `fill`, its elements start at that value."""

    model: Tensor | Sequence[int] | int
    dtype: DType | None = None
    fill: Scalar | None = None


def cdiv(a: int, b: int) -> int:
    """`a / b`, rounded up."""
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


class Signature:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.name = function.__name__
        try:
            declared = inspect.signature(function, eval_str=True)
        except NameError as error:
            raise mistake(f"an annotation of {self.name} cannot be read: {error}") from None
        self.kinds: dict[str, Any] = {name: parameter.annotation for name, parameter in declared.parameters.items()}
        for name, kind in self.kinds.items():
            if not isinstance(kind, DType) and kind not in (In, Out, constexpr, int, bool, float):
                raise mistake(f"annotate {self.name}'s parameter {name} as In, In[dtype], Out, int, float or constexpr")
        self.outputs = [name for name, kind in self.kinds.items() if kind is Out]
        self.tensors = [name for name, kind in self.kinds.items() if kind is In or isinstance(kind, DType)]
        self.floats = [name for name, kind in self.kinds.items() if kind is float]
        if any(p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in declared.parameters.values()):
            raise mistake(f"each parameter of {self.name} must have a name that it can be passed by")
        if not self.outputs or not self.tensors:
            raise mistake(f"kernel {self.name} needs a parameter annotated In, and one annotated Out")
        self.public = declared.replace(parameters=[p for p in declared.parameters.values() if p.annotation is not Out])
        self._given = list(self.public.parameters)
        self._defaults = {name: p.default for name, p in self.public.parameters.items() if p.default is not p.empty}

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments by name, in the order of the parameters."""
        given = {**self._defaults, **dict(zip(self._given, args)), **kwargs}
        if (
            len(args) > len(self._given)
            or given.keys() != set(self._given)
            or not kwargs.keys().isdisjoint(self._given[: len(args)])
        ):
            listed = ", ".join([f"{len(args)} by position", *kwargs])
            raise DTypeError(f"kernel {self.name} takes ({', '.join(self._given)}), but was given {listed}")
        return {name: given[name] for name in self._given}

    def check(self, arguments: dict[str, Any], dtypes: Sequence[DType]) -> DType:
        """The dtype to specialise for."""
        for name, value in arguments.items():
            self._check_type(name, value)
        chosen = next((arguments[name].dtype for name in self.tensors if self.kinds[name] is In), dtypes[0])
        first = arguments[self.tensors[0]]
        for name in self.tensors:
            tensor, allowed = arguments[name], dtypes if self.kinds[name] is In else [self.kinds[name]]
            if tensor.dtype not in allowed or (self.kinds[name] is In and tensor.dtype is not chosen):
                listed = " or ".join(dtype.name for dtype in (allowed if tensor.dtype not in allowed else [chosen]))
                raise DTypeError(
                    f"kernel {self.name}: {name} must be {listed}, not {tensor.dtype.name}; use .to(dtype)"
                )
            if tensor.device is not first.device:
                raise DeviceError(
                    f"kernel {self.name}: {name} is on {tensor.device}; move it with .to('{first.device}')"
                )
        return chosen

    def _check_type(self, name: str, value: Any) -> None:
        kind = Tensor if name in self.tensors else self.kinds[name]
        if kind is constexpr:
            if isinstance(value, Tensor) or not _is_hashable(value):
                raise ArgumentError(
                    f"kernel {self.name}: the constant {name} must be a hashable value such as a tuple, "
                    f"not a {type(value).__name__}"
                )
        elif not isinstance(value, int | float if kind is float else kind) or (kind is int and type(value) is bool):
            shown = "a tensor" if kind is Tensor else kind.__name__
            raise DTypeError(f"kernel {self.name}: {name} must be {shown}, not {type(value).__name__}")

    def key(self, arguments: dict[str, Any]) -> tuple[Any, ...]:
        """A cache key, which is equal for two calls if one program serves both."""
        found: list[Any] = [default_float()]
        for name, x in arguments.items():
            if isinstance(x, Tensor):
                found.append(x.layout.dense)
            elif name in self.floats and isinstance(x, int | float):
                found.append(float)
            else:  # the repr is in the key too, since (1, 0.0) == (True, -0.0)
                found.append((x, repr(x)) if _is_hashable(x) else None)
        return tuple(found)


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True
