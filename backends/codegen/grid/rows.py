"""Elementwise kernels, with a thread for each element, and reductions, with a group of threads for each row.

Neighbouring threads take neighbouring addresses, so that loads coalesce. In each pass over a row, a thread first totals
its own columns, and the group then combines those in a tree. A later pass may use the totals, which is how a softmax or
a norm is one kernel.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from backends.codegen.dialects import Machine
from backends.codegen.grid.vectors import LANES, Lanes, is_multiple, vector_stores
from backends.codegen.writer import Part, Scope, c_type
from dispatch.ir import index as ix
from dispatch.ir.expr import Expr
from dispatch.ir.kernel import Form, Kernel, Store, roots_of
from dispatch.layout import ceil_div

_THREADS_A_UNIT = 2048  # the threads that are resident on a multiprocessor at once
_MOST_EXPRESSIONS = 300  # in a kernel whose body is repeated for each lane
_RADIX = 16  # how many threads' totals one thread combines between two barriers


def coordinates(flat: str, axes: Sequence[Expr], scope: Scope) -> str:
    """Define `axes` from their row-major position."""
    lines = []
    for axis in reversed(axes[1:]):
        lines.append(f"const idx {axis.data} = (uidx){flat} % (uidx){scope.extent(axis)};")
        flat = f"{flat} / (uidx){scope.extent(axis)}"
    return "\n".join([*lines, f"const idx {axes[0].data} = (uidx){flat};"])


def _count(axes: Sequence[Expr], scope: Scope) -> str:
    return " * ".join(f"(idx){scope.extent(axis)}" for axis in axes)


def write_map(kernel: Kernel, scope: Scope, machine: Machine) -> Part:
    """With more elements than the device has threads, each takes several, so that more loads are in flight."""
    last = kernel.axes[-1]
    is_plain = not kernel.amends and not any(store.atomic or store.label for store in kernel.stores)
    is_large = kernel.rows >= _THREADS_A_UNIT * machine.target.units and len(kernel.exprs) <= _MOST_EXPRESSIONS
    width = LANES if is_plain and is_large and is_multiple(last.args[0], LANES) else 1
    stores = (
        scope.inside().stores(kernel.stores) if width == 1 else vector_stores(kernel.stores, Lanes(last, width), scope)
    )
    text = f"""const idx item = (block * {machine.threads} + thread_id) * {width};
        if (item < {_count(kernel.axes, scope)}) {{
            {coordinates("item", kernel.axes, scope)}
            {stores}
        }}"""
    return Part(text, ceil_div(kernel.rows, machine.threads * width))


class _Group(NamedTuple):
    """The threads that share a row. With `across`, neighbouring threads take neighbouring rows, not columns."""

    size: int
    across: bool


def _group(kernel: Kernel, column: Expr, machine: Machine) -> _Group:
    if kernel.form is Form.SERIAL:
        return _Group(1, False)
    across = kernel.across
    most = machine.threads // min(8, 1 << (kernel.rows - 1).bit_length()) if across else machine.threads
    size = 1 if across else min(32, 1 << (kernel.columns - 1).bit_length(), most)

    def grows() -> bool:
        has_idle_threads = kernel.rows * size < 512 * machine.target.units
        return size * (2 if has_idle_threads else 64) < kernel.columns

    while size < most and grows():
        size *= 2
    if ix.constant(column.args[0]) is not None:
        return _Group(size, across)
    # Eager kernels use one of only four groupings, so that a new shape seldom compiles.
    if size <= 4:
        return _Group(1, False)
    return _Group(machine.threads // 8 if across else machine.threads if size > 32 else min(32, most), across)


def write_rows(kernel: Kernel, scope: Scope, machine: Machine) -> Part:
    assert kernel.inner is not None
    group, across = _group(kernel, kernel.inner, machine)
    rows = machine.threads // group
    lane, row = (f"/ {rows}", f"% {rows}") if across else (f"% {group}", f"/ {group}")
    spacing = rows if across else 1
    # Threads past the last row repeat it and store nothing, so that all reach every barrier.
    text = [
        f"const idx lane = thread_id {lane}, wanted = block * {rows} + thread_id {row};",
        f"const idx item = LEAST(wanted, {_count(kernel.axes, scope)} - 1);",
        coordinates("item", kernel.axes, scope),
    ]
    for step in kernel.passes:
        totals = {total: scope.unit.fresh("total") for total in step.reductions}
        text += [
            _pass(kernel, totals, step.stores, group, scope),
            _shared_totals(totals, group, spacing, scope, machine),
        ]
        scope.known.update(totals)
    text.append(_guarded("lane == 0 && item == wanted", scope.inside().stores(kernel.outer_stores)))
    arrays = min(max((len(step.reductions) for step in kernel.passes), default=0), 2)
    shared = 8 * machine.threads * arrays if group > 1 and group * spacing > machine.warp else 0
    return Part("\n".join(text), ceil_div(kernel.rows, rows), shared)


def _guarded(condition: str, statements: str) -> str:
    return f"if ({condition}) {{\n{statements}\n}}" if statements else ""


def _pass(kernel: Kernel, totals: dict[Expr, str], stores: list[Store], group: int, scope: Scope) -> str:
    """Each thread's steps along its row."""
    assert kernel.inner is not None
    column, bound = kernel.inner, kernel.limit or kernel.inner.args[0]
    stop, fixed = scope(bound), ix.constant(bound) is not None
    start = [scope.hoist([total.args[1] for total in totals] + roots_of(stores), column.free)]
    start += [f"{c_type(total.dtype)} {name} = {scope.identity(total)};" for total, name in totals.items()]
    inner = scope.inside(totals)
    for total, name in totals.items():
        term = inner(total.args[1])
        inner.lines.append(f"{name} = {inner.combine(total, name, term)};")
    # Unrolled, a short row's loads are issued together and kept for the later passes.
    unroll = "UNROLL" if fixed and kernel.columns <= 16 * group else '_Pragma("unroll 8")'
    return f"""{chr(10).join(start)}
        {unroll}
        for (idx step_ = 0; step_ < ({stop} + {group - 1}) / {group}; step_++) {{
            const idx {column.data} = step_ * {group} + lane;
            if ({1 if fixed and kernel.columns % group == 0 else f"{column.data} < {stop}"}) {{
                {inner.flush()}
                {_guarded("item == wanted", inner.stores(stores))}
            }}
        }}"""


