"""Reverse mode: walks the gradient graph from the outputs, without recursion.

Nodes are numbered as they are made, so taking them newest first is a reverse topological order. A node's gradient is
the sum of the cotangents that its consumers have sent. Its rules, which are vector-Jacobian products, turn that into a
cotangent for each parent, and `fit` undoes any broadcast, cast or move. The cotangent of a slice stays a `Patch` until
all have arrived, so that the n slices of one tensor cost one concatenation and not n padded copies.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from autodiff.base.variants import SparseBase
from autodiff.functions.creation import ones_like, zeros, zeros_like
from autodiff.functions.shapes import pad_dim
from autodiff.tape import anomaly
from autodiff.tape.composites.folding import FoldedNode
from autodiff.tape.graph import GradNode, Leaf, Patch, ResultCotangent, RuleNode, Zero
from autodiff.tape.modes import autocasting, mode, set_grad_enabled
from autodiff.tape.record import apply, apply_view, context_of
from dispatch import execute
from dispatch import primitives as P
from dispatch.errors import ArgumentError, DTypeError, GradientError, UnsupportedError
from dispatch.layout import Layout, Shape, replaced
from dispatch.tensor import DispatchTensor, fills_storage, new_tensor

if TYPE_CHECKING:
    from autodiff.autograd.folded import Folds
    from autodiff.tensor_class import Tensor

    Tensors = Tensor | Iterable[Tensor]
    Seeds = Tensor | Sequence[Tensor | None] | None

_FEW_PATCHES = 4
_parents = attrgetter("parents")


def backward(
    tensors: Tensors,
    grad_tensors: Seeds = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensors | None = None,
    folds: Folds | None = None,
) -> None:
    """Add the gradient of `tensors` to the `.grad` of every leaf, or of `inputs` alone."""
    _refuse_in_a_transform()
    wanted = None if inputs is None else {_node_of(x, "an input"): x for x in listed(inputs)}
    if wanted is not None and not wanted:
        raise GradientError("backward: inputs cannot be empty; leave it out to fill the .grad of every leaf")
    seeds = _seeds(tensors, grad_tensors)
    nodes = ancestors((node for node, _ in seeds), _parents if folds is None else folds.parents_of)
    # Unless outside code sees them, gradients belong to this pass, and the first leaf to claim one needs no copy.
    private = not create_graph and execute.active.capture is None and _are_private(nodes)
    claimed = {gradient.storage for _, gradient in seeds}

    def accumulate(node: Any, gradient: Tensor) -> None:
        tensor = wanted[node] if wanted else node.tensor()
        if tensor is not None and tensor.requires_grad and node.retained is None:
            owned = private and gradient.storage not in claimed
            if accumulate_grad(tensor, gradient, create_graph, owned):
                claimed.add(gradient.storage)

    walk(nodes, seeds, wanted, accumulate, retain_graph, create_graph, folds=folds)


def _refuse_in_a_transform() -> None:
    if execute.active.capture is not None and execute.active.capture.is_transform:
        raise UnsupportedError(
            "under vmap or scan, a backward pass cannot fill a .grad; use func.grad or autograd.grad"
        )


def _are_private(nodes: list[GradNode]) -> bool:
    return {RuleNode, FoldedNode, Leaf}.issuperset(map(type, nodes)) and not any(map(attrgetter("hooks"), nodes))


accumulating = threading.RLock()  # threads may run backward into the same leaves


def accumulate_grad(tensor: Tensor, gradient: Tensor, create_graph: bool, owned: bool = False) -> bool:
    """Add to `tensor.grad`. An `owned` gradient may become `.grad` without a copy; the answer says if it did."""
    _refuse_in_a_transform()
    is_sparse = gradient.is_sparse
    gradient = gradient.to(tensor.device, tensor.dtype) if is_sparse else fit(gradient, tensor.layout)
    with accumulating:
        existing = tensor.grad
        if existing is not None and (create_graph or existing.is_sparse):
            tensor.grad = existing + gradient
        elif existing is not None:
            existing.add_(gradient.to_dense() if is_sparse else gradient)
        elif owned and fills_storage(gradient) and not gradient.storage.refusal:
            tensor.grad = new_tensor(gradient.storage, gradient.layout.dense)
            return True
        else:
            tensor.grad = gradient.clone()  # the gradient may be shared, and `.grad` will be changed in place
    return False


def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Seeds = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """The gradient of `outputs` with respect to each of `inputs`. Only `retain_grad` fills a `.grad`."""
    if not only_inputs:
        raise GradientError("grad: only_inputs=False is not supported; call backward() to fill .grad")
    if is_grads_batched:
        from autodiff.autograd.batching import vmap  # which imports this module

        options = retain_graph, create_graph, True, allow_unused, False, materialize_grads
        return vmap(lambda seeds: grad(outputs, inputs, seeds, *options))(_seeds_of_a_batch(grad_outputs))
    if materialize_grads and allow_unused is False:
        raise ArgumentError("grad: materialize_grads=True gives zeros for unused inputs, so leave allow_unused out")
    tensors = listed(inputs)
    if not tensors:
        raise ArgumentError("grad: inputs cannot be empty; a generator such as .parameters() can be read only once")
    nodes = [_node_of(x, "an input") for x in tensors]
    found: dict[GradNode, Tensor] = {}
    propagate(_seeds(outputs, grad_outputs), set(nodes), found.__setitem__, retain_graph, create_graph)
    for position, (tensor, node) in enumerate(zip(tensors, nodes)):
        if node not in found and materialize_grads:
            found[node] = zeros_like(tensor, requires_grad=create_graph)
        elif node not in found and not allow_unused:
            raise GradientError(f"grad: the outputs do not depend on input {position}; pass allow_unused=True for None")
    return tuple(found.get(node) for node in nodes)


def _seeds_of_a_batch(given: Seeds) -> list[Tensor]:
    seeds = listed(given)
    if any(x is None for x in seeds):
        raise ArgumentError("grad: with is_grads_batched, each output needs a batch of gradients in grad_outputs")
    return seeds


def listed(tensors: Any) -> list[Any]:
    return list(tensors) if isinstance(tensors, Iterable) and not isinstance(tensors, DispatchTensor) else [tensors]


def _node_of(tensor: Tensor, role: str) -> GradNode:
    if not isinstance(tensor, DispatchTensor):
        raise GradientError(f"{role} of a gradient must be a tensor, not {type(tensor).__name__}")
    node: GradNode | None = context_of(tensor).node
    if node is None:
        raise GradientError(
            f"{role} of the gradient, a {tensor.layout}, does not require grad. Call requires_grad_() on the "
            "tensors to differentiate by, and compute outside no_grad"
        )
    return node


def _seeds(outputs: Tensors, given: Seeds) -> list[tuple[GradNode, Tensor]]:
    tensors = listed(outputs)
    gradients: list[Any] = [None] * len(tensors) if given is None else listed(given)
    if len(gradients) != len(tensors):
        raise GradientError(f"backward got {len(gradients)} gradients for {len(tensors)} outputs")
    seeds: list[tuple[GradNode, Any]] = []
    for tensor, gradient in zip(tensors, gradients):
        node = _node_of(tensor, "an output")
        if gradient is None and tensor.layout.size != 1:
            raise GradientError(f"backward needs a scalar, not a {tensor.layout}; take .sum(), or pass its gradient")
        if not isinstance(gradient, DispatchTensor | None):
            raise DTypeError(f"backward: a gradient must be a tensor or None, not {type(gradient).__name__}")
        if gradient is not None and gradient.shape != tensor.shape:
            raise GradientError(f"backward got a gradient {gradient.layout} for an output {tensor.layout}")
        seeds.append((node, ones_like(tensor) if gradient is None else gradient))
    return seeds


def ancestors(
    roots: Iterable[GradNode], parents_of: Callable[[GradNode], Sequence[GradNode]] = _parents
) -> list[GradNode]:
    """The roots and every node that they depend on, oldest first."""
    seen = set(roots)
    pending = list(seen)
    while pending:
        for parent in parents_of(pending.pop()):
            if parent not in seen:
                seen.add(parent)
                pending.append(parent)
    return sorted(seen, key=attrgetter("order"))


def propagate(
    seeds: list[tuple[GradNode, Tensor]],
    wanted: Any,
    deliver: Callable[[GradNode, Tensor], None],
    retain_graph: bool | None,
    create_graph: bool,
) -> None:
    """Call `deliver` with the whole, dense gradient of each node in `wanted`, or of each leaf if that is None."""
    nodes = ancestors(node for node, _ in seeds)
    walk(nodes, seeds, wanted, lambda node, total: deliver(node, total.to_dense()), retain_graph, create_graph)


def walk(
    nodes: list[GradNode],
    seeds: list[tuple[GradNode, Tensor]],
    wanted: Any,
    deliver: Callable[[GradNode, Tensor], None],
    retain_graph: bool | None,
    create_graph: bool,
    sums: Sums | None = None,
    folds: Folds | None = None,
) -> None:
    """Visit `nodes` from last to first. Cotangents for a node that is not among them stay in `sums`."""
    useful = None if wanted is None else _leading_to(wanted, nodes)
    keep = create_graph if retain_graph is None else retain_graph
    checked = anomaly.enabled
    sums = sums or Sums()
    with set_grad_enabled(create_graph), autocasting(()):
        for node, gradient in seeds:
            if useful is None or node in useful:
                sums.add(node, gradient)
        for node in reversed(nodes):
            if folds and node in folds:
                folds.send_back(node, sums, keep)
                continue
            total = sums.pop(node) if sums.patches or sums.sparse else sums.dense.pop(node, None)
            if total is None:
                continue
            if node.hooks or node.retained:
                total = _observed(node, total, create_graph)
            if isinstance(node, Leaf) if wanted is None else node in wanted:
                deliver(node, total)
            parents = node.parents
            needed = [True] * len(parents) if useful is None else [parent in useful for parent in parents]
            if True in needed:
                cotangents = anomaly.checked_backward(node, total, needed) if checked else node.backward(total, needed)
                if not keep:
                    node.release()
                for parent, cotangent, is_needed in zip(parents, cotangents, needed):
                    if is_needed and cotangent is not None:
                        sums.add(parent, cotangent)
                del cotangents, cotangent  # or they would stay alive through the next node's work


def _leading_to(wanted: Any, nodes: list[GradNode]) -> set[GradNode]:
    useful: set[GradNode] = set(wanted)
    for node in nodes:
        if not useful.isdisjoint(node.parents):
            useful.add(node)
    return useful


def _observed(node: GradNode, gradient: Tensor, create_graph: bool) -> Tensor:
    """Run a node's hooks, and then honour `retain_grad`."""
    for hook in list(node.hooks.values()) if node.hooks else ():
        changed: Any = hook(gradient)
        if changed is None:
            continue
        if _described(changed) != _described(gradient):
            raise GradientError(
                f"a hook on the gradient of {node.name} must return None or a {_described(gradient)}, "
                f"not a {_described(changed)}"
            )
        gradient = changed
    if node.retained is not None and (tensor := node.retained()) is not None:
        accumulate_grad(tensor, gradient, create_graph)
    return gradient


