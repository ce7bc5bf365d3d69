"""Processes that find a launcher's variables in their environment."""

import pytest

from autodiff.distributed import launchers
from tests.processes import finish, start

SRUN = {"SLURM_PROCID": 0, "SLURM_NTASKS": 4, "SLURM_STEP_NUM_TASKS": 4}
ONE_TASK = {"SLURM_PROCID": 0, "SLURM_NTASKS": 1, "SLURM_STEP_NUM_TASKS": 1, "PMIX_RANK": 0}
TORCHRUN = {"RANK": 0, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "TORCHELASTIC_RUN_ID": "none"}

WITHOUT_MPI4PY = "import sys; sys.modules['mpi4py'] = None; import autodiff as ad, autodiff.distributed as dist\n"
FIT = """
model = ad.nn.Linear(1, 1)
batches = [(ad.ones(1, 1), ad.ones(1, 1))]
print(len(ad.train.fit(model, ad.nn.MSELoss(), ad.optim.SGD(model.parameters()), batches, compile=False)))
"""


@pytest.mark.parametrize(
    ("variables", "remedy"),
    [(SRUN, "srun --mpi=pmix"), (TORCHRUN, "mpiexec -n 2"), (TORCHRUN | ONE_TASK, "mpiexec -n 2")],
)
def test_unconnected_processes_cannot_join_but_may_train_alone(variables, remedy):
    error = finish(start(WITHOUT_MPI4PY + "dist.init_process_group()", **variables), status=1)[1].splitlines()[-1]
    assert "DistributedError" in error and remedy in error
    output, errors = finish(start(WITHOUT_MPI4PY + FIT, **variables))
    assert output == "1\n" and errors.count(remedy) == 1


def test_unconnected_processes_cannot_wrap_a_model():
    code = "from autodiff.compat import parallel; parallel.DistributedDataParallel(ad.nn.Linear(1, 1))"
    assert "mpiexec -n 2" in finish(start(WITHOUT_MPI4PY + code, **TORCHRUN), status=1)[1].splitlines()[-1]


def test_a_loop_of_ones_own_is_warned_too():
    output, errors = finish(start(WITHOUT_MPI4PY + "print(dist.get_world_size())", **SRUN))
    assert output == "1\n" and "each is rank 0 of 1" in errors


def test_a_single_task_needs_no_mpi4py():
    code = WITHOUT_MPI4PY + "dist.init_process_group(); print(dist.get_world_size(), dist.is_initialized())" + FIT
    assert finish(start(code, **ONE_TASK)) == ("1 True\n1\n", "")


def test_tasks_that_the_mpi_library_cannot_connect_are_refused():
    """An MPI library that lacks the launcher's PMI starts as a job of one."""
    code = """
from types import SimpleNamespace
from autodiff.distributed import world
alone = SimpleNamespace(Get_rank=lambda: 0, Get_size=lambda: 1)
world._started_mpi = lambda seconds: SimpleNamespace(COMM_WORLD=SimpleNamespace(Dup=lambda: alone))
try:
    world.init_process_group()
except world.DistributedError as error:
    print(error)
"""
    assert "started 4 ranks but MPI sees 1" in finish(start(code, **SRUN, PMIX_RANK=0))[0]


@pytest.mark.parametrize(
    ("variables", "needs_mpi", "unconnected"),
    [
        ({"SLURM_PROCID": 0, "SLURM_NTASKS": 4}, False, False),  # a batch script
        ({"SLURM_NTASKS": 1, "PMIX_RANK": 0}, False, False),
        (ONE_TASK | {"SLURM_NTASKS": 4}, False, False),  # srun -n 1 in a larger allocation
        (ONE_TASK | {"PMI_RANK": 0, "PMI_SIZE": 2}, True, False),  # mpiexec inside one task
        (SRUN | {"PMIX_RANK": 0}, True, False),
        (SRUN | {"PMI_RANK": 0, "PMI_SIZE": 1}, False, False),  # mpiexec -n 1 in each task
        ({"PMIX_RANK": 0}, True, False),
        ({"PMI_RANK": 0, "PMI_SIZE": 2, "RANK": 0, "WORLD_SIZE": 2}, True, False),
        (TORCHRUN | {"WORLD_SIZE": 1, "LOCAL_WORLD_SIZE": 1}, False, False),
        (TORCHRUN | SRUN | {"PMIX_RANK": 0, "WORLD_SIZE": 8}, False, True),  # a torchrun on each host
        ({"RANK": "first", "WORLD_SIZE": ""}, False, False),
    ],
)
def test_what_the_variables_mean(variables, needs_mpi, unconnected, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    assert (launchers.needs_mpi(), launchers.unconnected() is not None) == (needs_mpi, unconnected)


MPICH = {"PMI_RANK": 3, "PMI_SIZE": 4, "MPI_LOCALRANKID": 1, "MPI_LOCALNRANKS": 2}
OPEN_MPI = {f"OMPI_COMM_WORLD_{name}": n for name, n in zip(("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"), (3, 4, 1, 2))}
SLURM_HOSTS = {"PMIX_RANK": 3, "SLURM_LOCALID": 1, "SLURM_NODEID": 2, "SLURM_STEP_TASKS_PER_NODE": "1(x2),2"}
LAST_OF_FOUR = {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (MPICH, LAST_OF_FOUR),
        (OPEN_MPI, LAST_OF_FOUR),
        (SRUN | SLURM_HOSTS, LAST_OF_FOUR),
        ({"PMIX_RANK": 0}, {"RANK": "0"}),
        ({}, {}),
        (SRUN, {}),
        (TORCHRUN | ONE_TASK, {}),
    ],
)
def test_torchruns_variables_come_from_the_launchers(variables, expected, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"} if expected else {}
    assert launchers.torchrun_variables() == expected | address
