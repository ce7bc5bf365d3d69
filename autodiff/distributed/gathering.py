"""PyTorch's other collectives, each made from a broadcast or a reduction."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from autodiff.distributed.collectives import ReduceOp, Work, all_reduce, broadcast, finished, gathered, shared
from autodiff.distributed.world import ProcessGroup, job_of, require_rank, world
from autodiff.functions.creation import empty_like
from autodiff.functions.shapes import stack
from autodiff.tape.modes import no_grad
from autodiff.tensor_class import Tensor
from dispatch.errors import ArgumentError


def _stacked(tensor: Tensor) -> Tensor:
    """Every rank's tensor, along a new first dimension, on the CPU."""
    job, own = world(), tensor.cpu()
    parts = [own if rank == job.rank else empty_like(own) for rank in range(job.size)]
    for rank, part in enumerate(parts):
        broadcast(part, rank)
    return stack(parts)


def _require_one_each(what: str, parts: Sequence[Tensor] | None, like: Tensor) -> Sequence[Tensor]:
    if parts is None or [(x.shape, x.dtype) for x in parts] != [(like.shape, like.dtype)] * world().size:
        given = None if parts is None else [str(x.layout) for x in parts]
        raise ArgumentError(f"{what} must hold a {like.layout} for each of the {world().size} ranks, not {given}")
    return parts


def _require_room(what: str, whole: Tensor, part: Tensor) -> None:
    if (whole.numel(), whole.dtype) != (part.numel() * world().size, part.dtype):
        raise ArgumentError(f"{what} must be as large as {world().size} times {part.layout}, not a {whole.layout}")


@no_grad()
def all_gather(
    tensor_list: list[Tensor], tensor: Tensor, group: ProcessGroup | None = None, async_op: bool = False
) -> Work | None:
    """Overwrite the tensors in a list, on every rank, with each rank's `tensor`. All have one shape."""
    job_of(group)
    for target, part in zip(_require_one_each("all_gather: tensor_list", tensor_list, tensor), _stacked(tensor)):
        target.copy_(part)
    return finished(async_op)


@no_grad()
def all_gather_into_tensor(
    output_tensor: Tensor, input_tensor: Tensor, group: ProcessGroup | None = None, async_op: bool = False
) -> Work | None:
    """`all_gather` into one tensor, stacked or joined along its first dimension."""
    job_of(group)
    _require_room("all_gather_into_tensor: output_tensor", output_tensor, input_tensor)
    output_tensor.copy_(_stacked(input_tensor).reshape(output_tensor.shape))
    return finished(async_op)


@no_grad()
def gather(
    tensor: Tensor,
    gather_list: list[Tensor] | None = None,
    dst: int = 0,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> Work | None:
    """`all_gather` for rank `dst` alone."""
    job = job_of(group)
    require_rank(dst, job.size, "gather: dst")
    targets = _require_one_each("gather: gather_list", gather_list, tensor) if job.rank == dst else ()
    for target, part in zip(targets, _stacked(tensor)):
        target.copy_(part)
    return finished(async_op)


@no_grad()
def scatter(
    tensor: Tensor,
    scatter_list: list[Tensor] | None = None,
    src: int = 0,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> Work | None:
    """Overwrite each rank's tensor with its own from the list on rank `src`."""
    job = job_of(group)
    require_rank(src, job.size, "scatter: src")
    if job.rank == src:
        whole = stack([x.cpu() for x in _require_one_each("scatter: scatter_list", scatter_list, tensor)])
    else:
        whole = tensor.new_empty((job.size, *tensor.shape), device="cpu")
    broadcast(whole, src)
    tensor.copy_(whole[job.rank])
    return finished(async_op)


@no_grad()
def reduce(
    tensor: Tensor, dst: int = 0, op: ReduceOp = ReduceOp.SUM, group: ProcessGroup | None = None, async_op: bool = False
) -> Work | None:
    """`all_reduce` for rank `dst` alone. The other ranks' tensors stay as they are."""
    job = job_of(group)
    require_rank(dst, job.size, "reduce: dst")
    return all_reduce(tensor if job.rank == dst else tensor.clone(), op, group, async_op)


@no_grad()
def reduce_scatter_tensor(
    output: Tensor,
    input: Tensor,
    op: ReduceOp = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> Work | None:
    """Combine the ranks' `input`, and give each rank its share along the first dimension."""
    job = job_of(group)
    _require_room("reduce_scatter_tensor: input", input, output)
    all_reduce(whole := input.clone(), op)
    output.copy_(whole.reshape(job.size, *output.shape)[job.rank])
    return finished(async_op)


def broadcast_object_list(
    object_list: list[Any], src: int = 0, group: ProcessGroup | None = None, device: Any = None
) -> None:
    """Overwrite a list, on every rank, with rank `src`'s, which is pickled. That needs no device."""
    sends = job_of(group).rank == src
    data = shared(np.frombuffer(pickle.dumps(object_list), np.uint8) if sends else None, src)
    if not sends:
        object_list[:] = pickle.loads(data)


def gather_object(
    obj: Any, object_gather_list: list[Any] | None = None, dst: int = 0, group: ProcessGroup | None = None
) -> None:
    """`all_gather_object` for rank `dst` alone."""
    job = job_of(group)
    require_rank(dst, job.size, "gather_object: dst")
    if job.rank == dst and object_gather_list is None:
        raise ArgumentError(f"gather_object: rank {dst} must pass a list to fill")
    found = gathered(obj)
    if job.rank == dst and object_gather_list is not None:
        object_gather_list[:] = found