def _described(value: Any) -> str:
    return f"{value.layout} on {value.device}" if isinstance(value, DispatchTensor) else type(value).__name__


def fit(gradient: Tensor, layout: Layout) -> Tensor:
    """Undo the broadcast, the cast and the move that an operand went through, so that no rule has to."""
    have = gradient.layout
    if have.shape != layout.shape:
        total = apply(P.sum, (gradient,), _broadcast_dims(have.shape, layout.shape))
        gradient = apply_view(P.reshape, total, (tuple(layout.shape),))
    if have.dtype is not layout.dtype or have.device is not layout.device:
        gradient = gradient.to(layout.device, layout.dtype)
    return gradient


@lru_cache(maxsize=1 << 10)
def _broadcast_dims(wide: Shape, shape: Shape) -> tuple[Shape]:
    added = len(wide) - len(shape)
    return (tuple(d for d, n in enumerate(wide) if d < added or n != shape[d - added]),)


class Sums:
    """For each node, the sum of the cotangents that have arrived so far."""

    __slots__ = ("dense", "patches", "sparse")

    def __init__(self) -> None:
        self.dense: dict[GradNode, Any] = {}  # a tensor, or for a joint node {position: tensor}
        self.patches: dict[GradNode, dict[tuple[int, int, int], Tensor]] = {}
        self.sparse: dict[GradNode, Any] = {}  # only leaves get these

    def add(self, node: GradNode, cotangent: Any) -> None:
        if isinstance(cotangent, DispatchTensor):
            fitted = cotangent if cotangent.layout is node.layout else fit(cotangent, node.layout)  # type: ignore[arg-type]
            if node in self.dense:
                _add_into(self.dense, node, fitted)  # type: ignore[arg-type]
            else:
                self.dense[node] = fitted
        elif isinstance(cotangent, ResultCotangent):
            _add_into(self.dense.setdefault(node, {}), *cotangent)
        elif isinstance(cotangent, Zero):
            self.patches.setdefault(node, {})
        elif isinstance(cotangent, SparseBase):
            self.sparse[node] = self.sparse[node] + cotangent if node in self.sparse else cotangent
        else:
            dim, start, gradient = cotangent
            _add_into(self.patches.setdefault(node, {}), (dim, start, gradient.shape[dim]), gradient)

    def pop(self, node: GradNode) -> Any:
        """The whole gradient, or None if no cotangent arrived."""
        if node in self.sparse:
            if node not in self.dense and node not in self.patches:
                return self.sparse.pop(node)
            self.add(node, self.sparse.pop(node).to_dense())
        if node in self.patches:
            layout = node.layout
            patches = self.patches.pop(node)
            if len(patches) <= _FEW_PATCHES and _is_recorded_alone(layout):
                for (dim, start, _), gradient in patches.items():
                    self.add(node, _placed(Patch(dim, start, gradient), layout))
            else:
                for run in _disjoint_runs(patches):
                    self.add(node, _joined(run, layout))
            if node not in self.dense:
                return zeros(layout.shape, dtype=layout.dtype, device=layout.device)
        return self.dense.pop(node, None)


