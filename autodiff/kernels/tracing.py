"""The record of one kernel while its Python function runs."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field

from autodiff.kernels.blocks import mistake
from dispatch.dtypes import DType
from dispatch.ir.expr import Buffer, Expr
from dispatch.ir.kernel import Store
from dispatch.ir.programs.program import Access
from dispatch.layout import Size


@dataclass(frozen=True, eq=False)
class Pointer:
    """A tensor argument inside a kernel. Its elements are in row-major order, and are reached by `load` and `store`."""

    name: str
    shape: Size
    buffer: Buffer
    writable: bool
    filled: bool = False

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    def numel(self) -> int:
        return self.buffer.size


@dataclass
class KernelBody:
    grid: Expr
    lane: Expr | None = None
    stores: list[Store] = field(default_factory=list)
    accesses: list[Access] = field(default_factory=list)


class _Active(threading.local):
    recording: KernelBody | None = None


active = _Active()


def recording() -> KernelBody:
    if active.recording is None:
        raise mistake("this function works only inside a kernel, and not in the function that reduce combines with")
    return active.recording
