"""Elementwise kernels and reductions.

A reduction keeps an array of running totals, one for each vector lane. The lanes lie along whichever loop
steps through neighbouring elements: along a row, to be folded at its end, or across several rows.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial

from backends.codegen.dialects import Machine
from backends.codegen.loops.arrays import array
from backends.codegen.loops.nests import cut, dealt, names, nest, refined, simd_hint, wanted_blocks, work_of
from backends.codegen.writer import Part, Scope, c_type
from dispatch import primitives as P
from dispatch.dtypes import float32
from dispatch.ir import index as ix
from dispatch.ir.expr import Expr, walk
from dispatch.ir.kernel import Form, Kernel, Pass, Store, roots_of
from dispatch.ir.values import TRUE, substitute
from dispatch.layout import ceil_div, round_up

_LANES_ALONG, _LANES_ACROSS, _SCALAR_LANES = 32, 256, 4
_TILE, _FAR_STRIDE = 16, 64
_UNROLLED = 4
_KEPT = 4096
_LONGEST_NARROW_SUM = 256


def _unroll_tail(variables: list[Expr], step: Pass) -> tuple[list[Expr], list[list[Expr]], list[Store]]:
    """Write out a very short innermost loop, so that the one around it is vectorised.

    Gives the loops that are left, each reduction's terms, and the stores.
    """
    bodies = [total.args[1] for total in step.reductions]
    if len(variables) < 2 or ix.extent(variables[-1]) > _UNROLLED:
        return variables, [[body] for body in bodies], step.stores
    *rest, tail = variables
    roots = bodies + roots_of(step.stores)
    earlier = {expr: expr for expr in walk(roots) if expr.op == "reduce"}  # they have their own loop over `tail`
    copies = [substitute(roots, earlier | {tail: ix.as_index(n)}) for n in range(ix.extent(tail))]
    stores = [store.through(new) for new in copies for store in step.stores]
    return rest, [[new[body] for new in copies] for body in bodies], stores


def _tiled(kernel: Kernel, variables: list[Expr]) -> tuple[Kernel, list[Expr]]:
    """Tile the loops of a transpose, so that each cache line that it fetches is used whole."""
    if len(variables) < 2 or kernel.rows < _KEPT * _TILE or ix.extent(last := variables[-1]) % _TILE:
        return kernel, variables
    far = [x.args[0] for x in kernel.loads if abs(ix.terms(x.args[0])[0].get(last, 0)) >= _FAR_STRIDE]
    near = next((v for v in variables[:-1] for place in far if abs(ix.terms(place)[0].get(v, 0)) == 1), None)
    if near is None or ix.extent(near) % _TILE or _TILE in (ix.extent(near), ix.extent(last)):
        return kernel, variables
    kernel, near_tile, near_within = cut(kernel, near, _TILE)
    kernel, last_tile, last_within = cut(kernel, last, _TILE)
    return kernel, [*(near_tile if v is near else v for v in variables[:-1]), last_tile, near_within, last_within]


def write_map(kernel: Kernel, scope: Scope, machine: Machine) -> Part:
    wanted = wanted_blocks(work_of(kernel), machine)
    kernel, variables = _tiled(*refined(kernel, kernel.axes))
    variables, _, stores = _unroll_tail(variables, Pass([], list(kernel.stores)))
    extent = ix.extent(variables[-1]) if variables else 1
    if (
        len(variables) < 2
        or extent > 32
        or extent & (extent - 1) == 0
        or extent < 4
        or not set(kernel.reads).isdisjoint(kernel.writes)
    ):
        return dealt(scope, variables, wanted, roots_of(stores), lambda inner: inner.stores(stores), simd=True)
    # A short loop would be mostly scalar remainder. Instead its last vector overlaps the one before.
    *outer, last = variables
    lanes = 8 if extent > 8 else 4

    def overlapped(scope: Scope) -> str:
        return f"""ROLLED for (idx first = 0; first < {extent}; first += {lanes}) {{
            const idx from = LEAST(first, {extent - lanes});
            SIMD_OF({lanes})
            for (idx lane = 0; lane < {lanes}; lane++) {{
                const idx {last.data} = from + lane;
                {scope.inside(lane=last).stores(stores)}
            }}
        }}"""

    return dealt(scope, outer, wanted, roots_of(stores), overlapped, later=names([last]))


def _strides(kernel: Kernel, variable: Expr, column: Expr) -> bool:
    """Whether a load or store in the loop over `column` jumps between the steps of `variable`."""
    places = [at for _, at in kernel.accesses if column.free <= at.free and variable.free <= at.free]
    return any(ix.stride(at, variable) != 1 for at in places)


def _spares_strides(kernel: Kernel, lane: Expr, column: Expr) -> bool:
    """Whether vectors along `lane` avoid strided accesses that `column` has, as in a matmul."""
    return ix.extent(lane) >= _TILE and _strides(kernel, column, column) and not _strides(kernel, lane, column)


def _suits_vectors(kernel: Kernel, lane: Expr, column: Expr) -> bool:
    """Whether vectors are better laid across rows than along one."""
    along = kernel.traffic_along(lane)
    return along > kernel.traffic_along(column) or (along > 0 and _spares_strides(kernel, lane, column))


def write_rows(kernel: Kernel, scope: Scope, machine: Machine) -> Part:
    assert kernel.inner is not None
    wanted, columns = wanted_blocks(work_of(kernel), machine), [kernel.inner]
    if kernel.limit is None and kernel.columns > 1:
        kernel, columns = refined(kernel, columns)
    kernel, rows = refined(kernel, kernel.axes)
    # Rows that share a vector must have the same length.
    alike = [row for row in rows if kernel.limit is None or row.free.isdisjoint(kernel.limit.free)]
    lane = max(reversed(alike), key=kernel.traffic_along, default=None)
    if kernel.form is Form.SERIAL or (lane and _suits_vectors(kernel, lane, columns[-1])):
        return _across(
            kernel, scope, [row for row in rows if row is not lane], lane or ix.var("lane_", 1), columns, wanted
        )

    def one_row(scope: Scope) -> str:
        kept = {expr: scope.unit.fresh("kept") for expr in _repeated(kernel, columns)}
        arrays = [array(scope, c_type(expr.dtype), name, kernel.columns) for expr, name in kept.items()]
        passes = [_along(kernel, step, scope, columns, kept) for step in kernel.passes]
        return "\n".join([*arrays, *passes, scope.stores(kernel.outer_stores)])

    return dealt(scope, rows, wanted, kernel.roots, one_row, later=names(columns))


def _inside(step: Pass, columns: list[Expr]) -> list[Expr]:
    """What a pass computes for each column."""
    roots = [total.args[1] for total in step.reductions] + roots_of(step.stores)
    outside = {expr for expr in walk(roots) if expr.free.isdisjoint(names(columns))}
    return walk(roots, outside)


def _repeated(kernel: Kernel, columns: list[Expr]) -> list[Expr]:
    """The costly values that several passes over a short row need, such as softmax's exponentials."""
    if len(columns) > 1 or kernel.columns > _KEPT:
        return []
    counts = Counter(expr for step in kernel.passes for expr in _inside(step, columns))
    return [expr for expr, count in counts.items() if count > 1 and getattr(expr.op, "costly", False)]


