"""Kernels for GPUs: many blocks of threads. They assume no warp width, and take their limits from the device."""

from backends.codegen.dialects import Machine
from backends.codegen.grid.attention import tilings, write_attention
from backends.codegen.grid.matmul import write_matmul
from backends.codegen.grid.recurrent import Placement, write_recurrent
from backends.codegen.grid.rows import write_map, write_rows
from backends.codegen.grid.tiling import Arithmetic
from dispatch.dtypes import DType
from dispatch.primitives import templates
from dispatch.primitives.recurrence import recurrence_by_steps

__all__ = ["has_room", "write_attention", "write_map", "write_matmul", "write_recurrent", "write_rows"]

_MOST_FEATURES = 128


def has_room(machine: Machine, template: templates.Template, dtype: DType, sizes: tuple[int, ...]) -> bool:
    """See `Backend.runs_template`."""
    itemsize = dtype.computed.itemsize
    if template is templates.attention:
        return max(sizes) <= _MOST_FEATURES and bool(tilings(machine, Arithmetic.FMA, max(sizes), itemsize))
    if template is recurrence_by_steps:
        return True
    gates, units = sizes
    return Placement.of(machine, gates, units, itemsize).fits
