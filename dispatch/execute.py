"""The dispatcher: the one point that every operation passes.

`run` keys a cache on the primitive, its attributes and its operands' layouts. On a miss, the primitive's rule checks
them and gives a `Call`. What happens next depends on the thread's state in `active`: a capture records the call in a
graph, lazy mode appends it to a trace, and eager mode launches it on the device's backend. Views, writes and moves
between devices have entry points of their own, with the same three modes.
"""

from __future__ import annotations

import numbers
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from dispatch import dtypes, primitives
from dispatch.backend import Backend, Place
from dispatch.caches import IdentityCache
from dispatch.devices import CPU, META, Device
from dispatch.dtypes import DType
from dispatch.errors import ArgumentError, DeviceError, DTypeError, UnsupportedError
from dispatch.layout import Layout, layout_of
from dispatch.primitives import Call, Primitive, View
from dispatch.primitives.routines import HostRoutine, Routine
from dispatch.registry import backend_for
from dispatch.storages import pending, retyping
from dispatch.tensor import DispatchTensor, Storage, new_tensor, wrap
from dispatch.tiering.eager_plans import EagerPlans, is_large
from dispatch.transfer import route_between
from dispatch.wording import conversion_hint, not_for_complex, type_name

if TYPE_CHECKING:
    from dispatch.graph.capture import Capture
    from dispatch.lazy.trace import Trace


class Watcher:
    """A hook, such as the profiler, that is handed each piece of a thread's work, to run it and return its result."""

    stepwise = False  # whether it must see each primitive of a formula

    def work(self, name: str, device: Device, do: Callable[[], Any]) -> Any:
        """A kernel of a plan, a write or a transfer."""
        return do()

    def operation(self, call: Call, places: Sequence[Any], do: Callable[[], Any]) -> Any:
        """An eager primitive."""
        return self.work(f"{call.primitive} {call.result}{venue(call)}", call.result.device, do)


def venue(call: Call) -> str:
    """Where a host routine of another device runs, for a printed plan and the profiler."""
    if not isinstance(call.primitive, HostRoutine) or call.result.device in (CPU, META):
        return ""
    vendor = backend_for(call.result.device).vendor_routine(call)
    return f" by {vendor.library}" if vendor else " through the host"


class _Traces(dict[Device, "Trace"]):
    def __missing__(self, device: Device) -> Trace:
        from dispatch.lazy.trace import Trace  # which imports this module

        return self.setdefault(device, Trace(device))


class Active(threading.local):
    """A thread's dispatch state. The class attributes are every thread's defaults."""

    capture: Capture | None = None
    watcher: Watcher | None = None
    lazy = False
    free_plans = 0  # how many more traces are compiled at first sight

    def __init__(self) -> None:
        self.traces, self.eager_plans = _Traces(), EagerPlans()


active = Active()
"""A `capture` takes every primitive that this thread runs. Failing that, in `lazy` mode its device's trace may."""

_READ_OUTSIDE = "Return the tensor and read it outside, or choose between values with autodiff.where"
_NUMBERS = (float, int)
_calls: IdentityCache[tuple[Any, ...], Call] = IdentityCache(1 << 14)
depend_on_defaults: list[dict[Any, Any]] = [_calls]


@contextmanager
def capturing(capture: Capture | None) -> Iterator[None]:
    """Send this thread's primitives to `capture`, or with None to the real backends."""
    outer, active.capture = active.capture, capture
    try:
        yield
    finally:
        active.capture = None if outer is not None and outer.is_over else outer


@contextmanager
def watched(watcher: Watcher) -> Iterator[None]:
    """Send this thread's work to `watcher`, flushing lazy work on entry and exit. `stepwise` forces eager mode."""
    cut()
    outer, active.watcher = active.watcher, watcher
    try:
        with laziness(False) if watcher.stepwise else nullcontext():
            yield
        cut()
    finally:
        active.watcher = outer


