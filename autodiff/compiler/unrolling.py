"""Many calls of a compiled function in one, so that the host's time for a call does not bound a small step.

A group of calls, unrolled, is compiled as a function of its own. It is guarded like any compiled function, and so
needs no proof of its own. Whether to use it is only a matter of speed, which the plan of a single call decides.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from autodiff.base import trees
from autodiff.compiler import structure
from autodiff.compiler.replay.specialisation import Specialisation
from autodiff.functions.shapes import cat
from autodiff.optim.lr_scheduler import ReduceLROnPlateau
from autodiff.optim.lr_scheduler.lookahead import Lookahead
from autodiff.tensor_class import Tensor
from dispatch.errors import ArgumentError, DTypeError, ShapeError
from dispatch.plan.plan import Plan
from dispatch.registry import discover

if TYPE_CHECKING:
    from autodiff.compiler.function import CompiledFunction

MOST_STEPS, _FEWEST_STEPS = 16, 4  # in a group
_MOST_NODES = 4096  # in a group's graph, which bounds the time to compile it
_MOST_ELEMENTS = {False: 1 << 21, True: 1 << 25}  # per step, keyed by "on a GPU"; larger steps hide host time
_MOST_MISSES = 3  # groups in a row that were not replayed


class Unrolled:
    def __init__(self, single: CompiledFunction) -> None:
        self._single, self.group = weakref.proxy(single), type(single)(_group)
        self._lookahead: Lookahead | None = None
        self._sizes: weakref.WeakKeyDictionary[Specialisation, int] = weakref.WeakKeyDictionary()
        self._misses = 0

    def __call__(self, args: tuple[Any, ...], scheduler: Any) -> Any:
        if scheduler is not None and (isinstance(scheduler, ReduceLROnPlateau) or not hasattr(scheduler, "step")):
            raise ArgumentError(
                f"many: scheduler must have a step() that takes nothing, unlike {type(scheduler).__name__}"
            )
        count, sliced = _length(args), _slicer(args)
        done, parts, found = 0, [], None
        while done < count:
            # The first calls may still be setting things up, so each looks for a replay. Later, that only costs time.
            if found is None and count - done >= _FEWEST_STEPS and (done < _FEWEST_STEPS or done % MOST_STEPS == 0):
                found = self.repeatable(sliced(done), scheduler)
            size = 0 if found is None else self._sizes[found]
            if found is None or not 0 < size <= count - done:
                size, part = 1, []
            elif not (part := self._run_group(found, sliced(slice(done, done + size)), scheduler)):
                size = 1
            parts += part or [self._run_one(sliced(done), scheduler)]
            done += size
        return _joined(parts)

    def repeatable(self, args: tuple[Any, ...], scheduler: Any) -> Specialisation | None:
        """The specialisation for one call, if a group of such calls is worth a plan and can follow the scheduler."""
        if (found := self._single._replaying(args)) is None:
            return None
        if found not in self._sizes:
            self._sizes[found] = _group_size(found.bound.replay.plan)
        if scheduler is not None:
            moved = self._ahead_of(scheduler).moved(found.numbers.optimizers)
            if moved is None or any(map(found.reaches, moved)):
                return None
        return found if self._sizes[found] else None

    def _ahead_of(self, scheduler: Any) -> Lookahead:
        if self._lookahead is None or self._lookahead.scheduler is not scheduler:
            self._lookahead = Lookahead(scheduler)
        return self._lookahead

    def _run_one(self, args: tuple[Any, ...], scheduler: Any) -> Any:
        result = _as_one(self._single(*args))
        if scheduler is not None:
            scheduler.step()
        return result

    def _run_group(self, found: Specialisation, args: tuple[Any, ...], scheduler: Any) -> list[Any]:
        """Run one group of calls. Gives `[stacked results]`, or `[]` if the scheduler has too few steps left."""
        size, lookahead = self._sizes[found], None if scheduler is None else self._ahead_of(scheduler)
        with nullcontext(True) if lookahead is None else lookahead.ahead(size) as is_ready:
            if not is_ready:
                return []
            results = self.group(self._single.__wrapped__, args, size, lookahead)
        self._misses = 0 if self.group._latest[0] == "replayed" else self._misses + 1
        if self._misses >= _MOST_MISSES:
            self._sizes[found] = self._misses = 0
        return [results]


def _group(function: Callable[..., Any], args: tuple[Any, ...], size: int, lookahead: Lookahead | None) -> Any:
    sliced = _slicer(args)

    def step(n: int) -> Any:
        given = sliced(n)
        result = function(*given) if lookahead is None else lookahead.call(n, function, given)
        # A single call is replayable, so its own backward pass has freed any graph that a result has.
        return structure.mapped(result, lambda x: x.detach() if isinstance(x, Tensor) and not x.is_leaf else x)

    return _joined([_as_one(step(n)) for n in range(size)])


def _group_size(plan: Plan) -> int:
    computed = [node for node in plan.graph.nodes if node.call]
    gpu = any(discover(device.type)[device.index].gpu for device in plan.devices)
    size = MOST_STEPS if sum(node.layout.size for node in computed) <= _MOST_ELEMENTS[gpu] else 0
    while size * len(computed) > _MOST_NODES:
        size //= 2
    return size if size >= _FEWEST_STEPS else 0


def _length(args: tuple[Any, ...]) -> int:
    leaves = list(structure.leaves(args))
    if any(map(structure.is_array, leaves)):
        raise DTypeError("many: the stacked arguments must be tensors, not arrays; convert them with ad.tensor")
    shapes = [tuple(x.shape) for x in leaves if isinstance(x, Tensor)]
    if len({shape[:1] for shape in shapes}) != 1 or shapes[0][:1] in ((), (0,)):
        raise ShapeError(
            f"many: needs tensors whose first dimension is the same number of calls, 1 or more, got {shapes}"
        )
    return shapes[0][0]


def _slicer(value: Any) -> Callable[[int | slice], Any]:
    """Gives one call's arguments, or a group's. A value with no tensor is not copied, since calls may edit it."""
    if not any(isinstance(x, Tensor) for x in structure.leaves(value)):
        return lambda index: value
    if (children := structure.children_of(value)) is None:
        return value.__getitem__
    slicers = {key: _slicer(child) for key, child in children.items()}
    return lambda index: trees.rebuilt(value, {key: sliced(index) for key, sliced in slicers.items()})


def _as_one(result: Any) -> Any:
    """One call's result as a stack of length 1. It is a copy, since the next call may write to the original."""
    return structure.mapped(result, lambda x: x.unsqueeze(0).clone() if isinstance(x, Tensor) else _require_none(x))


def _require_none(leaf: Any) -> None:
    if leaf is not None:
        raise DTypeError(
            f"many: the function returned a {type(leaf).__name__}, which cannot be stacked; return tensors"
        )


def _joined(parts: list[Any]) -> Any:
    first = parts[0]
    if len(parts) == 1:
        return first
    if all(isinstance(part, Tensor) for part in parts):
        return cat(parts)
    children: list[Any] = [None if part is None else structure.children_of(part) for part in parts]
    if any(type(part) is not type(first) for part in parts) or len({tuple(x or ()) for x in children}) > 1:
        raise ArgumentError("many: the calls' results are nested differently, so they cannot be stacked")
    return first and trees.rebuilt(first, {key: _joined([x[key] for x in children]) for key in children[0]})
