"""Writes the Python function by which an array backend runs one call, or all the calls of a small graph.

For small arrays, deciding what to do costs more than NumPy's work. So it is decided once, from the layouts, and the
function is straight-line code that calls only what is needed. `relu(a @ b.T)` becomes about this:

    v0 = b0 if b0.shape == c0 and b0.dtype is c1 else c2(b0, o0, c3)
    v1 = c2(b1, o1, c4)
    v2 = run(c5, v0, v1)
    v3 = run(c6, v2, c7)

Every object is a closure variable and the text holds only numbered names, so calls of one kind share their bytecode.
"""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from dispatch import primitives
from dispatch.dtypes import DType, convert, convert_scalar, float32, float64
from dispatch.errors import OutOfMemoryError
from dispatch.layout import Layout, layout_of
from dispatch.primitives import Call

if TYPE_CHECKING:
    from backends.arrays import ArrayBackend
    from dispatch.graph.nodes import Node
    from dispatch.graph.schedule import Schedule

_KEEP_BITS = {"cast", "full", "pad", "concat", "gather", "scatter", "where"}
_MOST_SPELLED_OUT = 8  # the parts of a `cat`; writing and compiling a script takes longer with each one

# NumPy keeps its settings in a context variable. Running in a copy of this context costs a tenth of `np.errstate`.
SETTINGS = contextvars.Context()
SETTINGS.run(np.seterr, all="ignore")
SETTINGS.run(np.setbufsize, 1024)  # a broadcast operand is copied in pieces of this size, which then stay in cache


def out_of_memory(layout: Layout) -> OutOfMemoryError:
    return OutOfMemoryError(f"{layout.device} has no room for {layout} ({layout.nbytes:,} bytes); use smaller batches")


class _Script:
    """A function that is being written. Its methods take and give expressions."""

    def __init__(self, backend: ArrayBackend) -> None:
        self.backend, self.lines = backend, ["run = settings().run"]
        self._constants: dict[int, tuple[str, Any]] = {}
        self._strided = self.constant(backend.strided)

    def constant(self, value: Any) -> str:
        return self._constants.setdefault(id(value), (f"c{len(self._constants)}", value))[0]

    def variable(self, expression: str) -> str:
        self.lines.append(f"{(name := f'v{len(self.lines)}')} = {expression}")
        return name

    def run(self, function: Callable[..., Any], *arguments: str) -> str:
        return f"run({', '.join([self.constant(function), *arguments])})"

    def strided(self, buffer: str, offset: str, layout: Layout) -> str:
        if not layout.size:
            return f"{self.constant(self.backend.allocate)}({self.constant(layout)})"
        return f"{self._strided}({buffer}, {offset}, {self.constant(layout)})"

    def array(self, buffer: str, offset: str, layout: Layout) -> str:
        """The array at a place that the caller gives. Nearly always it is the buffer itself."""
        strided = self.strided(buffer, offset, layout)
        if not layout.contiguous:
            return strided
        shape, dtype = self.constant(layout.shape), self.constant(layout.dtype.numpy)
        return f"({buffer} if {buffer}.shape == {shape} and {buffer}.dtype is {dtype} else {strided})"

    def converted(self, array: str, source: DType, dtype: DType, final: DType) -> str:
        for before, after in ((source, dtype), (dtype, final)):
            if after in (float32, float64) and before is not after and before.computed is before:
                array = self.run(self.backend.xp.asarray, array, self.constant(after.numpy))
            elif before is not after:
                array = self.run(convert, array, self.constant(after))
        return array

    def number(self, number: str, kind: type, dtype: DType, final: DType) -> str:
        if kind is float and dtype in (float32, float64):
            return self.run(dtype.numpy.type, number)
        return self.converted(self.run(convert_scalar, number, self.constant(dtype)), dtype, dtype, final)

    def result(self, call: Call, operands: list[str]) -> str:
        """A row-major array of the result's dtype, from operands that have been converted."""
        backend, result = self.backend, call.result
        if result.size == 0 and call.primitive not in primitives.FAULTS:
            return self.strided("", "", result)
        form = backend.form(call)
        value = self.run(form, *operands, *map(self.constant, call.attrs))
        if _needs_no_copy(form, call):
            return value
        return self.run(backend.xp.asarray, value, self.constant(result.dtype.numpy), "'C'")

    def function(self, parameters: str, largest: Layout) -> Any:
        """Compile the script. `largest` is the layout that an out-of-memory error names."""
        error = self.constant(partial(out_of_memory, largest))
        names, values = zip(*self._constants.values())
        body = "\n            ".join(self.lines)
        return _compiled(_FRAME.format(", ".join(names), parameters, body, error))(*values)


