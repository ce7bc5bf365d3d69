"""Lets an eager `backward` pass through a compiled function, as a second plan."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

from autodiff.autograd import engine
from autodiff.autograd.graph import JointNode, Leaf, ResultNode, RuleNode, changed_in_place, freed
from autodiff.autograd.modes import mode
from autodiff.autograd.record import context_of
from autodiff.compiler.capturing.effects import NotReplayable
from autodiff.compiler.capturing.outputs import Outputs, Owner, tensor_of
from autodiff.compiler.replaying.passing import buffer_of
from autodiff.compiler.replaying.replays import Turn, built
from autodiff.nn.parameter import Parameter
from autodiff.tensor_class import Tensor
from dispatch import execute, settings
from dispatch import primitives as P
from dispatch.errors import GradientError
from dispatch.graph.capture import Capture
from dispatch.graph.nodes import Graph, Node, Source, computed
from dispatch.graph.simplify import rewritten, without_dead_nodes
from dispatch.plan.replay import Replay
from dispatch.tensor import Enabled, Storage, new_tensor

OUTSIDE_HISTORY = "it uses a tensor from outside that has a history; pass that as an argument, or .detach() it"


def backward_of(
    capture: Capture, outputs: Outputs, stand_ins: list[Tensor], first_order: int, hooked: bool
) -> Backward | Spoiled | None:
    """None if no output can be differentiated, as when the function's own backward has freed their graph."""
    made = [(n, x.autodiff.node) for n, x in enumerate(outputs.tensors) if outputs.outputs[n].layout]
    roots = {n: node for n, node in made if node is not None}
    spent: set[Any] = set()
    for node in engine.ancestors(roots.values()):
        if (isinstance(node, RuleNode) and node.rules is None) or not spent.isdisjoint(node.parents):
            spent.add(node)
    positions = [n for n, node in roots.items() if node not in spent]
    arguments = {x.context.node: n for n, x in enumerate(stand_ins) if x.is_leaf}
    sources: dict[Leaf, Owner] = {}
    for node in engine.ancestors(roots[n] for n in positions):
        if not isinstance(node, Leaf):
            if node.order < first_order:
                raise NotReplayable(OUTSIDE_HISTORY)
            if hooked or node.hooks or node.retained:
                raise NotReplayable("a later backward must call a hook, or fill a .grad, on a value inside it")
        elif node in arguments:
            sources[node] = arguments[node]
        elif (tensor := node.tensor()) is not None and (node.order < first_order or _outlives(tensor, capture)):
            sources[node] = tensor
        elif node in roots.values():
            raise NotReplayable("it returns a leaf that it enabled; .detach() that, or enable it outside")
    try:
        return Backward(capture, outputs, positions, sources) if sources else None
    except GradientError as error:
        return Spoiled(positions, list(sources.values()), str(error))


def _outlives(leaf: Tensor, capture: Capture) -> bool:
    """Whether a leaf that the function enabled is still there afterwards."""
    return capture.is_real(leaf) or isinstance(leaf, Parameter)


def _parents(sources: list[Owner], given: list[Tensor]) -> list[Any]:
    """A leaf that has been frozen since the capture takes nothing."""
    return [context_of(x).node or Leaf(x) for x in (tensor_of(source, given) for source in sources)]


class Spoiled(NamedTuple):
    """A backward that would fail, as after a write over a value that it needs. As in eager mode, it fails when run."""

    positions: list[int]
    sources: list[Owner]
    problem: str

    def attach(self, outputs: list[Tensor], given: list[Tensor], *unused: Any) -> None:
        parents = _parents(self.sources, given)
        for position in self.positions:
            rules: list[Any] = [(self._fail, ())] * len(parents)
            outputs[position].context = Enabled(
                RuleNode("a compiled function", outputs[position].layout, parents, rules)
            )

    def _fail(self, gradient: Tensor) -> NoReturn:
        raise GradientError(self.problem)


