"""What makes PoCL's builds for a CPU several times quicker."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from backends.codegen.dialects import Machine
from backends.opencl import devices

DECLARATIONS = Path(__file__).with_name("pocl.h").read_text()
WITHOUT_HEADER = "-D_OPENCL_H_"  # the include guard of Clang's `opencl-c.h`, for which the declarations stand in


def drives(device: Any) -> bool:
    return device.platform.name == "Portable Computing Language" and not devices.is_gpu(device)


class RolledMachine(Machine):
    """Unrolling keeps a tile in a GPU's registers. PoCL then builds a matmul slower, and runs it slower too."""

    @property
    def prelude(self) -> str:
        return super().prelude + "#undef UNROLL\n#define UNROLL\n"
