"""A gradient graph as a composite sees it: a signature with operands, and a twin that holds stand-ins.

The signature has every node's rules, the layouts of what it saved, and its parents. The operands are the seeds, the
saved storages, and the gradients that leaves already have. `PassDescription` and `Twin` meet them in the same order.
"""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any, NamedTuple

from autodiff.tape import grads
from autodiff.tape.composites.folding import Fold, FoldedNode
from autodiff.tape.graph import GradNode, Leaf, RuleNode, Saved
from autodiff.tape.modes import mode
from autodiff.tape.record import context_of
from dispatch import primitives as P
from dispatch.layout import Layout
from dispatch.tensor import DISABLED, DispatchTensor, Enabled, Storage, new_tensor

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor
    from dispatch.graph.composite import Decomposition

# These primitives' rules use a saved number only as an operand, so it can be a run-time value.
_SCALING = frozenset(x.name for x in (P.mul, P.div, P.maximum, P.minimum))
# A larger pass takes seconds to decompose, and would take minutes to compile.
_MOST_NODES = 1 << 13


class Freed(NamedTuple):
    """What a pass frees unless it retains the graph: nodes by their numbers, and for each fold some of its parts."""

    nodes: list[int]
    parts: list[frozenset[int]]


class PassDescription:
    """All that a backward pass depends on.

    With `create_graph` the new graph will refer to nodes inside folds, so those are unfolded, and each operand has a
    context. Saved numbers are then constants, since the new graph saves them in turn.
    """

    def __init__(self, outputs: list[Any], seeds: list[Any], create_graph: bool = False) -> None:
        self.outputs, self.seeds, self.create_graph = outputs, seeds, bool(create_graph)
        self.nodes: list[Any] = []
        self.numbers: dict[GradNode | None, int] = {}
        self.folds: dict[Fold, int] = {}
        self.leaves: list[Tensor] = []  # the leaves whose `.grad` the pass fills
        self.signature: list[Any] = [self.create_graph, mode.inference, len(outputs)]
        self.storages: list[Storage] = []
        self.offsets: list[int] = []
        self.contexts: list[Any] = []
        self.constants: list[Any] = []
        self.floats: list[float] = []

    def walk(self, accumulates: bool) -> bool:
        """Returns False if the pass must run in Python."""
        self.accumulates = accumulates
        if (parents := self._roots()) is None:
            return False
        nodes, numbers, signature, unvisited = self.nodes, self.numbers, self.signature, 0
        while parents is not None and len(nodes) <= _MOST_NODES:
            for parent in parents:
                if (number := numbers.get(parent)) is None:
                    number = numbers[parent] = len(nodes)
                    nodes.append(parent)
                signature.append(number)
            if unvisited == len(nodes):
                return True
            node, unvisited = nodes[unvisited], unvisited + 1
            if node.hooks or node.retained:
                return False
            if (kind := type(node)) is Leaf:
                parents = self._leaf(node)
            elif kind is FoldedNode and not self.create_graph:
                parents = self._folded(node)
            else:
                parents = self._plain(node) if kind is RuleNode or kind is FoldedNode else None
        return False

    def _roots(self) -> Any:
        if len(self.seeds) != len(self.outputs):
            return None
        roots = []
        for output, seed in zip(self.outputs, self.seeds):
            roots.append(context_of(output).node)
            self.signature.append(output.layout)
            if seed is None:
                self.signature.append(None)
            elif not (isinstance(seed, DispatchTensor) and self._operand(seed, context_of(seed))):
                return None
        return None if None in roots else roots

    def _operand(self, x: Any, context: Any) -> bool:
        self.signature.append(x.layout)
        self.storages.append(x.storage)
        self.offsets.append(x.offset)
        if self.create_graph:
            self.signature.append(context.enabled)
            self.contexts.append(context)
            return context.checkpointing != "balanced"
        return True

    def _leaf(self, node: Leaf) -> Any:
        self.signature += Leaf, node.layout
        tensor = node.tensor() if self.accumulates else None
        if tensor is None or tensor.context.node is not node:
            self.signature.append(False)
            return () if tensor is None or not tensor.requires_grad else None
        if not grads.is_plain(tensor):
            return None
        self.leaves.append(tensor)
        if getattr(tensor, "_stored_grad", None) is None or (grad := grads.stored(tensor)) is None:
            self.signature.append(None)
        elif grad.is_sparse:
            return None
        else:
            self._operand(grad, DISABLED)
        return () if node.layout is tensor.layout else None

    def _folded(self, node: FoldedNode) -> Any:
        fold, folds = node.fold, self.folds
        self.signature += node.output, folds.get(fold)
        if fold not in folds:
            if not fold.is_intact():
                return None
            folds[fold] = len(folds)
            self.storages += fold.kept
            self.offsets += fold.offsets
        return [fold.contexts[n].node for n in node.output.operands]

    def _plain(self, node: RuleNode) -> Any:
        if node.rules is None:
            return None
        signature = self.signature
        signature.append(node.layout)
        for rule, arguments in node.rules:
            signature.append(rule)
            for x in arguments:
                if (kind := type(x)) is Layout:
                    signature.append(x)
                elif kind is Saved:
                    signature.append(kind)
                    if not x.is_current():
                        return None
                    if not self._operand(x, self.create_graph and (x.context or Enabled(node))):
                        return None
                elif node.name in _SCALING and not self.create_graph:
                    signature.append(_SCALING)
                    self.floats.append(float(x))
                else:
                    signature.append(kind)
                    self.constants.append(x.hex() if kind is float else x)
        return node.parents

    def release(self, freed: Freed) -> None:
        for n in freed.nodes:
            self.nodes[n].rules = None
        for fold, parts in zip(self.folds, freed.parts):
            fold.release(parts)


