"""A composite's own gradient, in place of the one that its decomposition gives."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from autodiff.tape.modes import mode
from autodiff.tape.record import Gradient
from dispatch import execute
from dispatch.errors import ArgumentError, ComplexError
from dispatch.tensor import DispatchTensor


def with_gradient(forward: Any, rules: dict[str, Callable[..., Any]], extras: list[str]) -> Callable[..., Any]:
    """A function with its own gradient rules. If it has `extras`, it returns those after its result, as constants.

    The function takes its arguments by position, and returns new tensors. It must draw no random numbers and write to
    no argument: unless it takes a matmul or has extras, `"balanced"` may run it again.
    """
    name, parameters = forward.__name__.strip("_"), inspect.signature(forward).parameters
    if defaulted := [x.name for x in parameters.values() if x.default is not x.empty]:
        raise ArgumentError(f"{name} has gradient rules, so {defaulted[0]} can have no default; give it in a wrapper")
    declaration = (name, [*parameters, *extras], rules)
    cheap, costly = Gradient(*declaration, None if extras else forward), Gradient(*declaration)

    @functools.wraps(forward)
    def call(*arguments: Any) -> Any:
        if not mode.enabled:
            return forward(*arguments)
        mode.enabled, matmuls = False, mode.matmuls
        try:
            returned = forward(*arguments)
        finally:
            mode.enabled = True
        result = returned[0] if extras else returned
        try:
            for x in arguments:
                if isinstance(x, DispatchTensor) and x.storage is result.storage:
                    result = execute.copy(result)  # a shortcut handed back an argument, whose context must stay
            result.origin = None
        except ComplexError:
            return forward(*arguments)  # the rules are for real numbers, so its parts are recorded instead
        if result.layout.dtype.is_floating_point:
            gradient = cheap if mode.matmuls == matmuls else costly
            gradient.track(result, (*arguments, *returned[1:]) if extras else arguments)
        return (result, *returned[1:]) if extras else result

    return call
