"""The job that this process is a rank of: joining it, keeping in step with it, and ending it on a failure."""

from __future__ import annotations

import atexit
import faulthandler
import importlib.util
import os
import signal
import sys
import time
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import numpy as np

from autodiff.base.runtime import set_num_threads
from autodiff.distributed import launchers
from dispatch import execute, registry, settings
from dispatch.devices import Device, DeviceLike
from dispatch.errors import ArgumentError, AutodiffError, UnsupportedError

_BACKENDS = {"mpi", "gloo", "nccl"}
_CALL_BYTES, _JOIN_SECONDS = 96, 300
_SPIN_SECONDS, _NAP_SECONDS, _LAST_WORDS_SECONDS = 0.01, 0.0005, 0.3


class DistributedError(AutodiffError, RuntimeError):
    """The ranks of a job cannot start, or disagree about what to do next."""


class World:
    """One process on its own."""

    rank, size, local_rank = 0, 1, 0
    mpi: Any = None
    communicator: Any = None

    def meet(self, operation: str, flag: bool = False) -> bool:
        """Wait until every rank is about to do `operation`. Gives whether any of them raised `flag`."""
        execute.refuse_capture(
            f"{operation} between ranks",
            "use autodiff.distributed.DataParallelStep, which compiles the work before and after it",
        )
        return self._meet(operation, flag)

    def _meet(self, operation: str, flag: bool) -> bool:
        return flag


