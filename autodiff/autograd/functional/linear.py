"""A function's derivative at one point, as a linear map that can be applied in either direction."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from autodiff.autograd import engine
from autodiff.base import trees
from autodiff.base.variants import Paired
from autodiff.functions.creation import arange, zeros, zeros_like
from autodiff.functions.shapes import stack
from autodiff.tape.graph import EntryNode, GradNode, Leaf, finished
from autodiff.tape.modes import inference_mode, mode, set_grad_enabled
from autodiff.tape.record import context_of
from dispatch.errors import ArgumentError, DTypeError, ShapeError, UnsupportedError
from dispatch.tensor import DispatchTensor, Enabled
from dispatch.wording import not_for_complex

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor

_ELEMENTS_AT_ONCE = 1 << 25  # a Jacobian's passes are batched, in chunks that compute about this many elements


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
        finished.update(self._nodes)
        if has_aux and not (isinstance(answer, tuple) and len(answer) == 2):
            raise ArgumentError(f"{operation}: with has_aux=True the function must return (output, aux)")
        self.output: Any = answer[0] if has_aux else answer
        self.aux: Any = answer[1] if has_aux else None
        self.outputs: list[Tensor] = trees.leaves(self.output)
        for x in self.outputs:
            if not isinstance(x, DispatchTensor):
                raise DTypeError(f"{operation}: the function must return tensors, not {type(x).__name__}")
            if x.dtype.is_complex:
                raise not_for_complex(operation)
        self.tracked = outer and (bool(create_graph) or self._reaches_outside(answer))

    def _stand_in(self, x: Any, outer: bool) -> Tensor:
        """A tensor with a node of its own, so that other uses of `x` count as constants."""
        if isinstance(x, Paired):
            raise not_for_complex(self.operation)
        if not isinstance(x, DispatchTensor) or not x.dtype.is_floating_point:
            given = x.layout if isinstance(x, DispatchTensor) else type(x).__name__
            raise DTypeError(f"{self.operation}: can differentiate only by floating tensors, not by a {given}")
        tensor: Any = x
        if outer and tensor.requires_grad:
            return tensor.clone()
        return tensor.detach().requires_grad_(checkpointing=tensor.autodiff.checkpointing)

    def _reaches_outside(self, answer: Any) -> bool:
        roots = [node for x in trees.tensors(answer) if (node := context_of(x).node) is not None]
        return any(isinstance(node, Leaf | EntryNode) and node not in finished for node in engine.ancestors(roots))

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

    def jacobian(
        self, create_graph: bool | None = None, *, forward: bool = False, chunk_size: int | None = None
    ) -> list[list[Tensor | None]]:
        """For each output and input, a block with the output's shape and then the input's. None stands for zero."""
        product, sources = (self.pusher(), self.inputs) if forward else (self.pull, self.outputs)
        chunk_size = chunk_size or max(_ELEMENTS_AT_ONCE // self._graph_size(), 1)

        def block(i: int, j: int) -> Tensor | None:
            found = lines[j][i] if forward else lines[i][j]
            return None if found is None else found.movedim(0, -forward).reshape(self._block_shape(i, j))

        with set_grad_enabled(mode.enabled or bool(create_graph)):
            lines = [
                _of_units(partial(product, create_graph=create_graph), sources, i, chunk_size)
                for i in range(len(sources))
            ]
            return [[block(i, j) for j in range(len(self.inputs))] for i in range(len(self.outputs))]

    def _graph_size(self) -> int:
        """About how many elements one pass makes."""
        roots = [node for x in self.outputs if (node := context_of(x).node) is not None]
        return 1 + sum(node.layout.size for node in engine.ancestors(roots))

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


def _of_units(product: Callable[..., Any], tensors: Sequence[Tensor], chosen: int, chunk_size: int) -> list[Any]:
    """The stacked products with the one-hot vectors, one for each element of `tensors[chosen]`."""
    from autodiff.autograd.batching import vmap  # which imports the planner, and `import autodiff` should not

    x = tensors[chosen]
    places = arange(x.layout.size, device=x.device)

    def of_unit(place: Tensor) -> Any:
        unit = (places == place).reshape(x.shape).to(x.dtype)
        return product([unit if other == chosen else None for other in range(len(tensors))])

    try:
        return vmap(of_unit, randomness="same", chunk_size=chunk_size)(places)
    except UnsupportedError:  # a user's backward pass that reads values, as through NumPy, takes one vector at a time
        return [None if parts[0] is None else stack(parts) for parts in zip(*map(of_unit, places))]


def _gradients(
    outputs: Sequence[Tensor | None],
    vectors: Sequence[Tensor | None],
    nodes: Sequence[GradNode | None],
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
