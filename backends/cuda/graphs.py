"""A segment as one CUDA graph. No launch copies inputs in or results out: the kernels are pointed at them."""

from __future__ import annotations

import ctypes
import itertools
import weakref
from collections.abc import Callable, Sequence
from ctypes import byref, c_size_t, c_uint64, c_void_p
from typing import Any

from backends.building import BoundKernel
from backends.cuda import driver

_NON_BLOCKING, _RELAXED = 1, 2  # with these flags, recording a stream disturbs no other stream or thread
_EARLY_START = bytes([1, 0, 1, 0, 0, 0, 0, 0])  # a programmatic edge: see `CUDA_OVERLAPPED`


class Recorded:
    """What `work` queues in the stream that it is given, as a graph to put inside another."""

    def __init__(self, work: Callable[[c_void_p], None]) -> None:
        stream, self.graph = driver.created("cuStreamCreate", _NON_BLOCKING), c_void_p()
        driver.call("cuStreamBeginCapture_v2", stream, _RELAXED)
        try:
            work(stream)
        finally:
            status = driver.library().cuStreamEndCapture(stream, byref(self.graph))
            driver.call("cuStreamDestroy_v2", stream)
        if status:
            raise driver.KernelError(f"a library's call could not be recorded, with {driver.explain(status)}")
        weakref.finalize(self, driver.library().cuGraphDestroy, self.graph).atexit = False


class CudaGraph:
    """A CUDA graph that chains kernels and recorded library calls. Each call of it passes `count` buffers."""

    def __init__(self, steps: Sequence[BoundKernel | Recorded], count: int, overlapped: bool) -> None:
        self._alive: list[Any] = [steps]
        self._addresses = [0] * count
        self._users: list[list[tuple[Any, int, int]]] = [[] for _ in range(count)]  # (arguments, which, byte offset)
        self._nodes: list[tuple[int, c_void_p, Any]] = []  # (bit mask of the call's buffers it uses, handle, node)
        graph, handles = driver.created("cuGraphCreate", 0), []
        for step in steps:
            if isinstance(step, Recorded):
                handles.append(driver.created("cuGraphAddChildGraphNode", graph, None, c_size_t(0), step.graph))
            else:
                handles.append(self._add_kernel(graph, step))
        for (first, before), (second, after) in itertools.pairwise(zip(steps, handles)):
            if overlapped and isinstance(first, BoundKernel) and isinstance(second, BoundKernel):
                driver.call("cuGraphAddDependencies_v2", graph, byref(before), byref(after), _EARLY_START, c_size_t(1))
            else:
                driver.call("cuGraphAddDependencies", graph, byref(before), byref(after), c_size_t(1))
        self._graph = driver.created("cuGraphInstantiateWithFlags", graph, c_uint64(0))
        library = driver.library()
        self._launch, self._repoint = library.cuGraphLaunch, library.cuGraphExecKernelNodeSetParams_v2
        self._stale = 0
        for destroy, handle in ((library.cuGraphDestroy, graph), (library.cuGraphExecDestroy, self._graph)):
            weakref.finalize(self, destroy, handle).atexit = False

    def _add_kernel(self, graph: c_void_p, kernel: BoundKernel) -> c_void_p:
        function, source, pointers, _ = kernel
        (values, addresses), given = driver.parameter_block(len(pointers)), 0
        for n, (buffer, position, offset, itemsize) in enumerate(pointers):
            if position is None:
                values[n] = buffer.ptr + offset * itemsize
            else:
                self._users[position].append((values, n, offset * itemsize))
                given |= 1 << position
        sizes = (source.blocks, 1, 1), (source.threads, 1, 1)
        shared = driver.allow_shared_bytes(function, source.launch_shared_bytes)
        node = byref(driver.KernelNode(function, *sizes, shared, ctypes.addressof(addresses)))
        handle = driver.created("cuGraphAddKernelNode_v2", graph, None, c_size_t(0), node)
        self._nodes += [(given, handle, node)] if given else []
        self._alive.append((values, addresses))
        return handle

    def __call__(self, given: Sequence[Any]) -> None:
        """The driver copies a node's arguments when they are set, so launches that are still queued keep theirs."""
        addresses, graph = self._addresses, self._graph
        for position, buffer in enumerate(given):
            if (address := buffer.ptr) != addresses[position]:
                self._stale |= 1 << position  # kept on the object, so that an interrupt cannot lose it
                addresses[position] = 0
                for values, n, offset in self._users[position]:
                    values[n] = address + offset
                addresses[position] = address
        if stale := self._stale:
            for takes, handle, node in self._nodes:
                if takes & stale and self._repoint(graph, handle, node):
                    driver.call("cuGraphExecKernelNodeSetParams_v2", graph, handle, node)
            self._stale = 0
        if status := self._launch(graph, None):
            raise driver.KernelError(f"a plan failed to launch, with {driver.explain(status)}")