class MpiWorld(World):
    """MPI hangs when ranks make different calls, so they first tell each other what they are about to do."""

    def __init__(self, seconds: float) -> None:
        self.mpi = _started_mpi(seconds)
        self.communicator = self.mpi.COMM_WORLD.Dup()
        self.rank, self.size = self.communicator.Get_rank(), self.communicator.Get_size()
        launched = launchers.mpi_size() or self.size
        if launched != self.size:
            raise DistributedError(
                f"the launcher started {launched} ranks but MPI sees {self.size}; "
                "use the mpiexec of the MPI library that mpi4py loads, or the srun --mpi option that it was built for"
            )
        self._calls = np.zeros((self.size, _CALL_BYTES), np.uint8)
        atexit.register(self._leave)
        self._share_host()

    def _share_host(self) -> None:
        """Threads that outnumber the cores wait for each other, and are far slower than one."""
        host = self.communicator.Split_type(self.mpi.COMM_TYPE_SHARED, key=self.rank)
        self.local_rank = host.Get_rank()
        mine = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        sharers = sum(bool(mine & theirs) for theirs in host.allgather(mine))
        host.Free()
        if settings.threads is None and not os.environ.get("OMP_NUM_THREADS"):
            set_num_threads(max(1, settings.available_cores() // sharers))

    def _meet(self, operation: str, flag: bool) -> bool:
        call = operation.encode()[: _CALL_BYTES - 1].ljust(_CALL_BYTES - 1)
        message = bytes([flag]) + call
        request = self.communicator.Iallgather([message, self.mpi.BYTE], [self._calls, self.mpi.BYTE])
        patience = time.perf_counter() + _SPIN_SECONDS
        while not request.Test():  # MPI's own wait would keep a core from the rank that it waits for
            if time.perf_counter() > patience:
                time.sleep(_NAP_SECONDS)
        calls = self._calls.tobytes()
        if calls.count(call) != self.size:
            doing = [f"rank {n} is at {row[1:].tobytes().decode().strip()}" for n, row in enumerate(self._calls)]
            raise DistributedError(f"the ranks are out of step: {'; '.join(doing)}")
        return any(calls[::_CALL_BYTES])

    def _leave(self) -> None:
        if os.getpid() == _process and not self.mpi.Is_finalized():
            try:
                self._meet("its exit", False)
            except DistributedError as error:
                _end_job(str(error))


def _started_mpi(seconds: float) -> Any:
    try:
        import mpi4py

        mpi4py.rc(initialize=False, finalize=True)
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise DistributedError(
            f"this process was started by an MPI launcher, but mpi4py does not load ({error}); "
            "pip install 'autodiff-dispatch[mpi]'"
        ) from None
    if not MPI.Is_initialized():
        _wait_for_every_rank_to_join(MPI, seconds)
    return MPI


def _wait_for_every_rank_to_join(mpi: Any, seconds: float) -> None:
    """MPI would wait for ever for a rank that has already exited, and it lets no Python thread run meanwhile."""
    faulthandler.dump_traceback_later(seconds, exit=True, file=2)
    try:
        mpi.Init_thread()
    finally:
        faulthandler.cancel_dump_traceback_later()


def _end_job(reason: str) -> None:
    try:
        print(f"autodiff: rank {_launched_as} ends the job: {reason}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        time.sleep(_LAST_WORDS_SECONDS)  # the launcher drops output that it has not yet forwarded
    finally:
        if isinstance(_world, MpiWorld) and not _world.mpi.Is_finalized():
            _world.mpi.COMM_WORLD.Abort(1)
        os.kill(os.getpid(), signal.SIGKILL)  # until a rank has joined, a launcher overlooks any gentler exit


def _report_and_end_job(*exception: Any) -> None:
    try:
        _report(*exception)
    finally:
        if os.getpid() == _process:
            _end_job(f"it raised {exception[0].__name__}")


_world: World | None = None
_backend: str | None = None
_launched_as, _needs_mpi = launchers.mpi_rank(), launchers.needs_mpi()
_process, _report = os.getpid(), sys.excepthook
if _needs_mpi:
    sys.excepthook = _report_and_end_job


def world(seconds: float = _JOIN_SECONDS) -> World:
    """The job, joined on first use."""
    global _world
    if _world is None:
        launchers.warn_if_unconnected()
        _world = MpiWorld(seconds) if _needs_mpi else World()
    return _world


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: timedelta | None = None,
    world_size: int = -1,
    rank: int = -1,
    *,
    device_id: DeviceLike | None = None,
) -> None:
    """Join the job now, which first use would do anyway. It ends if some rank has not joined within `timeout`.

    MPI finds the other ranks and carries the values, whichever `backend`, `init_method` and `device_id` a script
    names. `world_size` and `rank` must agree with the launcher.
    """
    global _backend
    if backend is not None and not _BACKENDS.issuperset(x.rpartition(":")[2] for x in backend.lower().split(",")):
        raise UnsupportedError(f"init_process_group: the backend must be 'mpi', 'gloo' or 'nccl', not {backend!r}")
    if problem := launchers.unconnected():
        raise DistributedError(f"init_process_group: {problem}")
    job = world(_JOIN_SECONDS if timeout is None else timeout.total_seconds())
    if world_size not in (-1, job.size) or rank not in (-1, job.rank):
        raise DistributedError(
            f"init_process_group was given rank={rank} and world_size={world_size}, but this process is rank "
            f"{job.rank} of {job.size}; only a launcher such as `mpiexec -n {max(world_size, rank + 1)}` starts ranks"
        )
    _backend = backend and backend.lower()


def destroy_process_group(group: ProcessGroup | None = None) -> None:
    """Wait for the other ranks to get here. MPI itself is closed when the process exits."""
    global _backend
    job_of(group).meet("destroy_process_group")
    _backend = None


def is_available() -> bool:
    """Whether mpi4py is installed."""
    return importlib.util.find_spec("mpi4py") is not None


def is_initialized() -> bool:
    """Whether this process has joined a job that a launcher started, or has named a backend for a job of one."""
    return _backend is not None or (_world is not None and _launched_as is not None)


def get_backend(group: ProcessGroup | None = None) -> str:
    """The name that `init_process_group` was given, by which scripts choose a device for what they send."""
    job_of(group)
    return _backend or "mpi"


def get_rank(group: ProcessGroup | None = None) -> int:
    """This process's number in the job."""
    return job_of(group).rank


def get_world_size(group: ProcessGroup | None = None) -> int:
    """How many ranks the job has."""
    return job_of(group).size


def get_local_rank() -> int:
    """This process's number among the ranks on its host."""
    return world().local_rank


class ProcessGroup:
    """All the ranks of the job. There are no smaller groups."""

    def rank(self) -> int:
        """`get_rank()`."""
        return world().rank

    def size(self) -> int:
        """`get_world_size()`."""
        return world().size


class group:
    """`group.WORLD` is what `group=None` stands for."""

    WORLD = ProcessGroup()


def new_group(
    ranks: Iterable[int] | None = None, timeout: timedelta | None = None, backend: str | None = None
) -> ProcessGroup:
    """The group of all ranks, which scripts ask for in order to use another backend."""
    if ranks is not None and (listed := sorted(ranks)) != list(range(world().size)):
        raise UnsupportedError(f"new_group: a group must hold all {world().size} ranks, not just {listed}")
    return group.WORLD


def job_of(group: ProcessGroup | None) -> World:
    if not isinstance(group, ProcessGroup | None):
        raise ArgumentError(f"a group must be None, group.WORLD or the result of new_group(), not {group!r}")
    return world()


def local_device() -> Device:
    """`best_device()`, except that the ranks on a host take its GPUs of that model in turn."""
    best = registry.best_device()
    if os.environ.get("AUTODIFF_DEVICE"):
        return best
    found = registry.discover(best.type)
    alike = [index for index, info in enumerate(found) if info.name == found[best.index].name]
    return Device(best.type, alike[get_local_rank() % len(alike)])


def require_rank(rank: int, size: int, what: str) -> None:
    if not 0 <= rank < size:
        raise ArgumentError(f"{what} must be from 0 to {size - 1}, got {rank}")
