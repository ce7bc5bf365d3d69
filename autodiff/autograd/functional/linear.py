"""A function's derivative at one point, as a linear map that can be applied in either direction."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from autodiff import trees
from autodiff.autograd import engine
from autodiff.autograd.graph import Leaf, Node
from autodiff.autograd.modes import inference_mode, mode, set_grad_enabled
from autodiff.autograd.record import context_of
from autodiff.functions.creation import arange, zeros, zeros_like
from autodiff.functions.shapes import stack
from dispatch.errors import ArgumentError, DTypeError, ShapeError
from dispatch.tensor import DispatchTensor, Enabled

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor

_finished: weakref.WeakSet[Node] = weakref.WeakSet()
"""The stand-ins of functions that have returned. No enclosing computation can differentiate by them."""


class Derivative:
    """Runs `function(*arguments)` once. Arguments and outputs are tensors, nested in tuples, lists and dicts.

    With `create_graph` of None, results are tracked exactly when something outside could differentiate them.
    Products and Jacobians are flat lists, in the order of `inputs` or `outputs`.
    """

    def __init__(
        self,
        operation: str,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        *,
        has_aux: bool = False,
        create_graph: bool | None = None,
    ) -> None:
        self.operation = operation
        outer = mode.enabled if create_graph is None else create_graph
        with inference_mode(False):
            self.arguments = trees.mapped(lambda x: self._stand_in(x, outer), tuple(arguments))
            self.inputs: list[Tensor] = trees.leaves(self.arguments)
            self._nodes: list[Any] = [
                x.context.node for x in self.inputs
            ]  # now, since the function may write to its inputs
            answer = function(*self.arguments)
        _finished.update(self._nodes)
        if has_aux and not (isinstance(answer, tuple) and len(answer) == 2):
            raise ArgumentError(f"{operation}: with has_aux=True the function must return (output, aux)")
        self.output: Any = answer[0] if has_aux else answer
        self.aux: Any = answer[1] if has_aux else None
        self.outputs: list[Tensor] = trees.leaves(self.output)
        for x in self.outputs:
            if not isinstance(x, DispatchTensor):
                raise DTypeError(f"{operation}: the function must return tensors, not {type(x).__name__}")
        self.tracked = outer and (bool(create_graph) or self._reaches_outside(answer))

    def _stand_in(self, x: Any, outer: bool) -> Tensor:
        """A tensor with a node of its own, so that other uses of `x` count as constants."""
        if not isinstance(x, DispatchTensor) or not x.dtype.is_floating_point:
            given = x.layout if isinstance(x, DispatchTensor) else type(x).__name__
            raise DTypeError(f"{self.operation}: can differentiate only by floating tensors, not by a {given}")
        tensor: Any = x
        if outer and tensor.requires_grad:
            return tensor.clone()
        return tensor.detach().requires_grad_(checkpointing=tensor.autodiff.checkpointing)

    def _reaches_outside(self, answer: Any) -> bool:
        roots = [node for x in trees.tensors(answer) if (node := context_of(x).node) is not None]
        return any(isinstance(node, Leaf) and node not in _finished for node in engine.ancestors(roots))

    def released(self, tree: Any) -> Any:
        """Values that the function returned, without a graph that nothing could use."""
        return tree if self.tracked else trees.mapped(lambda x: x.detach() if hasattr(x, "detach") else x, tree)

    def vectors(self, like: Any, given: Any, role: str) -> list[Tensor]:
        """The tensors in `given`, checked to be nested and shaped as in `like`."""
        found = trees.matching(like, given)
        if found is None or not all(isinstance(x, DispatchTensor) for x in found):
            raise ArgumentError(f"{self.operation}: needs one tensor for each {role}, nested in the same way")
        for x, vector in zip(trees.leaves(like), found):
            if vector.shape != x.shape:
                raise ShapeError(f"{self.operation}: got a {vector.layout} for an {role} that is a {x.layout}")
        return found

    def _tracks(self, vectors: Sequence[Tensor | None], create_graph: bool | None) -> bool:
        if create_graph is not None:
            return create_graph
        return mode.enabled and (self.tracked or any(x is not None and x.requires_grad for x in vectors))

    def pull(
        self, cotangents: Sequence[Tensor | None], create_graph: bool | None = None, retain_graph: bool = True
    ) -> list[Tensor | None]:
        """The vector-Jacobian product. None stands for zero."""
        tracks = self._tracks(cotangents, create_graph)
        return _gradients(self.outputs, cotangents, self._nodes, retain_graph or tracks, tracks)

    def pusher(self) -> Callable[..., list[Tensor | None]]:
        """A function for Jacobian-vector products. `pull` is linear, so its own gradient is the transposed map."""
        with inference_mode(False):
            dummies = [zeros_like(x, requires_grad=True) if x.requires_grad else None for x in self.outputs]
            outer, mode.transposing = mode.transposing, True
            try:
                pulled = self.pull(dummies, create_graph=True)
            finally:
                mode.transposing = outer
        nodes = [None if x is None else x.context.node for x in dummies]

        def push(tangents: Sequence[Tensor | None], create_graph: bool | None = None) -> list[Tensor | None]:
            return _gradients(pulled, tangents, nodes, True, self._tracks(tangents, create_graph))

        return push

    def jacobian(self, create_graph: bool | None = None, *, forward: bool = False) -> list[list[Tensor | None]]:
        """For each output and input, a block with the output's shape and then the input's. None stands for zero."""
        product, sources = (self.pusher(), self.inputs) if forward else (self.pull, self.outputs)
        lines = [[product(unit, create_graph) for unit in _units(sources, i)] for i in range(len(sources))]

        def block(i: int, j: int) -> Tensor | None:
            parts: list[Any] = [line[i] for line in lines[j]] if forward else [line[j] for line in lines[i]]
            if not parts or any(part is None for part in parts):
                return None
            return stack(parts, -1 if forward else 0).reshape(self._block_shape(i, j))

        with set_grad_enabled(mode.enabled or bool(create_graph)):
            return [[block(i, j) for j in range(len(self.inputs))] for i in range(len(self.outputs))]

    def _block_shape(self, i: int, j: int) -> tuple[int, ...]:
        return (*self.outputs[i].shape, *self.inputs[j].shape)

    def dense(self, blocks: list[list[Tensor | None]]) -> list[list[Tensor]]:
        """A Jacobian with its zero blocks written out."""
        return [
            [
                zeros(self._block_shape(i, j), dtype=x.dtype, device=x.device) if block is None else block
                for j, (x, block) in enumerate(zip(self.inputs, row))
            ]
            for i, row in enumerate(blocks)
        ]


def or_zeros(found: Sequence[Tensor | None], like: Sequence[Tensor]) -> list[Tensor]:
    return [zeros_like(x) if value is None else value for value, x in zip(found, like)]


def _units(tensors: Sequence[Tensor], chosen: int) -> Any:
    """For each element of one tensor, the vector that is 1 there and 0 everywhere else."""
    x = tensors[chosen]
    places = arange(x.layout.size, device=x.device).reshape(x.shape)
    for place in range(x.layout.size):
        yield [(places == place).to(x.dtype) if other == chosen else None for other in range(len(tensors))]


def _gradients(
    outputs: Sequence[Tensor | None],
    vectors: Sequence[Tensor | None],
    nodes: Sequence[Node | None],
    retain_graph: bool,
    create_graph: bool,
) -> list[Tensor | None]:
    seeds = [
        (context.node, vector)
        for x, vector in zip(outputs, vectors)
        if x is not None and vector is not None and isinstance(context := context_of(x), Enabled)
    ]
    found: dict[Any, Tensor] = {}
    engine.propagate(seeds, set(nodes), found.__setitem__, retain_graph, create_graph)
    if not create_graph:
        found = {node: gradient.detach() for node, gradient in found.items()}  # a vector may come through untouched
    return [found.get(node) for node in nodes]
