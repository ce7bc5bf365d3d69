"""Puts kernels together as one function, and functions as one program.

Each kernel is written by the template for its form, as text for a number of blocks. Kernels that share a launch take
consecutive ranges of blocks, which is horizontal fusion, and the stages of a row chain take the same blocks in turn.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from backends.codegen import grid, loops
from backends.codegen.dialects import C, Machine
from backends.codegen.writer import STORED, Part, Scope, Unit
from dispatch.ir.expr import Buffer, Expr
from dispatch.ir.kernel import FAULT, ROW_GROUP, Form, Kernel
from dispatch.layout import ceil_div
from dispatch.plan.steps import Launch

_CODES = {
    "bool": "?", "uint8": "B", "int8": "b", "int16": "h", "int32": "i", "int64": "q",
    "float16": "H", "bfloat16": "H", "float32": "f", "float64": "d",
}  # fmt: skip
_NARROW = 2**31 - 2**20  # 32-bit indices need room for a last block's overshoot


@dataclass(frozen=True)
class KernelSource:
    """One function. Its parameters are the buffers, then a struct `numbers` if there are any.

    That struct holds an int64 offset for each buffer in `offset`, then `numbers`, which are sorted by width.
    """

    name: str
    text: str
    helpers: tuple[str, ...]
    blocks: int
    threads: int
    offset: tuple[int, ...]
    numbers: tuple[Expr, ...]
    index_bytes: int
    launch_shared_bytes: int  # shared memory that the launch must ask for, since it is too much to declare

    @property
    def fields(self) -> str:
        """The format of that struct, for Python's `struct`."""
        codes = [_CODES[expr.dtype.name if expr.dtype else f"int{8 * self.index_bytes}"] for expr in self.numbers]
        return "q" * len(self.offset) + "".join(codes) + "0q"


def render(
    kernels: Sequence[Kernel], buffers: Sequence[Buffer], offset: Iterable[int], machine: Machine
) -> KernelSource:
    """One function for a launch's kernels. `offset` lists the buffers whose offsets are passed at run time."""
    unit, offset = Unit(buffers, vectorised=not machine.target.gpu, misreads_masks=machine.dialect is C), tuple(offset)
    # Blocks start in order, so the slowest go first: row chains, matmuls, and then the longest loops.
    others = sorted((x for x in kernels if not x.row_groups), key=lambda x: (x.form is not Form.MATMUL, -x.columns))
    parts = [_in_turn(stages, unit, machine) for stages in _chains(kernels)]
    parts += [_write(kernel, Scope(unit, kernel), _share(machine, kernel, others)) for kernel in others]

    index_bytes = _index_bytes(kernels, machine)
    numbers = tuple(sorted(unit.numbers, key=lambda expr: -(expr.dtype.itemsize if expr.dtype else index_bytes)))
    fields = [f"i64 offset{n};" for n in offset]
    fields += [f"{STORED[x.dtype.name] if x.dtype else f'i{8 * index_bytes}'} {unit.numbers[x]};" for x in numbers]
    shared_words = ceil_div(max(part.shared_bytes for part in parts), 8)
    at_launch = 8 * shared_words if 8 * shared_words > machine.shared_bytes else 0
    scratch = "extern SHARED i64 scratch[]" if at_launch else f"SHARED i64 scratch[{shared_words}]"
    lines = [
        *_opening(kernels, unit, fields, machine, 1 if any(part.fills_unit for part in parts) else 2),
        f"typedef i{8 * index_bytes} idx; typedef u{8 * index_bytes} uidx;",
        f"{scratch} __attribute__((aligned(16)));" if shared_words else "",
        *(f"{unit.buffers[buffers[n]]} += numbers.offset{n};" for n in offset),
        "const i32 sound = !*fault;" if any(kernel.guarded for kernel in kernels) else "",
        _choice(parts),
        "}",
    ]
    if machine.dialect is C:  # `team.c` calls every kernel in one way
        passed = ", ".join(f"pointers[{n}]" for n in range(len(buffers)))
        lines.append(f"void NAME(i64 block, void *const *pointers) {{ NAME_body({passed}, block); }}")
    text = "\n".join(lines)
    name = f"{(others or kernels)[0].form.value}_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    text, blocks = _indented(text.replace("NAME", name)), sum(part.blocks for part in parts)
    helpers = tuple(unit.helpers.values())
    return KernelSource(name, text, helpers, blocks, machine.threads, offset, numbers, index_bytes, at_launch)


def _write(kernel: Kernel, scope: Scope, machine: Machine) -> Part:
    templates = grid if machine.target.gpu else loops
    writers = {Form.MAP: templates.write_map, Form.MATMUL: templates.write_matmul}
    writers |= {Form.ATTENTION: grid.write_attention, Form.RECURRENT: templates.write_recurrent}
    return writers.get(kernel.form, templates.write_rows)(kernel, scope, machine)


def _index_bytes(kernels: Sequence[Kernel], machine: Machine) -> int:
    reach = [max(e.high, -e.low) for kernel in kernels for e in (*kernel.exprs, *kernel.axes) if e.dtype is None]
    return 4 if machine.target.gpu and max(reach + [kernel.rows for kernel in kernels]) < _NARROW else 8


