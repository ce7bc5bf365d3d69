"""Writes expressions as C, each once, as a constant in the innermost scope that has been opened.

Expressions are interned, so giving each a name once eliminates common subexpressions. A `Scope` is a C block, and knows
the names that are visible in it. Before it opens a loop, a template calls `hoist`, which is loop-invariant code motion.
A `Unit` holds what all the scopes of one function share.
"""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Iterable
from typing import ClassVar, NamedTuple

import numpy as np

from dispatch import dtypes
from dispatch import primitives as P
from dispatch.dtypes import DType
from dispatch.ir import index as ix
from dispatch.ir.expr import Buffer, Expr, walk
from dispatch.ir.kernel import FAULT, Kernel, Store
from dispatch.ir.values import TRUE, const, parameter

STORED = {
    "bool": "u8", "uint8": "u8", "int8": "i8", "int16": "i16", "int32": "i32", "int64": "i64",
    "float16": "u16", "bfloat16": "u16", "float32": "float", "float64": "double",
}  # fmt: skip
_LONG_STRIDE = 4
IN_FLOATS = "exp|expm1|log|log1p|tanh|sinh|cosh|erf|asin|acos|atan|atan2"
"""The functions that `vector.h` has, and that `vector_doubles.h` has for doubles."""
_INDEX_FORMS = {
    "times": "{} * {}",
    "over": "(uidx){} / (uidx){}",
    "modulo": "(uidx){} % (uidx){}",
    "least": "LEAST({}, {})",
}


def c_type(dtype: DType) -> str:
    """The type of a variable. A bool or a 16-bit float is as wide as a float, so that all fill the same vectors."""
    return "i32" if dtype is dtypes.bool else "u32" if dtype.computed is not dtype else STORED[dtype.name]


class Part(NamedTuple):
    """A kernel's text, which reads `block`, and how many blocks run it."""

    text: str
    blocks: int
    shared_bytes: int = 0
    fills_unit: bool = False  # whether a block needs all the registers of a multiprocessor


class Unit:
    """The names within one function: its buffers, its run-time numbers and the helpers that it calls."""

    vector_math: ClassVar[dict[DType, str]] = dict.fromkeys(
        (dtypes.float32, dtypes.float64), f"{IN_FLOATS}|sin|cos|tan|pow|fmod"
    )

    def __init__(self, buffers: Iterable[Buffer], vectorised: bool, misreads_masks: bool = False) -> None:
        self.buffers = {buffer: "fault" if buffer is FAULT else f"b{n}" for n, buffer in enumerate(buffers)}
        self.views: dict[Buffer, str] = {}  # pointers that reinterpret one of the buffers as another type
        self.vectorised, self.misreads_masks = vectorised, misreads_masks
        self.numbers: dict[Expr, str] = {}
        self.helpers: dict[str, str] = {}
        self._count = 0

    def pointer(self, buffer: Buffer) -> str:
        return self.views.get(buffer) or self.buffers[buffer]

    def fresh(self, stem: str) -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def operation(self, primitive: P.Elementwise, dtype: DType, args: list[str]) -> str:
        text, name = primitive.c if dtype.is_floating_point else primitive.c_int, c_type(dtype)
        words = {"T": name, "U": "u64" if dtype.itemsize == 8 else "u32"}
        if self.vectorised and dtype in self.vector_math:
            text = re.sub(rf"\b({self.vector_math[dtype]})\(", rf"\1_{name}(", text)
        elif not self.vectorised:  # so this is for a GPU, whose prelude is `grid.h`
            text = re.sub(r"\bpow\(", "POW(", text)
        if "return" not in text:
            words |= dict(zip(primitive.operands, args))
        text = re.sub(r"\b[A-Za-z]+\b", lambda word: words.get(word[0], word[0]), text)
        if "return" not in text:
            return f"({text}) != 0" if dtype is dtypes.bool and primitive is P.add else text
        function, parameters = f"{primitive.name}_{name}", ", ".join(f"{name} {x}" for x in primitive.operands)
        self.helpers[function] = f"FUNCTION {name} {function}({parameters}) {{{text}}}"
        return f"{function}({', '.join(args)})"


