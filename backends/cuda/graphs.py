"""A segment as one CUDA graph. No launch copies inputs in or results out: the kernels are pointed at them."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import byref, c_size_t, c_uint64, c_void_p
from typing import Any

from backends.building import Bound
from backends.cuda import driver

_NO_DEPENDENCIES = (None, c_size_t(0))
_EARLY_START = bytes([1, 0, 1, 0, 0, 0, 0, 0])  # a programmatic edge: see `CUDA_OVERLAPPED`


class Graph:
    def __init__(self, kernels: list[Bound], count: int, overlapped: bool) -> None:
        self._alive = kernels
        self._addresses = [0] * count
        self._users: list[list[tuple[int, int, int]]] = [[] for _ in range(count)]  # (node, argument, byte offset)
        self._nodes: list[tuple[c_void_p, Any, Any]] = []
        graph = driver.created("cuGraphCreate", 0)
        for function, source, pointers, _ in kernels:
            values, addresses = driver.parameter_block(len(pointers))
            for n, (buffer, position, offset, itemsize) in enumerate(pointers):
                if position is None:
                    values[n] = buffer.ptr + offset * itemsize
                else:
                    self._users[position].append((len(self._nodes), n, offset * itemsize))
            node = driver.KernelNode(
                function, (source.blocks, 1, 1), (source.threads, 1, 1), 0, ctypes.addressof(addresses)
            )
            handle = driver.created(
                "cuGraphAddKernelNode_v2", graph, *(_NO_DEPENDENCIES if overlapped else self._last()), byref(node)
            )
            if overlapped and self._nodes:
                driver.call(
                    "cuGraphAddDependencies_v2",
                    graph,
                    byref(self._nodes[-1][0]),
                    byref(handle),
                    _EARLY_START,
                    c_size_t(1),
                )
            self._nodes.append((handle, byref(node), (values, addresses)))
        self._graph = driver.created("cuGraphInstantiateWithFlags", graph, c_uint64(0))
        library = driver.library()
        self._launch, self._repoint = library.cuGraphLaunch, library.cuGraphExecKernelNodeSetParams_v2
        for destroy, handle in ((library.cuGraphDestroy, graph), (library.cuGraphExecDestroy, self._graph)):
            weakref.finalize(self, destroy, handle).atexit = False

    def _last(self) -> tuple[Any, Any]:
        return (byref(self._nodes[-1][0]), c_size_t(1)) if self._nodes else _NO_DEPENDENCIES

    def __call__(self, given: Sequence[Any]) -> None:
        """The driver copies a node's arguments when they are set, so launches that are still queued keep theirs."""
        addresses = [buffer.ptr for buffer in given]
        if addresses != self._addresses:
            changed, before, self._addresses = set(), self._addresses, [0] * len(given)  # in case of an interrupt
            for address, old, users in zip(addresses, before, self._users):
                if address != old:
                    for node, argument, offset in users:
                        self._nodes[node][2][0][argument] = address + offset
                        changed.add(node)
            for node in changed:
                handle, parameters, _ = self._nodes[node]
                if self._repoint(self._graph, handle, parameters):
                    driver.call("cuGraphExecKernelNodeSetParams_v2", self._graph, handle, parameters)
            self._addresses = addresses
        if status := self._launch(self._graph, None):
            raise driver.KernelError(f"a plan failed to launch, with {driver.explain(status)}")
