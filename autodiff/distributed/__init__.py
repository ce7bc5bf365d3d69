"""Data parallelism over MPI. In a process that `mpiexec` did not start, everything here acts as a job of one rank."""

from autodiff.distributed.collectives import (
    ReduceOp,
    all_gather_object,
    all_reduce,
    barrier,
    broadcast,
    broadcast_state,
    in_lockstep,
)
from autodiff.distributed.gradients import DataParallelStep, average_gradients
from autodiff.distributed.sampler import DistributedSampler
from autodiff.distributed.world import (
    destroy_process_group,
    get_local_rank,
    get_rank,
    get_world_size,
    init_process_group,
    is_available,
    is_initialized,
    local_device,
)
from autodiff.missing import explain_missing

__all__ = [
    "DataParallelStep", "DistributedSampler", "ReduceOp", "all_gather_object", "all_reduce", "average_gradients",
    "barrier", "broadcast", "broadcast_state", "destroy_process_group", "get_local_rank", "get_rank", "get_world_size",
    "in_lockstep", "init_process_group", "is_available", "is_initialized", "local_device",
]  # fmt: skip

__getattr__ = explain_missing(__name__)