def _opening(kernels: Sequence[Kernel], unit: Unit, fields: list[str], machine: Machine, resident: int) -> list[str]:
    """The struct of run-time numbers, and the start of the function."""
    dialect, written = machine.dialect, {buffer for kernel in kernels for buffer in kernel.writes}
    # A stage of a row chain loads what other threads have stored, which `restrict` would let the compiler miss.
    passed = written & {buffer for kernel in kernels if kernel.follows for buffer in kernel.reads}
    parameters = []
    for buffer, name in unit.buffers.items():
        constant = "" if buffer in written or dialect.overlaps else "const "
        parameters.append(
            f"GLOBAL {constant}{STORED[buffer.dtype.name]} *{dialect.restrict * (buffer not in passed)}{name}"
        )
    if fields:
        parameters.append("const struct NAME_numbers numbers")
    lines = [
        f"struct NAME_numbers {{ {' '.join(fields)} }};" if fields else "",
        dialect.opening.format(
            name="NAME", parameters=", ".join(parameters), threads=machine.threads, resident=resident
        )
        + " {",
    ]
    if dialect.overlaps:
        lines += [*(f"ESCAPE({name});" for name in unit.buffers.values()), "AWAIT_EARLIER_KERNEL;"]
    return lines


def _share(machine: Machine, kernel: Kernel, kernels: Sequence[Kernel]) -> Machine:
    """A matmul that shares a launch is tiled for twice its share of the GPU, so smaller blocks balance the load."""
    work = {other: other.rows * other.columns for other in kernels if other.form is Form.MATMUL}
    if not machine.target.gpu or kernel not in work or len(kernels) == 1:
        return machine
    units = 2 * max(machine.target.units * work[kernel] // sum(work.values()), machine.target.units // 4, 1)
    return replace(machine, target=replace(machine.target, units=units))


def _chains(kernels: Sequence[Kernel]) -> list[list[Kernel]]:
    chains: list[list[Kernel]] = []
    for stage in (kernel for kernel in kernels if kernel.row_groups):
        chains += [] if stage.follows else [[]]
        chains[-1].append(stage)
    return chains


def _in_turn(stages: list[Kernel], unit: Unit, machine: Machine) -> Part:
    """A row chain. For each group of rows, one block runs every stage in turn, looping over that stage's blocks."""
    alone = replace(machine, target=replace(machine.target, units=1))
    parts = [_write(stage, Scope(unit, stage), alone) for stage in stages]
    loops = [f"for (idx block = 0; block < {x.blocks}; block++) {{\n{x.text}\nGLOBAL_BARRIER;\n}}" for x in parts]
    text = "\n".join([f"const idx {ROW_GROUP} = block;", *loops])
    return Part(text, stages[0].row_groups, max(part.shared_bytes for part in parts))


def _choice(parts: list[Part]) -> str:
    """Each part takes its own range of blocks."""
    if len(parts) == 1:
        return f"const idx block = block_id;\n{parts[0].text}"
    branches, start = [], 0
    for part in parts:
        branches.append(
            f"if (block_id < {start + part.blocks}) {{\nconst idx block = block_id - {start};\n{part.text}\n}}"
        )
        start += part.blocks
    return " else ".join(branches)


def render_launch(launch: Launch, machine: Machine) -> KernelSource:
    arguments = launch.arguments
    offset = [] if machine.dialect.offsets_pointers else [n for n, argument in enumerate(arguments) if argument.offset]
    kernels = launch.parts
    if machine.dialect is C:  # `team.c` stops at a fault, so stores need no guard
        kernels = [replace(kernel, guarded=frozenset()) for kernel in kernels]
    return render(kernels, [buffer for buffer, _ in arguments], offset, machine)


def render_launches(launches: Sequence[Launch], machine: Machine) -> list[KernelSource]:
    """Launches that differ only in their buffers, as a model's layers do, are written once."""
    written: dict[Any, KernelSource] = {}
    sources = []
    for launch in launches:
        if (key := _structure(launch)) not in written:
            written[key] = render_launch(launch, machine)
        sources.append(written[key])
    return sources


def _structure(launch: Launch) -> tuple[Any, ...]:
    number: dict[Any, int] = {buffer: n for n, (buffer, _) in enumerate(launch.arguments)}
    key: list[Any] = [(buffer.dtype, buffer.size, buffer is FAULT, offset > 0) for buffer, offset in launch.arguments]
    for kernel in launch.parts:
        for expr in kernel.exprs:
            data = number[expr.data] if expr.op == "load" else expr.data
            key.append((expr.op, data, expr.dtype, *map(number.get, expr.args)))
            number[expr] = len(key)
        key += [(*map(number.get, store[:4]), *store[4:], store.buffer in kernel.guarded) for store in kernel.stores]
        key.append(
            (kernel.form, kernel.axes, kernel.inner, kernel.limit, kernel.amends, kernel.row_groups, kernel.follows)
        )
    return tuple(key)


def program(sources: Iterable[KernelSource], machine: Machine) -> str:
    """The text to give a compiler."""
    distinct = {source.name: source for source in sources}.values()
    helpers = dict.fromkeys(_indented(helper) for source in distinct for helper in source.helpers)
    return "\n\n".join([machine.prelude, *helpers, *(source.text for source in distinct)]) + "\n"


def _indented(text: str) -> str:
    lines, depth = [], 0
    for line in filter(None, map(str.strip, text.splitlines())):
        lines.append("    " * (depth - line.startswith("}")) + line)
        depth += line.count("{") - line.count("}")
    return "\n".join(lines)
