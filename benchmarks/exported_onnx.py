"""How long onnxruntime takes on each job's model, exported from here and from PyTorch with a dynamic batch size.

python benchmarks/exported_onnx.py [JOB ...]     (it needs torch and onnxscript)
"""

import statistics
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import workloads

import autodiff as ad

ROUNDS, SECONDS_A_ROUND = 15, 0.2


def runner(T, job, folder):
    batch, path = workloads.batches(job)[0][0], str(Path(folder, f"{T.__name__}.onnx"))
    model, names = workloads.network(T, job, "cpu").eval(), {"input_names": ["x"], "dynamic_shapes": ({0: "batch"},)}
    T.onnx.export(model, (T.tensor(batch),), path, verbose=False, **names)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or its threads slow the other session
    session = onnxruntime.InferenceSession(path, options)
    return lambda: session.run(None, {"x": batch})[0]


for job in sys.argv[1:] or workloads.NAMES:
    with tempfile.TemporaryDirectory() as folder:
        runs = [runner(T, job, folder) for T in (ad, torch)]
    np.testing.assert_allclose(*(run() for run in runs), atol=1e-4)
    calls = max(1, round(SECONDS_A_ROUND / timeit.timeit(runs[0], number=1)))
    rounds = [[timeit.timeit(run, number=calls) / calls for run in runs] for _ in range(ROUNDS)]
    ours, theirs = map(statistics.median, zip(*rounds))
    print(f"{job:5} {ours * 1e6:8.0f} µs, and PyTorch's {theirs * 1e6:8.0f} µs: {ours / theirs:.2f} times as long")
