"""What a backend must provide. It sees buffers and layouts, never tensors or gradients."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dispatch.devices import Device
from dispatch.dtypes import DType
from dispatch.layout import Layout

if TYPE_CHECKING:
    from dispatch.graph.schedule import Schedule
    from dispatch.ir.kernel import Target
    from dispatch.plan.steps import Launch
    from dispatch.primitives import Call
    from dispatch.primitives.templates import Template

Place = tuple[Any, int]
"""A buffer, and the offset in elements of a tensor's first element."""

RawLauncher = Callable[[Sequence[Any], int, int], None]
"""Runs hand-written source, given its buffers and NumPy scalars, a count of blocks, and the threads in each."""


@dataclass(frozen=True)
class DeviceInfo:
    name: str
    gpu: bool = False
    discrete: bool = False
    memory: int | None = None


class VendorRoutine(NamedTuple):
    """A library's form of a host routine. `launch` takes places, and gives a buffer or None to leave it to the host."""

    library: str
    launch: Callable[[Sequence[Any]], Any]


class Backend(ABC):
    """One device. A buffer is whatever object the backend likes, freed when it is dropped."""

    missing_dtypes: frozenset[DType] = frozenset()
    missing_primitives: frozenset[str] = frozenset()
    runs_formulas = False  # whether `prepare` takes a `Formula` too, which is not in the table of primitives
    scatters_in_place = False  # whether it has `prepare_scatter_in_place`
    defers_faults = False  # whether a bad index is raised by a later read, and not by its operation
    dlpack_type: int | None = None
    language: str | None = None  # of the source that `raw_launcher` takes

    def __init__(self, device: Device) -> None:
        self.device = device

    @classmethod
    @abstractmethod
    def discover(cls) -> list[DeviceInfo]:
        """List this kind's devices, or raise `DeviceUnavailableError` with the cause and the remedy."""

    @abstractmethod
    def allocate(self, layout: Layout) -> Any:
        """A buffer for a row-major layout, with any contents."""

    @abstractmethod
    def upload(self, array: np.ndarray) -> Any:
        """A buffer with a copy of a row-major array."""

    @abstractmethod
    def download(self, place: Place, layout: Layout) -> np.ndarray:
        """A copy on the host of a contiguous run of elements, once all queued work is done."""

    @abstractmethod
    def prepare(self, call: Call) -> Callable[[Sequence[Any]], Any]:
        """A function from the call's operands, each a `Place` or a number, to a buffer with its result.

        It is kept and used for every later call with the same layouts.
        """

    @abstractmethod
    def prepare_write(self, target: Layout, source: Layout) -> Callable[[Place, Place], None]:
        """A function that copies to its first place from its second. Shapes and dtypes are equal."""

    def prepare_update(self, call: Call) -> Callable[[Place, Any], None] | None:
        """A function that stores a binary call's result over its first operand, if the backend has a way to."""
        return None

    def prepare_scatter_in_place(self, call: Call) -> Callable[[Sequence[Place]], None]:
        """A function that runs a `scatter` or `scatter_add` over its first operand, if `scatters_in_place` is set."""
        raise NotImplementedError

    def prepare_schedule(self, schedule: Schedule) -> Callable[..., list[Any]] | None:
        """A function that does what calling the schedule does, with the same bits, if the backend has a quicker way."""
        return None

    def vendor_routine(self, call: Call) -> VendorRoutine | None:
        """A way to run a factorisation or a Fourier transform on this device, and not through the host."""
        return None

    def copy_from_peer(self, source: Any, place: Place, layout: Layout) -> Any:
        """A buffer with a copy of a contiguous run of elements on another device of this kind."""
        return self.upload(source.download(place, layout))

    def synchronize(self) -> None:  # noqa: B027
        """Wait for queued work, and raise any fault that a kernel has reported."""

    def timed(self, work: Callable[[], Any]) -> tuple[Any, float]:
        """Do some work on this device and wait for it. Gives its result and its seconds."""
        self.synchronize()
        start = time.perf_counter()
        result = work()
        self.synchronize()
        return result, time.perf_counter() - start

    def memory_stats(self) -> dict[str, int]:
        """Bytes `allocated` to live buffers and `reserved` from the driver, as far as the backend knows."""
        return {}

    def empty_cache(self) -> None:  # noqa: B027
        """Give pooled memory back to the driver."""

    # These three let other libraries share memory. bfloat16, which they may lack, travels as uint16.

    def array_module(self) -> Any | None:
        """The library whose arrays `export` gives and `adopt` takes."""
        return None

    def export(self, place: Place, layout: Layout) -> Any | None:
        """An array that shares the buffer's memory, or None if there can be none."""
        return None

    def adopt(self, array: Any) -> Any:
        """A buffer that shares the memory of a contiguous array on this device."""
        raise NotImplementedError

    # The rest is for backends with a code generator. Without one, a plan replays its primitives.

    def target(self) -> Target | None:
        """What the planner must know of the device, or None if kernels cannot be generated."""
        return None

    def runs_template(self, template: Template, dtype: DType, sizes: tuple[int, ...]) -> bool:
        """Whether `prepare` and plans can run this template at these sizes, and also the templates of its gradient.

        The sizes are the features of attention's keys and values, or a recurrence's gates and units.
        """
        return False

    def source(self, launch: Launch) -> str:
        """The text of a planned kernel."""
        raise NotImplementedError

    def link(
        self, launches: Sequence[Launch], buffers: Sequence[Any], varying: Sequence[int]
    ) -> Callable[[Sequence[Any]], None]:
        """Build the kernels and return a function that replays them.

        `buffers` is indexed by slot. The function takes new buffers for the slots in `varying`.
        """
        raise NotImplementedError

    def raw_launcher(self, text: str, entry: str) -> RawLauncher:
        """Build a user's source."""
        raise NotImplementedError

    def overwrite(self, buffer: Any, array: np.ndarray) -> None:
        """Replace a buffer's contents, after the work that is already queued."""
        raise NotImplementedError

    def alias(self, place: Place, layout: Layout) -> Any | None:
        """A buffer that starts at `place` and shares its memory, or None if it would take a copy."""
        return None