def _declared(totals: dict[Expr, str], lanes: int, chain: int, scope: Scope) -> str:
    """Declare the totals. A lane sums `chain` terms; a long float sum is widened, as equal terms round one way."""
    lines = []
    for total, name in totals.items():
        wide = chain > _LONGEST_NARROW_SUM and (total.op, total.data, total.dtype) == ("reduce", P.add, float32)
        lines.append(array(scope, "wide_float" if wide else c_type(total.dtype), name, lanes))
        lines.append(f"for (idx lane = 0; lane < {lanes}; lane++) {name}[lane] = {scope.identity(total)};")
    return "\n".join(lines)


def _accumulated(totals: dict[Expr, str], terms: Sequence[Sequence[Expr]], scope: Scope) -> str:
    for (total, name), own in zip(totals.items(), terms):
        for term in own:
            value = scope(term)
            scope.lines.append(f"{name}[lane] = {scope.combine(total, f'{name}[lane]', value)};")
    return scope.flush()


def _totals(step: Pass, scope: Scope) -> dict[Expr, str]:
    return {total: scope.unit.fresh("total") for total in step.reductions}


def _along(kernel: Kernel, step: Pass, scope: Scope, columns: list[Expr], kept: dict[Expr, str]) -> str:
    """One pass over one row. The first pass to compute a value in `kept` saves it in its array for later passes."""
    (*outer, last), terms, stores = _unroll_tail(columns, step)
    totals, roots = _totals(step, scope), [term for own in terms for term in own] + roots_of(stores)
    extent, keeping = ix.extent(last), [x for x in _inside(step, columns) if x in kept and x not in scope.known]
    lanes = extent if extent < 2 * _LANES_ALONG or not totals else _LANES_ALONG
    stop = scope(kernel.limit) if kernel.limit else str(extent)

    def run(first: str, count: object, scope: Scope) -> str:
        inner = scope.inside(lane=last)
        return f"""{simd_hint(lanes)}
            for (idx lane = 0; lane < {count}; lane++) {{
                const idx {last.data} = {first} + lane;
                {_accumulated(totals, terms, inner)}
                {inner.stores(stores)}
                {chr(10).join(f"{kept[expr]}[{last.data}] = {inner(expr)};" for expr in keeping)}
            }}"""

    def sweep(scope: Scope) -> str:
        whole = f"{stop} / {lanes} * {lanes}"
        rest = run(whole, f"{stop} % {lanes}", scope) if kernel.limit or extent % lanes else ""
        return f"""ROLLED for (idx first = 0; first < {whole}; first += {lanes}) {{
                {run("first", lanes, scope)}
            }}
            {rest}"""

    text = [
        scope.flush(_declared(totals, lanes, kernel.columns // lanes, scope)),
        nest(scope, outer, roots, sweep, later=names([last])),
    ]
    scope.known.update({expr: f"{kept[expr]}[{last.data}]" for expr in keeping})
    return "\n".join(text + [_folded(total, name, lanes, scope) for total, name in totals.items()])


def _folded(total: Expr, name: str, count: int, scope: Scope) -> str:
    """Reduce an array of lanes by repeated halving, and record the result's name for `total` in `scope`."""
    lines = []
    while count > 1:
        half = 1 << (count - 1).bit_length() - 1
        merged = scope.combine(total, f"{name}[lane]", f"{name}[lane + {half}]")
        hint = "SIMD" if count - half >= _UNROLLED else ""
        lines.append(f"{hint} for (idx lane = 0; lane < {count - half}; lane++) {name}[lane] = {merged};")
        count = half
    scope.known[total] = f"{name}_all"
    return "\n".join([*lines, f"const {c_type(total.dtype)} {name}_all = {name}[0];"])


def _under_shared_mask(loop: str, stores: list[Store], scope: Scope) -> str:
    """Test a mask that all lanes share before their loop, since masked vector stores are slow on some processors."""
    mask, *others = {store.mask for store in stores} or {TRUE}
    return loop if others or mask is TRUE or mask not in scope.known else f"{scope.condition(mask)}{{\n{loop}\n}}"


def _across(kernel: Kernel, scope: Scope, rows: list[Expr], lane: Expr, columns: list[Expr], wanted: int) -> Part:
    """All passes over a group of neighbouring rows."""
    extent = ix.extent(lane)
    widest = _LANES_ACROSS if any(step.reductions for step in kernel.passes) else _KEPT  # totals take an array
    groups_wanted = max(ceil_div(wanted, math.prod(map(ix.extent, rows))), ceil_div(extent, widest))
    lanes = min(extent, round_up(ceil_div(extent, groups_wanted), 32))
    hint = simd_hint(lanes)
    streams = ix.extent(columns[-1]) > _TILE and kernel.traffic_along(columns[-1]) > kernel.traffic_along(lane)
    if streams and not _suits_vectors(kernel, lane, columns[-1]):
        lanes, hint = min(extent, _SCALAR_LANES), ""  # each row is its own memory stream, and a cache holds only a few
    group = ix.var("group", ceil_div(extent, lanes))
    count = lanes if extent % lanes == 0 else f"LEAST({lanes}, {extent} - group * {lanes})"

    def each_lane(scope: Scope, known: dict[Expr, str], totals: dict[Expr, str], stores: list[Store]) -> str:
        inner = scope.inside({total: f"({c_type(total.dtype)}){name}[lane]" for total, name in known.items()}, lane)
        loop = f"""{hint}
            for (idx lane = 0; lane < count; lane++) {{
                const idx {lane.data} = group * {lanes} + lane;
                {_accumulated(totals, [[total.args[1]] for total in totals], inner)}
                {inner.stores(stores)}
            }}"""
        return loop if totals else _under_shared_mask(loop, stores, scope)

    def one_group(scope: Scope) -> str:
        text, known = [f"const idx count = {count};"], dict[Expr, str]()
        bounds = ("0", scope(kernel.limit)) if kernel.limit else None
        for step in kernel.passes:
            totals = _totals(step, scope)
            known = {total: name for total, name in known.items() if total.op == "reduce"} | totals
            roots = [total.args[1] for total in totals] + roots_of(step.stores)
            text.append(scope.flush(_declared(totals, lanes, kernel.columns, scope)))
            body = partial(each_lane, known=known, totals=totals, stores=step.stores)
            text.append(nest(scope, columns, roots, body, later=names([lane]), bounds=bounds))
        return "\n".join(text + [each_lane(scope, known, {}, kernel.outer_stores)] * bool(kernel.outer_stores))

    return dealt(scope, [*rows, group], wanted, kernel.roots, one_group, later=names([lane, *columns]))
