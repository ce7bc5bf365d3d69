"""Expressions. Equal ones are the same object, so sharing and comparison cost nothing."""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from dispatch.dtypes import DType


@dataclass(eq=False)
class Buffer:
    """Memory that kernels load from and store to."""

    dtype: DType
    size: int


class Expr:
    """An index (`dtype` is None; see `index.py`) or a value (see `values.py`).

    `free` names the loop variables that it depends on. An index lies between `low` and `high`, inclusive.
    """

    __slots__ = ("__weakref__", "args", "data", "dtype", "free", "high", "low", "op", "rank")
    op: Any
    args: tuple[Expr, ...]
    data: Any
    dtype: Any
    free: frozenset[str]
    low: int
    high: int
    rank: int  # orders the terms of a sum the same way in every process, so the disk cache of kernels hits

    def __repr__(self) -> str:
        return f"{self.op}({', '.join(map(repr, (*self.args, *([] if self.data is None else [self.data]))))})"


_known: weakref.WeakValueDictionary[tuple[Any, ...], Expr] = weakref.WeakValueDictionary()


def make(
    op: Any, args: tuple[Expr, ...] = (), data: Any = None, dtype: DType | None = None, low: int = 0, high: int = 0
) -> Expr:
    key = (op, args, data, dtype)
    if (expr := _known.get(key)) is not None:
        return expr
    expr = Expr()
    expr.op, expr.args, expr.data, expr.dtype, expr.low, expr.high = op, args, data, dtype, low, high
    expr.free = frozenset((data,)) if op == "var" else frozenset().union(*[arg.free for arg in args])
    if op in ("reduce", "dot"):
        expr.free -= args[0].free  # the first argument is the variable that they run over
    # A run-time size is ranked by its number, not its value, or each shape would reorder terms and change the source.
    label = f"{op}{data[0] if op == 'size' else data}" if dtype is None else str(op)
    expr.rank = hash((zlib.crc32(label.encode()), *[arg.rank for arg in args]))
    return _known.setdefault(key, expr)


def walk(roots: Iterable[Expr], skip: Container[Expr] = ()) -> list[Expr]:
    """Each expression under `roots` once, arguments first, without entering those in `skip`."""
    found: list[Expr] = []
    seen = set()
    pending: list[tuple[Any, Iterator[Expr]]] = [(None, iter(roots))]
    while pending:
        for expr in pending[-1][1]:
            if expr not in seen and expr not in skip:
                seen.add(expr)
                if expr.args:
                    pending.append((expr, iter(expr.args)))
                    break
                found.append(expr)
        else:
            found.append(pending.pop()[0])
    return found[:-1]
