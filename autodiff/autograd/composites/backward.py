"""A whole backward pass as one composite.

Each pass walks its graph to get a signature: every node's rules, the layouts of what it saved, and its parents. The
saved storages and the gradients that leaves already have are the operands. The first time, the ordinary engine runs
on a copy of the graph that holds stand-ins, which gives the decomposition. Nothing depends on when the graph was
built, so it makes no difference if the forward pass has been flushed, or ran eagerly.

A graph with anything else in it, such as a hook, a user's `Function` or a value that was overwritten, is left to the
engine, whose operations are recorded one by one.
"""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

from autodiff.autograd import anomaly, engine, grads
from autodiff.autograd.composites import cache
from autodiff.autograd.composites.folding import Fold, FoldedNode
from autodiff.autograd.graph import Leaf, Node, RuleNode, Saved
from autodiff.autograd.record import context_of
from dispatch import execute
from dispatch import primitives as P
from dispatch.execute import active
from dispatch.graph.composite import Decomposition, NotComposite
from dispatch.layout import Layout
from dispatch.tensor import DISABLED, DispatchTensor, Enabled, Storage, fills_storage, new_tensor

if TYPE_CHECKING:
    from autodiff.autograd.engine import Seeds, Tensors
    from autodiff.tensor_class import Tensor

# Their rules use a saved number only as an operand, so it can be a run-time value.
_SCALING = frozenset(x.name for x in (P.mul, P.div, P.maximum, P.minimum))


def backward(
    tensors: Tensors,
    grad_tensors: Seeds = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensors | None = None,
) -> None:
    """Add the gradient of `tensors` to the `.grad` of every leaf, or of `inputs` alone."""
    if not active.lazy or active.capture is not None or not isinstance(tensors, DispatchTensor):
        return engine.backward(tensors, grad_tensors, retain_graph, create_graph, inputs)
    trace = active.traces[tensors.layout.device]
    plain = not (create_graph or trace.skipping or anomaly.enabled) and inputs is None
    if not (plain and _at_once(trace, tensors, grad_tensors, bool(retain_graph))):
        engine.backward(tensors, grad_tensors, retain_graph, create_graph, inputs)
    trace.after_backward()


def _at_once(trace: Any, output: Any, seed: Any, keep: bool) -> bool:
    root = context_of(output).node
    if root is None or not (seed is None or isinstance(seed, DispatchTensor)):
        return False
    with engine.accumulating:
        graph = _Graph(root, output.layout, seed)
        if not graph.describe():
            return False
        signature = tuple(graph.signature)
        if (found := cache.known(signature, graph.constants, graph.floats)) is None:
            if not trace.wants(hash(signature), f"backward through {len(graph.nodes)} nodes"):
                return False
            found = cache.decomposed("backward", signature, graph.constants, graph.decompose)
        if found.composite is None:
            return False
        if (results := trace.apply(found.composite, graph.storages, graph.offsets, graph.floats)) is None:
            return False
        for position, storage in zip(found.details, results):
            leaf = graph.leaves[position]
            leaf._grad = new_tensor(storage, leaf.layout if leaf.layout.contiguous else leaf.layout.dense)
    if not keep:
        graph.release()
    return True


