"""The gradient graph of a composite, folded into one node for each result.

Decomposing a call on stand-ins builds the nodes that eager mode would. A `Subgraph` keeps those, with positions in
place of storages and parents. A later call then makes only a `Fold` and a `FoldedNode`, which is all that a backward
pass needs if it is itself a composite. Anything else that looks inside a folded node, such as a backward pass with
hooks or with `create_graph=True`, first unfolds it into exactly the graph of eager mode.
"""

from __future__ import annotations

import weakref
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

from autodiff.tape.graph import GradNode, RuleNode, Saved, next_order
from autodiff.tape.record import context_of
from dispatch.graph import NotComposite
from dispatch.layout import Layout
from dispatch.storages.pending import lock
from dispatch.tensor import Enabled, Storage

_new = object.__new__
_set_parents, _set_rules = vars(GradNode)["parents"].__set__, vars(RuleNode)["rules"].__set__


class _Kept(NamedTuple):
    """A `Saved` in a subgraph. Nodes are numbered with the operands' first."""

    storage: int  # an index into `Fold.kept`
    layout: Layout
    offset: int
    context: Any  # the number of a node, or else the context itself


class _Part(NamedTuple):
    """A `RuleNode` in a subgraph."""

    name: str
    layout: Layout
    parents: list[int]
    rules: list[tuple[Any, list[Any]]]
    saves: bool


class FoldOutput:
    """One result that has a gradient."""

    __slots__ = ("operands", "part", "position")

    def __init__(self, position: int, part: int, operands: list[int]) -> None:
        self.position, self.part = position, part
        self.operands = operands  # the positions of the operands that its gradient reaches


class Subgraph:
    """The gradient nodes of one signature, which all its calls share."""

    @classmethod
    def of(cls, name: str, operands: list[Any], results: list[Any]) -> Subgraph | None:
        """None if no result has a gradient."""
        roots = {n: node for n, x in enumerate(results) if (node := context_of(x).node) is not None}
        return cls(name, operands, results, roots) if roots else None

    def __init__(self, name: str, operands: list[Any], results: list[Any], roots: dict[int, Any]) -> None:
        outside = {x.context.node: n for n, x in enumerate(operands) if x.context.enabled}
        nodes = _inner_nodes(list(roots.values()), outside)
        numbers = outside | {node: n for n, node in enumerate(nodes, len(operands))}
        saved = [x for node in nodes for x in node.saved()]
        if not all(x.is_current() for x in saved) or any(x.storage.writes for x in _among(saved, operands)):
            raise NotComposite("it overwrites a value that its gradient needs")
        visible = [x.storage for x in (*operands, *results)]
        needed = dict.fromkeys(x.storage for x in saved)
        self._residuals: list[Any] = [storage for storage in needed if storage not in visible]
        everything = visible + self._residuals
        self.name, self.operands = name, [x.layout for x in operands]
        # The positions of what a fold keeps, among a call's operands and results. The first `watched` are writable.
        self.keeps = [n for n, storage in enumerate(everything) if storage in needed]
        self.watched = len(self.keeps) - len(self._residuals)
        self.layouts = [everything[n].layout for n in self.keeps]
        self._kept_operands = [n for n in self.keeps if n < len(operands)]
        self._zeros = [0] * (len(self.keeps) - len(self._kept_operands))
        kept = {everything[n]: position for position, n in enumerate(self.keeps)}
        self.parts = [_part(node, numbers, kept) for node in nodes]
        self.saving = sum(part.saves for part in self.parts)
        self.outputs = [
            FoldOutput(n, numbers[root] - len(operands), sorted(outside[x] for x in _reached(root) if x in outside))
            for n, root in roots.items()
        ]

    def take_residuals(self) -> list[Storage]:
        """The storages that only the gradient needs. They are the composite's last results."""
        residuals, self._residuals = self._residuals, []
        return residuals

    def attach(self, results: Sequence[Any], storages: list[Storage], offsets: list[int], contexts: list[Any]) -> None:
        """Enable one call's results. `storages` are its operands' and then its results'."""
        fold = _new(Fold)
        fold.subgraph, fold.contexts, fold.order = self, contexts, next_order()
        fold.kept = kept = [*map(storages.__getitem__, self.keeps)]
        fold.offsets = [*map(offsets.__getitem__, self._kept_operands), *self._zeros]
        fold.versions = [storage.writes - storage.data_writes for storage in kept[: self.watched]]
        fold.nodes = []
        for output in self.outputs:
            result = results[output.position]
            result.context = Enabled(fold.node(output, result.layout))


