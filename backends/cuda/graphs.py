"""A segment as one CUDA graph. No launch copies inputs in or results out: the kernels are pointed at them."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import byref, c_size_t, c_uint64
from typing import Any

from backends.building import Bound
from backends.cuda import driver

_EARLY_START = bytes([1, 0, 1, 0, 0, 0, 0, 0])  # a programmatic edge: see `CUDA_OVERLAPPED`


class Graph:
    """Kernels in a chain. Each call gives `count` buffers."""

    def __init__(self, kernels: list[Bound], count: int, overlapped: bool) -> None:
        self._alive: list[Any] = [kernels]
        self._addresses = [0] * count
        self._users: list[list[tuple[Any, int, int]]] = [[] for _ in range(count)]  # (arguments, which, byte offset)
        graph, before = driver.created("cuGraphCreate", 0), None
        nodes = []
        for function, source, pointers, _ in kernels:
            values, addresses = driver.parameter_block(len(pointers))
            given = 0  # a bit for each of the call's buffers that it takes
            for n, (buffer, position, offset, itemsize) in enumerate(pointers):
                if position is None:
                    values[n] = buffer.ptr + offset * itemsize
                else:
                    self._users[position].append((values, n, offset * itemsize))
                    given |= 1 << position
            sizes = (source.blocks, 1, 1), (source.threads, 1, 1)
            shared = driver.allow_shared_bytes(function, source.launch_shared_bytes)
            node = byref(driver.KernelNode(function, *sizes, shared, ctypes.addressof(addresses)))
            after = (None, c_size_t(0)) if before is None or overlapped else (byref(before), c_size_t(1))
            handle = driver.created("cuGraphAddKernelNode_v2", graph, *after, node)
            if overlapped and before is not None:
                driver.call("cuGraphAddDependencies_v2", graph, byref(before), byref(handle), _EARLY_START, c_size_t(1))
            before = handle
            nodes.append((given, handle, node))
            self._alive.append((values, addresses))
        self._graph = driver.created("cuGraphInstantiateWithFlags", graph, c_uint64(0))
        self._nodes = [node for node in nodes if node[0]]
        library = driver.library()
        self._launch, self._repoint = library.cuGraphLaunch, library.cuGraphExecKernelNodeSetParams_v2
        self._stale = 0
        for destroy, handle in ((library.cuGraphDestroy, graph), (library.cuGraphExecDestroy, self._graph)):
            weakref.finalize(self, destroy, handle).atexit = False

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
