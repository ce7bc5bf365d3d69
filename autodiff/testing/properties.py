"""What must hold for every row of the table, on every device. Each check gives its worst error as a share of
the tolerance, and raises `AssertionError` beyond it."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from autodiff import autograd
from autodiff.base import trees
from autodiff.functions.creation import tensor
from autodiff.functions.generator import get_rng_state, manual_seed, set_rng_state
from autodiff.tensor_class import Tensor
from autodiff.testing.batching import check_vmapped
from autodiff.testing.closeness import Difference, is_float
from autodiff.testing.parity import Trial
from autodiff.testing.references import Expected, evaluated, operands
from autodiff.testing.samples import make_tensor, on_host, placed
from autodiff.testing.table import Example, Row
from dispatch import dtypes
from dispatch.devices import CPU, Device
from dispatch.errors import UnsupportedError

_STEP = 1e-6
_SCHEDULE = ((True, "smooth"), (True, "far"), (False, "special"), (True, "ties"), (False, None), (False, None))


def examples_of(row: Row, count: int, seed: int = 0) -> list[Example]:
    """The first example has gradients and the second special values, in the row's usual dtype. Other dtypes follow."""
    source, others = random.Random(f"{row.name} {seed}"), list(row.dtypes[1:] or row.dtypes)
    source.shuffle(others)
    examples = []
    for n in range(count):
        usual, values = _SCHEDULE[n % len(_SCHEDULE)]
        others = others if usual else others[1:] + others[:1]
        drawn = [row.draw(source, row.dtypes[0] if usual else others[0], values) for _ in range(3 if n < 3 else 1)]
        examples.append(max(drawn, key=lambda one: sum(x.numel() for x in one.tensors)))  # avoids empty first examples
    return examples


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    state = get_rng_state()
    manual_seed(seed)
    try:
        yield
    finally:
        set_rng_state(state)


def _required(found: Difference, subject: str) -> float:
    if found.problem:
        raise AssertionError(f"{subject}: {found.problem}")
    return found.share


def _writes(spelling: str) -> bool:
    last = spelling.rpartition(".")[2]
    return last.startswith("__i") and last != "__invert__" if last.endswith("__") else last.endswith("_")


def _fits_in_place(example: Example, results: list[np.ndarray]) -> bool:
    x = example.arguments[0][0]
    return (tuple(x.shape), x.dtype.numpy) == (results[0].shape, results[0].dtype) and not x.layout.overlaps


def check_values(example: Example, device: Device, every_spelling: bool = False) -> float:
    """Values, dtypes and shapes are the reference's, and the operands are left alone."""
    expected, worst, results = Expected(example), 0.0, list[np.ndarray]()
    for spelling in example.row.spellings()[: None if every_spelling else 1]:
        if results and _writes(spelling) and not _fits_in_place(example, results):
            continue
        tensors = [placed(x, device).requires_grad_(False) for x in example.tensors]
        with _seeded(example.seed):
            found = example.run(tensors, device, spelling)
        subject = f"{example} on {device}" + f", as {spelling}" * bool(results)
        if any(y.device is not device for y in trees.tensors(found)):
            raise AssertionError(f"{subject}: a result is on another device")
        results = [on_host(y) if isinstance(y, Tensor) else np.asarray(y) for y in found]
        worst = max(worst, _required(expected.compare(results), subject))
        after = [on_host(x).tobytes() for x in tensors]
        wanted = [on_host(x).tobytes() for x in example.tensors]
        if _writes(spelling) and not example.row.call:
            wanted[0] = results[0].tobytes()
        if after != wanted:
            raise AssertionError(f"{subject}: an operand has the wrong contents afterwards")
    return worst


def differentiable(example: Example) -> bool:
    return example.row.gradient and any(x.requires_grad for x in example.tensors)


def _weight(position: int, shape: Sequence[int]) -> Tensor:
    return make_tensor(shape, seed=position + 1)


