"""The compiled work on one batch. Sums stay on the device until they are asked for."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from autodiff.amp import GradScaler, autocast
from autodiff.autograd import no_grad
from autodiff.autograd.batching import vmap
from autodiff.compiler import compile as compiled
from autodiff.compiler import structure
from autodiff.distributed.collectives import gathered
from autodiff.distributed.gradients import DataParallelStep, samples_in
from autodiff.distributed.world import world
from autodiff.functions.autocasting import converted
from autodiff.functions.creation import as_tensor, zeros
from autodiff.functions.shapes import stack
from autodiff.nn.ensemble import Ensemble
from autodiff.nn.modules.module import Module
from autodiff.nn.utils import clip_grad_norm_
from autodiff.optim.optimizer import Optimizer
from autodiff.tensor_class import Tensor
from dispatch.devices import Device
from dispatch.dtypes import DType, float16, float32, int32
from dispatch.errors import ArgumentError, ShapeError

Measure = Callable[[Any, Any], Tensor]


def accuracy(output: Tensor, target: Tensor) -> Tensor:
    """The fraction of targets whose class scores highest along dimension 1, as `cross_entropy` lays them out."""
    if output.ndim < 2 or target.shape != output.shape[:1] + output.shape[2:]:
        raise ShapeError(
            f"accuracy: expected scores (N, C, ...) and classes (N, ...), got {output.layout} and {target.layout}"
        )
    return (output.argmax(1) == target).float().mean()


def _in_mixed_precision(model: Module, device: Device, precision: DType) -> Callable[..., Any]:
    """The model's call under `autocast`. Its outputs are cast back to float32, so any loss and any metric will do."""
    block = autocast(device.type, precision)

    def forward(*inputs: Any) -> Any:
        with block:
            return converted(model(*inputs), device.type, float32)

    return forward


def _predictor(model: Callable[..., Any], prepare: Callable[[Any], Any] | None, device: Device) -> Callable[[Any], Any]:
    def predict(batch: Any) -> tuple[Any, Any]:
        batch = structure.mapped(batch, lambda leaf: leaf.to(device) if isinstance(leaf, Tensor) else leaf)
        batch = batch if prepare is None else prepare(batch)
        if not isinstance(batch, tuple | list) or len(batch) < 2:
            raise ArgumentError(
                f"fit: a batch must be (input, ..., target), not this {type(batch).__name__}; see the prepare option"
            )
        return model(*batch[:-1]), batch[-1]

    return predict


class _MembersStep(DataParallelStep):
    """A step whose loss has a number for each member. Backward from their sum gives each its own loss's gradient."""

    @staticmethod
    def _backward(loss: Tensor) -> None:
        if loss.numel() != len(loss):
            raise ArgumentError("fit: the loss must give a tensor of one number, the batch's mean")
        loss.sum().backward()


class Steps:
    """Trains and validates a model. The compiled functions are closures, which is how `compile` finds the model."""

    def __init__(
        self,
        model: Module,
        loss: Measure,
        optimizer: Optimizer,
        metrics: Mapping[str, Measure],
        prepare: Callable[[Any], Any] | None,
        max_grad_norm: float | None,
        compile: bool,
        precision: DType | None,
    ) -> None:
        parameters = tuple(p for group in optimizer.param_groups for p in group["params"])
        device = next(model.parameters(), parameters[0]).device
        forward = model if precision is None or precision is float32 else _in_mixed_precision(model, device, precision)
        self.scaler = GradScaler() if precision is float16 else None
        predict, measures = _predictor(forward, prepare, device), (loss, *metrics.values())
        members: tuple[int, ...] = ()  # the shape of a loss
        if isinstance(model, Ensemble):
            members = (len(model),)
            measures = tuple(vmap(measure, (0, model.in_dims), randomness="different") for measure in measures)
        self.names = ["val_loss", *(f"val_{name}" for name in metrics)]
        dtype = zeros(()).dtype.computed  # a sum in float16 would soon overflow, and pass for a divergence
        # Two tensors, since each write to a part of one would cost the step a kernel.
        self.totals = loss_total, sample_total = tuple(zeros(x, dtype=dtype, device=device) for x in (members, ()))
        # A sum that is not finite stays so. Counting on the device finds the step without a read at each one.
        self.finite_steps = finite_steps = zeros(members, dtype=int32, device=device)

        def before_update(value: Tensor, samples: Any) -> None:
            loss_total.add_(value.to(device, dtype).reshape(members) * samples)
            sample_total.add_(samples)
            finite_steps.add_(loss_total.isfinite())
            if max_grad_norm is not None:
                clip_grad_norm_(parameters, max_grad_norm)

        def validation_step(batch: Any) -> Tensor:
            output, target = predict(batch)
            values = [measure(output, target) for measure in measures]
            if not all(isinstance(value, Tensor) and value.numel() == loss_total.numel() for value in values):
                raise ArgumentError("fit: the loss and each metric must give a tensor of one number, the batch's mean")
            return stack([value.to(device, dtype).reshape(members) for value in values]) * samples_in(batch)

        def loss_of(batch: Any) -> Tensor:
            return measures[0](*predict(batch))

        step = _MembersStep if members else DataParallelStep
        self.train = step(loss_of, optimizer, before_update=before_update, compile=compile, scaler=self.scaler)
        # The whole step as one compiled function, where there is one.
        self.whole: Any = self.train._whole if compile and world().size == 1 else None
        self._validate = compiled(validation_step, disable=not compile, numpy_arguments="tensors")

    def set_totals(self, values: Iterable[Tensor | float], steps: int) -> None:
        """The sum of the epoch's losses, each times its samples, and the count of those samples, after `steps`."""
        self.finite_steps.fill_(steps)
        for total, value in zip(self.totals, values):
            total.copy_(as_tensor(value))

    def mean_loss(self) -> Any:
        """The mean loss over the epoch so far. Reading it waits for the device."""
        total, samples = (each.tolist() for each in self.totals)
        return (np.array(total) / (samples or np.nan)).tolist()

    @no_grad()
    def validate(self, batches: Iterable[Any]) -> dict[str, Any]:
        """The loss and the metrics, as means over the samples of all ranks."""
        results = [(samples_in(batch), self._validate(batch)) for batch in batches]
        rows = [row for rows in gathered([[n, *sums.tolist()] for n, sums in results if n]) for row in rows]
        if not rows:
            raise ArgumentError("fit: the validation loader gave no batches; an iterator can be used only once")
        with np.errstate(all="ignore"):
            samples, *sums = (sum(map(np.array, column)) for column in zip(*rows))
        return {name: np.divide(total, samples).tolist() for name, total in zip(self.names, sums)}