@contextmanager
def laziness(lazy: bool) -> Iterator[None]:
    """Turn lazy mode on or off for this thread. Work that was recorded runs where it is turned off."""
    own, was_lazy = vars(active).get("lazy"), active.lazy
    if was_lazy and not lazy:
        cut()
    active.lazy = lazy
    try:
        yield
    finally:
        if own is None:
            vars(active).pop("lazy", None)
        else:
            active.lazy = own
        if not active.lazy:
            cut()


def recorder(function: Any, device: Device) -> Trace | EagerPlans | None:
    """The object that may take a call of `function` as one composite: the device's lazy trace, or the eager plans."""
    if active.capture is not None:
        return None
    if active.lazy:
        return active.traces[device]
    return (
        None
        if active.eager_plans.skips(function) or (active.watcher and active.watcher.stepwise)
        else active.eager_plans
    )


def cut() -> None:
    """Run this thread's lazy work on every device, and start new stretches."""
    for trace in active.traces.values():
        trace.cut()


def fence() -> None:
    """Keep the work so far apart from all that follows, to bound the memory that is in use at once."""
    if (capture := graph_capture()) is None:
        cut()
    else:
        capture.fence()


def graph_capture() -> Capture | None:
    """The capture whose graph takes this thread's primitives. A capture by `vmap` forwards them to its outer one."""
    capture: Any = active.capture
    while capture is not None and capture.is_mapping:
        capture = capture.outer
    return capture


def barrier() -> None:
    """Run the lazy work of every thread, before code that accesses memory without the dispatcher."""
    if active.lazy:
        cut()
    if pending.traces:
        pending.settle_all()


def run(primitive: Primitive, operands: Sequence[Any], attrs: tuple[Any, ...] = ()) -> Any:
    """Apply a primitive to tensors and Python numbers. The result is row-major, new and does not require grad."""
    key: list[Any] = [primitive, attrs]
    for x in operands:  # a comprehension's function call would be measurable on this hot path
        key.append(x.layout if isinstance(x, DispatchTensor) else type(x))
    if (call := _calls.get(signature := tuple(key))) is None:
        if (mended := _mend_operands(primitive, operands)) is not None:
            return run(primitive, mended, attrs)
        if active.capture is not None and any(varies(x) for x in operands):
            return active.capture.record_varying(primitive, operands)
        call = _check(signature)
    if active.capture is not None:
        return active.capture.record(call, operands)
    if active.lazy:
        if (result := active.traces[call.result.device].record(call, operands)) is not None:
            return result
    elif call.is_large and (result := _planned(call, operands)) is not None:
        return result
    places = []
    for x in operands:
        places.append((x.storage.buffer, x.offset) if isinstance(x, DispatchTensor) else x)
    if call.launch is None or active.watcher is not None:
        return wrap(launch(call, places), call.result)
    return wrap(call.launch(places), call.result)


def _planned(call: Call, operands: Sequence[Any]) -> Any:
    """Run a large CPU primitive as a composite, which may get a threaded plan. None if it has not recurred enough."""
    if (plans := recorder(call.primitive, CPU)) is not active.eager_plans or not plans.wants(hash(call), call):
        return None
    tensors = [x for x in operands if isinstance(x, DispatchTensor)]
    numbers = [x for x in operands if not isinstance(x, DispatchTensor)]
    results = plans.apply(plans.composite_of(call), [x.storage for x in tensors], [x.offset for x in tensors], numbers)
    return results and new_tensor(results[0], call.result)


def launch(call: Call, places: Sequence[Any]) -> Any:
    """The buffer with a call's result, given a place or a number for each operand."""
    if call.launch is None:
        backend, primitive = backend_for(call.result.device), call.primitive
        call.launch = primitive.prepare(backend, call) if isinstance(primitive, Routine) else backend.prepare(call)
    if active.watcher is None:
        return call.launch(places)
    return active.watcher.operation(call, places, partial(call.launch, places))


def launch_node(call: Call, places: Sequence[Any]) -> Any:
    """Like `launch`, but it also takes `transfer` and `splice`, which occur only in graphs."""
    if call.primitive is primitives.transfer:
        return transfer(places[0], call.layout(0), call.result.device)
    if call.primitive is not primitives.splice:
        return launch(call, places)
    (strides, offset), source = call.attrs, call.layout(1)
    result = snapshot(places[0], call.layout(0))
    overwrite(layout_of(source.shape, source.dtype, source.device, strides), (result, offset), source, places[1])
    return result


