"""Elementwise kernels, with a thread for each element, and reductions, with a team of threads for each row."""

from __future__ import annotations

from collections.abc import Sequence

from backends.codegen.dialects import Machine
from backends.codegen.writer import Part, Scope, c_type
from dispatch.ir import index as ix
from dispatch.ir.expr import Expr
from dispatch.ir.kernel import Form, Kernel, roots_of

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
    text = f"""const idx item = block * {machine.threads} + thread_id;
        if (item < {_count(kernel.axes, scope)}) {{
            {coordinates("item", kernel.axes, scope)}
            {scope.inside().stores(kernel.stores)}
        }}"""
    return Part(text, -(-kernel.rows // machine.threads))


def _team(kernel: Kernel, machine: Machine) -> tuple[int, bool]:
    """How many threads share a row, and whether neighbouring threads take neighbouring rows instead of columns."""
    assert kernel.inner is not None
    across = kernel.contiguous_along(kernel.axes[-1]) > kernel.contiguous_along(kernel.inner)
    if kernel.form is Form.SERIAL:
        return 1, False
    most = machine.threads // min(8, 1 << (kernel.rows - 1).bit_length()) if across else machine.threads
    team = 1 if across else min(32, 1 << (kernel.columns - 1).bit_length(), most)
    # Grow while each thread still has a few elements, and the device has threads to spare.
    while team < most and (
        (team * 2 < kernel.columns and kernel.rows * team < 512 * machine.target.units) or team * 64 < kernel.columns
    ):
        team *= 2
    if ix.constant(kernel.inner.args[0]) is None:  # eager kernels come in few kinds
        team = most if team > 32 or (across and team > 4) else 1 if across else min(32 if team > 4 else 1, most)
        return min(team, machine.threads // 8) if across else team, across and team > 1
    return team, across


def write_rows(kernel: Kernel, scope: Scope, machine: Machine) -> Part:
    column = kernel.inner
    assert column is not None
    team, across = _team(kernel, machine)
    rows = machine.threads // team
    lane, place = (
        (f"thread_id / {rows}", f"thread_id % {rows}") if across else (f"thread_id % {team}", f"thread_id / {team}")
    )
    # Threads past the last row repeat it and store nothing, so that all reach every barrier.
    text = [
        f"const idx lane = {lane}, wanted = block * {rows} + {place};",
        f"const idx item = LEAST(wanted, {_count(kernel.axes, scope)} - 1);",
        coordinates("item", kernel.axes, scope),
    ]
    stop, turns = scope(kernel.limit or column.args[0]), -(-kernel.columns // team)
    fixed = ix.constant(kernel.limit or column.args[0]) is not None
    for step in kernel.passes:
        totals = {total: scope.unit.fresh("total") for total in step.reductions}
        text.append(scope.hoist([total.args[1] for total in totals] + roots_of(step.stores), column.free))
        text += [f"{c_type(total.dtype)} {name} = {scope.identity(total)};" for total, name in totals.items()]
        inner = scope.inside(dict(totals))
        for total, name in totals.items():
            term = inner(total.args[1])
            inner.lines.append(f"{name} = {inner.combine(total, name, term)};")
        # With a constant count of turns, the compiler issues a row's loads together and keeps them for later passes.
        loop = (
            f"UNROLL\nfor (idx turn_ = 0; turn_ < {turns}; turn_++)"
            if fixed and turns <= 16
            else f'_Pragma("unroll 8")\nfor (idx turn_ = 0; turn_ < ({stop} + {team - 1}) / {team}; turn_++)'
        )
        text.append(f"""{loop} {{
            const idx {column.data} = turn_ * {team} + lane;
            if ({"1" if fixed and kernel.columns % team == 0 else f"{column.data} < {stop}"}) {{
                {inner.flush()}
                {f"if (item == wanted) {{{chr(10)}{inner.stores(step.stores)}{chr(10)}}}" if step.stores else ""}
            }}
        }}""")
        text.append(_shared_totals(totals, team, rows if across else 1, scope, machine))
        scope.known.update(totals)
    if kernel.outer_stores:
        text.append(f"if (lane == 0 && item == wanted) {{\n{scope.inside().stores(kernel.outer_stores)}\n}}")
    widest = max((len(step.reductions) for step in kernel.passes), default=0)
    shared = 8 * machine.threads * min(widest, 2) if team > 1 and team * (rows if across else 1) > machine.warp else 0
    return Part("\n".join(text), -(-kernel.rows // rows), shared)


def _shared_totals(totals: dict[Expr, str], team: int, spacing: int, scope: Scope, machine: Machine) -> str:
    """Give every thread of a team the team's totals. Its threads are `spacing` apart."""
    lines, end = [], team * spacing
    while spacing < min(end, machine.warp):
        for total, name in totals.items():
            kind = c_type(total.dtype)
            lines.append(
                f"{{ const {kind} other = EXCHANGE({name}, {spacing}); {name} = {scope.combine(total, name, 'other')}; }}"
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
