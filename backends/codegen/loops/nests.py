"""Loop nests for a CPU: splits flat loop variables so that no division is left inside, and shares them among threads.

Where a kernel takes a variable apart with `/` and `%`, the loop is split there into an outer and an inner one.
Expressions are hoisted to the outermost loop that they can be in, and the innermost loop is marked for the C
compiler's vectoriser. The outer iterations are cut into *blocks*, which the threads of `team.c` claim one by one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from backends.codegen.dialects import Machine
from backends.codegen.writer import Part, Scope
from dispatch.ir import index as ix
from dispatch.ir.expr import Expr
from dispatch.ir.kernel import Kernel
from dispatch.layout import ceil_div, round_up

Body = Callable[[Scope], str]

_WORK_PER_BLOCK = 60_000  # operations on elements: several microseconds, against about one to hand a block over
_BLOCKS_PER_CORE = 4
_SHORTEST_VECTOR = 4


def names(variables: Sequence[Expr]) -> frozenset[str]:
    return frozenset(variable.data for variable in variables)


def cut(kernel: Kernel, variable: Expr, at: int) -> tuple[Kernel, Expr, Expr]:
    """Replace a variable by an outer one and an inner one of extent `at`."""
    outer, inner = ix.var(f"{variable.data}_0", ix.extent(variable) // at), ix.var(f"{variable.data}_1", at)
    joined = ix.ravel((outer, inner))
    result = kernel.substituted({variable: joined})
    if kernel.inner is not None and variable.data in kernel.inner.free:
        result = replace(
            result,
            inner=ix.linear([(kernel.inner, 1), (ix.sub(joined, variable), ix.terms(kernel.inner)[0][variable])]),
        )
    return result, outer, inner


def refined(kernel: Kernel, variables: Sequence[Expr]) -> tuple[Kernel, list[Expr]]:
    """Split each loop variable wherever the kernel applies `/` or `%` to it. Variables of extent 1 are dropped."""
    pending, nest = list(reversed(variables)), []
    while pending:
        variable = pending.pop()
        cuts = [at for at in ix.boundaries(kernel.roots, variable) if ix.extent(variable) % at == 0]
        if cuts:
            kernel, outer, inner = cut(kernel, variable, min(cuts))
            pending += [inner, outer]
        elif ix.extent(variable) != 1:
            nest.append(variable)
    return kernel, nest


def wanted_blocks(work: float, machine: Machine) -> int:
    cores = machine.target.units
    blocks = min(int(work // _WORK_PER_BLOCK), _BLOCKS_PER_CORE * cores) if cores > 1 else 1
    return blocks - blocks % cores if blocks > cores else max(blocks, 1)


def work_of(kernel: Kernel) -> int:
    """Roughly, how many operations on elements it performs."""
    each = sum(
        10 if getattr(expr.op, "costly", False) else 1 for expr in kernel.exprs if expr.dtype and expr.op != "const"
    )
    return kernel.rows * kernel.columns * (each + 2 * len(kernel.stores))


def simd_hint(extent: int) -> str:
    """What to write before a loop that is to be vectorised."""
    return "SIMD" if extent >= _SHORTEST_VECTOR else "ROLLED"


def nest(
    scope: Scope,
    variables: Sequence[Expr],
    roots: Sequence[Expr],
    body: Body,
    *,
    simd: bool = False,
    later: frozenset[str] = frozenset(),
    bounds: tuple[str, str] | None = None,
    unrolls: bool = False,
) -> str:
    """Loops around `body`, with each subexpression of `roots` hoisted to the outermost loop possible.

    `bounds` are the first loop's. `later` names the variables that `body` opens itself. Unless the innermost
    `unrolls`, the compiler is kept from writing out short loops, which can take it minutes.
    """
    hoisted = scope.hoist(roots, names(variables) | later)
    if not variables:
        return f"{hoisted}\n{body(scope)}"
    variable, *rest = variables
    start, stop = bounds or ("0", scope.extent(variable))
    vector = simd and not rest
    hint = simd_hint(ix.extent(variable)) if vector else "" if unrolls and not rest else "ROLLED"
    inner = scope.inside(lane=variable if vector else None)
    return f"""{hoisted}
        {hint}
        for (idx {variable.data} = {start}; {variable.data} < {stop}; {variable.data}++) {{
            {nest(inner, rest, roots, body, simd=simd, later=later, unrolls=unrolls)}
        }}"""


def dealt(
    scope: Scope,
    variables: Sequence[Expr],
    wanted: int,
    roots: Sequence[Expr],
    body: Body,
    *,
    simd: bool = False,
    later: frozenset[str] = frozenset(),
) -> Part:
    """A loop nest as from `nest`, with its iterations divided among about `wanted` blocks."""
    rest, fixed, count = list(variables), [], 1
    while len(rest) > 1 and count * ix.extent(rest[0]) < wanted:
        fixed.append(rest.pop(0))
        count *= ix.extent(fixed[-1])
    if not rest or wanted == 1:
        return Part(nest(scope, rest, roots, body, simd=simd, later=later), 1)
    extent, granule = ix.extent(rest[0]), 16 if simd and len(rest) == 1 else 1
    share = round_up(ceil_div(extent, ceil_div(wanted, count)), granule)
    pieces, lines = ceil_div(extent, share), []
    divisor = pieces
    for variable in reversed(fixed):
        lines.append(f"const idx {variable.data} = block / {divisor} % {ix.extent(variable)};")
        divisor *= ix.extent(variable)
    stop = f"start + {share}" if extent % share == 0 else f"LEAST(start + {share}, {extent})"
    lines.append(f"const idx start = block % {pieces} * {share}, stop = {stop};")
    lines.append(nest(scope, rest, roots, body, simd=simd, later=later, bounds=("start", "stop")))
    return Part("\n".join(lines), count * pieces)
