"""A compiled function: it finds the variant that fits a call, captures a new one, or runs the call eagerly."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from types import MethodType
from typing import TYPE_CHECKING, Any

from autodiff.autograd.modes import mode
from autodiff.compiler import structure
from autodiff.compiler.budget import Budget
from autodiff.compiler.capturing.effects import NotReplayable
from autodiff.compiler.capturing.tracing import Request, Trace, fill_constants, trace
from autodiff.compiler.family import Family, refuse_difference
from autodiff.compiler.replaying.replays import Replays, Turn
from autodiff.compiler.replaying.variant import Variant
from autodiff.compiler.structure import Parts
from autodiff.functions.creation.from_data import arrays_as_tensors
from dispatch.errors import ArgumentError, CaptureError
from dispatch.execute import active, laziness
from dispatch.fusion.providers import providers
from dispatch.graph.nodes import Graph
from dispatch.lazy import pending
from dispatch.plan.plan import Plan

if TYPE_CHECKING:
    from autodiff.plans.exporting import SaveablePlan

MOST_VARIANTS = 16
_CALLS_THAT_PAY = 64

# Asking `os.environ` for an absent name takes a microsecond, so each call looks in the dict behind it first.
_SWITCH = "AUTODIFF_COMPILE"
_ENVIRONMENT, _ENCODED_SWITCH = os.environ._data, os.environ.encodekey(_SWITCH)  # type: ignore[attr-defined]


class CompiledFunction:
    """What `compile` makes of a function. Call it as you would the function."""

    is_compiled = True

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__wrapped__ = function
        self._variants: dict[Any, list[Variant]] = {}  # by signature, the newest first
        self._uses: dict[Variant, None] = {}  # the longest unused first
        self._families: dict[tuple[int, ...], Family] = {}
        self._eager: dict[Any, None] = {}  # the signatures that cannot be replayed
        self._replays, self._budget, self._turn = Replays(), Budget(), Turn()
        self._warned = self._carries = False

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _CompiledMethod(self, instance)

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return CompiledFunction, (self.__wrapped__,)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        setting = _setting() if _ENCODED_SWITCH in _ENVIRONMENT else None
        if setting == "off" or active.capture is not None:
            return self.__wrapped__(*args, **kwargs)
        if active.lazy:
            with laziness(False):
                return self(*args, **kwargs)
        if pending.traces:  # another thread's
            pending.settle_all()
        with self._turn.lock:
            signature, parts = self._describe(args, kwargs)
            variant = self._find(signature, parts)
            if variant is None or not variant.confirmed or setting == "check":
                variant = self._prepare(variant, signature, args, kwargs)
                parts = self._describe(args, kwargs)[1]  # more may be carried now
            if variant is not None:
                if (inputs := variant.inputs(parts.tensors)) is not None:
                    return variant.run(inputs)
                self._warn(
                    "an argument, or an old .data, may share memory with a tensor that the call writes or trains", 3
                )
        return self._run_eagerly(args, kwargs)

    def plan(self, /, *args: Any, **kwargs: Any) -> SaveablePlan:
        """The plan for these arguments, to print or `.save`. Nothing is run, and no tensor changes."""
        from autodiff.plans.exporting import saveable  # which imports this package

        with self._turn.lock:
            variant = self._find(*self._describe(args, kwargs))
            captured = variant.trace if variant else self._unrun(args, kwargs)
            plan = variant.replay.plan if variant else Plan(captured.graph, providers(), tf32=captured.environment.tf32)
            if captured.capture.has_implementations:  # a file holds only primitives
                captured = self._unrun(args, kwargs, decomposes=True)
            return saveable(plan, captured, args, kwargs, self._turn.lock)

    def graph(self, /, *args: Any, **kwargs: Any) -> Graph:
        """The primitives that a call would run. Nothing is run, and no tensor changes."""
        return self._unrun(args, kwargs, decomposes=True).graph

    def _unrun(self, args: tuple[Any, ...], kwargs: dict[str, Any], decomposes: bool = False) -> Trace:
        with self._turn.lock, laziness(False):
            try:
                captured = trace(replace(self._request(args, kwargs), decomposes=decomposes))
            except NotReplayable as reason:
                raise CaptureError(f"this call has no plan and runs eagerly, since {reason}") from None
        fill_constants(captured.capture)
        return captured

    # Every call

    def _describe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], Parts]:
        parts = Parts()
        signature = (
            tuple,
            mode.enabled,
            mode.inference,
            *parts.describe((*args, kwargs) if kwargs else args),
            len(args),
        )
        if self._carries and (family := self._families.get(_identity(parts))):
            signature += parts.describe([place.read() for place in family.carried])
        return signature, parts

    def _find(self, signature: Any, parts: Parts) -> Variant | None:
        for variant in self._variants.get(signature, ()):
            if variant.holds(parts):
                variant.calls += 1
                if variant.calls % _CALLS_THAT_PAY == 0:
                    self._uses[variant] = self._uses.pop(variant)
                    if variant.calls == _CALLS_THAT_PAY:
                        self._budget.reward()
                return variant
        return None

    def _run_eagerly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        start = time.perf_counter()
        given = args, kwargs
        args, kwargs = converted = structure.with_tensors(given)
        with contextlib.nullcontext() if converted is given else arrays_as_tensors():
            result = self.__wrapped__(*args, **kwargs)
        self._budget.earn(time.perf_counter() - start)
        return result

    # Calls that no confirmed variant fits

    def _prepare(
        self, variant: Variant | None, signature: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Variant | None:
        """Confirm a variant, or capture and build one. None means that this call is to run eagerly."""
        if variant is None and signature in self._eager:
            return None
        if variant is None and not self._budget.allows(signature):
            if not self._warned:
                self._warn(f"its calls keep changing ({self._last_change(signature)}); any that recur will be compiled")
            return None
        try:
            if variant is None:
                return self._new_variant(signature, args, kwargs)
            self._confirm(variant, self._request(args, kwargs))
            return variant
        except NotReplayable as reason:
            self._eager = dict.fromkeys([*self._eager, signature][-MOST_VARIANTS:])
            self._warn(str(reason))
            return None

    def _family(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Family, list[float]]:
        """The call's family, and the floats among its arguments."""
        own = Parts()
        own.describe((args, kwargs))
        key = _identity(own)
        family = self._families[key] = self._families.pop(key, Family(own.objects))  # which moves it to the end
        if len(self._families) > MOST_VARIANTS:
            self._forget_family(self._families.pop(next(iter(self._families))))
        return family, own.floats

    def _request(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Request:
        (family, floats), parts = self._family(args, kwargs), self._describe(args, kwargs)[1]
        return Request(self.__wrapped__, args, kwargs, family.carried, parts, family.varying(floats, len(parts.floats)))

    def _capture(self, signature: Any, family: Family, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Trace:
        stale = [variant.trace for variant in self._variants.get(signature, ())]
        if family.carry_changed(stale):
            self._forget_family(family)
        captured = trace(self._request(args, kwargs))
        if not captured.survivors and family.carry_written(captured):
            self._forget_family(family)
            captured = trace(self._request(args, kwargs))
        family.refuse_repeated_effects(captured, stale)
        return captured

    def _new_variant(self, signature: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Variant:
        start, family = time.perf_counter(), self._family(args, kwargs)[0]
        for outlived in [variant for variant in self._uses if variant.trace.guards.outlived()]:
            self._forget(outlived)
        captured = self._capture(signature, family, args, kwargs)
        identity = (repr(captured.fingerprint), captured.environment)  # as text, since 1 == 1.0 and 0.0 == -0.0
        replay, was_built = self._replays.get(
            captured.graph, identity, captured.environment.tf32, [*captured.capture.state]
        )
        variant = Variant(captured, self._describe(args, kwargs)[0], family.clock)
        variant.use(replay)
        self._budget.spend(time.perf_counter() - start, was_built)
        if not captured.survivors:  # those can be filled only once
            self._variants.setdefault(variant.signature, []).insert(0, variant)
            self._uses[variant] = None
            if len(self._uses) > MOST_VARIANTS:
                self._forget(next(iter(self._uses)))
        return variant

    def _confirm(self, variant: Variant, request: Request) -> None:
        try:
            refuse_difference(variant.trace, again := trace(replace(request, varying=variant.trace.varying)))
        except CaptureError:
            self._forget(variant)
            raise
        if not variant.confirmed:
            variant.confirmed = True
            self._budget.prove()
            if again.logged:
                line = again.ran.line_with(again.logged.rpartition(".")[2]) or again.where
                advice = "only while it is captured, and a replay will not. Return the value, and add it outside"
                warnings.warn(f"{line}: a compiled function adds to {again.logged} {advice}", stacklevel=4)

    def _forget_family(self, family: Family) -> None:
        """Its variants lack the arguments that it now carries, or carry some that nothing will supply."""
        self._carries |= bool(family.carried)
        for variant in [variant for variant in self._uses if variant.family_clock is family.clock]:
            self._forget(variant)

    def _forget(self, variant: Variant) -> None:
        del self._uses[variant]
        self._variants[variant.signature].remove(variant)
        if not self._variants[variant.signature]:
            del self._variants[variant.signature]

    def _last_change(self, signature: Any) -> str:
        if signature in self._variants:
            return self._variants[signature][0].trace.guards.explain()
        if not self._uses:
            return "each leaves a new tensor outside"
        return structure.difference(next(reversed(self._uses)).signature, signature)

    def _warn(self, reason: str, stacklevel: int = 4) -> None:
        if not self._warned:
            self._warned = True
            name = getattr(self, "__name__", type(self.__wrapped__).__name__)
            warnings.warn(f"{name} is running eagerly, since {reason}", stacklevel=stacklevel)


class _CompiledMethod(functools.partial[Any]):
    func: CompiledFunction

    def plan(self, /, *args: Any, **kwargs: Any) -> SaveablePlan:
        return self.func.plan(*self.args, *args, **kwargs)


def _identity(parts: Parts) -> tuple[int, ...]:
    return tuple([id(x.__self__ if type(x) is MethodType else x) for x in parts.objects])


def _setting() -> str:
    setting = os.environ.get(_SWITCH, "")
    if setting not in ("", "on", "off", "check"):
        raise ArgumentError(f"{_SWITCH} must be 'on', 'off' or 'check', not {setting!r}")
    return setting
