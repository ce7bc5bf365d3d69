"""`scan`: a loop whose step runs once, on stand-ins, and is then a plan.

That one run leaves a graph of primitives and a gradient graph. Walking the gradient graph captures more primitives,
which are the step of another scan. That scan runs the other way and is the backward pass. It computes the forward step
again from its carries, so only those are kept. Being a scan, it has a backward pass of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from autodiff.autograd import engine
from autodiff.autograd.batching.gradients import split
from autodiff.autograd.batching.steps import Port, StepCapture, blocks_per_draw
from autodiff.base import trees
from autodiff.functions.creation import zeros
from autodiff.tape.graph import GradNode, JointNode, ResultNode, Saved, freed
from autodiff.tape.modes import mode
from autodiff.tape.record import context_of
from dispatch.errors import ArgumentError, DTypeError, ShapeError, UnsupportedError
from dispatch.layout import Layout, layout_of
from dispatch.plan import loops
from dispatch.tensor import DispatchTensor, Enabled
from dispatch.wording import type_name

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    carry: Any,
    xs: Any = None,
    *,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """The last carry and the stacked `y`, from `carry, y = step(carry, x)` for each `x` in `xs`.

    All four are tensors or None, in any containers. Without `xs`, `length` says how many steps to take. The step's
    Python runs once, so it must compute the same from the same, and change nothing outside.
    """
    carries, sequences = _tensors_of(carry, "the carry"), _tensors_of(xs, "xs")
    length, capture = _length_of(sequences, length), StepCapture()
    with capture.entered():
        carried, carried_ports = capture.inputs([x.layout for x in carries], [True] * len(carries))
        sliced, sliced_ports = capture.inputs([*map(_one_step, sequences)], [x.requires_grad for x in sequences])
        answer = step(_with_tensors(carry, carried), _with_tensors(xs, sliced))
        if not isinstance(answer, tuple | list) or len(answer) != 2:
            raise ArgumentError(f"scan: the step must return (carry, y), not a {type_name(answer)}; y may be None")
        next_ports = capture.outputs(_next_carries(carry, answer[0], carries))
        output_ports = capture.outputs(_tensors_of(answer[1], "y"))
    key_ports, keys = capture.keys(length, reverse)
    whole = _Scan(capture, carried_ports, sliced_ports + key_ports, next_ports, output_ports, length, reverse)
    results = whole.run(carries, sequences + keys, capture.checks())
    return _with_tensors(carry, results[: len(carries)]), _with_tensors(answer[1], results[len(carries) :])


def _tensors_of(tree: Any, role: str) -> list[Tensor]:
    found = [x for x in trees.leaves(tree) if x is not None]
    if others := [type_name(x) for x in found if not isinstance(x, DispatchTensor)]:
        raise DTypeError(f"scan: {role} holds a {others[0]}; make it a tensor, as with autodiff.tensor()")
    return found


def _with_tensors(tree: Any, tensors: Sequence[Tensor]) -> Any:
    remaining = iter(tensors)
    return trees.mapped(lambda x: x if x is None else next(remaining), tree)


def _one_step(x: Tensor) -> Layout:
    return layout_of(x.shape[1:], x.dtype, x.device)


def _length_of(sequences: list[Tensor], length: int | None) -> int:
    if any(x.ndim == 0 for x in sequences):
        raise ShapeError(
            "scan: each tensor of xs needs a first dimension to step along; let the step close over a scalar"
        )
    lengths = [x.shape[0] for x in sequences] + [length] * (length is not None)
    if len(set(lengths)) != 1 or type(lengths[0]) is not int or lengths[0] < 0:
        raise ShapeError(f"scan: needs one length, from the first dimension of xs or from `length`, but has {lengths}")
    return lengths[0]


def _next_carries(carry: Any, returned: Any, carries: list[Tensor]) -> list[Tensor]:
    leaves = trees.matching(carry, returned)
    if leaves is None or [x is None for x in leaves] != [x is None for x in trees.leaves(carry)]:
        raise ArgumentError("scan: the step must return a carry that is nested like the one that it was given")
    for old, new in zip(carries, found := _tensors_of(leaves, "the next carry")):
        if new.layout.dense is not old.layout.dense:
            raise ShapeError(
                f"scan: a carry starts as a {old.layout} on {old.device}, but the step returns a {new.layout} on "
                f"{new.device}; start it with the shape and dtype that it will have"
            )
    return found


class _Scan(NamedTuple):
    capture: StepCapture
    carried: list[Port]
    sliced: list[Port]
    next: list[Port]
    outputs: list[Port]
    length: int
    reverse: bool

    def run(self, carries: list[Tensor], sequences: list[Tensor], checks: Sequence[Any] = ()) -> list[Tensor]:
        """The last carries, then the outputs."""
        roots = [port.gradient for port in (*self.next, *self.outputs) if port.gradient]
        inside, border = split(self.capture.first_order, roots) if mode.enabled else ([], [])
        ports = {port.gradient for port in (*self.carried, *self.sliced)}
        shared = [node for node in border if node not in ports]
        is_tracked = mode.enabled and bool(shared or any(x.requires_grad for x in (*carries, *sequences)))
        whole = self._replace(outputs=self.outputs + self.carried) if is_tracked else self
        graph, constants = self.capture.step_graph(self.carried + self.sliced, whole.next + whole.outputs, checks)
        loop = loops.Loop.of(graph, len(carries), len(sequences), self.length, self.reverse)
        results = loops.run(loop, [*carries, *sequences, *constants])
        if is_tracked:
            _Scanned(whole, inside, shared, carries, sequences, constants).adopt(results)
        return results[: len(self.next) + len(self.outputs)]


class _Scanned(JointNode):
    """A scan's gradient node. Its last results are the stacked carries that each step began with, for backward."""

    __slots__ = ("inside", "kept", "places", "scan", "shared")

    def __init__(self, scan: _Scan, inside: list[GradNode], shared: list[GradNode], *operands: list[Tensor]) -> None:
        carries, sequences, _ = operands
        self.scan, self.inside, self.shared = scan, inside, shared
        nodes: list[Any] = [context_of(x).node for x in (*carries, *sequences)] + shared
        self.places = [n for n, node in enumerate(nodes) if node is not None]  # each parent's index in `nodes`
        self.kept: Any = [[Saved(x, context_of(x)) for x in group] for group in operands[1:]]
        super().__init__("scan", nodes[self.places[0]].layout, [nodes[n] for n in self.places])

    def adopt(self, results: list[Tensor]) -> None:
        ports = self.scan.next + self.scan.outputs
        for position, (x, port) in enumerate(zip(results, ports)):
            if x.dtype.is_floating_point and (port.gradient or position < len(self.scan.next)):
                x.context = Enabled(ResultNode(self, position, x.layout))
        self.kept.append([Saved(x, None) for x in results[len(results) - len(self.scan.carried) :]])

    def release(self) -> None:
        self.kept = None

    def _restored(self) -> list[Tensor]:
        """What each step began with: its carries, and its slices."""
        if self.kept is None:
            raise freed(self)
        sequences, _, history = ([x.restore(self) for x in group] for group in self.kept)  # checks the constants too
        for position, x in enumerate(history, len(self.scan.next) + len(self.scan.outputs) - len(history)):
            x.context = (
                Enabled(ResultNode(self, position, x.layout)) if x.dtype.is_floating_point else x.detach().context
            )
        return history + sequences

    def backward(self, gradient: dict[int, Tensor], needed: Sequence[bool]) -> Sequence[Any]:
        scan, capture, began, count = self.scan, self.scan.capture, self._restored(), len(self.scan.carried)
        if capture.draws and capture.blocks_per_draw != blocks_per_draw():
            raise UnsupportedError("scan: its backward pass repeats its draws, so needs vmap's randomness='same'")
        wanted = [place for place, is_needed in zip(self.places, needed) if is_needed]
        inputs = [port.gradient for port in scan.carried + scan.sliced] + self.shared
        # The cotangents of floating carries are carried, and so are the sums for tensors that every step reads.
        floating = [n for n, port in enumerate(scan.carried) if port.gradient]
        summed = [n for n in wanted if n >= len(began)]
        stacked, given = (
            [n for n in wanted if count <= n < len(began) and inputs[n]],
            [n for n in gradient if n >= count],
        )
        starts = [gradient[n] if n in gradient else _zeros(inputs[n].layout) for n in floating]
        starts += [_zeros(inputs[n].layout) for n in summed]
        with capture.entered():
            carried, carried_ports = capture.inputs([x.layout for x in starts], [True] * len(starts))
            sliced, sliced_ports = capture.inputs([_one_step(gradient[n]) for n in given], [True] * len(given))
            roots = [(scan.next + scan.outputs)[n].gradient for n in floating + given]
            seeds = [(root, g) for root, g in zip(roots, carried[: len(floating)] + sliced) if root]
            cotangents = self._cotangents(seeds, [inputs[n] for n in floating + summed + stacked])
            for n in range(len(floating), len(starts)):
                cotangents[n] = cotangents[n] + carried[n]
            results = capture.outputs(cotangents)
        every_slice, outputs = scan.carried + scan.sliced + sliced_ports, results[len(starts) :]
        other_way = _Scan(
            capture, carried_ports, every_slice, results[: len(starts)], outputs, scan.length, not scan.reverse
        )
        found = dict(zip(floating + summed + stacked, other_way.run(starts, began + [gradient[n] for n in given])))
        return [found.get(place) for place in self.places]

    def _cotangents(self, seeds: list[tuple[GradNode, Tensor]], nodes: list[Any]) -> list[Tensor]:
        sums = engine.Sums()
        engine.walk(self.inside, seeds, {*nodes}, lambda *_: None, True, mode.enabled, sums)
        return [_zeros(node.layout) if (x := sums.pop(node)) is None else x.to_dense() for node in nodes]


def _zeros(layout: Layout) -> Tensor:
    return zeros(layout.shape, dtype=layout.dtype, device=layout.device)
