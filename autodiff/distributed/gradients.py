"""Averages gradients over the ranks, in a few flat buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from autodiff.amp import GradScaler
from autodiff.autograd import enable_grad, no_grad
from autodiff.base import trees
from autodiff.base.variants import unpaired
from autodiff.compiler import compile as compiled
from autodiff.distributed.collectives import reduce_array
from autodiff.distributed.world import world
from autodiff.functions.creation import from_numpy, tensor, zeros
from autodiff.functions.shapes import cat
from autodiff.optim.optimizer import Optimizer
from autodiff.tensor_class import Tensor
from dispatch import execute
from dispatch.dtypes import DType
from dispatch.errors import ArgumentError

_BUFFER_BYTES = 32 << 20


class _Buffers:
    """Where each parameter's gradient lies, times its rank's samples.

    The last buffer ends with a flag for each parameter that has a gradient, the samples, and the weighted loss.
    So one sum over the ranks gives all that the mean needs.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        parameters = list(map(unpaired, parameters))
        if not parameters:
            raise ArgumentError("there are no gradients to average, since no parameter requires grad")
        self.parameters, self.device = parameters, parameters[0].device
        self.groups: list[tuple[DType, list[int]]] = []
        room = 0
        for n, p in sorted(enumerate(parameters), key=lambda item: item[1].dtype.computed.itemsize):
            dtype = p.dtype.computed
            if not self.groups or self.groups[-1][0] is not dtype or p.numel() * dtype.itemsize > room:
                self.groups.append((dtype, []))
                room = _BUFFER_BYTES
            self.groups[-1][1].append(n)
            room -= p.numel() * dtype.itemsize
        self.operation = f"averaging {sum(p.numel() for p in parameters):,} gradients of {len(parameters)} parameters"

    @no_grad()
    def packed(self, loss: Tensor | None, samples: float) -> list[Tensor]:
        """A rank with no samples gives zeros, even if its mean over nothing was NaN."""
        grads = [p.grad if samples else None for p in self.parameters]

        def weighted(value: Tensor | None, size: int, dtype: DType) -> Tensor:
            if value is None or not samples:
                return zeros(size, dtype=dtype, device=self.device)
            return value.to_dense().to(self.device, dtype).flatten() * samples

        parts = [[weighted(grads[n], self.parameters[n].numel(), dtype) for n in group] for dtype, group in self.groups]
        dtype = self.groups[-1][0]
        tail = tensor([*(grad is not None for grad in grads), samples], dtype, self.device)
        parts[-1] += [tail, weighted(loss, 1, dtype)]
        return [cat(each) for each in parts]

    def summed(self, buffers: list[Tensor]) -> tuple[list[Tensor], bytes]:
        """The sums over the ranks, and for each parameter whether any rank has its gradient."""
        arrays = [buffer.numpy(force=True) for buffer in buffers]
        world().meet(self.operation)
        for array in arrays:
            reduce_array(array)
        present = (arrays[-1][-2 - len(self.parameters) : -2] > 0).tobytes()
        return [from_numpy(array).to(self.device) for array in arrays], present

    @no_grad()
    def unpack(self, buffers: list[Tensor], present: bytes) -> Tensor:
        """Set each `.grad` to its mean, and give the mean loss."""
        samples, loss = buffers[-1][-2], buffers[-1][-1]
        for buffer, (dtype, group) in zip(buffers, self.groups):
            start, share = 0, 1 / samples.to(dtype)
            for n in group:
                p = self.parameters[n]
                part, start = buffer.narrow(0, start, p.numel()), start + p.numel()
                p.grad = (part * share).reshape(p.shape).to(p.device, p.dtype) if present[n] else None
        return loss / samples


def average_gradients(parameters: Iterable[Tensor], samples: float = 1) -> None:
    """Replace each `.grad` with its mean over the ranks, each weighted by the `samples` in its batch."""
    world().meet("average_gradients")
    buffers = _Buffers([p for p in parameters if p.requires_grad])
    if world().size > 1:
        buffers.unpack(*buffers.summed(buffers.packed(None, samples)))


def samples_in(batch: Any) -> int:
    """The length of a batch's first tensor or array, or 1 if it has none."""
    return next((leaf.shape[0] for leaf in trees.leaves(batch) if getattr(leaf, "ndim", 0)), 1)


class DataParallelStep:
    """A training step as two compiled halves, with the gradients averaged over the ranks between them.

    `loss_of(batch)` gives the mean loss of this rank's batch, which counts for `samples(batch)`. `before_update` is
    given the averaged loss and the samples of all ranks, and may clip the averaged gradients. All three are compiled.
    With a `scaler`, the loss is scaled for the backward pass, and `before_update` sees unscaled gradients. A job of
    one rank runs the whole step as one compiled function.
    """

    def __init__(
        self,
        loss_of: Callable[[Any], Tensor],
        optimizer: Optimizer,
        *,
        before_update: Callable[[Tensor, Any], Any] | None = None,
        samples: Callable[[Any], float] = samples_in,
        compile: bool = True,
        scaler: GradScaler | None = None,
    ) -> None:
        backward = self._backward

        def buffers() -> _Buffers:
            return _Buffers([p for group in optimizer.param_groups for p in group["params"] if p.requires_grad])

        def differentiate(batch: Any) -> Tensor:
            optimizer.zero_grad()
            with enable_grad():
                loss = loss_of(batch)
                backward(loss if scaler is None else scaler.scale(loss))
            return loss.detach()

        def update(loss: Tensor, count: Any) -> Tensor:
            if scaler is not None:
                scaler.unscale_(optimizer)
            if before_update is not None:
                with no_grad():
                    before_update(loss, count)
            if scaler is None:
                optimizer.step()
            else:
                scaler.step(optimizer)
                scaler.update()
            optimizer.zero_grad()  # so that a plan need not keep the gradients
            return loss

        def training_step(batch: Any) -> Tensor:
            return update(differentiate(batch), samples(batch))

        def forward_and_backward(batch: Any) -> list[Tensor]:
            packed = buffers().packed(*((None, 0) if batch is None else (differentiate(batch), samples(batch))))
            optimizer.zero_grad()
            return packed

        def optimizer_update(sums: list[Tensor], present: bytes) -> Tensor:
            return update(buffers().unpack(sums, present), sums[-1][-2])

        self._whole, self._first, self._second = (
            compiled(function, disable=not compile, numpy_arguments="tensors")
            for function in (training_step, forward_and_backward, optimizer_update)
        )
        self._alone, self._find_buffers = world().size == 1, buffers
        self._buffers, self._sizes = buffers(), list[Any]()
        if scaler is not None:  # a rank may have to unscale before it has had a batch
            scaler.scale(zeros((), device=self._buffers.device))

    @staticmethod
    def _backward(loss: Tensor) -> None:
        loss.backward()

    def __call__(self, batch: Any) -> Tensor:
        """Take one step, and give the mean loss over all ranks' samples. A rank that has no batch passes None."""
        if self._alone:
            return self._whole(batch)
        execute.refuse_capture("a DataParallelStep", "call it outside, since it compiles its own two halves")
        packed = self._first(batch)
        if (sizes := [buffer.layout for buffer in packed]) != self._sizes:  # parameters were frozen, added or moved
            self._buffers, self._sizes = self._find_buffers(), sizes
        return self._second(*self._buffers.summed(packed))