def _among(saved: list[Saved], operands: list[Any]) -> list[Any]:
    storages = {x.storage for x in operands}
    return [x for x in saved if x.storage in storages]


def _reached(root: GradNode) -> set[GradNode]:
    seen, unvisited = {root}, [root]
    while unvisited:
        new = set(unvisited.pop().parents) - seen
        seen |= new
        unvisited += new
    return seen


def _inner_nodes(roots: list[Any], outside: dict[Any, int]) -> list[Any]:
    """The nodes that the roots depend on, oldest first, through parents or through the contexts of saved values."""
    seen, unvisited = set(roots), list(roots)
    if len(seen) < len(roots):
        raise NotComposite("two results have one node")
    while unvisited:
        node = unvisited.pop()
        if type(node) is not RuleNode or node.hooks or node.retained:
            raise NotComposite("its gradient runs other Python than rules")
        linked: set[Any] = {*node.parents, *(x.context.node for x in node.saved() if x.context and x.context.enabled)}
        unvisited += (new := linked - seen - outside.keys())
        seen |= new
    return sorted(seen, key=lambda node: node.order)


def _part(node: Any, numbers: dict[Any, int], kept: dict[Any, int]) -> _Part:
    def argument(x: Any) -> Any:
        if type(x) is not Saved:
            return x
        context = numbers[x.context.node] if x.context and x.context.enabled else x.context
        return _Kept(kept[x.storage], x.layout, x.offset, context)

    rules = [(rule, list(map(argument, arguments))) for rule, arguments in node.rules]
    return _Part(node.name, node.layout, [numbers[parent] for parent in node.parents], rules, bool(node.saved()))


