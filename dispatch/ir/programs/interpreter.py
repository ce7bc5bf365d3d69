"""Runs a block program in NumPy, where it can see the mistakes that a device would pass over."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from dispatch import primitives as P
from dispatch.dtypes import DType, convert, convert_scalar
from dispatch.errors import KernelError
from dispatch.ir import index as ix
from dispatch.ir.expr import Buffer, Expr, walk
from dispatch.ir.kernel import Store
from dispatch.ir.values import parameter

if TYPE_CHECKING:
    from dispatch.ir.programs.program import Output, Program


class _Values:
    """Each expression's value for all programs (rows) and lanes (columns) at once."""

    def __init__(self, known: dict[Expr, Any], memory: dict[Buffer, np.ndarray], shape: tuple[int, int]) -> None:
        self.known, self.memory, self.shape = known, memory, shape

    def __call__(self, expr: Expr) -> Any:
        for part in walk([expr], self.known):
            self.known[part] = self._evaluate(part, [self.known[arg] for arg in part.args])
        return self.known[expr]

    def _evaluate(self, expr: Expr, args: list[Any]) -> Any:
        if isinstance(expr.op, P.Elementwise):
            return np.asarray(
                expr.op.numpy(*map(np.array, np.broadcast_arrays(*map(np.atleast_2d, args)))), expr.dtype.numpy
            )
        match expr.op:
            case "sum":
                return sum((arg * c for arg, c in zip(args, expr.data[0])), np.int64(expr.data[1]))
            case "digit":
                return args[0] // expr.data[0] % (expr.data[1] or 1 << 62)
            case "below":
                return (args[0] >= 0) & (args[0] < args[1])
            case "const":
                return np.frombuffer(expr.data, expr.dtype.numpy).reshape(1, 1)
            case "lookup":
                return np.asarray(args[0], np.int64)
            case "cast" | "value_of":
                return convert(np.asarray(args[0]), expr.dtype)
            case "load":
                data = np.append(self.memory[expr.data], np.zeros(1, expr.dtype.numpy))
                return data[np.where(args[1], args[0], -1)]
        return self._combined(expr, np.broadcast_to(args[1], self.shape))

    def _combined(self, expr: Expr, block: np.ndarray) -> np.ndarray:
        def combine(a: Any, b: Any) -> Any:
            if isinstance(expr.data, P.Elementwise):
                return expr.data.numpy(a, b)
            known = {parameter(0, expr.dtype): a, parameter(1, expr.dtype): b}
            return np.broadcast_to(_Values(known, {}, self.shape)(expr.data.body), a.shape)

        totals, stride = block.copy(), 1
        while stride < self.shape[1]:
            totals[:, stride:] = combine(totals[:, :-stride], totals[:, stride:])
            stride *= 2
        return totals if expr.op == "running" else totals[:, -1:]

    def chosen(self, mask: Expr, *exprs: Expr) -> list[np.ndarray]:
        """Where `mask` holds, the program and the value of each expression. A value without lanes counts once."""
        programs = np.arange(self.shape[0]).reshape(-1, 1)
        holds, *others = np.broadcast_arrays(self(mask), programs, *map(self, exprs))
        return [other[holds] for other in others]


@np.errstate(all="ignore")
def interpret(program: Program, inputs: Sequence[np.ndarray], dtype: DType, checking: bool) -> np.ndarray:
    """The outputs of one dtype, end to end. With `checking`, it also refuses gaps and clashes among the stores."""
    shape = ix.extent(program.grid), ix.extent(program.lane)
    known = {program.grid: np.arange(shape[0]).reshape(-1, 1), program.lane: np.arange(shape[1]).reshape(1, -1)}
    values = _Values(known, {buffer: np.ravel(x) for buffer, x in zip(program.inputs, inputs)}, shape)
    for access in program.accesses:
        _, index = values.chosen(access.mask, access.index)
        if (outside := index[(index < 0) | (index >= access.size)]).size:
            raise access.error(program.name, outside[0])
    for store in program.stores if dtype is program.outputs[0].buffer.dtype else ():
        if store.label is not None:
            for _, position, value in zip(*values.chosen(store.mask, store.address, store.value)):
                print(f"{store.label}[{position}] = {value:.9g}")
    outputs = [output for output in program.outputs if output.buffer.dtype is dtype]
    return np.concatenate([_written(program, output, values, checking) for output in outputs])


def _written(program: Program, output: Output, values: _Values, checking: bool) -> np.ndarray:
    buffer = output.buffer
    data = np.full(buffer.size, convert_scalar(output.fill or 0, buffer.dtype))
    writes: list[tuple[Store, np.ndarray, np.ndarray]] = []
    for store in program.stores:
        if store.buffer is buffer:
            programs, places, stored = values.chosen(store.mask, store.address, store.value)
            store.atomic.numpy.at(data, places, stored) if store.atomic else data.put(places, stored)
            writes.append((store, programs, places))
    if checking:
        _check_writes(program.name, output, writes)
    return data


def _check_writes(kernel: str, output: Output, writes: list[tuple[Store, np.ndarray, np.ndarray]]) -> None:
    counts, plain = np.zeros(output.buffer.size, np.int64), np.zeros(output.buffer.size, bool)
    for store, _, places in writes:
        counts += np.bincount(places, minlength=counts.size)
        plain[places] |= store.atomic is None
    if (clashes := np.flatnonzero(plain & (counts > 1))).size:
        writers = [int(n) for _, programs, places in writes for n in programs[places == clashes[0]]]
        raise KernelError(
            f"kernel {kernel}: element {clashes[0]} of {output.name} is written more than once, by programs "
            f"{writers[0]} and {writers[-1]}. Give each element one store, or use an atomic"
        )
    if output.fill is None and (gaps := np.flatnonzero(counts == 0)).size:
        raise KernelError(
            f"kernel {kernel} leaves {gaps.size} of the {counts.size} elements of {output.name} unwritten, the first "
            f"at index {gaps[0]}. Check the grid and the masks, or give the output a fill value"
        )
