"""Vector loads and stores: a thread takes a few neighbouring values of a loop variable, its *lanes*, at once.

An access becomes one wide instruction if the lanes touch consecutive elements, from a multiple of their number on. A
buffer may start anywhere, as a slice or another library's array does, so the kernel tests its pointers and otherwise
moves the same elements one by one.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from backends.codegen.writer import STORED, Scope
from dispatch.dtypes import DType
from dispatch.ir import index as ix
from dispatch.ir import values
from dispatch.ir.expr import Buffer, Expr, make, walk
from dispatch.ir.kernel import Store, roots_of

WIDEST = 16  # bytes
LANES = 4  # for elementwise work, which may mix dtypes


def is_multiple(index: Expr, width: int) -> bool:
    if index.op == "least":
        return all(is_multiple(bound, width) for bound in index.args)
    atoms, offset = ix.terms(index)
    return not any(n % width for n in (offset, *atoms.values()))


class Lanes:
    """Writes a loop variable as `width * vector + lane`."""

    def __init__(self, variable: Expr, width: int) -> None:
        self.variable, self.width = variable, width
        self.vector = ix.var(f"{variable.data}_vector", ix.extent(variable) // width)
        self.lane = ix.var(f"{variable.data}_lane", width)
        self.replacement = {variable: ix.ravel((self.vector, self.lane))}

    @property
    def definition(self) -> str:
        """Defines `vector`, in a scope where the original variable holds the index of the first lane."""
        return f"const idx {self.vector.data} = (uidx){self.variable.data} / {self.width};"

    @property
    def each(self) -> str:
        return f"UNROLL for (idx {self.lane.data} = 0; {self.lane.data} < {self.width}; {self.lane.data}++)"

    def start_of(self, address: Expr, mask: Expr) -> Expr | None:
        """The first lane's address, if the access can be one instruction."""
        start = ix.sub(address, self.lane)
        return start if self.lane.free.isdisjoint(start.free | mask.free) and is_multiple(start, self.width) else None


def vector_type(dtype: DType, width: int, scope: Scope) -> str:
    name = f"{STORED[dtype.name]}_x{width}"
    scope.unit.helpers[name] = f"typedef VECTOR_OF({STORED[dtype.name]}, {width}) {name};"
    return name


def if_aligned(buffers: Iterable[Buffer], width: int, wide: str, narrow: str, scope: Scope) -> str:
    tests = dict.fromkeys(f"IS_ALIGNED({scope.unit.pointer(x)}, {width * x.dtype.itemsize})" for x in buffers)
    return f"if ({' && '.join(tests)}) {{\n{wide}\n}} else {{\n{narrow}\n}}" if tests else ""


def vector_stores(stores: Sequence[Store], lanes: Lanes, scope: Scope, given: dict[Expr, str] | None = None) -> str:
    """The stores of all the lanes. `given` has the text of values that the caller has for each lane."""
    stand_ins = {value: make("given", (lanes.lane,), text, value.dtype) for value, text in (given or {}).items()}
    new = values.substitute(roots_of(stores), lanes.replacement | stand_ins)
    stores, outer = [store.through(new) for store in stores], scope.inside()
    outer.lines.append(lanes.definition)
    loads, results = _Transfers(lanes, outer), _Transfers(lanes, outer)
    names = {stand_in: stand_in.data for stand_in in stand_ins.values()}
    for load in walk(roots_of(stores)):
        if load.op == "load" and (element := loads.add(load.data, load.args[0], load.args[1], is_load=True)):
            names[load] = element
    elements = [results.add(store.buffer, store.address, store.mask, is_load=False) for store in stores]
    start, inner = outer.flush(*loads.declarations, *results.declarations), outer.inside(names)
    held = [f"{element} = {inner(store.value)};" for element, store in zip(elements, stores) if element]
    others = inner.stores(store for element, store in zip(elements, stores) if not element)
    return "\n".join([start, loads.text(), f"{lanes.each} {{", others, *held, "}", results.text()])


class _Transfers:
    """Vectors in registers, and the statements that load them all, or store them all."""

    def __init__(self, lanes: Lanes, scope: Scope) -> None:
        self.lanes, self.scope = lanes, scope
        self.declarations: list[str] = []
        self._buffers: list[Buffer] = []
        self._wide: list[str] = []
        self._narrow: list[str] = []

    def add(self, buffer: Buffer, address: Expr, mask: Expr, is_load: bool) -> str | None:
        """The text of one lane's element, or None if the access cannot be a vector's."""
        lanes, scope = self.lanes, self.scope
        if (start := lanes.start_of(address, mask)) is None or lanes.width * buffer.dtype.itemsize > WIDEST:
            return None
        kind, name = vector_type(buffer.dtype, lanes.width, scope), scope.unit.fresh("vector")
        place, element = f"({scope.unit.pointer(buffer)} + {scope(start)})", f"{name}.lanes[{lanes.lane.data}]"
        test = scope.condition(mask, None if is_load else buffer)
        pairs = (name, f"*(GLOBAL {kind} *){place}"), (element, f"{place}[{lanes.lane.data}]")
        wide, narrow = (" = ".join(pair if is_load else pair[::-1]) + ";" for pair in pairs)
        self.declarations.append(f"{kind} {name} = {{{{0}}}};")
        self._buffers.append(buffer)
        self._wide.append(f"{test}{wide}")
        self._narrow.append(f"{test}{lanes.each} {narrow}")
        return element

    def text(self) -> str:
        return if_aligned(self._buffers, self.lanes.width, "\n".join(self._wide), "\n".join(self._narrow), self.scope)
