"""How much sooner two single-threaded ranks get through Fashion-MNIST than one, with `autodiff train`'s cnn.

python benchmarks/scaling_mpi.py [IMAGES]

Each job trains on the first IMAGES (default 12,800; all are 60,000) for four epochs in batches of 64 a rank. The first
epoch compiles, and the median of the others counts.
"""

import csv
import os
import shutil
import statistics
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

from autodiff.datasets import fashion_mnist

HELD_OUT = 500


def write_idx(folder, count):
    data = fashion_mnist()
    for prefix, part, kept in (("train", data.train, count), ("t10k", data.test, HELD_OUT)):
        for name, array in (("images-idx3", part.images[:kept]), ("labels-idx1", part.labels[:kept])):
            header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            Path(folder, f"{prefix}-{name}-ubyte").write_bytes(header + array.tobytes())


def seconds_an_epoch(folder, ranks):
    mpiexec = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    if mpiexec is None:
        sys.exit("mpiexec was not found; pip install 'autodiff-dispatch[mpi]'")
    out = Path(folder, f"run{ranks}")
    train = [sys.executable, "-m", "autodiff", "train", folder, "--device", "cpu", "--epochs", "4", "--out", out]
    subprocess.run([mpiexec, "-n", str(ranks), *train], env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)
    with (out / "metrics.csv").open() as file:
        return statistics.median([float(row["seconds"]) for row in csv.DictReader(file)][1:])


with tempfile.TemporaryDirectory() as folder:
    write_idx(folder, int(sys.argv[1]) if len(sys.argv) > 1 else 12_800)
    one, two = (seconds_an_epoch(folder, ranks) for ranks in (1, 2))
print(f"An epoch takes {one:.2f} s on one rank and {two:.2f} s on two, which is {one / two:.2f} times as fast")
