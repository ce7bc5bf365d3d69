"""A compiled function, and the choice that it makes at each call.

The arguments and the thread's modes give a signature, which leads to a list of specialisations. The first whose guards
hold is replayed, and the function's Python is skipped. If none does, the `Budget` says whether to capture this call,
which may add a specialisation, or to run it in lazy mode.
"""

from __future__ import annotations

import functools
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import MethodType
from typing import TYPE_CHECKING, Any

from autodiff.compiler import structure
from autodiff.compiler.arrays import converted
from autodiff.compiler.budget import MILESTONES, Budget
from autodiff.compiler.dry_run import DryRun
from autodiff.compiler.replay.arguments import Arguments
from autodiff.compiler.replay.recording import Obstacle, Recording, release_spent
from autodiff.compiler.replay.specialisation import Specialisation
from autodiff.compiler.unrolling import Unrolled
from autodiff.functions.creation.from_data import arrays_as_tensors
from autodiff.tape.modes import mode
from autodiff.tensor_class import Tensor
from dispatch import execute, settings
from dispatch.devices import blocks
from dispatch.errors import ArgumentError
from dispatch.execute import active
from dispatch.fusion.providers import providers
from dispatch.graph.nodes import Graph
from dispatch.plan.binding import Bindings
from dispatch.plan.plan import Plan
from dispatch.storages import pending

if TYPE_CHECKING:
    from autodiff.plans.exporting import SaveablePlan

FEWEST_KEPT, MOST_KEPT, _MOST_KEPT_BYTES = 16, 256, 256 << 20  # limits on specialisations, which keep models alive
_PATIENCE = 2.0  # seconds to wait for another thread's capture, which may itself be waiting for this thread