def snapshot(place: Place, layout: Layout) -> Any:
    """A buffer with a row-major copy, made now."""
    signature = (primitives.cast, (layout.dtype,), layout)
    return launch(_calls.get(signature) or _check(signature), [place])


def _check(signature: tuple[Any, ...]) -> Call:
    primitive, attrs, *operands = signature
    call: Call = primitive.check(tuple(operands), attrs)
    backend = backend_for(call.result.device)
    if primitive.name in backend.missing_primitives:
        raise UnsupportedError(f"{backend.device} has no {primitive.name} operation; move the operands with .to('cpu')")
    for dtype in (call.result.dtype, *call.dtypes):
        _require_dtype(backend, dtype)
    call.is_large = is_large(call)
    return _calls.add(signature, call)


def _require_dtype(backend: Backend, dtype: DType) -> None:
    if dtype in backend.missing_dtypes:
        raise UnsupportedError(f"{backend.device} has no {dtype.name}; convert with .float(), or use the CPU")


def _mend_operands(primitive: Primitive, operands: Sequence[Any]) -> list[Any] | None:
    """Turn NumPy scalars into numbers, and move 0-d and index CPU tensors to the others' device. None if unchanged."""
    found = list(dict.fromkeys(x.device for x in operands if isinstance(x, DispatchTensor)))
    home = next((device for device in found if device is not CPU), CPU)
    mended = []
    for position, x in enumerate(operands):
        if not isinstance(x, DispatchTensor):
            stays = varies(x) and active.capture is not None and isinstance(primitive, primitives.Elementwise)
            x = x if stays else as_number(x, primitive.name)
        elif x.device is not home:
            if x.device is not CPU or (x.ndim and primitive.operand_name(position) != "index"):
                raise DeviceError(
                    f"{primitive.name}: operands are on {' and '.join(map(str, found))}. "
                    f"Move the {x.layout} on {x.device} with .to('{home}'); "
                    f"if it is a model's weight, move the whole model with model.to('{home}')"
                )
            x = move(x, home)
        mended.append(x)
    return None if all(new is old for new, old in zip(mended, operands)) else mended


def varies(x: Any) -> bool:
    """Whether `x` is a `dispatch.graph.varying.Varying`, which passes for a float."""
    return hasattr(type(x), "varies")


def as_number(value: Any, operation: str) -> dtypes.Scalar:
    """A Python or NumPy number as a plain bool, int or float."""
    if type(value) in (bool, int, float):
        return value
    if isinstance(value, np.bool_):
        return bool(value)
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real) or (isinstance(value, np.generic) and dtypes.is_bfloat16(value)):
        return float(value)
    if isinstance(value, numbers.Complex):
        raise not_for_complex(operation)
    raise DTypeError(f"{operation}: expected a tensor or a number, got {type_name(value)}; {conversion_hint(value)}")


def set_default_dtype(dtype: DType) -> None:
    """Choose the dtype of Python floats and of new floating tensors."""
    refuse_capture("set_default_dtype", "call it outside")
    barrier()
    dtypes.set_default_float(dtype)
    forget_defaults()


def forget_defaults() -> None:
    """Drop all that was worked out under an earlier default dtype or device."""
    for cache in depend_on_defaults:
        cache.clear()


def view(primitive: View, tensor: DispatchTensor, attrs: tuple[Any, ...]) -> Any:
    """A tensor that shares `tensor`'s storage and does not require grad. No backend is involved."""
    layout, shift = primitive.restride(tensor.layout, attrs)
    result = new_tensor(tensor.storage, layout, tensor.offset + shift if layout.size else 0)
    if active.capture is not None:
        active.capture.viewed(primitive, tensor, attrs, result)
    return result


def copy(tensor: DispatchTensor, dtype: DType | None = None) -> Any:
    return run(primitives.cast, (tensor,), (dtype or tensor.dtype,))


