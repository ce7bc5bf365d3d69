"""What the environment says of the launcher that started this process."""

from __future__ import annotations

import os
import re
import warnings

_MPI_RANKS = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")
# Not SLURM_NTASKS: a batch script has that too, though it runs as one process.
_SLURM_TASKS = "SLURM_STEP_NUM_TASKS"


def _first(*names: str) -> int | None:
    return next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdecimal()), None)


def mpi_rank() -> int | None:
    """The rank that an MPI launcher gave this process, if one started it."""
    return _first(*_MPI_RANKS)


def mpi_size() -> int | None:
    """How many ranks the launcher started, if it says. An `mpiexec` inside a Slurm task knows better than Slurm."""
    return _first("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", _SLURM_TASKS)


def needs_mpi() -> bool:
    """Many clusters give every task a PMIx rank, even one that is alone and has nobody to talk to."""
    if mpi_rank() is None or _torchrun_shares_one_rank():
        return False
    return mpi_rank() != 0 or (mpi_size() or _first("SLURM_NTASKS")) != 1


def _torchrun_shares_one_rank() -> bool:
    """The processes that `torchrun` starts all inherit the MPI rank of `torchrun` itself."""
    return "TORCHELASTIC_RUN_ID" in os.environ and (_first("LOCAL_WORLD_SIZE") or 1) > 1


def torchrun_variables() -> dict[str, str]:
    """What `torchrun` would tell this process, if an MPI launcher started it. MPI is not initialised.

    A number that the launcher does not give is left out. Nothing listens at the address, which scripts only pass on.
    """
    if mpi_rank() is None or _torchrun_shares_one_rank():
        return {}
    numbers = {
        "RANK": mpi_rank(),
        "WORLD_SIZE": mpi_size() or _first("SLURM_NTASKS"),
        "LOCAL_RANK": _first("MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"),
        "LOCAL_WORLD_SIZE": _first("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE") or _slurm_tasks_on_this_host(),
    }
    known = {name: str(number) for name, number in numbers.items() if number is not None}
    return known | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}


def _slurm_tasks_on_this_host() -> int | None:
    """Slurm lists the tasks of each host, and writes `2(x3),1` for 2, 2, 2, 1."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(tasks) for tasks, hosts in runs for _ in range(int(hosts or 1))]
    host = _first("SLURM_NODEID")
    return counts[host] if host is not None and host < len(counts) else None


def unconnected() -> str | None:
    """If this is one of several processes that MPI does not connect, a sentence that says so and how to launch."""
    if needs_mpi():
        return None
    if "RANK" in os.environ and (count := _first("WORLD_SIZE") or 1) > 1:
        launcher, remedy = "torchrun or a launcher like it", f"mpiexec -n {count}"
    elif mpi_rank() is None and (count := _first(_SLURM_TASKS) or 1) > 1:
        launcher, remedy = "srun", f"srun --mpi=pmix, srun --mpi=pmi2 or mpiexec -n {count}"
    else:
        return None
    return (
        f"{launcher} started {count} processes without MPI, so each is rank 0 of 1 and trains alone; "
        f"to train together, launch with {remedy}"
    )


def warn_if_unconnected() -> None:
    """Only a warning, since the processes may be independent runs. It has one location, so Python shows it once."""
    if problem := unconnected():
        warnings.warn(f"{problem}. If they are independent runs, give each its own folder", stacklevel=1)
