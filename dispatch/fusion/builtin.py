"""The built-in fusion providers."""

from __future__ import annotations

from collections.abc import Sequence

from dispatch.fusion.inlining import choose_inlined
from dispatch.fusion.products import join_summed_products
from dispatch.fusion.providers import Provider
from dispatch.graph.nodes import Graph, Node
from dispatch.ir.kernel import Form, Kernel, Target
from dispatch.ir.splitting import chunk_length

_MOST_PARTS = 32


class Elementwise(Provider):
    """Chains of elementwise work, with views folded into their addresses."""

    name = "elementwise"

    def inlined(self, graph: Graph, targets: dict[Node, Target]) -> set[Node]:
        return choose_inlined(graph, targets)

    def merges(self, first: Kernel, second: Kernel, merged: Kernel, target: Target) -> bool:
        return merged.form is Form.MAP


def _starves(first: Kernel, second: Kernel, merged: Kernel, target: Target) -> bool:
    """Whether elementwise work would wait on a GPU's few threads for a reduction down the columns."""
    stores_inside = any(one.stores for one in merged.passes)
    if not (target.gpu and stores_inside and merged.inner is not None and Form.MAP in (first.form, second.form)):
        return False
    return merged.columns > 128 and merged.contiguous_along(merged.axes[-1]) > merged.contiguous_along(merged.inner)


class Reduce(Provider):
    """One pass of reductions, with the work before and after it."""

    name = "reduce"

    def merges(self, first: Kernel, second: Kernel, merged: Kernel, target: Target) -> bool:
        return merged.form is Form.ROWS and len(merged.passes) == 1 and not _starves(first, second, merged, target)


class Rows(Provider):
    """Several passes over each row: softmax, layer norm, cross-entropy and their gradients."""

    name = "rows"

    def merges(self, first: Kernel, second: Kernel, merged: Kernel, target: Target) -> bool:
        if merged.form is not Form.ROWS or len(merged.passes) == 1:
            return False
        return chunk_length(merged, target) is None and not _starves(first, second, merged, target)


class Matmul(Provider):
    """A product with the elementwise work on its result. It also joins a long sum of products into one."""

    name = "matmul"

    def rewrite(self, graph: Graph) -> Graph:
        return join_summed_products(graph)

    def merges(self, first: Kernel, second: Kernel, merged: Kernel, target: Target) -> bool:
        return merged.form is Form.PRODUCT


class Horizontal(Provider):
    """Independent kernels in one launch, such as a layer's gradients, or the updates of all parameters."""

    name = "horizontal"

    def packs(self, kernels: Sequence[Kernel], target: Target) -> bool:
        return target.packs and len(kernels) <= _MOST_PARTS


BUILT_IN = (Elementwise(), Reduce(), Rows(), Matmul(), Horizontal())