def _add_into(sums: dict[Any, Any], key: Any, cotangent: Tensor) -> None:
    if key not in sums:
        sums[key] = cotangent
    elif (
        cotangent.layout.strides[-2:-1] == (1,)
        and sums[key].layout is cotangent.layout
        and execute.active.capture is None
    ):
        sums[key] = apply(P.add, (sums[key].mT, cotangent.mT)).mT  # a weight's cotangents are transposed, and stay so
    else:
        sums[key] = apply(P.add, (sums[key], cotangent))


def _disjoint_runs(patches: dict[tuple[int, int, int], Tensor]) -> list[list[Patch]]:
    """Deal the patches into few runs, each along one dimension, in order and without overlap."""
    runs: list[list[Patch]] = []
    for dim, start, length in sorted(patches):
        after = (r for r in runs if r[-1].dim == dim and r[-1].start + r[-1].gradient.shape[dim] <= start)
        if (run := next(after, None)) is None:
            runs.append(run := [])
        run.append(Patch(dim, start, patches[dim, start, length]))
    return runs


def _is_recorded_alone(layout: Layout) -> bool:
    """Whether lazy mode records this pass operation by operation, as it does when a slice keeps moving."""
    active = execute.active
    return active.lazy and active.capture is None and not mode.enabled and not active.traces[layout.device].skipping


def _placed(patch: Patch, layout: Layout) -> Tensor:
    """The same as padding, with the start as an operand, which a plan takes at run time."""
    dim, start, gradient = patch
    index = apply(P.arange, (), (layout.shape[dim], gradient.device)) - start
    index = index.reshape(replaced([1] * layout.ndim, dim, -1))
    nearest = index.clamp(0, gradient.shape[dim] - 1)
    return apply(P.where, (index == nearest, apply(P.gather, (gradient, nearest.expand(layout.shape)), (dim,)), 0))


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