_FRAME = """
def close_over({}):
    def script({}):
        try:
            {}
        except MemoryError as error:
            raise {}() from error
    return script
"""


@lru_cache(maxsize=1 << 10)
def _compiled(text: str) -> Any:
    namespace = {"__name__": __name__, "settings": SETTINGS.copy}
    exec(compile(text, "<script>", "exec"), namespace)
    return namespace["close_over"]


def _needs_no_copy(form: Any, call: Call) -> bool:
    """A ufunc lays its result out as its operands are, and gives a NumPy scalar in place of a 0-d array."""
    are_row_major = all(x.contiguous for x in call.operands if isinstance(x, Layout))
    is_native = set(call.dtypes) in ({float32}, {float64})
    return isinstance(form, np.ufunc) and call.result.ndim > 0 and are_row_major and is_native


def _computed_dtypes(call: Call) -> list[DType]:
    """Arithmetic on 16-bit floats is done in float32."""
    primitive = call.primitive
    widens = primitive.name not in _KEEP_BITS and primitives.TABLE.get(primitive.name) is primitive
    return [dtype.computed if widens else dtype for dtype in call.dtypes]


def _operands(script: _Script, call: Call) -> tuple[str, list[str]]:
    """The text that unpacks a call's places and numbers, and each operand as the array that its NumPy form takes."""
    given, operands = [], []
    for n, (x, dtype, final) in enumerate(zip(call.operands, call.dtypes, _computed_dtypes(call))):
        if isinstance(x, Layout):
            given.append(f"(b{n}, o{n})")
            operands.append(script.converted(script.array(f"b{n}", f"o{n}", x), x.dtype, dtype, final))
        else:
            given.append(f"n{n}")
            operands.append(script.number(f"n{n}", x, dtype, final))
    return f"[{', '.join(given)}]", operands


def for_call(backend: ArrayBackend, call: Call) -> Callable[..., Any]:
    """As `Backend.prepare`."""
    if call.primitive is primitives.concat and len(call.operands) > _MOST_SPELLED_OUT and call.result.size:
        return _for_many_parts(backend, call)
    given, operands = _operands(script := _Script(backend), call)
    script.lines += f"{given} = places", f"return {script.result(call, operands)}"
    return script.function("places", call.result)


def _for_many_parts(backend: ArrayBackend, call: Call) -> Callable[..., Any]:
    """Concatenates in a loop. A list of losses may have a new length at each step, and each would need a new script."""
    form, dtype, layouts = backend.form(call), call.result.dtype, [call.layout(n) for n in range(len(call.operands))]
    is_mixed = any(x.dtype is not dtype for x in layouts)

    def join(places: Sequence[Any]) -> Any:
        parts = list(map(backend.array, places, layouts))
        if is_mixed:
            parts = [convert(part, dtype) for part in parts]
        return backend.xp.asarray(form(*parts, *call.attrs), dtype.numpy, "C")

    def launch(places: Sequence[Any]) -> Any:
        try:
            return SETTINGS.copy().run(join, places)
        except MemoryError as error:
            raise out_of_memory(call.result) from error

    return launch