class CompiledFunction:
    """What `compile` makes of a function. Call it as you would the function."""

    is_compiled = True
    _guarded = ("__wrapped__",)

    def __init__(self, function: Callable[..., Any], numpy_arguments: str | None = None) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__wrapped__, self._numpy_arguments = function, numpy_arguments
        self._binds = hasattr(type(function), "__get__") and not isinstance(function, staticmethod | MethodType)
        self._specialisations: dict[Any, list[Specialisation]] = {}  # by signature, the newest first
        self._kept: dict[Specialisation, Any] = {}  # each with its signature, the oldest first
        self._budget = Budget()
        self._bindings = Bindings(self._budget.built)
        self._mutex = self._bindings.mutex
        self._calls: Counter[str] = Counter()
        self._under_way: dict[Any, threading.Event] = {}  # by signature, the captures that have not ended
        self._obstacles: dict[int, str] = {}  # by the hash of a signature
        self._unrolled: Unrolled | None = None
        self._latest: tuple[str, Any] = "none", None  # how the latest call ran, and why

    def __getattr__(self, name: str) -> Any:
        """Attributes other than its own are the function's."""
        return object.__getattribute__(self, name) if name.startswith("__") else getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name in vars(self) or "_latest" not in vars(self) or isinstance(self.__wrapped__, MethodType)
        object.__setattr__(self, name, value) if is_own else setattr(self.__wrapped__, name, value)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None or not self._binds else _CompiledMethod(self, instance)

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return CompiledFunction, (self.__wrapped__, self._numpy_arguments)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (setting := _setting()) == "off":
            return self.__wrapped__(*args, **kwargs)
        arguments = Arguments()
        signature = arguments.describe(args), mode.enabled, mode.inference, mode.autocast, blocks.devices
        if kwargs:
            signature += tuple(kwargs), arguments.describe(kwargs.values())  # type: ignore[assignment]
        if arguments.has_arrays and self._numpy_arguments != "arrays":
            return self._call_with_tensors(args, kwargs)
        if mode.is_compiling or active.capture is not None:
            return self.__wrapped__(*args, **kwargs)
        with self._mutex.lock:
            for found in self._specialisations.get(signature, ()) if setting != "check" else ():
                if not found.holds(arguments):
                    continue
                if self._latest is not _REPLAYED:
                    self._latest = _REPLAYED
                is_alone = not (pending.traces or active.lazy)
                result = found.run(arguments.tensors) if is_alone else _among_lazy_work(found, arguments)
                if found.replays in MILESTONES:
                    self._budget.replayed(signature, found.bound.replay.plan, found.replays)
                    self._kept[found] = self._kept.pop(found)
                return result
            run = self._without_replay(signature, must_capture=setting == "check")
        return run(signature, args, kwargs)

    def many(self, /, *args: Any, scheduler: Any = None) -> Any:
        """Call it for each slice of the tensors in `args` along their first dimension, in order, and stack the results.

        Small steps run several to a plan. A `scheduler` is stepped after each call.
        """
        return self._unrolling()(args, scheduler)

    def _unrolling(self) -> Unrolled:
        execute.refuse_capture("many", "call it outside, since it compiles its own groups of calls")
        self._unrolled = self._unrolled or Unrolled(self)
        return self._unrolled

    def _replaying(self, args: Any) -> Specialisation | None:
        """The specialisation that would replay a call with these arguments now, if there is one."""
        if _setting() in ("off", "check") or mode.is_compiling or active.capture is not None:
            return None
        arguments = Arguments()
        signature = arguments.describe(args), mode.enabled, mode.inference, mode.autocast, blocks.devices
        with self._mutex.lock:
            return next((x for x in self._specialisations.get(signature, ()) if x.holds(arguments)), None)

    def _without_replay(self, signature: Any, must_capture: bool) -> Callable[[Any, Any, Any], Any]:
        """How to run a call that no specialisation fits. The lock is held, so one thread at a time captures."""
        if (capture := self._under_way.get(signature)) is not None:
            return functools.partial(self._wait_for, capture)
        if not (self._budget.allows(signature) or must_capture):
            return self._run_lazily
        self._under_way[signature] = threading.Event()
        return self._capture

    def _wait_for(self, capture: threading.Event, signature: Any, args: Any, kwargs: Any) -> Any:
        return self(*args, **kwargs) if capture.wait(_PATIENCE) else self._run_lazily(signature, args, kwargs)

    def explain(self) -> str:
        """Whether calls are replayed or lazy, with the line or the object that decided, and the remedy."""
        name, (how, why) = getattr(self, "__name__", type(self.__wrapped__).__name__), self._latest
        counts = f"Calls so far: {self._counts()}."
        if self._unrolled is not None and (group := self._unrolled.group)._calls:
            counts += f" Groups of calls in many: {group._counts()}."
        if how == "none":
            return f"{name} has not been called yet."
        if how == "replayed":
            return f"{name} is replayed: its Python is skipped while its guards hold.\n{counts}"
        return f"{name} is lazy: its Python runs at every call, since {why() if callable(why) else why}.\n{counts}"

    def plan(self, /, *args: Any, **kwargs: Any) -> SaveablePlan:
        """The plan for these arguments, to print or `.save`. Nothing is run, and no tensor changes."""
        from autodiff.plans.exporting import saveable  # which imports the file formats

        run = self._dry_run(args, kwargs, decomposes=False)
        plan = Plan(run.graph, providers(), tf32=settings.allows_tf32())
        if run.capture.has_templates:  # a file holds only primitives
            run = self._dry_run(args, kwargs, decomposes=True)
        return saveable(plan, run, self._mutex.lock)

    def graph(self, /, *args: Any, **kwargs: Any) -> Graph:
        """The primitives that a call would run. Nothing is run, and no tensor changes."""
        return self._dry_run(args, kwargs, decomposes=True).graph

    def _dry_run(self, args: Any, kwargs: Any, decomposes: bool) -> DryRun:
        execute.barrier()
        given = (nullcontext if self._numpy_arguments == "arrays" else converted)((args, kwargs))
        with given as (args, kwargs), running(True):
            return DryRun(self.__wrapped__, args, kwargs, decomposes)

    def _call_with_tensors(self, args: Any, kwargs: Any) -> Any:
        if self._numpy_arguments is None:
            self._numpy_arguments = "tensors"
            warnings.warn(
                "a compiled function is given its NumPy arguments as tensors, whose methods differ. Pass "
                "numpy_arguments='tensors' to ad.compile to say that you mean this, or 'arrays' to leave them alone",
                stacklevel=3,
            )
        with converted((args, kwargs)) as (args, kwargs), arrays_as_tensors():
            return self(*args, **kwargs)

    def _capture(self, signature: Any, args: Any, kwargs: Any) -> Any:
        """The function's Python may wait for other threads, so it runs without the lock."""
        self._calls["captured"] += 1
        recording = None
        try:
            execute.barrier()
            recording = Recording(self.__wrapped__, args, kwargs, self._bindings)
            with running(True, budget=self._budget):
                result = recording.run()
        finally:
            with self._mutex.lock:
                self._under_way.pop(signature).set()
                if recording is not None:
                    self._note(signature, recording.outcome)
        return _handed_out(result)

    def _run_lazily(self, signature: Any, args: Any, kwargs: Any) -> Any:
        obstacle = self._obstacles.get(hash(signature))
        self._calls["lazy"] += 1
        self._latest = "lazy", obstacle or functools.partial(self._why_unmatched, signature)
        with running(True, lazy=True, budget=self._budget if obstacle else None):
            result = self.__wrapped__(*args, **kwargs)
            release_spent(result)
        return _handed_out(result)

    # Bookkeeping

    def _note(self, signature: Any, outcome: Specialisation | Obstacle) -> None:
        if isinstance(outcome, Obstacle):
            self._latest = "lazy", outcome.reason
            if len(self._obstacles) < MOST_KEPT:
                self._obstacles[hash(signature)] = outcome.reason
            if not outcome.may_pass:
                self._budget.give_up_on(signature)
            return
        earlier = self._specialisations.get(signature, [])[:2]
        keeps_changing = len(earlier) == 2 and not any(x.replays for x in earlier)
        self._latest = ("lazy", earlier[0].explain()) if keeps_changing else _REPLAYED
        self._obstacles.pop(hash(signature), None)
        self._specialisations.setdefault(signature, []).insert(0, outcome)
        self._kept[outcome] = signature
        for stale in [x for x in self._kept if x.guards.outlived()] + self._specialisations[signature][FEWEST_KEPT:]:
            self._forget(stale)
        while len(self._kept) > FEWEST_KEPT and (len(self._kept) > MOST_KEPT or self._kept_bytes() > _MOST_KEPT_BYTES):
            self._forget(next(iter(self._kept)))

    def _counts(self) -> str:
        replayed = self._calls["replayed"] + sum(x.replays for x in self._kept)
        return f"{replayed:,} replayed, {self._calls['lazy']:,} lazy, {self._calls['captured']} captured"

    def _kept_bytes(self) -> int:
        return sum(storage.layout.nbytes for storage in {x for kept in self._kept for x in kept.bound.state})

    def _forget(self, specialisation: Specialisation) -> None:
        if (signature := self._kept.pop(specialisation, None)) is not None:
            self._calls["replayed"] += specialisation.replays
            self._specialisations[signature].remove(specialisation)
            if not self._specialisations[signature]:
                del self._specialisations[signature]

    def _why_unmatched(self, signature: Any) -> str:
        if signature in self._specialisations:
            return self._specialisations[signature][0].explain()
        known = next(reversed(self._kept.values()), None)
        change = "" if known is None else f" ({_difference(known, signature)})"
        return f"its arguments keep changing{change}; pad to a few shapes, and pass changing numbers as tensors"