class _Graph:
    """All that a backward pass depends on. `describe` and `decompose` meet the operands in the same order."""

    def __init__(self, root: Node, layout: Layout, seed: Any) -> None:
        self.nodes: list[Any] = [root]
        self.leaves: list[Tensor] = []  # those that take a gradient
        self._layout, self._seed = layout, seed
        self.signature: list[Any] = [layout, None if seed is None else seed.layout]
        self.storages: list[Storage] = [] if seed is None else [seed.storage]
        self.offsets: list[int] = [] if seed is None else [seed.offset]
        self.constants: list[Any] = []
        self.floats: list[float] = []
        self._folds: dict[Fold, int] = {}
        self._saving: list[RuleNode] = []

    def describe(self) -> bool:
        """Returns False if the pass must run in Python."""
        nodes, signature, numbers = self.nodes, self.signature, {self.nodes[0]: 0}
        for node in nodes:
            if node.hooks or node.retained:
                return False
            if (kind := type(node)) is Leaf:
                if not self._leaf(node):
                    return False
                continue
            parents = self._folded(node) if kind is FoldedNode else self._plain(node) if kind is RuleNode else None
            if parents is None:
                return False
            for parent in parents:
                if (number := numbers.get(parent)) is None:
                    number = numbers[parent] = len(nodes)
                    nodes.append(parent)
                signature.append(number)
        return True

    def _leaf(self, node: Leaf) -> bool:
        tensor = node.tensor()
        if tensor is None or tensor.context.node is not node:
            self.signature += node.layout, None
            return tensor is None or not tensor.requires_grad
        self.leaves.append(tensor)
        if getattr(tensor, "_grad", None) is None or (grad := grads.stored(tensor)) is None:
            self.signature += node.layout, Leaf
        else:
            self.signature += node.layout, grad.layout
            self.storages.append(grad.storage)
            self.offsets.append(grad.offset)
        return node.layout is tensor.layout

    def _folded(self, node: FoldedNode) -> list[Node] | None:
        fold, folds = node.fold, self._folds
        if fold in folds:
            self.signature += node.output, folds[fold]
        else:
            if fold.kept is None:
                return None
            for storage, version in zip(fold.kept, fold.versions):
                if storage.version != version:
                    return None
            # One result's gradient may pass through another's node, as an LSTM cell's `h` does through its `c`.
            if len(fold.nodes) > 1 and any((x := ref()) and (x.hooks or x.retained) for ref in fold.nodes):
                return None
            folds[fold] = len(folds)
            self.signature += node.output, None
            self.storages += fold.kept
            self.offsets += fold.offsets
        contexts = fold.contexts
        return [contexts[n].node for n in node.output.operands]

    def _plain(self, node: RuleNode) -> Any:
        if node.rules is None:
            return None
        signature = self.signature
        signature.append(node.layout)
        for rule, arguments in node.rules:
            signature.append(rule)
            for x in arguments:
                if (kind := type(x)) is Saved:
                    if not isinstance(x.storage, Storage) or x.storage.version != x.version:
                        return None
                    signature += kind, x.layout
                    self.storages.append(x.storage)
                    self.offsets.append(x.offset)
                    self._saving.append(node)
                elif kind is Layout:
                    signature.append(x)
                elif node.name in _SCALING:
                    signature.append(float)
                    self.floats.append(float(x))
                else:
                    signature.append(kind)
                    self.constants.append(x.hex() if kind is float else x)
        return node.parents

    def release(self) -> None:
        for fold in self._folds:
            if fold.kept:
                fold.kept = None
        for node in self._saving:
            node.rules = None

    def decompose(self, capture: Decomposition) -> tuple[list[Storage], list[int]]:
        """Gives the new gradients, and the positions of their leaves."""
        seed = None if self._seed is None else capture.operand(self._seed.layout)
        twin, capture.given[:] = _Twin(capture, self.nodes), self.floats
        output = new_tensor(Storage(None, self._layout), self._layout)
        output.context = Enabled(twin.nodes[self.nodes[0]])
        without = [n for n, leaf in enumerate(twin.leaves) if leaf.grad is None]
        with execute.capturing(capture):
            engine.backward(output, seed, True)
        new = {n: grad for n in without if (grad := twin.leaves[n].grad) is not None}
        if not all(map(fills_storage, new.values())):
            raise NotComposite("a gradient is a view")
        return [grad.storage for grad in new.values()], list(new)


class _Twin:
    """A copy of a graph, with a stand-in for each storage and each run-time number."""

    def __init__(self, capture: Decomposition, nodes: list[Any]) -> None:
        self._capture, self._floats = capture, 0
        self.leaves: list[Tensor] = []
        self._folds: dict[Fold, Fold] = {}
        makers: dict[type, Any] = {Leaf: self._leaf, FoldedNode: self._folded, RuleNode: self._plain}
        self.nodes = {node: makers[type(node)](node) for node in nodes}
        for node, twin in self.nodes.items():
            twin.order = node.order
            if type(node) is RuleNode:
                twin.parents = [self.nodes[parent] for parent in node.parents]
        for fold, twin in self._folds.items():
            twin.contexts = [Enabled(self.nodes[x.node]) if x.node in self.nodes else x for x in fold.contexts]

    def _leaf(self, node: Leaf) -> Leaf:
        tensor, stand_in = node.tensor(), new_tensor(Storage(None, node.layout), node.layout)
        twin = Leaf(stand_in)
        if tensor is not None and tensor.context.node is node:
            stand_in.context = Enabled(twin)
            if (grad := grads.stored(tensor)) is not None:
                stand_in.grad = self._capture.operand(grad.layout)
            self.leaves.append(stand_in)
        return twin

    def _folded(self, node: FoldedNode) -> FoldedNode:
        if node.fold not in self._folds:
            twin = self._folds[node.fold] = copy.copy(node.fold)
            twin.kept = [self._capture.operand(layout).storage for layout in twin.template.layouts]
            twin.offsets, twin.versions, twin.nodes = [0] * len(twin.kept), [], []
        return self._folds[node.fold].node(node.output, node.layout)

    def _plain(self, node: Any) -> RuleNode:
        rules = [(rule, [self._argument(node, x) for x in arguments]) for rule, arguments in node.rules]
        return RuleNode(node.name, node.layout, (), rules)  # type: ignore[arg-type]

    def _argument(self, node: RuleNode, x: Any) -> Any:
        if type(x) is Saved:
            return Saved(self._capture.operand(x.layout), DISABLED)
        if type(x) is Layout or node.name not in _SCALING:
            return x
        self._floats += 1
        return self._capture.given_float(self._floats - 1)