def write(target: DispatchTensor, source: DispatchTensor, through_data: bool = False) -> None:
    """Overwrite `target`'s elements with `source`, broadcast, cast and moved to fit."""
    if target.storage.refusal:
        raise ArgumentError(target.storage.refusal)
    if target.storage.loans and active.capture is not None and active.capture.is_real:
        refuse_capture("a write to memory that another library or a .view(dtype) shares", ".clone() the tensor")
    layout = target.layout
    if source.layout.device is not layout.device:
        source = move(source, layout.device)
    if source.layout.dtype is not layout.dtype or source.storage is target.storage:
        source = copy(source, layout.dtype)
    if source.layout.shape != layout.shape:
        source = view(primitives.expand, source, (layout.shape,))
    if not layout.contiguous and _overlaps(layout):
        raise ArgumentError(f"cannot write to a {layout} whose elements share memory, as after expand; .clone() it")
    if active.capture is not None:
        active.capture.write(target, source)
    elif not (active.lazy and layout.size and active.traces[layout.device].write(target, source)):
        if pending.traces:
            pending.settle(target.storage)
        overwrite(layout, (target.storage.buffer, target.offset), source.layout, (source.storage.buffer, source.offset))
    _count_write(target.storage, through_data)


def _count_write(written: Storage, through_data: bool) -> None:
    for storage in retyping.sharing(written) if written.loans else (written,):
        storage.writes += 1
        storage.data_writes += through_data


def can_scatter_in_place(target: DispatchTensor) -> bool:
    """Whether `scatter_in_place` may write to a tensor, or to any view of its elements."""
    if active.capture is not None or (active.watcher is not None and active.watcher.stepwise):
        return False
    if type(target.storage) is not Storage:  # such as a result that lazy mode has yet to compute
        return False
    return backend_for(target.device).scatters_in_place and not target.storage.refusal and not _overlaps(target.layout)


def scatter_in_place(
    scatter: Primitive, target: DispatchTensor, index: Any, source: Any, dim: int, through_data: bool = False
) -> None:
    """Run a scatter straight into `target`, at once, so that its cost does not grow with the size of `target`."""
    _, *operands = _mend_operands(scatter, (target, index, source)) or (target, index, source)
    index, source = (copy(x) if _may_share(x.storage, target.storage) else x for x in operands)
    signature = (scatter, (dim,), target.layout, index.layout, source.layout)
    launch = _prepare_scatter(_calls.get(signature) or _check(signature))
    pending.settle(target.storage)
    work = partial(launch, [(x.storage.buffer, x.offset) for x in (target, index, source)])
    if active.watcher is None:
        work()
    else:
        active.watcher.work(f"{scatter} in place", target.device, work)
    _count_write(target.storage, through_data)


def _may_share(a: Storage, b: Storage) -> bool:
    return a is b or bool(a.loans and b.loans)


@lru_cache(maxsize=1 << 10)
def _prepare_scatter(call: Call) -> Callable[[Sequence[Place]], None]:
    return backend_for(call.result.device).prepare_scatter_in_place(call)


def update(primitive: Primitive, target: DispatchTensor, other: Any, through_data: bool = False) -> bool:
    """Eagerly, compute `primitive(target, other)` straight into `target`. False if `run` and `write` are needed."""
    storage, kind = target.storage, other.layout if isinstance(other, DispatchTensor) else type(other)
    if type(storage) is not Storage or storage.refusal or storage.loans or pending.traces or active.watcher:
        return False
    call = _calls.get((primitive, (), target.layout, kind)) if kind in _NUMBERS or type(kind) is Layout else None
    if call is None or (launch := _prepare_update(call)) is None:
        return False
    launch((storage.buffer, target.offset), other if kind in _NUMBERS else (other.storage.buffer, other.offset))
    storage.writes += 1
    storage.data_writes += through_data
    return True


@lru_cache(maxsize=1 << 12)
def _prepare_update(call: Call) -> Callable[[Place, Any], None] | None:
    target = call.layout(0)
    fits = target.dense is call.result and target.size and not _overlaps(target)
    return backend_for(target.device).prepare_update(call) if fits else None


