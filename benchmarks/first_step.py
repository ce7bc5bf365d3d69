"""Time each entrant's first step with cold and then warm caches, and record its peak memory.

    python first_step.py --device cpu --entrants ours,torch,torch-compile,jax

Processes run one at a time. The clock starts after imports, device start-up and building the model.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time

import race
import workloads

CACHES = ("AUTODIFF_CACHE", "XDG_CACHE_HOME", "CUDA_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def device_bytes(entrant, device):
    """Ours is all that the pool ever took from the driver, and PyTorch's only what its tensors held at once."""
    if entrant.startswith("ours") and device != "cpu":
        return sys.modules["autodiff"].memory_stats(device)["reserved"]
    return sys.modules["torch"].cuda.max_memory_allocated() if entrant == "torch" and device == "cuda" else None


def measure(entrant, workload, device):
    options = argparse.Namespace(device=device, tf32=False, logged=False, autocast=None)
    step, pool = race.prepare(entrant, workload, options)
    start = time.perf_counter()
    step(*pool[0]).item()
    seconds = time.perf_counter() - start
    for batch in pool[1:5]:
        step(*batch).item()
    if entrant == "ours-lazy":
        race.until_fused(lambda steps: race.timed(step, pool, steps))
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(json.dumps({"seconds": seconds, "resident": resident, "device": device_bytes(entrant, device)}))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--entrants", default="ours,torch,jax")
    parser.add_argument("--workloads", default=",".join(workloads.NAMES))
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        return measure(args.entrants, args.workloads, args.device)

    for workload in args.workloads.split(","):
        for entrant in args.entrants.split(","):
            options = ["--measure", "--device", args.device, "--entrants", entrant, "--workloads", workload]
            with tempfile.TemporaryDirectory() as folder:
                environment = os.environ | {name: os.path.join(folder, name) for name in CACHES}
                runs = [
                    json.loads(subprocess.check_output([sys.executable, __file__, *options], env=environment))
                    for _ in range(2 if entrant == "ours" else 1)
                ]
            seconds = "  ".join(f"{name} {run['seconds']:6.2f} s" for name, run in zip(("cold", "warm"), runs))
            memory = "  ".join(
                f"{name} {runs[0][name] / 2**20:7.1f} MiB" for name in ("resident", "device") if runs[0][name]
            )
            print(f"{workload:5} {entrant:14} {seconds:30} {memory}", flush=True)


if __name__ == "__main__":
    main()
