"""Builds a graph into something that runs, and gives it tensors' buffers."""

from __future__ import annotations

import sys
import threading
import warnings
from collections.abc import Sequence
from typing import Any

from autodiff.tensor_class import Tensor
from dispatch import execute
from dispatch.errors import KernelError
from dispatch.fusion.providers import providers
from dispatch.graph.nodes import Graph
from dispatch.plan.plan import Plan
from dispatch.plan.replay import Replay, bind
from dispatch.registry import backend_for

_PATIENCE_SECONDS = 8


def built(graph: Graph, state: Sequence[Any], plan: Plan | None = None) -> Replay:
    """If a generated kernel does not build, the graph's primitives run one by one instead."""
    message = f"autodiff: compiling {len(graph.nodes):,} operations, which is done once and kept on disk"
    notice = threading.Timer(_PATIENCE_SECONDS, lambda: print(message, file=sys.stderr, flush=True))
    notice.daemon = True
    notice.start()
    try:
        return bind(plan or Plan(graph, providers()), state)
    except KernelError as error:
        warnings.warn(f"A compiled function will run unfused, and more slowly, since {error}", stacklevel=1)
        return bind(Plan(graph, (), generate=False), state)
    finally:
        notice.cancel()


def buffer_of(tensor: Tensor) -> tuple[Tensor, Any]:
    """A buffer with the tensor's elements in row-major order, and the tensor that it belongs to: this or a copy."""
    layout, storage = tensor.layout, tensor.storage
    if layout.contiguous:
        if layout.size == storage.layout.size:
            return tensor, storage.buffer
        if (buffer := backend_for(layout.device).alias((storage.buffer, tensor.offset), layout)) is not None:
            return tensor, buffer
    copy = execute.copy(tensor)
    return copy, copy.storage.buffer
