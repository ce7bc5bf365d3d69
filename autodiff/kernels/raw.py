"""Kernels written by hand in a device's own language."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from autodiff.tape.modes import mode
from autodiff.tensor_class import Tensor
from dispatch import execute
from dispatch.backend import RawLauncher
from dispatch.devices import Device
from dispatch.errors import ArgumentError, DeviceError, DTypeError, GradientError
from dispatch.plan.marshalling import write_back
from dispatch.registry import backend_for
from dispatch.tensor import fills_storage

_LANGUAGES = ("c", "cuda", "opencl")


class RawKernel:
    """`reads` and `writes` are the positions of the tensors among the arguments; the others are NumPy scalars.

    Nothing checks what the source does with its pointers.
    """

    def __init__(
        self, source: str, entry: str, *, language: str, reads: Sequence[int] = (), writes: Sequence[int]
    ) -> None:
        if language not in _LANGUAGES:
            raise ArgumentError(f"RawKernel: the language must be one of {', '.join(_LANGUAGES)}, not {language!r}")
        if not writes:
            raise ArgumentError(f"RawKernel: {entry} must write at least one tensor; list its position in writes")
        self.source, self.entry, self.language = source, entry, language
        self.reads, self.writes = tuple(reads), tuple(writes)
        self._launchers: dict[Device, RawLauncher] = {}

    def __call__(self, *arguments: Any, grid: int = 1, block: int = 1) -> None:
        """Run `grid` blocks of `block` threads. A C function is called once."""
        execute.refuse_capture(f"the raw kernel {self.entry}", "call it outside, or write it with autodiff.kernel")
        device = self._check(arguments, grid, block)
        if device not in self._launchers:
            self._launchers[device] = backend_for(device).raw_launcher(self.source, self.entry)
        passed = [execute.copy(x) if isinstance(x, Tensor) and not fills_storage(x) else x for x in arguments]
        execute.barrier()
        self._launchers[device]([x.storage.buffer if isinstance(x, Tensor) else x for x in passed], grid, block)
        write_back(self.writes, arguments, passed)

    def _check(self, arguments: tuple[Any, ...], grid: int, block: int) -> Device:
        tensors = {*self.reads, *self.writes}
        if len(arguments) <= max(tensors):
            raise DTypeError(f"{self.entry} takes at least {max(tensors) + 1} arguments, not {len(arguments)}")
        for position, x in enumerate(arguments):
            if not isinstance(x, Tensor if position in tensors else np.number):
                wanted = (
                    "a tensor"
                    if position in tensors
                    else "a NumPy scalar such as numpy.int32(n), or be listed in reads or writes"
                )
                raise DTypeError(f"{self.entry}: argument {position} must be {wanted}; it is a {type(x).__name__}")
        device, *others = dict.fromkeys(arguments[position].device for position in sorted(tensors))
        if others:
            raise DeviceError(
                f"{self.entry}: its tensors are on {device} and {others[0]}; move them with .to('{device}')"
            )
        if (language := backend_for(device).language) != self.language:
            raise DeviceError(
                f"{self.entry} is written in {self.language}, but {device} runs {language or 'no source'}"
            )
        if mode.enabled and any(arguments[position].requires_grad for position in tensors):
            raise GradientError(f"{self.entry} has no gradient; call it inside an autograd.Function, or under no_grad")
        for position in self.writes:
            if refusal := arguments[position].storage.refusal:
                raise ArgumentError(f"{self.entry}: {refusal}")
        if grid < 1 or block < 1:
            raise ArgumentError(f"{self.entry}: grid and block must be 1 or more, not {grid} and {block}")
        return device
