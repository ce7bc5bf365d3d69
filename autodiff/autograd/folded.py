"""Runs the gradient of one composite as a composite, when the whole backward pass cannot run as a single composite.

An episode of any length or an adaptive solver builds another graph each time, but from the same layers. Their folded
nodes then stay folded, and each gives its operands' cotangents in one operation.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from autodiff.autograd import engine
from autodiff.tape.composites import cache
from autodiff.tape.composites.folding import Fold, FoldedNode
from autodiff.tape.graph import GradNode
from dispatch import execute
from dispatch.graph import NotComposite
from dispatch.layout import Layout
from dispatch.tensor import DispatchTensor, Enabled, Storage, new_tensor

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor
    from dispatch.graph.composite import Decomposition


class _Cotangent(NamedTuple):
    operand: int
    storage: int  # among the composite's operands and then its results, since it may be a view of a gradient
    layout: Layout
    offset: int


class Folds(dict[GradNode, list[Any]]):
    """Maps each node that a backward pass has left folded to all the nodes of the same fold that the pass reaches.

    The pass must go to every leaf, and build no graph.
    """

    def __init__(self) -> None:
        self._reached: dict[Fold, list[FoldedNode]] = {}

    def parents_of(self, node: GradNode) -> Sequence[GradNode]:
        if type(node) is not FoldedNode:
            return node.parents
        self[node] = siblings = self._reached.setdefault(node.fold, [])
        siblings.append(node)
        return node.operand_nodes()

    def send_back(self, node: GradNode, sums: engine.Sums, keep: bool) -> None:
        """Turn the gradients of a fold's results into cotangents.

        A result's consumers are newer than the whole fold, so all outside cotangents have arrived when the pass meets
        the newest result. An older result may get another cotangent from inside the fold, which is added before the
        cotangents of its slices.
        """
        siblings = self[node].copy()
        self[node].clear()
        if sums.patches and any(x is not node and x in sums.patches for x in siblings):
            engine.walk(_parts_of(siblings), [], None, _ignore, keep, False, sums)
            return
        if not (seeds := [(x, gradient) for x in siblings if (gradient := sums.pop(x)) is not None]):
            return
        if (found := _cotangents(seeds, keep)) is None:
            engine.walk(_parts_of([x for x, _ in seeds]), seeds, None, _ignore, keep, False, sums)
        for parent, cotangent in found or ():
            sums.add(parent, cotangent)


def _parts_of(results: list[GradNode]) -> list[GradNode]:
    """The nodes inside the results' composite, which are known by their orders: all lie in one interval (n - 1, n]."""
    before = math.ceil(results[0].order) - 1
    return engine.ancestors(results, lambda node: [x for x in node.parents if x.order > before])


def _ignore(leaf: GradNode, gradient: Tensor) -> None:
    """No part of a composite is a leaf."""


def _cotangents(seeds: list[tuple[Any, Tensor]], keep: bool) -> list[tuple[GradNode, Tensor]] | None:
    """Pairs of a parent node and its cotangent, in the unfolded order. None if the composite must be unfolded."""
    key: list[Any] = []
    storages, offsets = [], []
    for node, gradient in seeds:
        if type(node) is not FoldedNode or node.hooks or node.retained:
            return None  # a hook or a nested pass may have unfolded it since it was listed
        key += node.output, gradient.layout
        storages.append(gradient.storage)
        offsets.append(gradient.offset)
    fold = node.fold
    if not fold.is_intact() or (trace := execute.recorder(_cotangents, gradient.layout.device)) is None:
        return None
    if (found := cache.known(signature := (*key, ()))) is None:
        name = f"gradient of {fold.subgraph.name}"
        found = cache.specialised(trace, name, signature, name, partial(_decompose, fold, seeds))
    storages += fold.kept
    offsets += fold.offsets
    if found.composite is None or (results := trace.apply(found.composite, storages, offsets)) is None:
        return None
    (places, freed), storages, offsets = found.details, storages + results, offsets + [0] * len(results)
    if not keep:
        fold.release(freed)
    return [(fold.contexts[n].node, new_tensor(storages[s], layout, offsets[s] + at)) for n, s, layout, at in places]


class _Outgoing(engine.Sums):
    """Lists the cotangents that leave a fold. Summing them by operand would round unlike the unfolded graph."""

    def __init__(self, operands: list[Any]) -> None:
        super().__init__()
        self._operands = operands
        self.sent: list[tuple[int, Tensor]] = []

    def add(self, node: GradNode, cotangent: Any) -> None:
        if node not in self._operands:
            super().add(node, cotangent)
        elif isinstance(cotangent, DispatchTensor):
            self.sent.append((self._operands.index(node), engine.fit(cotangent, node.layout)))  # type: ignore[arg-type]
        else:
            raise NotComposite("a cotangent is not dense")


def _decompose(fold: Fold, seeds: list[tuple[Any, Tensor]], capture: Decomposition) -> tuple[list[Storage], Any]:
    """Walks the parts of a twin of the fold, which holds stand-ins."""
    gradients, twin = [capture.operand(gradient.layout) for _, gradient in seeds], copy.copy(fold)
    twin.kept = [capture.operand(x).storage for x in fold.subgraph.layouts]
    twin.offsets, twin.versions, twin.nodes = [0] * len(twin.kept), [], []
    twin.contexts = [Enabled(GradNode("operand", x, ())) for x in fold.subgraph.operands]
    roots: list[GradNode] = [twin.node(node.output, node.layout) for node, _ in seeds]
    sums, given = _Outgoing([context.node for context in twin.contexts]), [x.storage for x in gradients] + twin.kept
    with execute.capturing(capture):
        parts: list[Any] = twin.unfold()
        engine.walk(parts, list(zip(roots, gradients)), None, _ignore, False, False, sums)
    storages = list(dict.fromkeys(given + [x.storage for _, x in sums.sent]))
    places = [_Cotangent(n, storages.index(x.storage), x.layout, x.offset) for n, x in sums.sent]
    return storages[len(given) :], (places, frozenset(n for n, part in enumerate(parts) if part.rules is None))
