"""Activation checkpointing. A block's gradient graph is the ordinary one, but the values that it saves are dropped.

The first rule that asks for one runs the block again, with the same random numbers, and the values that this second
run saves stand in for the first's. `execute.fence` separates the two runs. Otherwise the compiler would eliminate
the second as a common subexpression, and keep the first's values after all.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from autodiff.autograd.batching import level
from autodiff.base import trees
from autodiff.base.variants import unpaired
from autodiff.functions.generator import default_generator
from autodiff.tape import graph
from autodiff.tape.graph import GradNode, Leaf, Saved
from autodiff.tape.modes import autocasting, inference_mode, mode
from dispatch import execute
from dispatch.errors import GradientError
from dispatch.graph.capture import Draws
from dispatch.tensor import Storage


def checkpointed(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], preserve_rng_state: bool = True
) -> Any:
    capture = execute.graph_capture()
    if not mode.enabled or (capture is not None and capture.is_transform):  # a scan recomputes each step anyway
        return function(*args, **kwargs)
    passed, autocast = _snapshot((args, kwargs)), mode.autocast

    def again() -> Any:
        args, kwargs = _snapshot(passed)
        with autocasting(autocast):
            return function(*args, **kwargs)

    block = _Block(again, trees.tensors(passed), preserve_rng_state)
    output, saved, leaves = _traced(lambda: function(*args, **kwargs))
    block.replace(saved, leaves)
    execute.fence()
    return output


def _snapshot(tree: Any) -> Any:
    """New containers with the same contents, since callers often append to a list that they have passed."""
    return trees.mapped(lambda leaf: leaf, tree)


class Bookmark:
    """The present place in the default generator's stream.

    While a compiled function is traced, the generator does not move, so there the place is a count of the call's draws.
    """

    def __init__(self) -> None:
        advance = default_generator.advance
        self._capture: Any = execute.graph_capture()
        if self._capture is None:
            self._draws = Draws(advance, key=advance(0))
        else:
            self._draws = self._capture.draws.setdefault(advance, Draws(advance))
        self._taken = self._draws.blocks

    @contextlib.contextmanager
    def revisited(self) -> Iterator[None]:
        """Inside the block, draws repeat those that followed the bookmark. Afterwards the stream is put back."""
        now = Bookmark()
        self._go()
        try:
            yield
        finally:
            now._go()

    def _go(self) -> None:
        if self._capture is not None and self._capture is execute.graph_capture():
            self._draws.blocks = self._taken
            return
        execute.refuse_capture("backward through an earlier checkpoint", "call the block inside too")
        if self._capture is not None and self._capture.is_real:
            self._capture.flush()  # the capture has already run, unless it is another thread's
        seed, first = self._draws.key
        default_generator.key, default_generator.counter = seed % 2**64, first + self._taken


class _Block:
    """One checkpointed call, from which its gradient nodes fetch their saved values."""

    def __init__(self, call: Callable[[], Any], inputs: list[Any], preserve_rng_state: bool) -> None:
        self.call, self.levels = call, level.levels()
        self.draws = Bookmark() if preserve_rng_state else None
        self.watched = [Saved(unpaired(x), None) for x in inputs]
        self.fresh: dict[int, Saved] = {}

    def replace(self, saved: list[Saved], leaves: set[Leaf]) -> None:
        """Stand in for the values that the first run saved."""
        self.forms, self.leaves = _forms(saved), leaves
        self.watched += [Saved(x, None) for leaf in leaves if (x := leaf.tensor()) is not None]
        for position, value in enumerate(saved):
            value.storage = functools.partial(self.take, position)

    def take(self, position: int, user: GradNode) -> Storage:
        """Each value is handed over once, so that memory is freed as backward goes."""
        if position not in self.fresh:
            self._run_again(user)
        return self.fresh.pop(position).restore(user).storage

    def _run_again(self, user: GradNode) -> None:
        for value in self.watched:
            value.restore(user)  # raises if an input or a parameter has changed
        execute.fence()  # or a plan might run every block again at once, and hold all their values
        same_draws = self.draws.revisited() if self.draws else contextlib.nullcontext()
        with level.only(self.levels), inference_mode(False), same_draws:  # outside any vmap over cotangents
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
    seen: set[GradNode] = set()
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending.extend(node.parents if node.order > start else ())
    inside = sorted((node for node in seen if node.order > start), key=lambda node: node.order)
    leaves = {node for node in seen if isinstance(node, Leaf) and node.order < start}
    return output, [value for node in inside for value in node.saved()], leaves


def _forms(saved: Sequence[Saved]) -> list[tuple[Any, ...]]:
    return [(x.layout.shape, x.layout.strides, x.layout.dtype, x.layout.device, x.offset) for x in saved]