class Scope:
    """Calling it gives the name of an expression's value, and adds the lines that compute it to `lines`."""

    def __init__(self, unit: Unit, kernel: Kernel, known: dict[Expr, str] | None = None) -> None:
        self.unit, self.kernel = unit, kernel
        self.known: dict[Expr, str] = {} if known is None else known
        self.lines: list[str] = []
        self.lane: Expr | None = None

    def inside(self, names: dict[Expr, str] | None = None, lane: Expr | None = None) -> Scope:
        """A nested scope, in which some expressions already have names. `lane` is the variable of a vector loop."""
        scope = Scope(self.unit, self.kernel, self.known | (names or {}))
        scope.lane = lane
        return scope

    def flush(self, *more: str) -> str:
        lines, self.lines = [*self.lines, *more], []
        return "\n".join(lines)

    def __call__(self, expr: Expr) -> str:
        for part in walk([expr], self.known):
            self._name(part)
        return self.known[expr]

    def extent(self, variable: Expr) -> str:
        return self(variable.args[0])

    def hoist(self, roots: Iterable[Expr], varying: frozenset[str]) -> str:
        """Compute here all that does not depend on the `varying` variables."""
        amended = self.kernel.writes if self.kernel.amends else ()  # stores change these, so their loads cannot move
        for part in walk(roots, self.known):
            movable = part.op not in ("reduce", "dot", "running") and not (part.op == "load" and part.data in amended)
            if movable and part.free.isdisjoint(varying) and all(arg in self.known for arg in part.args):
                self._name(part)
        return self.flush()

    def stores(self, stores: Iterable[Store]) -> str:
        """Compute every value before any store, so that one store may overwrite what another store's value reads."""
        return self.flush(*[self.condition(store.mask, store.buffer) + self._statement(store) for store in stores])

    def condition(self, mask: Expr, written: Buffer | None = None) -> str:
        """The `if` that goes before an access, or nothing."""
        tests = ["sound"] * (written in self.kernel.guarded) + [self(mask)] * (mask is not TRUE)
        return f"if ({' && '.join(tests)}) " if tests else ""

    def _statement(self, store: Store) -> str:
        address, value, dtype = self(store.address), self(store.value), store.value.dtype
        if store.label is not None:
            label = "".join(f"\\{byte:03o}" for byte in store.label.encode())  # as data, whatever it holds
            kind, form = (c_type(dtype), "%.9g") if dtype.is_floating_point else ("i64", '" I64 "')
            return f'printf("%s[%d] = {form}\\n", "{label}", (i32){address}, ({kind}){value});'
        element = f"{self.unit.buffers[store.buffer]}[{_bare(address)}]"
        return f"{self._atomic(store.atomic, dtype)}(&{element}, {value});" if store.atomic else f"{element} = {value};"

    def _atomic(self, combine: P.Elementwise, dtype: DType) -> str:
        """The name of a helper that updates memory atomically by compare and swap, which every device has."""
        kind, bits, function = c_type(dtype), 8 * dtype.itemsize, f"atomic_{combine.name}_{dtype.name}"
        self.unit.helpers[function] = f"""FUNCTION void {function}(GLOBAL {kind} *place, {kind} value) {{
            union {{ {kind} value; u{bits} bits; }} old, next;
            old.bits = *(volatile GLOBAL u{bits} *)place;
            for (;;) {{
                next.value = {self.unit.operation(combine, dtype, ["old.value", "value"])};
                const u{bits} found = SWAP_IF_{bits}((GLOBAL u{bits} *)place, old.bits, next.bits);
                if (found == old.bits) return;
                old.bits = found;
            }}
        }}"""
        return function

    def combine(self, reduction: Expr, a: str, b: str) -> str:
        dtype, combine = reduction.dtype, reduction.data
        if isinstance(combine, P.Elementwise):
            return self.unit.operation(combine, dtype, [a, b])
        own = Unit([], self.unit.vectorised)
        own.helpers = self.unit.helpers
        scope = Scope(own, self.kernel).inside({parameter(0, dtype): "a", parameter(1, dtype): "b"})
        kind, result = c_type(dtype), scope(combine.body)
        body = scope.flush(f"return {result};")
        function = f"combine_{hashlib.sha256((kind + body).encode()).hexdigest()[:16]}"
        self.unit.helpers[function] = f"FUNCTION {kind} {function}({kind} a, {kind} b) {{\n{body}\n}}"
        return f"{function}({a}, {b})"

    def identity(self, reduction: Expr) -> str:
        combine, dtype = reduction.data, reduction.dtype
        return self(
            const(P.identity(combine, dtype) if isinstance(combine, P.Elementwise) else combine.identity, dtype)
        )

    def _name(self, expr: Expr) -> None:
        if expr.op == "var":
            self.known[expr] = expr.data
        elif expr.op in ("size", "scalar"):
            self.known[expr] = "numbers." + self.unit.numbers.setdefault(expr, f"n{len(self.unit.numbers)}")
        elif expr.op == "const":
            self.known[expr] = _literal(expr)
        elif expr.op == "sum":
            self.known[expr] = _sum([self._term(*pair) for pair in zip(expr.args, expr.data[0])], expr.data[1])
        else:
            name, text = self.unit.fresh("t"), self._text(expr, [self.known[arg] for arg in expr.args])
            self.lines.append(f"const {c_type(expr.dtype) if expr.dtype else 'idx'} {name} = {text};")
            self.known[expr] = name

    def _term(self, atom: Expr, coefficient: int) -> str:
        """A long stride in a vector loop is hidden from GCC, which would load every vector in between."""
        if atom is self.lane and abs(coefficient) > _LONG_STRIDE:
            return f"({coefficient} + HIDDEN_ZERO) * {self.known[atom]}"
        return self.known[atom] if coefficient == 1 else f"{coefficient} * {self.known[atom]}"

    def _load(self, load: Expr, address: str, mask: str) -> str:
        """GCC 12 vectorises a masked load that has a stride as if it had none. `volatile` keeps it scalar."""
        buffer, lane = self.unit.pointer(load.data), self.lane
        if load.args[1] is TRUE:
            return f"{buffer}[{_bare(address)}]"
        strided = lane is None or ix.extent(lane) == 1 or ix.terms(load.args[0])[0].get(lane, 1) != 1
        if strided and self.unit.misreads_masks:
            buffer = f"((const volatile {STORED[load.data.dtype.name]} *){buffer})"
        return f"{mask} ? {buffer}[{_bare(address)}] : 0"

    def _text(self, expr: Expr, args: list[str]) -> str:
        if isinstance(expr.op, P.Elementwise):
            return self.unit.operation(expr.op, expr.args[-1].dtype, args)
        if expr.op == "load":
            return self._load(expr, *args)
        if expr.op == "cast":
            return _cast(args[0], expr.args[0].dtype, expr.dtype)
        if expr.op == "digit":
            div, mod = expr.data
            return f"(uidx){args[0]}" + f" / {div}" * (div > 1) + f" % {mod}" * bool(mod)
        if expr.op == "below":
            return (
                f"{args[0]} >= 0 & " * (expr.args[0].low < 0 or ix.constant(expr.args[1]) is None)
                + f"{args[0]} < {args[1]}"
            )
        if expr.op == "high_product":
            return f"mul_hi((u64){args[0]}, (u64){args[1]})"
        return args[0] if expr.op in ("value_of", "lookup") else _INDEX_FORMS[expr.op].format(*args)


