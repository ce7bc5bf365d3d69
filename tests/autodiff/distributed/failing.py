"""A job whose rank 1 fails in the way that the argument names, while rank 0 waits for it."""

import os
import signal
import sys
from datetime import timedelta

import autodiff.distributed as dist

how = sys.argv[1]
if "0" in map(os.environ.get, ("PMI_RANK", "OMPI_COMM_WORLD_RANK")):
    dist.init_process_group(timeout=timedelta(seconds=0.2 if how == "absent" else 100))
    dist.barrier()
elif how != "absent":
    if how != "early":
        dist.init_process_group()
    if how == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if how != "return":
        raise ValueError("no data here")
