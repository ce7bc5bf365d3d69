"""The built-in fusion providers."""

from __future__ import annotations

from collections.abc import Sequence

from dispatch.fusion.inlining import choose_inlined
from dispatch.fusion.matmuls import join_summed_matmuls
from dispatch.fusion.providers import Provider
from dispatch.graph.nodes import Graph, Node
from dispatch.ir import index as ix
from dispatch.ir.expr import walk
from dispatch.ir.kernel import Form, Kernel, Target
from dispatch.ir.splitting import chunk_length

_MOST_PARTS, _MOST_SCATTERED = 32, 2


class Elementwise(Provider):
    """Chains of elementwise work, with views folded into their addresses."""

    name = "elementwise"

    def inlined(self, graph: Graph, targets: dict[Node, Target]) -> set[Node]:
        return choose_inlined(graph, targets)

    def merges(self, first: Kernel, second: Kernel, merged: Kernel, target: Target) -> bool:
        return merged.form is Form.MAP


def _slows(first: Kernel, second: Kernel, merged: Kernel, target: Target) -> bool:
    """Whether elementwise work would run worse inside a reduction's loops than on its own."""
    if merged.inner is None or Form.MAP not in (first.form, second.form) or not any(p.stores for p in merged.passes):
        return False
    if not target.gpu:  # the elementwise indexing would split the vectorised loop into short pieces
        return merged.columns > 256 and min(ix.boundaries(merged.roots, merged.inner), default=8) <= 4
    # A reduction down the columns has few threads.
    return merged.columns > 128 and merged.across


class Reduce(Provider):
    """One pass of reductions, with the work before and after it."""

    name = "reduce"

    def merges(self, first: Kernel, second: Kernel, merged: Kernel, target: Target) -> bool:
        return merged.form is Form.ROWS and len(merged.passes) == 1 and not _slows(first, second, merged, target)


class Rows(Provider):
    """Several passes over each row: softmax, layer norm, cross-entropy and their gradients."""

    name = "rows"

    def merges(self, first: Kernel, second: Kernel, merged: Kernel, target: Target) -> bool:
        if merged.form is not Form.ROWS or len(merged.passes) == 1:
            return False
        return chunk_length(merged, target) is None and not _slows(first, second, merged, target)


def _scattered(kernel: Kernel) -> int:
    """How many accesses of a matmul's epilogue coalesce along neither side of a tile."""
    if kernel.form is not Form.MATMUL:
        return 0
    loads = [x for x in walk(kernel.roots, {kernel.dot}) if x.op == "load"]
    addresses = [load.args[0] for load in loads] + [store.address for store in kernel.stores]
    return sum(all(ix.stride(address, side) > 1 for side in kernel.axes[-2:]) for address in addresses)


class Matmul(Provider):
    """A matmul with the elementwise work on its result. It also joins a long sum of matmuls into one."""

    name = "matmul"

    def rewrite(self, graph: Graph) -> Graph:
        return join_summed_matmuls(graph)

    def merges(self, first: Kernel, second: Kernel, merged: Kernel, target: Target) -> bool:
        if merged.form is not Form.MATMUL or target.routine_for(first) or target.routine_for(second):
            return False
        return not target.gpu or _scattered(merged) <= max(_MOST_SCATTERED, *map(_scattered, (first, second)))


class Horizontal(Provider):
    """Independent kernels in one launch, such as a layer's gradients, or the updates of all parameters."""

    name = "horizontal"

    def packs(self, kernels: Sequence[Kernel], target: Target) -> bool:
        return target.packs and len(kernels) <= _MOST_PARTS and len({kernel.packing_key for kernel in kernels}) == 1


BUILT_IN = (Elementwise(), Reduce(), Rows(), Matmul(), Horizontal())
