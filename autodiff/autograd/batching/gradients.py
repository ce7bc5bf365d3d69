"""Gradients through a `vmap` from outside it.

The call has a graph of its own, for one example, and is one node of the enclosing graph. That node's backward pass
walks the inner graph under the same level, and is itself such a node if it is to be differentiated.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from autodiff.autograd import engine
from autodiff.autograd.batching.level import Level
from autodiff.autograd.batching.storages import is_per_example
from autodiff.tape.graph import EntryNode, GradNode, JointNode, Leaf, ResultNode, finished, freed
from autodiff.tape.modes import mode
from autodiff.tape.record import context_of
from dispatch import execute
from dispatch.tensor import DispatchTensor, Enabled

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor


def taken_in(level: Level, batch: Tensor) -> Tensor:
    """One example of `batch`, which has the examples first."""
    example, context = level.mapped(batch), context_of(batch)
    if isinstance(context, Enabled):
        example.context = Enabled(EntryNode(level, example, context.node))
    return example


def given_out(level: Level, examples: Sequence[Tensor], roots: Sequence[GradNode | None]) -> list[Tensor]:
    """All examples of each tensor, as functions of what lies outside. `roots` are the tensors' nodes."""
    results = [level.stacked(x) if level.is_batched(x) else execute.copy(level.stacked(x)) for x in examples]
    inside, border = split(level.first_order, [root for root in roots if root])
    if border:
        joint = _Mapped(level, roots, inside, border)
        for position, (result, root) in enumerate(zip(results, roots)):
            if root is not None:
                result.context = Enabled(ResultNode(joint, position, result.layout))
    return results


def roots_of(examples: Sequence[Tensor]) -> list[GradNode | None]:
    return [context_of(x).node for x in examples]


def split(first_order: int, roots: list[GradNode]) -> tuple[list[GradNode], list[GradNode]]:
    """The nodes that the roots depend on: those inside, oldest first, and those at which the inner graph ends."""
    inside, border, seen, pending = [], [], set(roots), list(set(roots))
    while pending:
        node = pending.pop()
        made = node.parents[0] if isinstance(node, ResultNode) else node  # backward may remake a ResultNode
        if made.order < first_order or isinstance(node, EntryNode) or (isinstance(node, Leaf) and _is_shared(node)):
            border.append(node)
        else:
            inside.append(node)
            pending += [parent for parent in dict.fromkeys(node.parents) if parent not in seen]
            seen.update(node.parents)
    return sorted(inside, key=lambda node: node.order), sorted(border, key=lambda node: node.order)


def _is_shared(leaf: Leaf) -> bool:
    """Whether all examples share a leaf that was made inside the call, as they do a lazy layer's weight."""
    return leaf not in finished and (tensor := leaf.tensor()) is not None and not is_per_example(tensor)


class _Mapped(JointNode):
    __slots__ = ("border", "inside", "level", "roots")

    def __init__(
        self, level: Level, roots: Sequence[GradNode | None], inside: list[GradNode], border: list[GradNode]
    ) -> None:
        self.level, self.roots, self.border = level, roots, border
        self.inside: list[GradNode] | None = inside
        parents = [node.outer if self._is_entry(node) else node for node in border]  # type: ignore[attr-defined]
        super().__init__("vmap", parents[0].layout, parents)

    def _is_entry(self, node: GradNode) -> bool:
        return isinstance(node, EntryNode) and node.level is self.level

    def release(self) -> None:
        """The inner nodes stay whole, since the node of a higher derivative may share them."""
        self.inside, self.roots = None, ()

    def backward(self, gradient: dict[int, Tensor], needed: Sequence[bool]) -> Sequence[Any]:
        if self.inside is None:
            raise freed(self)
        level, tracks, wanted = self.level, mode.enabled, [x for x, is_needed in zip(self.border, needed) if is_needed]
        seeds: Any = [(self.roots[position], taken_in(level, g)) for position, g in gradient.items()]
        sums = _Sums(level, {node for node in wanted if not self._is_entry(node)})
        with level.entered(puts_off=not tracks):
            engine.walk(self.inside, seeds, set(wanted), lambda *_: None, True, tracks, sums)
            found = {node: x.to_dense() for node in wanted if (x := sums.pop(node)) is not None}
            roots = roots_of(list(found.values())) if tracks else [None] * len(found)
        for node, batch in zip(found, given_out(level, list(found.values()), roots)):
            sums.add_outside(node, batch if self._is_entry(node) else batch.sum(0))
        return [sums.outside.get(node) for node in self.border]


class _Sums(engine.Sums):
    """Sums a shared tensor's deferred cotangent over the examples as it arrives, without computing it per example."""

    __slots__ = ("level", "outside", "shared")

    def __init__(self, level: Level, shared: set[GradNode]) -> None:
        super().__init__()
        self.level, self.shared = level, shared
        self.outside: dict[GradNode, Tensor] = {}

    def add(self, node: GradNode, cotangent: Any) -> None:
        if node in self.shared and isinstance(cotangent, DispatchTensor) and cotangent.storage in self.level.put_off:
            with self.level.outside():
                self.add_outside(node, engine.fit(self.level.summed(cotangent), node.layout))  # type: ignore[arg-type]
        else:
            super().add(node, cotangent)

    def add_outside(self, node: GradNode, cotangent: Tensor) -> None:
        self.outside[node] = self.outside[node] + cotangent if node in self.outside else cotangent
