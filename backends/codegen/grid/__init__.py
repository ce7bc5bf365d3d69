"""Kernels for GPUs: many blocks of threads. They assume no warp width, and take their limits from the device."""

from backends.codegen.dialects import Machine
from backends.codegen.grid.product import write_product
from backends.codegen.grid.rows import write_map, write_rows
from backends.codegen.writer import Part, Scope
from dispatch.ir.kernel import Form, Kernel


def write(kernel: Kernel, scope: Scope, machine: Machine) -> Part:
    return {Form.MAP: write_map, Form.PRODUCT: write_product}.get(kernel.form, write_rows)(kernel, scope, machine)
