"""Explains the misuse of a layer or a loss. The work is done once a call has failed, or when a layer is made."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from autodiff.functions.decorators import Function
from autodiff.tensor_class import Tensor
from dispatch.devices import CPU
from dispatch.errors import DeviceError, DTypeError
from dispatch.wording import conversion_hint, is_from_torch, type_name

if TYPE_CHECKING:
    from autodiff.nn.modules.module import Module

_NOTE = "in the layer "
_ONLY_TENSORS = ("Tensor", "Tensor | None", "Tensor | float", "Tensor | PackedSequence")


def takes_tensors(function: Function) -> Function:
    """If the function fails, and a parameter annotated `Tensor` was given something else, blame that argument.

    Arguments on two devices are named too, since the original error may describe only tensors derived from them.
    """

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if fault := next(_non_tensors(function, args, kwargs), None):
                raise DTypeError(f"{function.__name__}: {fault}") from None
            if isinstance(error, DeviceError) and (fault := _stray_tensor(function, args, kwargs)):
                raise DeviceError(f"{function.__name__}: {fault}") from None
            raise

    return call  # type: ignore[return-value]


def _non_tensors(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[str]:
    """A complaint about each argument that should have been a tensor."""
    parameters = inspect.signature(function).parameters
    for name, value in (*zip(parameters, args), *kwargs.items()):
        wanted = parameters[name].annotation if name in parameters else None
        if wanted in _ONLY_TENSORS and not isinstance(value, Tensor):
            given = "None" if value is None else type_name(value)
            if given.rpartition(".")[2] not in wanted.split(" | ")[1:]:
                yield f"{name} must be a tensor, not {given}; {_remedy(value)}"


def _stray_tensor(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
    given = dict(zip(inspect.signature(function).parameters, args)) | dict(kwargs)
    tensors = {name: x for name, x in given.items() if isinstance(x, Tensor)}
    for leader, home in ((name, x.device) for name, x in tensors.items() if x.device is not CPU):
        for name, x in tensors.items():
            if x.device is not home and (x.ndim or x.device is not CPU):
                return f"{leader} is on {home}, but {name} ({x.layout}) is on {x.device}; move it with .to('{home}')"
    return None


def _remedy(value: Any) -> str:
    if value is None:
        return "does a forward method lack its return?"
    if isinstance(value, tuple) and value and isinstance(value[0], Tensor):
        return "recurrent and attention layers return a tuple, so pass on its first item"
    return conversion_hint(value)


def note_call(error: Exception, module: Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Add to an error the innermost layer that it came from, and what that layer was given."""
    with contextlib.suppress(Exception):  # nothing here may take the place of the error itself
        for name, member in vars(module).items() if isinstance(error, DeviceError) else ():
            if type(member) is list and any(map(_is_layer, member)):
                error.add_note(f"{type(module).__name__}.{name} is a plain list, which .to() skips; use nn.ModuleList")
        if any(note.startswith(_NOTE) for note in getattr(error, "__notes__", ())):
            return
        given = [*map(_described, args), *(f"{name}={_described(x)}" for name, x in kwargs.items())]
        error.add_note(f"{_NOTE}{type(module).__name__}, called with {', '.join(given) or 'nothing'}")
        for name, member in vars(module).items():
            if is_from_torch(member):
                error.add_note(f"its {name!r} is a {type_name(member)}; is an import of torch left over?")
        for fault in _non_tensors(module.forward, args, kwargs):
            if fault.partition("; ")[2] not in str(error):  # the error may give this remedy already
                error.add_note(fault)


def _is_layer(value: Any) -> bool:
    return hasattr(value, "named_parameters")


def _described(value: Any, depth: int = 2) -> str:
    """A value's type or layout. No element is read."""
    if isinstance(value, Tensor):
        return f"{value.layout} on {value.device}"
    if type(value) is tuple and len(value) <= 4 and depth:
        return f"a tuple ({', '.join(_described(item, depth - 1) for item in value)})"
    return repr(value) if value is None or type(value) in (bool, int, float) else f"a {type_name(value)}"


def refuse_data(layer: type[Module], args: Sequence[Any]) -> None:
    """Raise if the constructor of one of our layers is given what a call of the layer should be."""
    if not (layer.__module__.startswith("autodiff.nn.") and args[0].ndim and args[0].is_floating_point()):
        return
    wanted = [str(p.annotation) for p in inspect.signature(layer.__init__).parameters.values()][1:]
    if not wanted or any(hasattr(x, "__len__") and _is_setting(kind) for x, kind in zip(args[:2], wanted)):
        name, inputs = layer.__name__, "input, target" if len(args) > 1 else "input"
        kind = "loss" if name.endswith("Loss") else "layer"
        raise DTypeError(
            f"{name} is made from its settings, not from data; construct the {kind} first and then call it, "
            f"as in nn.{name}()({inputs})"
        )


def _is_setting(annotation: str) -> bool:
    return "Tensor" not in annotation and annotation != "Any"


def module_hint(value: Any) -> str:
    """What to do with something that was given in place of a module."""
    if is_from_torch(value):
        return "take it from autodiff.nn: is an import of torch left over?"
    if isinstance(value, type):
        return f"make one from the class, as in nn.{value.__name__}()"
    if isinstance(value, list | tuple | Iterator):
        return "unpack it, as in nn.Sequential(*layers), or wrap it in nn.ModuleList"
    return "use a layer of autodiff.nn, or a subclass of nn.Module"