def _gradients(example: Example, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The gradients of the results' weighted sum, for the tensors that require grad. They are differentiable."""
    varied, outputs = [x for x in tensors if x.requires_grad], example.run(tensors, tensors[0].device)
    tracked = {n: y for n, y in enumerate(outputs) if isinstance(y, Tensor) and y.requires_grad}
    if not tracked:
        return [x.new_zeros(x.shape) for x in varied]
    weights = [_weight(n, y.shape).to(y.dtype).to(y.device) for n, y in tracked.items()]
    return list(autograd.grad(list(tracked.values()), varied, weights, create_graph=True, materialize_grads=True))


def _agrees_with_slope(claimed: float, terms: Sequence[Any], subject: str) -> None:
    """`terms` are a sum's terms a step back, at the point and a step on. A kink in between widens the tolerance."""
    below, middle, above = terms
    if not np.isfinite(middle).all():  # as for the mean of nothing
        return
    slopes = (above - below) / (2 * _STEP)
    allowed = 1e-5 * abs(slopes).sum() + 1e-8 * (1 + abs(middle).sum()) + abs(above + below - 2 * middle).sum() / _STEP
    if not abs(claimed - slopes.sum()) <= allowed:
        raise AssertionError(
            f"{subject} is {claimed:.9g} along a random direction, but finite differences give {slopes.sum():.9g}"
        )


def _terms(arrays: Sequence[np.ndarray]) -> Any:
    """The elements of the weighted sum that is differentiated."""
    return np.concatenate(
        [[0], *((x * on_host(_weight(n, x.shape))).ravel() for n, x in enumerate(arrays) if is_float(x))]
    )


def check_finite_differences(example: Example) -> None:
    """In float64 on the CPU, gradients are the reference's slopes, and second derivatives are the gradients'."""
    start, varied = operands(example), [n for n, x in enumerate(example.tensors) if x.requires_grad]

    def differentiated(arrays: Sequence[np.ndarray]) -> tuple[list[Tensor], list[Tensor]]:
        tensors = [tensor(x, requires_grad=n in varied) for n, x in enumerate(arrays)]
        with _seeded(example.seed):
            return [tensors[n] for n in varied], _gradients(example, tensors)

    def gradients(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [on_host(x) for x in differentiated(arrays)[1]]

    leaves, first = differentiated(start)
    total: Any = sum((g * _weight(n, g.shape)).sum() for n, g in enumerate(first))
    second = autograd.grad(total, leaves, materialize_grads=True) if total.requires_grad else [x * 0 for x in leaves]
    orders = [("second derivative by", second, gradients)]
    # There is no slope to measure through a rounding to 16 bits, nor where float64 would draw other numbers.
    if example.result.itemsize != 2 and (dtypes.float64 in example.row.dtypes or not example.row.random):
        orders.insert(0, ("gradient of", first, partial(evaluated, example)))
    for name, derivatives, function in orders:
        for n, derivative in zip(varied, derivatives):
            direction = np.random.default_rng([example.seed, n]).uniform(-1, 1, derivative.shape)
            moved = [[*start[:n], np.asarray(start[n] + k * _STEP * direction), *start[n + 1 :]] for k in (-1, 0, 1)]
            claimed, subject = float((on_host(derivative) * direction).sum()), f"{example}: the {name} operand {n}"
            _agrees_with_slope(claimed, [_terms(function(arrays)) for arrays in moved], subject)


def check_gradients(example: Example, device: Device) -> float:
    """First and second derivatives on `device` are the CPU's."""
    with _seeded(example.seed):
        trial = Trial(lambda *tensors: _gradients(example, tensors), example.tensors)
        found = trial.compare(trial.run(device))
        if found.problem:
            raise AssertionError(
                f"the gradients of {example} on {device}: {found.problem}. {trial.first_parting(device)}"
            )
    return found.share


def check_compiled(examples: Sequence[Example], device: Device) -> float:
    """Compiled as one function, the examples give the references' values and the CPU's eager gradients."""
    drawing = [example for example in examples if example.row.random]
    if drawing and len(examples) > 1:  # each needs the start of its own sequence
        batches = [[example] for example in drawing] + [[example for example in examples if example not in drawing]]
        return max(check_compiled(batch, device) for batch in batches if batch)

    def together(anchor: Tensor, *groups: list[Tensor]) -> list[Any]:
        return [example.run(tensors, anchor.device) for example, tensors in zip(examples, groups)]

    with _seeded(examples[0].seed):
        trial = Trial(together, [make_tensor(()), *(example.tensors for example in examples)])
        answers = trial.run(device, compiled=True)
        outputs, worst = (answers.pop(name) for name in list(answers) if name.startswith("output")), 0.0
        for example in examples:
            expected = Expected(example)
            found = expected.compare([next(outputs) for _ in expected.answers])
            worst = max(worst, _required(found, f"{example}, compiled on {device}"))
        subject = f"{', '.join(map(str, examples))}, compiled on {device}"
        return max(worst, _required(trial.compare(answers, outputs=False), subject))


def check_row(row: Row, device: Device, count: int, seed: int = 0, compiled: int = 2) -> tuple[float, list[str]]:
    """Every property, on `count` examples, of which the first few are also compiled.

    Gives the worst error, and the device's reasons for any examples that it refused.
    """
    worst, refusals, accepted = 0.0, [], []
    for example in examples_of(row, count, seed):
        try:
            worst = max(worst, check_values(example, device))
            if differentiable(example):
                check_finite_differences(example)
                worst = max(worst, check_gradients(example, device))
            if row.compiles and not row.random:
                worst = max(worst, check_vmapped(example, device))
            accepted.append(example)
        except UnsupportedError as refusal:
            check_values(example, CPU)  # only a device may refuse: the project's own refusal is a fault in the row
            refusals.append(str(refusal))
    if row.compiles and accepted[:compiled]:
        worst = max(worst, check_compiled(accepted[:compiled], device))
    return worst, refusals
