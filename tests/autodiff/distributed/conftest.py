import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import autodiff as ad
from tests.autodiff.distributed import ranks

ROOT = Path(__file__).parents[3]


@pytest.fixture
def launch():
    mpiexec = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    if not (mpiexec and ad.distributed.is_available()):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs the mpi extra")

    def launch(*arguments, module=ranks.__name__, succeeds=True):
        command = [mpiexec, "-n", "2", sys.executable, "-m", module, *map(str, arguments)]
        environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
        environment |= {"OPENBLAS_NUM_THREADS": "1"}
        result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=90)
        assert (result.returncode == 0) == succeeds, result.stdout + result.stderr
        return result

    return launch
