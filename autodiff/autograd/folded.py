"""The gradient of one composite as a composite, for a backward pass that is not one as a whole.

An episode of any length or an adaptive solver builds another graph each time, but from the same layers. Their folded
nodes then stay folded, and each gives its operands' cotangents in one operation.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from autodiff.autograd import engine
from autodiff.tape.composites import cache
from autodiff.tape.composites.folding import FoldedNode
from autodiff.tape.graph import GradNode
from dispatch import execute
from dispatch.graph import NotComposite
from dispatch.layout import Layout
from dispatch.tensor import Enabled, Storage, new_tensor

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor
    from dispatch.graph.composite import Decomposition


class _Cotangent(NamedTuple):
    operand: int
    storage: int  # among the composite's operands and then its results, since it may be a view of the gradient
    layout: Layout
    offset: int


class Folds(set[GradNode]):
    """The nodes that one backward pass has left folded. It must go to every leaf, and build no graph."""

    def parents_of(self, node: GradNode) -> Sequence[GradNode]:
        if type(node) is FoldedNode and node.fold.template.may_stay_folded:
            self.add(node)
            return node.operand_nodes()
        return node.parents

    def send_back(self, node: GradNode, sums: engine.Sums, keep: bool) -> None:
        """Turn a node's gradient into cotangents. A hook or a nested pass may have unfolded it since it was listed."""
        if (gradient := sums.pop(node)) is None:
            return
        is_plain = type(node) is FoldedNode and not (node.hooks or node.retained)
        if (found := _cotangents(node, gradient, keep) if is_plain else None) is None:
            engine.walk(_parts_of(node), [(node, gradient)], None, _ignore, keep, False, sums)
        for parent, cotangent in found or ():
            sums.add(parent, cotangent)


def _parts_of(last: GradNode) -> list[GradNode]:
    """A composite's parts share one whole number's worth of orders."""
    return engine.ancestors([last], lambda node: [x for x in node.parents if x.order > last.order - 1])


def _ignore(leaf: GradNode, gradient: Tensor) -> None:
    """No part of a composite is a leaf."""


def _cotangents(node: Any, gradient: Tensor, keep: bool) -> list[tuple[GradNode, Tensor]] | None:
    """Each with the node that it goes to, in the order that the parts would send them. None if those must run."""
    fold = node.fold
    if not fold.is_intact() or (trace := execute.recorder(_cotangents, gradient.layout.device)) is None:
        return None
    if (found := cache.known(signature := (node.output, gradient.layout, ()))) is None:
        name = f"gradient of {fold.template.name}"
        found = cache.specialised(trace, name, signature, name, partial(_decompose, node, gradient.layout))
    storages, offsets = [gradient.storage, *fold.kept], [gradient.offset, *fold.offsets]
    if found.composite is None or (results := trace.apply(found.composite, storages, offsets)) is None:
        return None
    (places, freed), storages, offsets = found.details, storages + results, offsets + [0] * len(results)
    if not keep:
        fold.release(freed)
    return [(fold.contexts[n].node, new_tensor(storages[s], layout, offsets[s] + at)) for n, s, layout, at in places]


def _decompose(node: FoldedNode, layout: Layout, capture: Decomposition) -> tuple[list[Storage], Any]:
    """Walks the parts of a twin of the fold, which holds stand-ins."""
    gradient, template, sums = capture.operand(layout), node.fold.template, engine.Sums()
    twin = copy.copy(node.fold)
    twin.kept = [capture.operand(x).storage for x in template.layouts]
    twin.offsets, twin.versions, twin.nodes = [0] * len(twin.kept), [], []
    twin.contexts = [Enabled(GradNode("operand", x, ())) for x in template.operands]
    root = twin.node(node.output, node.layout)
    with execute.capturing(capture):
        engine.walk(parts := twin.unfold(), [(root, gradient)], None, _ignore, False, False, sums)
    if sums.patches or sums.sparse:
        raise NotComposite("a cotangent is not dense")
    given, operands = [gradient.storage, *twin.kept], [context.node for context in twin.contexts]
    storages = list(dict.fromkeys(given + [x.storage for x in sums.dense.values()]))
    places = [
        _Cotangent(operands.index(to), storages.index(x.storage), x.layout, x.offset) for to, x in sums.dense.items()
    ]
    return storages[len(given) :], (places, frozenset(n for n, part in enumerate(parts) if part.rules is None))
