"""An operation under `vmap` gives what a loop over the examples gives."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autodiff import autograd
from autodiff.base import trees
from autodiff.func import vmap
from autodiff.functions.shapes import stack
from autodiff.tensor_class import Tensor
from autodiff.testing.closeness import difference, epsilon, is_float, magnitude
from autodiff.testing.samples import make_tensor, on_host
from autodiff.testing.table import Example
from dispatch.devices import CPU, Device
from dispatch.errors import AutodiffError

_PLACES = 64  # last places of the largest element, since a batch may sum in another order


def _variants(x: Tensor) -> list[Tensor]:
    """Three tensors that an operation is likely to take in place of `x`."""
    if x.dtype.is_floating_point:
        return [x, x * 0.875, x * 0.75]
    return [x, x.flip(-1), x.roll(1, 0)] if x.ndim else [x] * 3


def _looped(call: Callable[..., Any], tensors: Sequence[Tensor], dims: Sequence[int | None]) -> list[Tensor]:
    examples = [[x if dim is None else x.select(dim, n) for x, dim in zip(tensors, dims)] for n in range(3)]
    return [stack(parts) for parts in zip(*(call(*example) for example in examples))]


def _with_gradients(outputs: list[Tensor], tensors: Sequence[Tensor], is_wanted: bool) -> list[np.ndarray]:
    varied, tracked = [x for x in tensors if x.requires_grad], [y for y in outputs if y.requires_grad]
    if is_wanted and varied:
        weights = [make_tensor(y.shape, seed=1).to(y.device, y.dtype) for y in tracked]
        outputs = [*outputs, *autograd.grad(tracked, varied, weights, materialize_grads=True)]
    return [on_host(y) for y in outputs]


def check_vmapped(example: Example, device: Device) -> float:
    """Some operands are mapped, each along any dimension. Values are compared, and gradients from outside."""
    source = random.Random(example.seed)
    dims = [source.choice([None, 0, source.randint(0, x.ndim)]) for x in example.tensors]
    if not dims or not all(isinstance(y, Tensor) for y in example.run([x.clone() for x in example.tensors], CPU)):
        return 0.0
    dims[source.randrange(len(dims))] = 0

    def call(*tensors: Tensor) -> list[Tensor]:
        return trees.tensors(example.run([x.clone() for x in tensors], device))

    def operands(variants: Callable[[Tensor], list[Tensor]]) -> list[Tensor]:
        batches = [x if dim is None else stack(variants(x), dim) for x, dim in zip(example.tensors, dims)]
        return [x.detach().to(device).requires_grad_(x.requires_grad) for x in batches]

    try:
        looped = _looped(call, tensors := operands(_variants), dims)
        expected = _with_gradients(looped, tensors, example.row.gradient)
    except AutodiffError:  # the operation wants more of its operands than the variants keep
        looped = _looped(call, tensors := operands(lambda x: [x] * 3), dims)
        expected = _with_gradients(looped, tensors, example.row.gradient)
    actual, worst = _with_gradients(vmap(call, tuple(dims))(*tensors), tensors, example.row.gradient), 0.0
    for position, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        narrowest = (
            max(epsilon(x.dtype) for x in [theirs, *map(on_host, tensors)] if is_float(x)) if is_float(theirs) else 0
        )
        found = difference(ours, theirs, _PLACES * narrowest * magnitude(theirs).max(initial=1))
        if found.problem:
            raise AssertionError(f"result {position} of {example} under vmap along {dims} on {device}: {found.problem}")
        worst = max(worst, found.share)
    return worst