_REPLAYED = "replayed", None


@contextmanager
def running(is_compiling: bool, lazy: bool = False, budget: Budget | None = None) -> Iterator[None]:
    """Set the thread's modes for one call. While a `budget` lasts, a lazy trace is compiled the first time it runs."""
    outer = mode.is_compiling, mode.passes, active.free_plans
    active.free_plans = allowed = budget.lazy_plans if budget else 0
    mode.is_compiling = is_compiling
    if is_compiling:
        mode.passes = []
    try:
        with execute.laziness(lazy):
            yield
    finally:
        if budget:
            budget.lazy_plans -= allowed - active.free_plans
        mode.is_compiling, mode.passes, active.free_plans = outer


class _CompiledMethod(functools.partial[Any]):
    func: CompiledFunction
    _guarded = ("func", "args")
    _bound = property(lambda self: MethodType(self.func, self.args[0]))  # the bound method that it imitates

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _CompiledMethod) and self._bound == other._bound

    def __hash__(self) -> int:
        return hash(self._bound)

    def __getattr__(self, name: str) -> Any:
        """`__wrapped__` is withheld, or `inspect.signature` would follow it and show `self`."""
        return object.__getattribute__(self, name) if name == "__wrapped__" else getattr(self._bound, name)

    def plan(self, /, *args: Any, **kwargs: Any) -> SaveablePlan:
        return self.func.plan(*self.args, *args, **kwargs)

    def many(self, /, *args: Any, scheduler: Any = None) -> Any:
        return self.func.many(*self.args, *args, scheduler=scheduler)


def _among_lazy_work(found: Specialisation, arguments: Arguments) -> Any:
    execute.barrier()
    with execute.laziness(False):
        return found.run(arguments.tensors)


def _handed_out(result: Any) -> Any:
    """The backward pass through a compiled call's results is fused too."""
    leaves = [result] if type(result) is Tensor else structure.leaves(result, finite=True)
    mode.has_compiled_graph |= any(isinstance(x, Tensor) and not x.is_leaf for x in leaves)
    return result


def _difference(old: Any, new: Any) -> str:
    """The first thing in which two signatures differ."""
    if isinstance(old, tuple) and isinstance(new, tuple) and len(old) == len(new):
        return next((_difference(a, b) for a, b in zip(old, new) if a != b), "")
    return f"{old} became {new}"


def _setting() -> str:
    setting = settings.variable("AUTODIFF_COMPILE")
    if setting not in ("", "on", "off", "check"):
        raise ArgumentError(f"AUTODIFF_COMPILE must be 'on', 'off' or 'check', not {setting!r}")
    return setting
