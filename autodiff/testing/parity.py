"""Runs a function or a module on several devices, and finds where they part."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from autodiff import autograd
from autodiff.base import trees
from autodiff.compiler import compile
from autodiff.functions.generator import get_rng_state, set_rng_state
from autodiff.nn.modules.module import Module
from autodiff.tensor_class import Tensor
from autodiff.testing.closeness import Difference, difference, epsilon, is_float, magnitude
from autodiff.testing.samples import make_tensor, on_host, placed
from autodiff.testing.watching import Jitter, Recorder
from dispatch import registry
from dispatch.devices import CPU, Device, DeviceLike
from dispatch.errors import ArgumentError
from dispatch.execute import watched

Answers = dict[str, np.ndarray]


def _differentiated(function: Any, leaves: dict[str, Tensor], inputs: Any, seeds: list[Tensor]) -> dict[str, Any]:
    """The outputs, and the gradients of their sum weighted by `seeds`, which the first run draws."""
    outputs = trees.leaves(function(*inputs))
    answers = {f"output {n}": y for n, y in enumerate(outputs) if isinstance(y, Tensor | int | float | np.ndarray)}
    tracked = [y for y in trees.tensors(outputs) if y.requires_grad]
    if tracked and leaves:
        seeds[:] = seeds or [make_tensor(y.shape, y.dtype, seed=n + 1000) for n, y in enumerate(tracked)]
        found = autograd.grad(tracked, list(leaves.values()), seeds, allow_unused=True)
        answers |= {f"the gradient of {name}": x for name, x in zip(leaves, found) if x is not None}
    return answers


class Trial:
    """One call, which can be made afresh on any device and compared with the CPU's eager answers."""

    def __init__(self, function: Callable[..., Any], inputs: Sequence[Any]) -> None:
        self._function, self._inputs, self._state = function, inputs, get_rng_state()
        self._seeds: list[Tensor] = []
        self.expected = self.run(CPU)

    def run(self, device: Device, compiled: bool = False) -> Answers:
        """Outputs, gradients, and the inputs and buffers as the call leaves them."""
        function, named = self._function, dict[str, Any]()
        if isinstance(function, Module):
            function = copy.deepcopy(function).to(device)
            named = dict(function.named_parameters()) | dict(function.named_buffers())
        copies = {id(x): placed(x, device) for x in trees.tensors(self._inputs)}
        inputs = trees.mapped(lambda x: copies.get(id(x), x), self._inputs)
        named |= {f"input {n}": x for n, x in enumerate(trees.leaves(inputs)) if isinstance(x, Tensor)}
        leaves = {name: x for name, x in named.items() if x.requires_grad}
        seeds = [placed(seed, device) for seed in self._seeds] or self._seeds
        call = partial(_differentiated, function)
        set_rng_state(self._state)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", ".*will run unfused")
                answers = (compile(lambda *given: call(*given), numpy_arguments="tensors") if compiled else call)(
                    leaves, inputs, seeds
                )
        finally:
            set_rng_state(self._state)
        answers |= {f"{name} afterwards": x for name, x in named.items() if name not in leaves}
        return {name: on_host(x) if isinstance(x, Tensor) else np.asarray(x) for name, x in answers.items()}

    @cached_property
    def _noise(self) -> dict[str, Any]:
        """For each answer, the most that rounding was seen to move any of its elements."""
        noise = dict.fromkeys(self.expected, 0.0)
        for seed in range(4):
            with watched(Jitter(seed)):
                moved = self.run(CPU)
            for name, x in self.expected.items():
                if name in moved and moved[name].shape == x.shape:
                    with np.errstate(all="ignore"):
                        shift = magnitude(moved[name].astype(np.float64) - x.astype(np.float64))
                    noise[name] = max(noise[name], shift.max(initial=0))
        return noise

    def compare(
        self, answers: Answers, tolerance: tuple[float, float] | None = None, outputs: bool = True
    ) -> Difference:
        """The first answer that is wrong, or else the worst error. Without `outputs`, only the others count."""
        wanted = {name: x for name, x in self.expected.items() if outputs or not name.startswith("output")}
        if answers.keys() != wanted.keys():
            return Difference(np.inf, f"only one device gives {min(answers.keys() ^ wanted.keys())}")
        worst = 0.0
        for name, expected in wanted.items():
            if answers[name].dtype != expected.dtype:
                return Difference(np.inf, f"{name} is {answers[name].dtype}, not {expected.dtype}")
            allowed = _allowance(expected, tolerance)
            found = difference(answers[name], expected, allowed)
            if found.problem and tolerance is None:
                found = difference(answers[name], expected, allowed + 4 * self._noise[name])
            if found.problem:
                return Difference(found.share, f"in {name}, {found.problem}")
            worst = max(worst, found.share)
        return Difference(worst)

    def first_parting(self, device: Device, tolerance: tuple[float, float] | None = None) -> str:
        """Run both devices again, keeping every primitive's result, and name the first that differs."""
        ours, theirs = Recorder(), Recorder()
        for recorder, where in ((ours, CPU), (theirs, device)):
            with watched(recorder):
                self.run(where)
        for expected, actual in zip(ours.steps, theirs.steps):
            if actual.primitive != expected.primitive:
                return f"They first part where one runs {expected.primitive} and the other {actual.primitive}"
            if problem := difference(actual.values, expected.values, _allowance(expected.values, tolerance)).problem:
                return f"They first part at {actual.primitive}, {actual.where}: {problem}"
        return "No single eager operation differs"


def _allowance(expected: np.ndarray, tolerance: tuple[float, float] | None) -> Any:
    size = magnitude(expected)
    if tolerance is not None:
        return tolerance[1] + tolerance[0] * size
    if not is_float(expected):
        return 0
    # An element that is small by cancellation carries the error of its larger terms, which its neighbours suggest.
    places = 2 if expected.itemsize == 2 else 32
    return places * epsilon(expected.dtype) * (size + np.median(size) if size.size else 0) + math.ldexp(1, -126)


def assert_parity(
    fn: Callable[..., Any],
    *inputs: Any,
    devices: Iterable[DeviceLike] | None = None,
    compiled: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Require a function or a module to give the CPU's eager values and gradients on `devices`, by default all.

    With `compiled` the devices run it under `compile`. The inputs, the module and the generator are left as they were.
    """
    if (rtol is None) != (atol is None):
        raise ArgumentError("assert_parity: give both rtol and atol, or neither")
    trial, tolerance = Trial(fn, inputs), None if rtol is None else (rtol, atol or 0)
    if not any(name.startswith("output") for name in trial.expected):
        raise ArgumentError("assert_parity: the function returned no tensor or number, so there is nothing to compare")
    chosen = [devices] if isinstance(devices, str | Device) else registry.devices() if devices is None else devices
    for device in map(Device, chosen):
        if problem := trial.compare(trial.run(device, compiled), tolerance).problem:
            raise AssertionError(
                f"{device}{', compiled,' * compiled} differs from the CPU: {problem}.\n"
                f"{trial.first_parting(device, tolerance)}"
            )