def _bare(text: str) -> str:
    return text[1:-1] if text.startswith("(") else text


def _sum(terms: list[str], offset: int) -> str:
    if not terms:
        return str(offset) if offset >= 0 else f"({offset})"
    return "(" + " + ".join(terms + [str(offset)] * bool(offset)).replace("+ -", "- ") + ")"


def _literal(expr: Expr) -> str:
    dtype: DType = expr.dtype
    value = np.frombuffer(expr.data, np.uint16 if dtype.computed is not dtype else dtype.numpy)[0].item()
    if not isinstance(value, float):
        return (
            f"((i64){value % 2**64:#x}UL)"
            if dtype.itemsize == 8 and abs(value) >= 2**31
            else f"(({c_type(dtype)}){int(value)})"
        )
    if not math.isfinite(value):
        return f"(({c_type(dtype)}){'NAN' if math.isnan(value) else '-' * (value < 0) + 'INFINITY'})"
    # The shortest digits that give this float32. Its `str` would follow NumPy's print options.
    text = repr(value) if dtype is dtypes.float64 else f"{float(np.format_float_scientific(np.float32(value)))!r}f"
    return f"({text})" if text.startswith("-") else text


def _cast(x: str, source: DType, dtype: DType) -> str:
    if source.computed is not source:
        return f"from_{source.name}({x})"
    if dtype.computed is not dtype:
        return f"to_{dtype.name}({x})"
    if dtype is dtypes.bool:
        return f"{x} != 0"
    if source.is_floating_point and not dtype.is_floating_point:
        (least, low), (greatest, high) = ((_literal(const(n, dtype)), _literal(const(n, source))) for n in dtype.limits)
        return f"{x} != {x} ? 0 : {x} <= {low} ? {least} : {x} >= {high} ? {greatest} : ({c_type(dtype)}){x}"
    return f"({c_type(dtype)}){x}"
