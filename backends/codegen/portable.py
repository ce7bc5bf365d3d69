"""The CPU's kernels in ISO C, for one thread of any machine. The text does not depend on the generating machine."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from backends.codegen.dialects import Dialect, Machine
from backends.codegen.loops.arrays import SmallStackUnit
from backends.codegen.source import _NARROW, _indented, _structure, _write
from backends.codegen.writer import IN_FLOATS, STORED, Scope, c_type
from dispatch import dtypes
from dispatch import primitives as P
from dispatch.dtypes import DType
from dispatch.ir.expr import Expr
from dispatch.plan.portable import TARGET, CFunction
from dispatch.plan.steps import Launch

_DIALECT = Dialect("portable.h", "KERNEL void {name}({parameters})", offsets_pointers=True, vector_math=("vector.h",))
_MACHINE = Machine(_DIALECT, TARGET)
_DTYPES = {STORED[dtype.name]: dtype for dtype in dtypes.ALL} | {"wide_float": dtypes.float64}
_LIBM = re.compile(
    r"\b(a?sin|a?cos|a?tan|atan2|sinh|cosh|expm1|log1p|sqrt|pow|fmod|fabs|copysign|floor|ceil|trunc|rint)\("
)


def _in_single_precision(text: str) -> str:
    """Rename libm calls to their float forms. <tgmath.h> would do this, but several embedded C libraries lack it."""
    return _LIBM.sub(r"\1f(", text)


class _Unit(SmallStackUnit):
    vector_math: ClassVar[dict[DType, str]] = {dtypes.float32: IN_FLOATS}  # on a microcontroller, doubles are slow

    def operation(self, primitive: P.Elementwise, dtype: DType, args: list[str]) -> str:
        """Integer operations become functions, so that a compiler sees no constant overflow or zero divisor."""
        names, kind = list(primitive.operands), c_type(dtype)
        if primitive is P.where:
            return super().operation(primitive, dtype, args)
        if "return" in (primitive.c if dtype.is_floating_point else primitive.c_int):
            call = super().operation(primitive, dtype, args)
            if dtype is dtypes.float32:
                function = call.partition("(")[0]
                self.helpers[function] = _in_single_precision(self.helpers[function])
            return call
        if dtype.is_floating_point:
            text = super().operation(primitive, dtype, args)
            return _in_single_precision(text) if dtype is dtypes.float32 else text
        function, parameters = f"{primitive.name}_{dtype.name}", ", ".join(f"{kind} {x}" for x in names)
        result = "i32" if primitive.takes is P.Takes.COMPARED else kind
        body = super().operation(primitive, dtype, names)
        self.helpers[function] = f"FUNCTION {result} {function}({parameters}) {{ return {body}; }}"
        return f"{function}({', '.join(args)})"


class _Scope(Scope):
    def inside(self, names: dict[Expr, str] | None = None, lane: Expr | None = None) -> Scope:
        scope = _Scope(self.unit, self.kernel, self.known | (names or {}))
        scope.lane = lane
        return scope

    def _atomic(self, combine: P.Elementwise, dtype: DType) -> str:
        """A plain read and write, since there is no other thread."""
        kind, function = c_type(dtype), f"combine_{combine.name}_{dtype.name}"
        combined = self.unit.operation(combine, dtype, ["old", "value"])
        self.unit.helpers[function] = f"""FUNCTION void {function}({kind} *place, {kind} value) {{
            const {kind} old = *place;
            *place = {combined};
        }}"""
        return function

    def _text(self, expr: Expr, args: list[str]) -> str:
        if expr.op == "lookup":  # a bad index touches no memory, but the arithmetic on it could overflow
            return f"(u64){args[0]} < {expr.data} ? (idx){args[0]} : 0"
        text = super()._text(expr, args)
        return " & ".join(f"({test})" for test in text.split(" & ")) if expr.op == "below" else text


def program(launches: Sequence[Launch]) -> tuple[str, list[CFunction]]:
    """The text that defines the kernels, and each launch's function."""
    helpers: dict[str, str] = {}
    written: dict[Any, tuple[CFunction, str]] = {}
    functions = []
    for launch in launches:
        if (key := _structure(launch)) not in written:
            written[key] = _function(launch, helpers)
        functions.append(written[key][0])
    texts = dict.fromkeys(text for _, text in written.values())
    prints = any(store.label is not None for launch in launches for part in launch.parts for store in part.stores)
    prelude = "#define PRINTS\n" * prints + _in_single_precision(_MACHINE.prelude) + _WITHOUT_EXACT_FLOATS
    return "\n\n".join([prelude, *map(_indented, helpers.values()), *texts]) + "\n", functions


_WITHOUT_EXACT_FLOATS = """
// Those depend on each step being rounded to a float, which the x87 does not do.
#if FLT_EVAL_METHOD == 1 || FLT_EVAL_METHOD == 2 || FLT_EVAL_METHOD < 0
#define cosh_float coshf
#define sinh_float sinhf
#define exp_float expf
#define expm1_float expm1f
#define log1p_float log1pf
#define tanh_float tanhf
#endif"""


def _function(launch: Launch, helpers: dict[str, str]) -> tuple[CFunction, str]:
    (kernel,) = launch.parts
    kernel = replace(kernel, guarded=frozenset())  # the caller stops at a fault
    unit = _Unit(buffer for buffer, _ in launch.arguments)
    unit.helpers = helpers
    body = _write(kernel, _Scope(unit, kernel), _MACHINE).text
    parameters = [
        f"{'const ' * (buffer not in kernel.writes)}{STORED[buffer.dtype.name]} *restrict {name}"
        for buffer, name in unit.buffers.items()
    ]
    parameters += [f"{kind} *restrict work{n}" for n, (kind, _) in enumerate(unit.work)]
    reach = max(max(e.high, -e.low) for e in (*kernel.exprs, *kernel.axes) if e.dtype is None)
    bits = 32 if max(reach, kernel.rows) < _NARROW else 64
    text = f"""{_MACHINE.dialect.opening.format(name="NAME", parameters=", ".join(parameters))} {{
        typedef i{bits} idx; typedef u{bits} uidx;
        {body}
    }}"""
    name = f"{kernel.form.value}_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    work = tuple((_DTYPES[kind], size) for kind, size in unit.work)
    return CFunction(name, work), _indented(text.replace("NAME", name))
