"""`torch.cuda`, for whichever device stands in for CUDA."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from autodiff import accelerator, cuda
from autodiff.base import runtime
from autodiff.compat.devices import meaning
from autodiff.compat.overlays.inert import always, block, never, nothing
from autodiff.functions.creation import legacy
from autodiff.functions.generator import default_generator
from dispatch import dtypes, registry
from dispatch.devices import Device, DeviceLike

__all__ = [
    "Event",
    "Stream",
    "current_device",
    "current_stream",
    "default_stream",
    "device",
    "device_count",
    "get_device_capability",
    "get_device_name",
    "get_device_properties",
    "get_rng_state",
    "get_rng_state_all",
    "init",
    "initial_seed",
    "ipc_collect",
    "is_available",
    "is_bf16_supported",
    "is_current_stream_capturing",
    "is_initialized",
    "max_memory_allocated",
    "max_memory_cached",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_cached",
    "memory_reserved",
    "memory_summary",
    "reset_max_memory_allocated",
    "reset_peak_memory_stats",
    "seed",
    "seed_all",
    "set_device",
    "set_rng_state",
    "set_rng_state_all",
    "stream",
    "synchronize",
]  # fmt: skip

for _type in (legacy.tensor_type(dtype, "cuda") for dtype in dtypes.ALL):
    globals()[_type.__name__] = _type
    __all__.append(_type.__name__)

is_available = is_bf16_supported = always(True)
is_current_stream_capturing = never
init = ipc_collect = nothing
device_count = meaning.count


def _resolved(device: DeviceLike | None) -> Device:
    return Device("cuda" if device is None else device)


def _on_device(function: Callable[[Device], Any]) -> Callable[..., Any]:
    return lambda device=None: function(_resolved(device))


synchronize = _on_device(runtime.synchronize)
memory_allocated = _on_device(accelerator.memory_allocated)
memory_cached = max_memory_cached = _on_device(accelerator.memory_reserved)
memory_reserved = max_memory_allocated = max_memory_reserved = _on_device(accelerator.memory_reserved)
reset_peak_memory_stats = reset_max_memory_allocated = _on_device(accelerator.reset_peak_memory_stats)


def is_initialized() -> bool:
    return any(backend.device is Device("cuda") for backend in registry.started())


def current_device() -> int:
    return meaning.current


def set_device(device: DeviceLike) -> None:
    """Choose the index that a bare "cuda" has. A negative one changes nothing."""
    index = device if isinstance(device, int) else Device(device).index
    if index >= 0:
        meaning.current = index % device_count()


@contextlib.contextmanager
def device(device: DeviceLike | None) -> Iterator[None]:
    before = current_device()
    set_device(-1 if device is None else device)
    try:
        yield
    finally:
        set_device(before)


class DeviceProperties(NamedTuple):
    name: str
    total_memory: int | None
    major: int
    minor: int


def get_device_capability(device: DeviceLike | None = None) -> tuple[int, int]:
    """Scripts ask in order to choose a dtype or a kernel. Every device here has what PyTorch gives an 8.0 card."""
    return 8, 0


def get_device_properties(device: DeviceLike | None = None) -> DeviceProperties:
    chosen = _resolved(device)
    info = registry.discover(chosen.type)[chosen.index]
    return DeviceProperties(info.name, info.memory, *get_device_capability(chosen))


def get_device_name(device: DeviceLike | None = None) -> str:
    return get_device_properties(device).name


def mem_get_info(device: DeviceLike | None = None) -> tuple[int, int]:
    """The bytes that this process has not taken, and the total."""
    total = get_device_properties(device).total_memory or 0
    return max(total - memory_reserved(device), 0), total


def memory_summary(device: DeviceLike | None = None, abbreviated: bool = False) -> str:
    return f"{_resolved(device)}: {memory_allocated(device):,} bytes allocated, {memory_reserved(device):,} reserved"


# One generator serves every device.

initial_seed = default_generator.initial_seed
seed = seed_all = default_generator.seed


def get_rng_state(device: DeviceLike | None = None) -> Any:
    return default_generator.get_state()


def set_rng_state(new_state: Any, device: DeviceLike | None = None) -> None:
    default_generator.set_state(new_state)


def get_rng_state_all() -> list[Any]:
    return [get_rng_state()]


def set_rng_state_all(new_states: Any) -> None:
    for state in new_states:
        set_rng_state(state)


# A device runs its work in the order given, which satisfies every ordering that streams and events can ask for.


class Event(cuda.Event):
    query, wait = always(True), nothing

    def record(self, stream: Any = None) -> None:
        synchronize()
        self._seconds = time.perf_counter()


class Stream(block):
    wait_stream = wait_event = nothing

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    def synchronize(self) -> None:
        synchronize()


stream = current_stream = default_stream = Stream