def for_update(backend: ArrayBackend, call: Call) -> Callable[..., None]:
    """As `Backend.prepare_update`, for a call whose form is a ufunc."""
    given, (target, other) = _operands(script := _Script(backend), call)
    script.lines.append(f"{given} = target, other")
    array = script.variable(target)
    script.lines.append(script.run(backend.form(call), array, other, array))
    return script.function("target, other", call.result)


def for_schedule(backend: ArrayBackend, schedule: Schedule) -> Callable[..., list[Any]]:
    """As `Backend.prepare_schedule`."""
    graph, script = schedule.graph, _GraphScript(backend, schedule)
    for node, writes, frees in schedule.steps:
        if node.call is not None:
            script.compute(node, node.call)
        for old, new in writes:
            script.lines.append(f"{script.view(old, 0, old.layout)}[...] = {script.view(new, 0, old.layout)}")
        for unused in frees:
            script.free(unused)
    script.lines.append(f"return [{', '.join(script.arrays[node] for node in graph.results)}]")
    return script.function("places, numbers=()", max((x.layout for x in graph.nodes), key=lambda x: x.nbytes))


class _GraphScript(_Script):
    """A script for a graph. It tracks the variable that holds each node, and makes each view of a node only once."""

    def __init__(self, backend: ArrayBackend, schedule: Schedule) -> None:
        super().__init__(backend)
        graph, first = schedule.graph, 0
        self.arrays: dict[Node, str] = {}  # these have their node's shape, unlike an argument's buffer
        self._views: dict[Node, dict[tuple[int, Layout], str]] = {node: {} for node in graph.nodes}
        self._positions = {graph.arguments[n]: n for n in schedule.read}
        self.lines += [f"b{n}, o{n} = places[{n}]" for n in schedule.read]
        for node in graph.feeds:
            numbers = self.run(np.array, f"numbers[{first}:{(first := first + node.layout.size)}]")
            self.arrays[node] = self.variable(self.run(convert, numbers, self.constant(node.layout.dtype)))
        for node in graph.nodes:
            if node.data is not None:
                self.arrays[node] = self.constant(backend.upload(node.data))

    def view(self, node: Node, offset: int, layout: Layout) -> str:
        if node in self.arrays and layout is node.layout:
            return self.arrays[node]
        if (offset, layout) not in self._views[node]:
            self._views[node][offset, layout] = self.variable(self._new_view(node, offset, layout))
        return self._views[node][offset, layout]

    def _new_view(self, node: Node, offset: int, layout: Layout) -> str:
        if (n := self._positions.get(node)) is not None:
            return self.strided(f"b{n}", f"o{n} + {offset}", layout) if offset else self.array(f"b{n}", f"o{n}", layout)
        if layout.contiguous and layout.size == node.layout.size:
            return f"{self.arrays[node]}.reshape({self.constant(layout.shape)})"
        return self.strided(self.arrays[node], str(offset), layout)

    def compute(self, node: Node, call: Call) -> None:
        if call.primitive is primitives.splice:
            return self._splice(node, call)
        operands = []
        for x, layout, dtype, final in zip(node.inputs, call.operands, call.dtypes, _computed_dtypes(call)):
            if isinstance(layout, Layout):
                operands.append(self.converted(self.view(x.node, x.offset, layout), layout.dtype, dtype, final))
            else:  # a ufunc is faster with a 0-d array than with a scalar
                operands.append(self.constant(np.asarray(convert(convert_scalar(x, dtype), final))))
        self.arrays[node] = self.variable(self.result(call, operands))

    def _splice(self, node: Node, call: Call) -> None:
        (strides, offset), (whole, part), source = call.attrs, node.inputs, call.layout(1)
        self.arrays[node] = self.variable(f"{self.view(whole.node, whole.offset, call.layout(0))}.copy()")
        target = self.view(node, offset, layout_of(source.shape, source.dtype, source.device, strides))
        self.lines.append(f"{target}[...] = {self.view(part.node, part.offset, source)}")

    def free(self, node: Node) -> None:
        if node.call is not None:
            self.lines.append(f"del {', '.join([self.arrays[node], *self._views[node].values()])}")
