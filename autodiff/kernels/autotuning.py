"""Picks a kernel's constants by timing them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from autodiff.functions.creation import zeros_like
from autodiff.kernels.blocks import mistake
from autodiff.kernels.definition import UserKernel
from autodiff.tape.modes import no_grad
from autodiff.tensor_class import Tensor
from dispatch import execute, settings
from dispatch.errors import DTypeError
from dispatch.registry import backend_for
from dispatch.tensor import Storage

_TIMINGS = 5


class Tuned:
    """A kernel whose tuned constants are left out of its calls. `choices` holds what was picked."""

    _guarded = ("kernel",)  # see `compiler.guards.discovery`

    def __init__(self, kernel: UserKernel, candidates: dict[str, Sequence[Any]]) -> None:
        if not isinstance(kernel, UserKernel):
            raise mistake("autotune goes above @kernel")
        for name, options in candidates.items():
            if name not in kernel.signature.public.parameters or not isinstance(options, list | tuple) or not options:
                raise mistake(
                    f"autotune takes a list of values for a parameter of {kernel.name}, not {name}={options!r}"
                )
        self.kernel = kernel
        self.candidates = [dict(zip(candidates, chosen)) for chosen in itertools.product(*candidates.values())]
        self.choices: dict[Any, dict[str, Any]] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if given := kwargs.keys() & self.candidates[0].keys():
            raise DTypeError(f"kernel {self.kernel.name}: autotune picks {given.pop()}; call its .kernel to set that")
        if execute.assume(lambda: settings.deterministic):  # a block's size decides the order of its sums
            return self.kernel(*args, **kwargs, **self.candidates[0])
        arguments = self.kernel.signature.bind(args, kwargs | self.candidates[0])
        self.kernel.specialised(arguments)
        key = tuple(
            (x.device, x.dtype, x.shape) if isinstance(x, Tensor) else x
            for name, x in arguments.items()
            if name not in self.kernel.signature.floats
        )
        if key not in self.choices:
            with execute.capturing(None), execute.laziness(False), no_grad():
                real = {name: _real(x) for name, x in arguments.items()}
                self.choices[key] = min(self.candidates, key=lambda candidate: self._seconds(real | candidate))
        return self.kernel(**arguments | self.choices[key])

    def _seconds(self, arguments: dict[str, Any]) -> float:
        backend = backend_for(arguments[self.kernel.signature.tensors[0]].device)
        return min(backend.timed(lambda: self.kernel(**arguments))[1] for _ in range(_TIMINGS))


def _real(argument: Any) -> Any:
    """Something to time a kernel on, in place of a value that is only being captured."""
    return zeros_like(argument) if isinstance(argument, Tensor) and type(argument.storage) is not Storage else argument


def autotune(**candidates: Sequence[Any]) -> Callable[[UserKernel], Tuned]:
    """Time every combination of these constants at the first call for each device and shape, and keep the fastest."""
    return lambda kernel: Tuned(kernel, candidates)