class Fold:
    """What one call keeps for its gradient. `kept` is None once a backward pass has freed it."""

    __slots__ = ("contexts", "kept", "nodes", "offsets", "order", "subgraph", "versions")
    subgraph: Subgraph
    contexts: list[Any]
    kept: Any
    offsets: list[int]
    versions: list[int]
    order: float
    nodes: list[weakref.ref[FoldedNode]]

    def node(self, output: FoldOutput, layout: Layout) -> FoldedNode:
        node = _new(FoldedNode)
        node.name, node.layout, node.order = self.subgraph.parts[output.part].name, layout, self._order_of(output.part)
        node.hooks = node.retained = None
        node.fold, node.output = self, output
        self.nodes.append(weakref.ref(node))
        return node

    def _order_of(self, part: int) -> float:
        """The fold took a single `order`, so its parts get fractional orders in the interval (order - 1, order]."""
        return self.order - 1 + (part + 1) / len(self.subgraph.parts)

    def is_intact(self) -> bool:
        """Whether a backward pass would find every saved value, and call no hook."""
        if self.kept is None:
            return False
        for storage, version in zip(self.kept, self.versions):
            if storage.writes - storage.data_writes != version:
                return False
        # One result's gradient may pass through another's node, as an LSTM cell's `h` does through its `c`.
        return len(self.nodes) == 1 or not any((x := ref()) and (x.hooks or x.retained) for ref in self.nodes)

    def release(self, parts: frozenset[int]) -> None:
        """Free what these parts have saved."""
        if parts and len(parts) == self.subgraph.saving:
            self.kept = None
        elif parts:
            for n, node in enumerate(self.unfold()):
                node.rules = None if n in parts else node.rules

    def unfold(self) -> list[RuleNode]:
        """Make the subgraph's nodes, unless that has been done. Each folded node that is alive turns into its part."""
        with lock:
            alive: list[Any] = [ref() for ref in self.nodes]
            folded = {x.output.part: x for x in alive if type(x) is FoldedNode}
            contexts = list(self.contexts)
            for n, part in enumerate(self.subgraph.parts if folded else ()):
                node: Any = folded.get(n) or RuleNode(part.name, part.layout, (), [])
                node.name, node.order = part.name, self._order_of(n)
                _set_parents(node, [contexts[parent].node for parent in part.parents])
                _set_rules(node, self._rules(part, contexts) if part.saves else part.rules)
                contexts.append(Enabled(node))
            for node in folded.values():
                node.__class__ = RuleNode
                node.fold = None
        return [context.node for context in contexts[len(self.contexts) :]]

    def _rules(self, part: _Part, contexts: list[Any]) -> Any:
        if self.kept is None:
            return None
        return [
            (rule, [self._saved(x, contexts) if type(x) is _Kept else x for x in arguments])
            for rule, arguments in part.rules
        ]

    def _saved(self, kept: _Kept, contexts: list[Any]) -> Saved:
        position, layout, offset, context = kept
        version = self.versions[position] if position < len(self.versions) else 0
        context = contexts[context] if type(context) is int else context
        return Saved.of(self.kept[position], layout, self.offsets[position] + offset, version, context)


class FoldedNode(RuleNode):
    """Stands for a composite's nodes, up to the one that made one of its results."""

    __slots__ = ()

    @property
    def parents(self) -> Any:  # type: ignore[override]
        return self._unfolded().parents

    @property
    def rules(self) -> Any:
        return self._unfolded().rules

    @rules.setter
    def rules(self, rules: Any) -> None:
        self._unfolded().rules = rules

    def operand_nodes(self) -> list[GradNode]:
        """The nodes of the operands that this result's gradient reaches. Unlike `parents`, this unfolds nothing."""
        return [self.fold.contexts[n].node for n in self.output.operands]

    def _unfolded(self) -> RuleNode:
        if (fold := self.fold) is not None:
            fold.unfold()
        return self


def is_spent(root: GradNode, passes: list[GradNode]) -> bool:
    """Whether every path from `root` joins a backward pass from a node in `passes`, which freed its saved values."""
    nodes = list(_upstream([root]))
    if not any(map(_is_freed, nodes)) or any(map(_keeps_values, nodes)):
        return False
    if root in passes:
        return True
    passed = {node for node in _upstream(passes) if _parents(node)}
    return all(map(_parents, _upstream([root], passed)))


def _upstream(roots: list[GradNode], ends: Container[GradNode] = ()) -> Iterator[GradNode]:
    """The nodes that the roots reach without entering a node in `ends`. Nothing is unfolded."""
    seen, unvisited = set(roots), list(roots)
    for node in unvisited:
        if node not in ends:
            yield node
            unvisited += (new := [parent for parent in _parents(node) if parent not in seen])
            seen.update(new)


def _parents(node: GradNode) -> Sequence[GradNode]:
    return node.operand_nodes() if isinstance(node, FoldedNode) else node.parents


def _is_freed(node: GradNode) -> bool:
    return node.fold.kept is None if isinstance(node, FoldedNode) else isinstance(node, RuleNode) and node.rules is None


def _keeps_values(node: GradNode) -> bool:
    """Whether a node still holds saved values, as on a branch that a backward pass with `inputs` has skipped."""
    if isinstance(node, FoldedNode):
        return node.fold.kept is not None and bool(node.fold.subgraph.saving)
    return isinstance(node, RuleNode) and bool(node.saved())
