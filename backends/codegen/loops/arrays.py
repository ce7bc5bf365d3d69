"""Where a kernel's own arrays lie: on the stack, or in memory that its caller passes."""

from __future__ import annotations

import math
from collections.abc import Iterable

from backends.codegen.writer import Scope, Unit
from dispatch.ir.expr import Buffer

_MOST_ON_STACK = 64  # elements


class SmallStackUnit(Unit):
    """A function for an unknown machine, whose stack may be small. `work` has each passed array's type and size."""

    def __init__(self, buffers: Iterable[Buffer]) -> None:
        super().__init__(buffers, vectorised=True, misreads_masks=True)
        self.work: list[tuple[str, int]] = []


def array(scope: Scope, kind: str, name: str, *shape: int, aligned: bool = False) -> str:
    """The declaration of an array. An `aligned` one starts on a cache line, if the machine is known."""
    unit, sizes = scope.unit, [f"[{n}]" for n in shape]
    if not isinstance(unit, SmallStackUnit):
        return f"{kind} {name}{''.join(sizes)}{' __attribute__((aligned(64)))' * aligned};"
    if math.prod(shape) <= _MOST_ON_STACK and not aligned:
        return f"{kind} {name}{''.join(sizes)};"
    passed, rows = f"work{len(unit.work)}", "".join(sizes[1:])
    unit.work.append((kind, math.prod(shape)))
    return f"{kind} (*{name}){rows} = ({kind} (*){rows}){passed};" if rows else f"{kind} *{name} = {passed};"