class Twin:
    """A copy of a described graph, with a stand-in for each storage and each run-time number."""

    def __init__(self, graph: PassDescription, capture: Decomposition) -> None:
        self._graph, self._capture, self._floats = graph, capture, 0
        capture.given[:] = graph.floats
        self.operands: list[Tensor] = []
        self.leaves: list[Tensor] = []
        self.seeds = [None if seed is None else self._operand(seed.layout) for seed in graph.seeds]
        self._folds: dict[Fold, Fold] = {}
        makers: dict[type, Any] = {Leaf: self._leaf, FoldedNode: self._folded, RuleNode: self._plain}
        self._nodes = nodes = {node: makers[type(node)](node) for node in graph.nodes}
        for node, twin in nodes.items():
            twin.order = node.order
            if type(node) is RuleNode:
                twin.parents = [nodes[parent] for parent in node.parents]
        for fold, twin in self._folds.items():
            twin.contexts = [Enabled(nodes[x.node]) if x.node in nodes else x for x in fold.contexts]
        self._parts = [twin.unfold() for twin in self._folds.values()]
        self.outputs = [self.tensor_of(x.context.node, x.layout) for x in graph.outputs]

    def tensor_of(self, node: GradNode, layout: Layout | None = None) -> Tensor:
        """A tensor without values whose node is the twin of `node`."""
        tensor = _without_values(layout or node.layout)
        tensor.context = Enabled(self._nodes[node])
        return tensor

    def freed(self) -> Freed:
        """Call it after a pass that did not retain the graph."""
        nodes = [n for n, (node, twin) in enumerate(self._nodes.items()) if type(node) is RuleNode and not twin.rules]
        parts = [frozenset(n for n, part in enumerate(parts) if part.rules is None) for parts in self._parts]
        return Freed(nodes, parts)

    def _operand(self, layout: Layout) -> Tensor:
        operand = self._capture.operand(layout)
        if self._graph.create_graph and self._graph.contexts[len(self.operands)].enabled:
            operand.context = Enabled(GradNode("operand", layout, ()))
        self.operands.append(operand)
        return operand

    def _leaf(self, node: Leaf) -> Leaf:
        twin = Leaf(stand_in := _without_values(node.layout))
        tensor = node.tensor() if self._graph.accumulates else None
        if tensor is not None and tensor.context.node is node:
            stand_in.context = Enabled(twin)
            if (grad := grads.stored(tensor)) is not None:
                stand_in.grad = self._operand(grad.layout)
            self.leaves.append(stand_in)
        return twin

    def _folded(self, node: FoldedNode) -> FoldedNode:
        if node.fold not in self._folds:
            twin = self._folds[node.fold] = copy.copy(node.fold)
            twin.kept = [self._operand(layout).storage for layout in twin.subgraph.layouts]
            twin.offsets, twin.versions, twin.nodes = [0] * len(twin.kept), [], []
        return self._folds[node.fold].node(node.output, node.layout)

    def _plain(self, node: Any) -> RuleNode:
        rules: Any = [(rule, [self._argument(node, x) for x in arguments]) for rule, arguments in node.rules]
        return RuleNode(node.name, node.layout, (), rules)

    def _argument(self, node: RuleNode, x: Any) -> Any:
        if type(x) is Saved:
            operand = self._operand(x.layout)
            return Saved(operand, operand.context)
        if type(x) is Layout or node.name not in _SCALING or self._graph.create_graph:
            return x
        self._floats += 1
        return self._capture.given_float(self._floats - 1)


def _without_values(layout: Layout) -> Tensor:
    return new_tensor(Storage(None, layout), layout)
