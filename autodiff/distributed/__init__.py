"""Data parallelism over MPI. In a process that `mpiexec` did not start, everything here acts as a job of one rank."""

from autodiff.base.missing import explain_missing
from autodiff.distributed.collectives import (
    ReduceOp,
    Work,
    all_gather_object,
    all_reduce,
    barrier,
    broadcast,
    broadcast_state,
    in_lockstep,
)
from autodiff.distributed.gathering import (
    all_gather,
    all_gather_into_tensor,
    broadcast_object_list,
    gather,
    gather_object,
    reduce,
    reduce_scatter_tensor,
    scatter,
)
from autodiff.distributed.gradients import DataParallelStep, average_gradients
from autodiff.distributed.sampler import DistributedSampler
from autodiff.distributed.world import (
    ProcessGroup,
    destroy_process_group,
    get_backend,
    get_local_rank,
    get_rank,
    get_world_size,
    group,
    init_process_group,
    is_available,
    is_initialized,
    local_device,
    new_group,
)

__all__ = [
    "DataParallelStep", "DistributedSampler", "ProcessGroup", "ReduceOp", "Work", "all_gather",
    "all_gather_into_tensor", "all_gather_object", "all_reduce", "average_gradients", "barrier", "broadcast",
    "broadcast_object_list", "broadcast_state", "destroy_process_group", "gather", "gather_object", "get_backend",
    "get_local_rank", "get_rank", "get_world_size", "group", "in_lockstep", "init_process_group", "is_available",
    "is_initialized", "local_device", "new_group", "reduce", "reduce_scatter_tensor", "scatter",
]  # fmt: skip

__getattr__ = explain_missing(__name__)
