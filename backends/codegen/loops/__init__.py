"""Kernels for CPUs: a few blocks, each a nest of loops around one that the compiler can vectorise."""

from backends.codegen.dialects import Machine
from backends.codegen.loops.product import write_product
from backends.codegen.loops.rows import write_map, write_rows
from backends.codegen.writer import Part, Scope
from dispatch.ir.kernel import Form, Kernel


def write(kernel: Kernel, scope: Scope, machine: Machine) -> Part:
    return {Form.MAP: write_map, Form.PRODUCT: write_product}.get(kernel.form, write_rows)(kernel, scope, machine)
