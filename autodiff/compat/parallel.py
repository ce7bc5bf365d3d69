"""`DistributedDataParallel` on the MPI layer, and `DataParallel`.

PyTorch reduces each gradient from a hook, as the backward pass reaches it. A hook would cost lazy mode its single entry
for the whole pass, so here the gradients are averaged once the pass is over, if it has changed any of them.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from autodiff.autograd import is_grad_enabled
from autodiff.autograd.passes import observers
from autodiff.base import trees
from autodiff.base.variants import unpaired
from autodiff.distributed.collectives import match_rank_zero
from autodiff.distributed.gradients import average_gradients
from autodiff.distributed.world import ProcessGroup, init_process_group, is_initialized, job_of, world
from autodiff.nn.modules.module import Module
from autodiff.sparse import SparseTensor
from autodiff.tensor_class import Tensor
from dispatch import execute, registry
from dispatch.devices import Device, DeviceLike
from dispatch.errors import ArgumentError, DeviceError, DeviceUnavailableError, DTypeError, UnsupportedError

__all__ = ["DataParallel", "DistributedDataParallel"]


def _moved(tree: Any, device: Device | None) -> Any:
    return tree if device is None else trees.mapped(lambda x: x.to(device) if isinstance(x, Tensor) else x, tree)


def _has_backend(device: Device) -> bool:
    try:
        return bool(registry.discover(device.type))
    except DeviceUnavailableError:
        return False


class _Wrapper(Module):
    """Calls `module`, with the inputs moved to the first of `device_ids` and the outputs to `output_device`."""

    def __init__(
        self, module: Module, device_ids: Sequence[DeviceLike] | None, output_device: DeviceLike | None, dim: int
    ) -> None:
        if not isinstance(module, Module):
            raise DTypeError(f"{type(self).__name__} wraps a Module, not a {type(module).__name__}")
        self.module, self.device_ids, self.output_device, self.dim = module, device_ids, output_device, dim
        self._inputs_device = Device(device_ids[0]) if device_ids else None
        self._outputs_device = None if output_device is None else Device(output_device)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = _moved((args, kwargs), self._inputs_device)
        return _moved(self.module(*args, **kwargs), self._outputs_device)


class DataParallel(_Wrapper):
    """Runs the whole batch on the first device, as PyTorch does when it has one GPU. For several, use `mpiexec`."""

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[DeviceLike] | None = None,
        output_device: DeviceLike | None = None,
        dim: int = 0,
    ) -> None:
        if not device_ids and isinstance(module, Module):
            device_ids = [next((x.device for x in module.parameters() if not x.is_cpu), 0)]
        if device_ids and not _has_backend(Device(device_ids[0])):
            device_ids, output_device = [], None
        super().__init__(module, device_ids, output_device, dim)
        if self._inputs_device is not None:
            module.to(self._inputs_device)


class DistributedDataParallel(_Wrapper):
    """Starts every rank from rank 0's state, and averages the gradients at the end of each backward pass.

    Unused parameters are always allowed. The options about buckets and the graph are hints that change nothing.
    """

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[DeviceLike] | None = None,
        output_device: DeviceLike | None = None,
        dim: int = 0,
        broadcast_buffers: bool = True,
        init_sync: bool = True,
        process_group: ProcessGroup | None = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
    ) -> None:
        super().__init__(module, device_ids, output_device, dim)
        self.broadcast_buffers, self.process_group = broadcast_buffers, process_group
        self.find_unused_parameters, self.static_graph = find_unused_parameters, static_graph
        self.require_backward_grad_sync = self.require_forward_param_sync = True
        self._passes_due = 0  # one for each forward pass outside `no_sync`, though one backward pass may serve several
        self._is_awaited = False  # whether the latest such forward pass has had no backward pass yet
        self.device = self._checked_device()
        if not is_initialized():
            init_process_group()  # which refuses processes that would each train alone
        if job_of(process_group).size > 1 and init_sync:
            match_rank_zero(self._shared(module.named_parameters()), "parameters")
            self._share_buffers()

    def _checked_device(self) -> Device:
        devices = [parameter.device for parameter in self.module.parameters()]
        if not any(parameter.requires_grad for parameter in self.module.parameters()):
            raise ArgumentError("DistributedDataParallel: no parameter requires grad, so use the module as it is")
        if self.device_ids and len(self.device_ids) > 1:
            raise ArgumentError(f"DistributedDataParallel: each rank has one device, not {self.device_ids}")
        if self._inputs_device is not None and set(devices) != {self._inputs_device}:
            raise DeviceError(
                f"DistributedDataParallel: device_ids names {self._inputs_device}, but the module is on "
                f"{', '.join(sorted(set(map(str, devices))))}; move it there first, or leave device_ids out"
            )
        return devices[0]

    def _shared(self, named: Iterator[tuple[str, Any]]) -> list[Tensor]:
        ignored = getattr(self.module, "_ddp_params_and_buffers_to_ignore", ())
        return [tensor for name, tensor in named if name not in ignored]

    def _share_buffers(self) -> None:
        if self.broadcast_buffers and (buffers := self._shared(self.module.named_buffers())):
            match_rank_zero(buffers, "buffers")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if world().size > 1:
            self._prepare()
        return super().forward(*args, **kwargs)

    def _prepare(self) -> None:
        execute.refuse_capture("DistributedDataParallel", "compile the module inside it, or use a DataParallelStep")
        if self.require_forward_param_sync:
            self._share_buffers()
        # Only a call that follows a training call shares the buffers, so one rank may evaluate while the others wait.
        self.require_forward_param_sync = is_grad_enabled() and self.require_backward_grad_sync
        if self.require_forward_param_sync:
            self._passes_due, self._is_awaited = self._passes_due + 1, True
            _called[self] = None
            if _averaging not in observers:
                observers.append(_averaging)
        elif is_grad_enabled():
            self._passes_due = int(self._is_awaited)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """A block whose passes add up gradients on each rank. The next pass outside it averages them with its own."""
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def _set_static_graph(self) -> None:
        self.static_graph = True

    def join(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(
            "DistributedDataParallel.join is not supported; give the ranks equally many batches with a "
            "DistributedSampler, or use autodiff.distributed.in_lockstep with a DataParallelStep"
        )

    def register_comm_hook(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError("DistributedDataParallel.register_comm_hook is not supported; leave it out")


# The wrappers that have been called, in the order of their first calls, which is the same on all ranks.
_called: weakref.WeakKeyDictionary[DistributedDataParallel, None] = weakref.WeakKeyDictionary()


def _marks(parameters: list[Tensor]) -> list[Any]:
    """What changes when a gradient is set or added to."""
    held: list[Any] = [grad.entries if isinstance(grad := x.grad, SparseTensor) else grad for x in parameters]
    return [None if x is None else (x.storage, x.storage.writes) for x in map(unpaired, held)]


@contextlib.contextmanager
def _averaging(keeps_graph: bool) -> Iterator[None]:
    """Goes around a backward pass."""
    due = {model: model._shared(model.module.named_parameters()) for model in _called if model._passes_due}
    before = [_marks(parameters) for parameters in due.values()]
    yield
    reached = [model for (model, parameters), marks in zip(due.items(), before) if _marks(parameters) != marks]
    for model in reached:
        model._passes_due, model._is_awaited = model._passes_due - (not keeps_graph), False
        average_gradients(due[model])