class Backward:
    """The gradient of a captured function's outputs, from values that its forward plan saves."""

    def __init__(self, capture: Capture, outputs: Outputs, positions: list[int], sources: dict[Leaf, Owner]) -> None:
        tensors, leaves = [outputs.tensors[n] for n in positions], list(sources)
        self.positions = positions
        self.strategies = [x.autodiff.checkpointing or "none" for x in tensors]
        start, forward_arguments = len(capture.nodes), list(capture.arguments.values())
        try:
            seeds = [capture.argument(x.layout.dense) for x in tensors]
            found = _gradients([(x.context.node, seed) for x, seed in zip(tensors, seeds)], leaves)
            reached = [leaf for leaf in leaves if leaf in found]
            results = [capture.contents(execute.copy(found[leaf]).storage) for leaf in reached]
            self._sources = [sources[leaf] for leaf in reached]
            self._seeds = [capture.contents(seed.storage) for seed in seeds]
            self._layouts = [leaf.layout.dense for leaf in reached]
        finally:
            later, capture.nodes[start:] = capture.nodes[start:], []
            capture.nodes += [node for node in later if node.source in (Source.STATE, Source.FEED)]
            while len(capture.arguments) > len(forward_arguments):
                capture.arguments.popitem()
        own = [node for node in later if node.source not in (Source.STATE, Source.FEED)]
        self._graph = self._split(without_dead_nodes(Graph(own, self._seeds, results=results)), capture, outputs)
        self._replays: dict[tuple[tuple[int, ...], bool], tuple[Replay, list[int]]] = {}
        self._turn = Turn()

    def _split(self, graph: Graph, capture: Capture, outputs: Outputs) -> Graph:
        """Make an argument of each value that comes from the forward pass."""
        own = set(graph.nodes)
        saved = list(dict.fromkeys(x for node in graph.nodes for _, x, _ in node.uses() if x not in own))
        homes: dict[Node, Any] = {
            node: storage for storage, node in capture.state.items() if capture.values[storage] is node
        }
        homes.update(
            (node, n) for n, (storage, node) in enumerate(capture.arguments.items()) if capture.values[storage] is node
        )
        count = len(capture.arguments)
        self.saved = [homes[node] if node in homes else count + outputs.result(node) for node in saved]
        arguments = {node: Node(node.layout, source=Source.ARGUMENT) for node in saved}
        return _with_arguments(graph, arguments)

    def attach(
        self, outputs: list[Tensor], given: list[Tensor], arguments: list[Tensor], results: list[Storage]
    ) -> None:
        """Enable one call's outputs."""
        tensors = arguments + [new_tensor(storage, storage.layout) for storage in results]
        saved = [tensors[home] if isinstance(home, int) else new_tensor(home, home.layout) for home in self.saved]
        parents = _parents(self._sources, given)
        joint = _CompiledNode(self, parents, [x.detach() for x in saved], outputs[self.positions[0]].layout)
        for n, (position, strategy) in enumerate(zip(self.positions, self.strategies)):
            outputs[position].context = Enabled(ResultNode(joint, n, outputs[position].layout), strategy)

    def run(self, saved: list[Tensor], gradients: dict[int, Tensor]) -> list[Tensor | None]:
        present, tf32 = tuple(sorted(gradients)), settings.allows_tf32()
        if (present, tf32) not in self._replays:
            graph, answered = _without_seeds(self._graph, {seed: n in gradients for n, seed in enumerate(self._seeds)})
            self._replays[present, tf32] = built(graph, (), tf32), answered
        replay, answered = self._replays[present, tf32]
        with self._turn.lock:
            buffers = replay([buffer_of(x)[1] for x in (*saved, *(gradients[n] for n in present))])
        shares: list[Tensor | None] = [None] * len(self._sources)
        for n, buffer, node in zip(answered, buffers, replay.plan.graph.results):
            shares[n] = new_tensor(Storage(buffer, node.layout), self._layouts[n])
        return shares


def _gradients(seeds: list[Any], leaves: list[Leaf]) -> dict[Any, Tensor]:
    """The leaves' hooks are left for the real backward pass to call."""
    hooks, found = [leaf.hooks for leaf in leaves], dict[Any, Tensor]()
    try:
        for leaf in leaves:
            leaf.hooks = None
        engine.propagate(seeds, set(leaves), found.__setitem__, True, False)
    finally:
        for leaf, own in zip(leaves, hooks):
            leaf.hooks = own
    return found


def _with_arguments(graph: Graph, arguments: dict[Node, Node]) -> Graph:
    """`graph` with each node from outside it replaced by an argument, listed before its own."""
    whole = Graph([*arguments.values(), *graph.nodes], [*arguments.values(), *graph.arguments], results=graph.results)
    return rewritten(whole, replacements=arguments)


def _without_seeds(graph: Graph, seeded: dict[Node, bool]) -> tuple[Graph, list[int]]:
    """The graph for a pass in which only some seeds arrive, and which of its results it still gives.

    A gradient is linear in the seeds, so whatever depends on absent ones alone is zero, and as a result is None.
    """
    for node in graph.nodes:
        if flags := [seeded[x] for _, x, _ in node.uses() if x in seeded]:
            seeded[node] = any(flags)
    originals = iter(graph.nodes)

    def zeroed(node: Node, nodes: list[Node]) -> Node:
        if not seeded.get(next(originals), True):
            node = computed(P.full.check((int,), (node.layout.shape, node.layout.dtype, node.layout.device)), [0])
        nodes.append(node)
        return node

    answered = [n for n, node in enumerate(graph.results) if seeded.get(node, True)]
    arguments = [node for node in graph.arguments if seeded.get(node, True)]
    partial = replace(graph, arguments=arguments, results=[graph.results[n] for n in answered])
    return rewritten(partial, zeroed), answered


class _CompiledNode(JointNode):
    __slots__ = ("plan", "values")

    def __init__(self, plan: Backward, parents: Sequence[Any], saved: list[Tensor], layout: Any) -> None:
        super().__init__("a compiled function", layout, parents)
        self.plan = plan
        self.values: list[tuple[Tensor, int]] | None = [(x, x.storage.version) for x in saved]

    def backward(self, gradient: dict[int, Tensor], needed: Sequence[bool]) -> Sequence[Any]:
        if self.values is None:
            raise freed(self)
        if mode.enabled or execute.active.capture is not None:
            raise GradientError(
                "a compiled function's results can be differentiated once, outside any other; for create_graph=True, "
                "compile the function that calls autograd.grad as a whole"
            )
        for tensor, version in self.values:
            if tensor.storage.version != version:
                raise changed_in_place(self, tensor.layout)
        return self.plan.run([tensor for tensor, _ in self.values], gradient)

    def release(self) -> None:
        self.values = None
