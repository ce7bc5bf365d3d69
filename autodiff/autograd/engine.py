"""Reverse mode: walks the graph from the outputs, newest node first, without recursion."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from autodiff.autograd.graph import JointNode, Leaf, Node, Patch, ResultShare
from autodiff.autograd.modes import set_grad_enabled
from autodiff.autograd.record import apply, context_of
from autodiff.functions.creation import ones_like, zeros, zeros_like
from autodiff.functions.shapes import pad_dim
from dispatch import primitives as P
from dispatch.errors import GradientError
from dispatch.layout import Layout, replaced
from dispatch.tensor import DispatchTensor

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor

    Tensors = Tensor | Iterable[Tensor]
    Seeds = Tensor | Sequence[Tensor | None] | None


def backward(
    tensors: Tensors,
    grad_tensors: Seeds = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensors | None = None,
) -> None:
    """Add the gradient of `tensors` to the `.grad` of every leaf, or of `inputs` alone."""
    wanted = None if inputs is None else {_node_of(x, "an input"): x for x in _listed(inputs)}

    def accumulate(node: Node, gradient: Tensor) -> None:
        tensor = wanted[node] if wanted else node.tensor() if isinstance(node, Leaf) else None
        if tensor is not None and tensor.requires_grad:
            accumulate_grad(tensor, gradient, create_graph)

    propagate(_seeds(tensors, grad_tensors), wanted, accumulate, retain_graph, create_graph)


def accumulate_grad(tensor: Tensor, gradient: Tensor, create_graph: bool) -> None:
    gradient, existing = fit(gradient, tensor.layout), tensor.grad
    if existing is None:
        tensor.grad = gradient.clone()  # the gradient may be shared, and `.grad` will be changed in place
    elif create_graph:
        tensor.grad = existing + gradient
    else:
        existing.add_(gradient)


def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Seeds = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """The gradient of `outputs` with respect to each of `inputs`. No `.grad` changes."""
    if not only_inputs:
        raise GradientError("grad: only_inputs=False is not supported; call backward() to fill .grad")
    tensors = _listed(inputs)
    nodes = [_node_of(x, "an input") for x in tensors]
    found: dict[Node, Tensor] = {}
    propagate(_seeds(outputs, grad_outputs), set(nodes), found.__setitem__, retain_graph, create_graph)
    for position, (tensor, node) in enumerate(zip(tensors, nodes)):
        if node not in found and materialize_grads:
            found[node] = zeros_like(tensor)
        elif node not in found and not allow_unused:
            raise GradientError(f"grad: the outputs do not depend on input {position}; pass allow_unused=True for None")
    return tuple(found.get(node) for node in nodes)


def _listed(tensors: Any) -> list[Any]:
    return [tensors] if isinstance(tensors, DispatchTensor) else list(tensors)


def _node_of(tensor: Tensor, role: str) -> Node:
    if not isinstance(tensor, DispatchTensor):
        raise GradientError(f"{role} of a gradient must be a tensor, not {type(tensor).__name__}")
    node: Node | None = context_of(tensor).node
    if node is None:
        raise GradientError(
            f"{role} of the gradient, a {tensor.layout}, does not require grad. Call requires_grad_() on the "
            "tensors to differentiate by, and compute outside no_grad"
        )
    return node


def _seeds(outputs: Tensors, given: Seeds) -> list[tuple[Node, Tensor]]:
    tensors = _listed(outputs)
    gradients = [None] * len(tensors) if given is None else _listed(given)
    if len(gradients) != len(tensors):
        raise GradientError(f"backward got {len(gradients)} gradients for {len(tensors)} outputs")
    seeds = []
    for tensor, gradient in zip(tensors, gradients):
        node = _node_of(tensor, "an output")
        if gradient is None and tensor.layout.size != 1:
            raise GradientError(f"backward needs a scalar, not a {tensor.layout}; take .sum(), or pass its gradient")
        if gradient is not None and gradient.shape != tensor.shape:
            raise GradientError(f"backward got a gradient {gradient.layout} for an output {tensor.layout}")
        seeds.append((node, ones_like(tensor) if gradient is None else gradient))
    return seeds


def ancestors(roots: Iterable[Node]) -> list[Node]:
    """The roots and every node that they depend on, oldest first."""
    seen = set(roots)
    pending = list(seen)
    while pending:
        for parent in pending.pop().parents:
            if parent not in seen:
                seen.add(parent)
                pending.append(parent)
    return sorted(seen, key=lambda node: node.order)


def propagate(
    seeds: list[tuple[Node, Tensor]],
    wanted: Any,
    deliver: Callable[[Node, Tensor], None],
    retain_graph: bool | None,
    create_graph: bool,
) -> None:
    """Call `deliver` with the whole gradient of each node in `wanted`, or of each leaf if that is None."""
    nodes = ancestors(node for node, _ in seeds)
    useful = set(nodes) if wanted is None else _leading_to(wanted, nodes)
    keep = create_graph if retain_graph is None else retain_graph
    sums: dict[Node, _Sum] = {}
    with set_grad_enabled(create_graph):
        for node, gradient in seeds:
            sums.setdefault(node, _Sum()).add(gradient, node.layout)
        while nodes:
            node = nodes.pop()
            if node not in sums:
                continue
            total = _hooked(node, sums.pop(node).total(node))
            if node.retained is not None and (tensor := node.retained()) is not None:
                accumulate_grad(tensor, total, create_graph)
            if isinstance(node, Leaf) if wanted is None else node in wanted:
                deliver(node, total)
            needed = [parent in useful for parent in node.parents]
            if any(needed):
                for parent, share, is_needed in zip(node.parents, node.backward(total, needed), needed):
                    if is_needed and share is not None:
                        sums.setdefault(parent, _Sum()).add(share, parent.layout)
                if not keep:
                    node.release()


def _leading_to(wanted: Any, nodes: list[Node]) -> set[Node]:
    useful: set[Node] = set()
    for node in nodes:
        if node in wanted or not useful.isdisjoint(node.parents):
            useful.add(node)
    return useful


def _hooked(node: Node, gradient: Any) -> Any:
    for hook in list(node.hooks.values()) if node.hooks else ():
        if (changed := hook(gradient)) is not None:
            gradient = changed
    return gradient


def fit(gradient: Tensor, layout: Layout) -> Tensor:
    """Undo the broadcast, the cast and the move that an operand went through, so that no rule has to."""
    have = gradient.layout
    if have.shape != layout.shape:
        added = have.ndim - layout.ndim
        dims = tuple(d for d, n in enumerate(have.shape) if d < added or n != layout.shape[d - added])
        gradient = apply(P.sum, (gradient,), (dims,)).reshape(layout.shape)
    if have.dtype is not layout.dtype or have.device is not layout.device:
        gradient = gradient.to(layout.device, layout.dtype)
    return gradient


class _Sum:
    """The shares of one node's gradient that have arrived so far."""

    __slots__ = ("dense", "patches", "results")

    def __init__(self) -> None:
        self.dense: Tensor | None = None
        self.patches: dict[tuple[int, int, int], Tensor] = {}
        self.results: dict[int, Tensor] = {}

    def add(self, share: Any, layout: Layout) -> None:
        if isinstance(share, DispatchTensor):
            share = fit(share, layout)  # type: ignore[arg-type]
            self.dense = share if self.dense is None else self.dense + share
        elif isinstance(share, ResultShare):
            self.results[share.position] = share.gradient
        else:
            dim, start, gradient = share
            span = (dim, start, gradient.shape[dim])
            self.patches[span] = self.patches[span] + gradient if span in self.patches else gradient

    def total(self, node: Node) -> Any:
        if isinstance(node, JointNode):
            return self.results
        for run in _disjoint_runs(self.patches):
            self.add(_joined(run, node.layout), node.layout)
        return self.dense


def _disjoint_runs(patches: dict[tuple[int, int, int], Tensor]) -> list[list[Patch]]:
    """Deal the patches into few runs, each along one dimension, in order and without overlap."""
    runs: list[list[Patch]] = []
    for dim, start, length in sorted(patches):
        after = (r for r in runs if r[-1].dim == dim and r[-1].start + r[-1].gradient.shape[dim] <= start)
        if (run := next(after, None)) is None:
            runs.append(run := [])
        run.append(Patch(dim, start, patches[dim, start, length]))
    return runs


def _joined(run: list[Patch], layout: Layout) -> Tensor:
    dim, start, first = run[0]
    parts, end = [], start
    for patch in run:
        if patch.start > end:
            parts.append(zeros(replaced(layout.shape, dim, patch.start - end), dtype=first.dtype, device=first.device))
        parts.append(patch.gradient)
        end = patch.start + patch.gradient.shape[dim]
    whole = first if len(parts) == 1 else apply(P.concat, parts, (dim,))
    return pad_dim(whole, dim, start, layout.shape[dim] - end)
