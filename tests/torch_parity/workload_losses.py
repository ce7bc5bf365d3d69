"""Records PyTorch's losses for the six benchmark jobs: python -m tests.torch_parity.workload_losses"""

import json

import torch

from benchmarks.workloads import NAMES
from tests.test_workloads import RECORDED, losses

if __name__ == "__main__":
    recorded = {"torch": torch.__version__, "losses": {name: losses(torch, name, "cpu") for name in NAMES}}
    RECORDED.write_text(json.dumps(recorded, indent=1) + "\n")
