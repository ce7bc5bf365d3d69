"""The steps of a finished plan."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from dispatch.devices import Device
from dispatch.graph.nodes import Node
from dispatch.ir import index as ix
from dispatch.ir import values
from dispatch.ir.expr import Buffer, Expr
from dispatch.ir.kernel import FAULT, Kernel, Store
from dispatch.registry import backend_for


class Argument(NamedTuple):
    """A kernel's pointer argument: a buffer, and the offset that the kernel's addresses are relative to."""

    buffer: Buffer
    offset: int


@dataclass(eq=False)
class Launch:
    """Independent kernels and row chains that run as one.

    `slots` says where each argument lives; the fault word has None.
    """

    device: Device
    parts: list[Kernel]
    arguments: list[Argument]
    nodes: list[Node]
    slots: list[int | None] = field(default_factory=list)
    routine: str | None = None  # see `Target.routine_for`

    @property
    def reads(self) -> list[Buffer]:
        return [buffer for part in self.parts for buffer in part.reads]

    @property
    def writes(self) -> list[Buffer]:
        return [buffer for part in self.parts for buffer in part.writes]

    @property
    def checks(self) -> bool:
        return FAULT in self.writes

    @property
    def name(self) -> str:
        return self.routine or "+".join(dict.fromkeys("chain" if x.row_groups else x.form.value for x in self.parts))

    @property
    def operations(self) -> list[str]:
        """The primitives fused into it."""
        return [node.name for node in self.nodes] or ["copy"]

    @property
    def lines(self) -> list[str]:
        """The user's source lines that the fused primitives came from."""
        return list(dict.fromkeys(node.line for node in self.nodes if node.line))

    @property
    def source(self) -> str:
        return f"// A call to {self.routine}.\n" if self.routine else backend_for(self.device).source(self)

    def __str__(self) -> str:
        loops = Counter("x".join(str(ix.extent(v)) for v in (*k.axes, k.inner) if v) for k in self.parts)
        repeats = f" {clock.ticks} times" if (clock := self.parts[0].clock) else ""
        return f"{self.name} [{_counted(loops)}]{repeats}: {_counted(Counter(self.operations))}"


def _counted(counts: Counter[str]) -> str:
    return " ".join(name + f"*{count}" * (count > 1) for name, count in counts.items())


def launch_of(device: Device, kernels: list[Kernel], nodes: list[Node], homes: dict[Buffer, Buffer]) -> Launch:
    """Move each buffer's constant offset out of the kernels, so that an unrolled loop's steps share their code."""
    parts = [_relocated(kernel, {b: (homes[b], 0) for b in kernel.buffers if b in homes}) for kernel in kernels]
    offsets = {buffer: buffer.size for part in parts for buffer in part.buffers}
    for part in parts:
        for buffer, address in part.accesses:
            offsets[buffer] = min(offsets[buffer], max(address.low, 0))
    arguments = [Argument(buffer, 0 if buffer is FAULT else offset) for buffer, offset in offsets.items()]
    shifted = {buffer: (buffer, offset) for buffer, offset in arguments if offset}
    return Launch(device, [_relocated(part, shifted) for part in parts], arguments, nodes)


def _relocated(kernel: Kernel, places: dict[Buffer, tuple[Buffer, int]]) -> Kernel:
    """The kernel with some buffers replaced by others, which start further on."""
    if places.keys().isdisjoint(kernel.buffers):
        return kernel

    def moved(buffer: Buffer, address: Expr) -> tuple[Buffer, Expr]:
        new, offset = places.get(buffer, (buffer, 0))
        return new, ix.add(address, -offset)

    kernel = kernel.substituted(
        {}, lambda e: values.load(*moved(e.data, e.args[0]), e.args[1]) if e.op == "load" else e
    )
    return replace(kernel, stores=tuple(Store._make((*moved(s.buffer, s.address), *s[2:])) for s in kernel.stores))
