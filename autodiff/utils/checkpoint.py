"""Trades time for memory: a block keeps only its inputs, and runs again when backward needs its values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from autodiff.base import trees
from autodiff.base.variants import unpaired
from autodiff.functions.generator import default_generator
from autodiff.tape import graph
from autodiff.tape.graph import Leaf, Node, Saved
from autodiff.tape.modes import autocasting, inference_mode, mode
from dispatch import execute
from dispatch.errors import ArgumentError, GradientError, UnsupportedError
from dispatch.tensor import Storage

__all__ = ["checkpoint", "checkpoint_sequential"]

_RandomState = tuple[int, int]


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    **kwargs: Any,
) -> Any:
    """`function(*args, **kwargs)`, without keeping the values that it saves for backward.

    The second run draws the same random numbers. Either value of `use_reentrant` gives the same behaviour.
    """
    for option in ("context_fn", "determinism_check", "debug", "early_stop"):
        if option in kwargs:
            raise UnsupportedError(f"checkpoint: {option} is not supported; leave it out")
    if not mode.enabled or execute.is_dry_run():
        return function(*args, **kwargs)
    execute.refuse_capture("checkpoint", "one plan would keep the values that it is meant to free")
    passed, autocast = _snapshot((args, kwargs)), mode.autocast

    def again() -> Any:
        args, kwargs = _snapshot(passed)
        with autocasting(autocast):
            return function(*args, **kwargs)

    block = _Block(again, trees.tensors(passed), preserve_rng_state)
    output, saved, leaves = _traced(lambda: function(*args, **kwargs))
    block.replace(saved, leaves)
    execute.cut()  # in one plan, the second run would be found to repeat the first, whose values would be kept
    return output


def checkpoint_sequential(
    functions: Iterable[Callable[..., Any]], segments: int, input: Any, use_reentrant: bool | None = None, **kwargs: Any
) -> Any:
    """Run layers one after another in `segments` groups, and checkpoint each group but the last."""
    layers = list(functions)
    if not 1 <= segments <= len(layers):
        raise ArgumentError(f"checkpoint_sequential: segments must be from 1 to {len(layers)}, not {segments}")
    size = len(layers) // segments
    last = size * (segments - 1)
    for start in range(0, last, size):
        input = checkpoint(functools.partial(_in_turn, layers[start : start + size]), input, **kwargs)
    return _in_turn(layers[last:], input)


def _in_turn(layers: Sequence[Callable[..., Any]], value: Any) -> Any:
    for layer in layers:
        value = layer(value)
    return value


def _snapshot(tree: Any) -> Any:
    """New containers with the same contents, since callers often append to a list that they have passed."""
    return trees.mapped(lambda leaf: leaf, tree)


class _Block:
    """One checkpointed call. Its graph is the ordinary one, except that saved values are fetched from here."""

    def __init__(self, call: Callable[[], Any], inputs: list[Any], preserve_rng_state: bool) -> None:
        self.call = call
        self.random_state = (default_generator.key, default_generator.counter) if preserve_rng_state else None
        self.watched = [Saved(unpaired(x), None) for x in inputs]
        self.fresh: dict[int, Saved] = {}

    def replace(self, saved: list[Saved], leaves: set[Leaf]) -> None:
        """Stand in for the values that the first run saved."""
        self.forms, self.leaves = _forms(saved), leaves
        self.watched += [Saved(x, None) for leaf in leaves if (x := leaf.tensor()) is not None]
        for position, value in enumerate(saved):
            value.storage = functools.partial(self.take, position)

    def take(self, position: int, user: Node) -> Storage:
        """Each value is handed over once, so that memory is freed as backward goes."""
        if position not in self.fresh:
            self._run_again(user)
        return self.fresh.pop(position).restore(user).storage

    def _run_again(self, user: Node) -> None:
        for value in self.watched:
            value.restore(user)  # raises if an input or a parameter has changed
        execute.cut()  # or one lazy plan might run every block again at once, and hold all their values
        with inference_mode(False), _drawing_from(self.random_state):
            _, saved, leaves = _traced(self.call)
        if _forms(saved) != self.forms or not leaves <= self.leaves:
            raise GradientError(
                f"checkpoint: the function did something else when backward through {user.name} ran it again. "
                "It must use the same parameters, shapes and branches both times"
            )
        for value in saved:
            value.context = None  # lets go of the second run's graph
        self.fresh = dict(enumerate(saved))


def _traced(call: Callable[[], Any]) -> tuple[Any, list[Saved], set[Leaf]]:
    """The call's output, what its operations saved, in order, and the older leaves that they used."""
    start = graph.next_order()
    output = call()
    pending = [node for x in trees.tensors(output) if (node := x.autodiff.node) is not None]
    seen: set[Node] = set()
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending.extend(node.parents if node.order > start else ())
    inside = sorted((node for node in seen if node.order > start), key=lambda node: node.order)
    leaves = {node for node in seen if isinstance(node, Leaf) and node.order < start}
    return output, [value for node in inside for value in node.saved()], leaves


def _forms(saved: Sequence[Saved]) -> list[tuple[Any, ...]]:
    return [(x.layout.shape, x.layout.strides, x.layout.dtype, x.layout.device, x.offset) for x in saved]


@contextmanager
def _drawing_from(state: _RandomState | None) -> Iterator[None]:
    if state is None:
        yield
        return
    outer = default_generator.key, default_generator.counter
    default_generator.key, default_generator.counter = state
    try:
        yield
    finally:
        default_generator.key, default_generator.counter = outer
