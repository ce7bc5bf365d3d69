"""What all ranks do together. Values travel through the host, so each rank may use any device."""

from __future__ import annotations

import enum
import io
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from autodiff.base.variants import unpaired
from autodiff.distributed.world import ProcessGroup, job_of, require_rank, world
from autodiff.functions.creation import from_numpy
from autodiff.saving import load, save
from autodiff.tape.modes import no_grad
from autodiff.tensor_class import Tensor
from dispatch.errors import ArgumentError, DTypeError

_MOST_AT_ONCE = 1 << 28  # older MPI libraries count elements in 32 bits


class ReduceOp(enum.Enum):
    """How `all_reduce` combines the ranks' values."""

    SUM, AVG, PRODUCT, MIN, MAX = "SUM", "AVG", "PROD", "MIN", "MAX"


class Work:
    """What a call with `async_op=True` gives. The call has finished by then."""

    def wait(self, timeout: Any = None) -> bool:
        """Return at once."""
        return True

    def is_completed(self) -> bool:
        """Always true."""
        return True


def finished(async_op: bool) -> Work | None:
    return Work() if async_op else None


def barrier(group: ProcessGroup | None = None, async_op: bool = False, device_ids: Any = None) -> Work | None:
    """Wait for every rank. That needs no device."""
    job_of(group).meet("barrier")
    return finished(async_op)


def _pieces(array: np.ndarray) -> list[np.ndarray]:
    flat = array.reshape(-1)
    return [flat[start : start + _MOST_AT_ONCE] for start in range(0, flat.size, _MOST_AT_ONCE)]


def reduce_array(array: np.ndarray, name: str = "SUM") -> None:
    """Combine a row-major array in place. The ranks have already met."""
    job = world()
    for piece in _pieces(array) if job.size > 1 else ():
        job.communicator.Allreduce(job.mpi.IN_PLACE, piece, getattr(job.mpi, name))


def _reduce_extreme(array: np.ndarray, name: str) -> None:
    """MPI's own MAX and MIN of floats depend on the order of a NaN or of two zeros, which differs between ranks.

    So the bits are compared, as integers in the order of the floats. A NaN gets the sign that makes it win.
    """
    array[np.isnan(array)] = np.copysign(np.nan, 1 if name == "MAX" else -1)
    bits = array.view(f"i{array.itemsize}")
    magnitude = np.iinfo(bits.dtype).max
    bits[bits < 0] ^= magnitude
    reduce_array(bits, name)
    bits[bits < 0] ^= magnitude


def _broadcast_array(array: np.ndarray, source: int) -> None:
    for piece in _pieces(array):
        world().communicator.Bcast(piece.view(np.uint8), source)


@no_grad()
def all_reduce(
    tensor: Tensor, op: ReduceOp = ReduceOp.SUM, group: ProcessGroup | None = None, async_op: bool = False
) -> Work | None:
    """Replace a tensor, on every rank, with the sum or another combination of all the ranks' values."""
    if not isinstance(op, ReduceOp):
        raise ArgumentError(f"all_reduce: op must be a ReduceOp, such as ReduceOp.SUM, not {op!r}")
    if tensor.is_complex() and op not in (ReduceOp.SUM, ReduceOp.AVG):
        raise DTypeError(f"all_reduce: a {tensor.layout} can only be summed or averaged")
    tensor = unpaired(tensor)
    if op is ReduceOp.AVG and not tensor.is_floating_point():
        raise DTypeError(f"all_reduce: cannot average a {tensor.layout}; convert it with .float()")
    job = job_of(group)
    job.meet(f"all_reduce {op.name} of {tensor.layout}")
    wide = tensor.dtype.computed.numpy if tensor.is_floating_point() else np.int64
    array = np.array(tensor.numpy(force=True), wide, order="C")
    if op in (ReduceOp.MIN, ReduceOp.MAX) and tensor.is_floating_point():
        _reduce_extreme(array.reshape(-1), op.value)
    else:
        reduce_array(array, "SUM" if op is ReduceOp.AVG else op.value)
    if op is ReduceOp.AVG:
        array /= job.size
    tensor.copy_(from_numpy(array).to(tensor.dtype))
    return finished(async_op)


@no_grad()
def broadcast(tensor: Tensor, src: int = 0, group: ProcessGroup | None = None, async_op: bool = False) -> Work | None:
    """Overwrite a tensor, on every rank, with rank `src`'s."""
    job = job_of(group)
    require_rank(src, job.size, "broadcast: src")
    job.meet(f"broadcast from {src} of {tensor.layout}")
    if job.size > 1:
        sends = job.rank == src
        array = np.array(tensor.numpy(force=True), order="C") if sends else np.empty(tensor.shape, tensor.dtype.numpy)
        _broadcast_array(array, src)
        if not sends:
            tensor.copy_(from_numpy(array))
    return finished(async_op)


@no_grad()
def match_rank_zero(tensors: Sequence[Tensor], what: str) -> None:
    """Give tensors rank 0's values. One that has them is not written, since a backward pass may have saved it."""
    tensors = list(map(unpaired, tensors))
    job, shapes = world(), zlib.crc32(" ".join(str(x.layout.dense) for x in tensors).encode())
    job.meet(f"sharing {len(tensors)} {what}, whose shapes have the checksum {shapes:08x}")
    for tensor in tensors if job.size > 1 else ():
        own = tensor.numpy(force=True)
        _broadcast_array(array := np.array(own, order="C"), 0)
        if job.rank and array.tobytes() != own.tobytes():
            tensor.copy_(from_numpy(array))


def shared(value: Any, source: int = 0) -> Any:
    """Rank `source`'s value, which is anything that `save` takes. Other ranks get its tensors on the CPU."""
    job, file = world(), io.BytesIO()
    require_rank(source, job.size, "the source rank")
    if job.size > 1 and job.rank == source:
        save(value, file)
    job.meet(f"a broadcast of state from {source}")
    if job.size == 1:
        return value
    length = job.communicator.bcast(file.tell(), source)
    data = np.frombuffer(file.getbuffer(), np.uint8) if job.rank == source else np.empty(length, np.uint8)
    _broadcast_array(data, source)
    return value if job.rank == source else load(io.BytesIO(data.data), "cpu")


def broadcast_state(*holders: Any, src: int = 0) -> None:
    """Give every rank the state that models, optimizers and schedulers have on rank `src`."""
    world().meet(f"broadcast_state of {len(holders)}")
    sends = world().rank == src
    for holder in holders if world().size > 1 else ():
        state = shared(holder.state_dict() if sends else None, src)
        if not sends:
            holder.load_state_dict(state)


def gathered(value: Any) -> list[Any]:
    """Every rank's small value, by rank."""
    job = world()
    job.meet("all_gather_object")
    return job.communicator.allgather(value) if job.size > 1 else [value]


def all_gather_object(object_list: list[Any], obj: Any, group: ProcessGroup | None = None) -> None:
    """Fill `object_list` with every rank's `obj`, which is pickled."""
    job_of(group)
    object_list[:] = gathered(obj)


def in_lockstep(batches: Iterable[Any]) -> Iterator[Any]:
    """This rank's batches, and then None for as long as any other rank has more."""
    job, remaining = world(), iter(batches)
    while job.meet("its next batch", (batch := next(remaining, None)) is not None):
        yield batch