def overwrite(target: Layout, to: Place, source: Layout, origin: Place) -> None:
    """Copy between two places of one shape, dtype and device."""
    if not target.size:
        return
    if active.watcher is None:
        _prepare_write(target, source)(to, origin)
    else:
        active.watcher.work(f"write of {target}", target.device, partial(_prepare_write(target, source), to, origin))


@lru_cache(maxsize=1 << 12)
def _overlaps(layout: Layout) -> bool:
    return layout.overlaps


@lru_cache(maxsize=1 << 12)
def _prepare_write(target: Layout, source: Layout) -> Callable[[Place, Place], None]:
    return backend_for(target.device).prepare_write(target, source)


def move(tensor: DispatchTensor, device: Device) -> Any:
    """A row-major copy on `device`, by the transfer matrix."""
    _require_dtype(backend_for(device), tensor.dtype)
    result = layout_of(tensor.shape, tensor.dtype, device)
    if active.capture is not None:
        return active.capture.move(tensor, result)
    return wrap(transfer(_read(tensor), tensor.layout.dense, device), result)


def _read(tensor: DispatchTensor) -> Place:
    """Where a tensor's values lie in row-major order, for taking them off their device."""
    if not tensor.layout.contiguous:
        tensor = copy(tensor)
    if active.lazy:
        active.traces[tensor.layout.device].cut()
    return tensor.storage.buffer, tensor.offset


def transfer(place: Place, layout: Layout, device: Device) -> Any:
    """A buffer on `device` with a copy of a contiguous run of elements."""
    route = route_between(layout.device.type, device.type)
    work = partial(route.move, backend_for(layout.device), backend_for(device), place, layout)
    if active.watcher is None:
        return work()
    return active.watcher.work(f"transfer of {layout} from {layout.device}: {route}", device, work)


def from_host(array: np.ndarray, device: Device) -> Any:
    """A tensor with a copy of an array."""
    dtype, backend = dtypes.as_dtype(array.dtype), backend_for(device)
    _require_dtype(backend, dtype)
    array, layout = np.asarray(array, dtype.numpy, order="C"), layout_of(array.shape, dtype, device)
    if active.capture is not None:
        return active.capture.constant(array, layout)
    return wrap(backend.upload(array), layout)


def to_host(tensor: DispatchTensor, operation: str = "reading a tensor", remedy: str = _READ_OUTSIDE) -> np.ndarray:
    """A copy of a tensor's values. It waits for the device, and raises any fault reported there."""
    if active.capture is not None:
        active.capture.refuse(f"{operation} needs values. {remedy}")
    return backend_for(tensor.layout.device).download(_read(tensor), tensor.layout.dense)


def lend(tensor: DispatchTensor) -> pending.Loan:
    """Mark a tensor's memory as shared, before another library gets it. Keep the loan while that library has access."""
    if active.lazy:
        active.traces[tensor.layout.device].cut()
    return pending.Loan(tensor.storage)


def retype(tensor: DispatchTensor, dtype: DType) -> Storage:
    """A storage that shares a tensor's memory, and shows it as another dtype."""
    _require_dtype(backend_for(tensor.device), dtype)
    refuse_capture(".view(dtype)", "take the view outside, or convert the values with .to(dtype)")
    return retyping.retyped(tensor.storage, dtype)


def runtime_value(read: Callable[[], Any], dtype: DType, device: Device) -> Any:
    """A number that a compiled function must read afresh at each call, such as a learning rate.

    Eagerly this is `read()`. Under capture it is a 0-d tensor, so use it only in tensor arithmetic.
    """
    return read() if active.capture is None else active.capture.feed(read, layout_of((), dtype, device))


def assume(read: Callable[[], Any]) -> Any:
    """Return `read()`. A function being captured is captured again whenever the answer changes."""
    return read() if active.capture is None else active.capture.assume(read)


def is_dry_run() -> bool:
    """Whether a call is being captured only to be shown or saved."""
    return active.capture is not None and not (active.capture.is_real or active.capture.keeps_formulas)


def refuse_capture(operation: str, remedy: str) -> None:
    """For work on the host that a replay would leave out. A real call goes on lazily, and a dry run raises."""
    if active.capture is not None:
        active.capture.refuse(f"{operation} cannot be replayed; {remedy}")
