"""Compares gradients with finite differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from autodiff.autograd import engine
from autodiff.base import trees
from autodiff.base.variants import Paired, paired_if, unpaired
from autodiff.functions.creation import tensor
from dispatch import dtypes, execute
from dispatch.errors import ArgumentError, GradientError
from dispatch.tensor import DispatchTensor
from dispatch.wording import warn_user

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor


class GradcheckError(GradientError):
    """A gradient disagrees with finite differences."""


class _Subject:
    """`func` as a map from the inputs that require grad to its floating outputs. Complex tensors become real pairs."""

    def __init__(self, operation: str, func: Callable[..., Any], inputs: Any) -> None:
        self.func, self.inputs = func, list(inputs) if isinstance(inputs, tuple | list) else [inputs]
        self.positions = [i for i, x in enumerate(self.inputs) if isinstance(x, DispatchTensor) and x.autodiff.enabled]
        self.varied: list[Tensor] = [unpaired(self.inputs[i]) for i in self.positions]
        if not self.varied:
            raise ArgumentError(f"{operation}: no input requires grad; call requires_grad_() on those to check")

    def __call__(self, *varied: Tensor) -> list[Tensor]:
        given = {i: paired_if(isinstance(self.inputs[i], Paired), x) for i, x in zip(self.positions, varied)}
        answer = self.func(*[given.get(i, x) for i, x in enumerate(self.inputs)])
        return [x for x in map(unpaired, trees.tensors(answer)) if x.dtype.is_floating_point]


def gradcheck(
    func: Callable[..., Any],
    inputs: Any,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
    nondet_tol: float = 0.0,
    fast_mode: bool = False,
) -> bool:
    """Check each element of `func`'s Jacobian against central differences, for the inputs that require grad.

    The default tolerances suit float64. Two backward passes must agree within `nondet_tol`. `fast_mode` is a hint.
    """
    subject = _Subject("gradcheck", func, inputs)
    if eps <= 1e-6 and any(x.dtype is not dtypes.float64 for x in subject.varied):
        warn_user("gradcheck: this eps is too small for inputs that are not float64")
    problem = _first_problem(subject, eps, atol, rtol, nondet_tol)
    if problem and raise_exception:
        raise GradcheckError(f"gradcheck: {problem}")
    return not problem


def gradgradcheck(func: Callable[..., Any], inputs: Any, grad_outputs: Any = None, **options: Any) -> bool:
    """`gradcheck` of `func`'s backward pass, by its inputs and by `grad_outputs`, which are drawn if left out."""
    subject = _Subject("gradgradcheck", func, inputs)
    if grad_outputs is None:
        draw = np.random.default_rng(0).uniform  # leaves the library's generator alone
        outputs = subject(*subject.varied)
        grad_outputs = [tensor(draw(-1, 1, x.shape), x.dtype, x.device, requires_grad=True) for x in outputs]

    def pulled(*arguments: Tensor) -> list[Tensor]:
        varied, vectors = arguments[: len(subject.varied)], arguments[len(subject.varied) :]
        outputs = subject(*varied)
        if len(outputs) != len(vectors):
            raise ArgumentError(f"gradgradcheck: got {len(vectors)} grad_outputs for {len(outputs)} floating outputs")
        pairs = [(y, vector) for y, vector in zip(outputs, vectors) if y.requires_grad]
        ys, seeds = [y for y, _ in pairs], [vector for _, vector in pairs]
        return list(engine.grad(ys, varied, seeds, create_graph=True, materialize_grads=True))

    return gradcheck(pulled, [*subject.varied, *map(unpaired, trees.leaves(grad_outputs))], **options)


def _first_problem(subject: _Subject, eps: float, atol: float, rtol: float, nondet_tol: float) -> str | None:
    outputs = subject(*subject.varied)
    first, second = (_analytic(subject, outputs) for _ in range(2))
    for j, position in enumerate(subject.positions):
        for i, numeric in enumerate(_numeric(subject, j, outputs, eps)):
            analytic = first[i][j]
            with np.errstate(invalid="ignore"):
                excess = np.nan_to_num(abs(analytic - numeric) - (atol + rtol * abs(numeric)), nan=np.inf)
            if (excess > 0).any():
                row, column = np.unravel_index(excess.argmax(), excess.shape)
                return (
                    f"the derivative of output {i} at {_index(row, outputs[i])} by input {position} at "
                    f"{_index(column, subject.varied[j])} is {analytic[row, column]:.8g}, but finite differences give "
                    f"{numeric[row, column]:.8g}. {(excess > 0).sum()} of {excess.size} such derivatives differ"
                )
            if (abs(analytic - second[i][j]) > nondet_tol).any():
                return f"two backward passes from output {i} to input {position} disagree; raise nondet_tol to allow it"
    return None


def _index(flat: Any, x: Tensor) -> list[int]:
    return [int(n) for n in np.unravel_index(flat, x.shape)]


def _host(x: Tensor) -> np.ndarray:
    return execute.to_host(x, "gradcheck").astype(np.float64).reshape(-1)


def _analytic(subject: _Subject, outputs: Sequence[Tensor]) -> list[list[np.ndarray]]:
    """For each output and input, a matrix with a row for each element of the output."""
    blocks = [[np.zeros((y.layout.size, x.layout.size)) for x in subject.varied] for y in outputs]
    for y, row in zip(outputs, blocks):
        for place in range(y.layout.size if y.requires_grad else 0):
            unit = tensor((np.arange(y.layout.size) == place).reshape(y.shape), y.dtype, y.device)
            for block, found in zip(row, engine.grad(y, subject.varied, unit, retain_graph=True, allow_unused=True)):
                block[place] = 0 if found is None else _host(found)
    return blocks


def _numeric(subject: _Subject, j: int, outputs: Sequence[Tensor], eps: float) -> list[np.ndarray]:
    """Input `j`'s Jacobians by central differences. It is perturbed in place, as `func` may reach it via a module."""
    x = subject.varied[j]
    if x.layout.overlaps:
        raise ArgumentError(f"gradcheck: the elements of input {subject.positions[j]} share memory; .clone() it")
    start, writes = execute.to_host(x, "gradcheck"), x.storage.writes

    def evaluated(place: int, step: float) -> tuple[float, list[np.ndarray]]:
        moved = start.copy()
        moved.flat[place] += step
        execute.write(x, execute.from_host(moved, x.device))
        return float(moved.flat[place]), [_host(y) for y in subject(*subject.varied)]

    blocks = [np.zeros((y.layout.size, x.layout.size)) for y in outputs]
    try:
        for place in range(x.layout.size):
            (high, above), (low, below) = evaluated(place, eps), evaluated(place, -eps)
            with np.errstate(all="ignore"):
                for block, a, b in zip(blocks, above, below):
                    block[:, place] = (a - b) / (high - low)  # the step as the dtype rounded it
    finally:
        execute.write(x, execute.from_host(start, x.device))
        x.storage.writes = writes  # the same values again, so graphs that saved them are still right
    return blocks
