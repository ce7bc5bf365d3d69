"""The CPU backend. Its compiler is imported and looked for only when a plan needs it."""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from backends import junk, scripts
from backends.arrays import ArrayBackend
from dispatch import dtypes
from dispatch.backend import DeviceInfo, Place, RawLauncher
from dispatch.devices import Device
from dispatch.dtypes import DType
from dispatch.layout import Layout
from dispatch.primitives import FAULTS, TABLE, Call, numpy_forms, scatter_add, splice
from dispatch.primitives.formulas import Formula
from dispatch.primitives.recurrence import recurrence, recurrence_by_steps
from dispatch.primitives.templates import Template

if TYPE_CHECKING:
    from dispatch.graph.schedule import Schedule
    from dispatch.ir.kernel import Target
    from dispatch.plan.steps import Launch

_CACHE_LINE, _WORTH_ALIGNING = 64, 4096
_KEPT_BY_MALLOC = 30 << 20
_CACHED_WEIGHT = 512 << 10  # the bytes of a recurrent layer's weight that any recent L2 cache holds


class CpuBackend(ArrayBackend):
    dlpack_type = 1
    language = "c"
    runs_formulas = scatters_in_place = True

    @classmethod
    def discover(cls) -> list[DeviceInfo]:
        name = platform.machine()
        with contextlib.suppress(OSError, StopIteration), Path("/proc/cpuinfo").open() as lines:
            name = next(line for line in lines if line.startswith("model name")).partition(":")[2].strip()
        return [DeviceInfo(name)]

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        # glibc hands big blocks back to the system, and then faults their pages in again for each temporary.
        # Once it has seen a block freed, it keeps all smaller ones. This block is never touched, so it costs nothing.
        np.empty(_KEPT_BY_MALLOC, np.uint8)

    def allocate(self, layout: Layout) -> Any:
        """Large buffers start on a cache line, so that no vector load straddles two."""
        if layout.nbytes < _WORTH_ALIGNING:
            return super().allocate(layout) if junk.ENABLED else np.empty(layout.shape, layout.dtype.numpy)
        try:
            whole = np.empty(layout.nbytes + _CACHE_LINE, np.uint8)
        except MemoryError as error:
            raise scripts.out_of_memory(layout) from error
        if junk.ENABLED:
            whole[...] = junk.BYTE
        address = ctypes.addressof(ctypes.c_char.from_buffer(whole.data))  # `whole.ctypes.data` takes thrice as long
        return np.ndarray(layout.shape, layout.dtype.numpy, whole, -address % _CACHE_LINE)

    def alias(self, place: Place, layout: Layout) -> Any:
        return self.array(place, layout)

    def array_module(self) -> Any:
        return np

    def export(self, place: Place, layout: Layout) -> Any:
        array = self.strided(*place, layout) if layout.size else self.allocate(layout)
        return array.view(np.uint16) if layout.dtype is dtypes.bfloat16 else array

    def adopt(self, array: Any) -> Any:
        return array

    def overwrite(self, buffer: Any, array: np.ndarray) -> None:
        buffer[...] = array

    def memory_stats(self) -> dict[str, int]:
        """NumPy keeps no count, so both figures are the process's resident memory, where the system tells it."""
        with contextlib.suppress(OSError):
            resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
            return {"allocated": resident, "reserved": resident}
        return {}

    def prepare(self, call: Call) -> Callable[[Sequence[Any]], Any]:
        """A user's kernel is generated even in eager mode, as a plan of its own."""
        if _has_numpy_form(call) or self.target() is None:
            return super().prepare(call)
        from dispatch.plan.replay import single

        return single(call)

    def prepare_schedule(self, schedule: Schedule) -> Callable[..., list[Any]] | None:
        calls = [node.call for node in schedule.graph.nodes if node.call]
        can_be_written = all(call.primitive is splice or _has_numpy_form(call) for call in calls)
        return scripts.for_schedule(self, schedule) if can_be_written else None

    def prepare_update(self, call: Call) -> Callable[[Place, Any], None] | None:
        return self._by_out_argument(call)

    def prepare_scatter_in_place(self, call: Call) -> Callable[[Sequence[Place]], None]:
        form = numpy_forms.scatter_add_into if call.primitive is scatter_add else numpy_forms.scatter_into
        layouts = list(map(call.layout, range(3)))
        return lambda places: scripts.SETTINGS.copy().run(form, *map(self.array, places, layouts), *call.attrs)

    def raw_launcher(self, text: str, entry: str) -> RawLauncher:
        return _plans().raw_launcher(text, entry)

    def target(self) -> Target | None:
        return _plans().target()

    def runs_template(self, template: Template, dtype: DType, sizes: tuple[int, ...]) -> bool:
        if template is not recurrence:
            return template is recurrence_by_steps
        gates, units = sizes
        return gates * units * units * dtype.computed.itemsize <= _CACHED_WEIGHT

    def source(self, launch: Launch) -> str:
        return _plans().source(launch)

    def link(
        self, launches: Sequence[Launch], buffers: Sequence[Any], varying: Sequence[int]
    ) -> Callable[[Sequence[Any]], None]:
        return _plans().Segment(launches, buffers, varying)


def _has_numpy_form(call: Call) -> bool:
    primitive = call.primitive
    return TABLE.get(primitive.name) is primitive or primitive in FAULTS or isinstance(primitive, Formula | Template)


def _plans() -> Any:
    from backends.cpu import plans

    return plans