def _shared_totals(totals: dict[Expr, str], group: int, spacing: int, scope: Scope, machine: Machine) -> str:
    """Give every thread of a group the group's totals. Its threads are `spacing` apart."""
    lines, end = [], group * spacing
    while spacing < min(end, machine.warp):
        for total, name in totals.items():
            kind = c_type(total.dtype)
            lines.append(
                f"{{ const {kind} other = EXCHANGE({name}, {spacing}); "
                f"{name} = {scope.combine(total, name, 'other')}; }}"
            )
        spacing *= 2
    while spacing < end:
        count, pending = min(_RADIX, end // spacing), list(totals.items())
        for start in range(0, len(pending), 2):
            pair = [
                (total, name, f"((LOCAL {c_type(total.dtype)} *)(scratch + {n * machine.threads}))")
                for n, (total, name) in enumerate(pending[start : start + 2])
            ]
            first = f"thread_id - thread_id / {spacing} % {count} * {spacing}"
            lines += [f"{array}[thread_id] = {name};" for _, name, array in pair] + ["BARRIER;"]
            for total, name, array in pair:
                lines.append(f"""{name} = {array}[{first}];
                    UNROLL
                    for (idx peer = 1; peer < {count}; peer++) {{
                        const {c_type(total.dtype)} other = {array}[{first} + peer * {spacing}];
                        {name} = {scope.combine(total, name, "other")};
                    }}""")
            lines.append("BARRIER;")
        spacing *= count
    return "\n".join(lines)
