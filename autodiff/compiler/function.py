"""A compiled function: it finds the variant that fits a call, captures a new one, or runs the call eagerly."""

from __future__ import annotations

import functools
import os
import threading
import time
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from autodiff.autograd.modes import mode
from autodiff.compiler import structure
from autodiff.compiler.budget import Budget
from autodiff.compiler.modules import compiled_module
from autodiff.compiler.places import Place
from autodiff.compiler.replays import built
from autodiff.compiler.tracing import NotReplayable, Request, Trace
from autodiff.compiler.variant import Variant
from autodiff.nn.modules.module import Module
from autodiff.tensor_class import Tensor
from dispatch.errors import ArgumentError, CaptureError
from dispatch.execute import active
from dispatch.fusion.providers import providers
from dispatch.graph.nodes import Graph
from dispatch.graph.simplify import simplify
from dispatch.plan.plan import Plan
from dispatch.tensor import Clock

MOST_VARIANTS = 16
_CALLS_THAT_PAY = 64
_HINTS = ("backend", "mode", "fullgraph", "dynamic", "options")  # PyTorch's, none of which changes a result


@dataclass(eq=False)
class _Family:
    """What has been learnt of the calls that are given the same objects, such as one instance's method."""

    carried: list[Place] = field(default_factory=list)
    floats: dict[int, str | None] = field(default_factory=dict)  # each float argument's value, or None if it varies
    numbers: dict[Place, Any] = field(default_factory=dict)  # that the last capture wrote
    leaked: bool = False
    clock: Clock = field(default_factory=Clock)


class CompiledFunction:
    """What `compile` makes of a function. Call it as you would the function."""

    is_compiled = True

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__wrapped__ = function
        self._variants: dict[Any, list[Variant]] = {}
        self._uses: OrderedDict[Variant, Any] = OrderedDict()  # each one's signature, the longest unused first
        self._families: OrderedDict[Any, _Family] = OrderedDict()
        self._eager: dict[Any, None] = {}
        self._replays: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()
        self._budget, self._warned, self._carries = Budget(), False, False
        self._lock = threading.RLock()

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _CompiledMethod(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledFunction, (self.__wrapped__,)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        setting = _setting()
        if active.capture is not None or setting == "off":
            return self.__wrapped__(*args, **kwargs)
        with self._lock:
            signature, parts = self._describe(args, kwargs)
            variant = self._find(signature, parts)
            if variant is None or not variant.confirmed or setting == "check":
                variant, parts = self._prepare(variant, args, kwargs)
            if variant is not None and not variant.is_aliased(parts.tensors):
                return variant.run(parts.tensors)
        start = time.perf_counter()
        result = self.__wrapped__(*args, **kwargs)
        self._budget.earn(time.perf_counter() - start)
        return result

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """The plan for these arguments. Nothing is run, and no tensor changes."""
        with self._lock:
            try:
                variant = self._find(*self._describe(args, kwargs)) or self._capture(args, kwargs)
            except NotReplayable as reason:
                raise CaptureError(f"this call has no plan and runs eagerly, since {reason}") from None
            variant.plan = variant.plan or Plan(variant.trace.graph, providers())
            return variant.plan

    def _describe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, structure.Parts]:
        parts = structure.Parts()
        signature = (tuple, mode.enabled, parts.describe(args), parts.describe(kwargs) if kwargs else None)
        if self._carries and (family := self._families.get(tuple(parts.objects))) and family.carried:
            objects = list(parts.objects)
            signature += (parts.describe([place.read() for place in family.carried]),)  # type: ignore[assignment]
            parts.objects = objects
        return signature, parts

    def _find(self, signature: Any, parts: structure.Parts) -> Variant | None:
        for variant in self._variants.get(signature, ()):
            if variant.holds(parts):
                variant.calls += 1
                if variant.calls % _CALLS_THAT_PAY == 0:
                    self._uses.move_to_end(variant)
                    if variant.calls == _CALLS_THAT_PAY:
                        self._budget.reward()
                return variant
        return None

    def _prepare(
        self, variant: Variant | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Variant | None, structure.Parts]:
        """Capture and build, or confirm, a variant. None means that this call is to run eagerly."""
        start, (signature, parts) = time.perf_counter(), self._describe(args, kwargs)
        if variant is None and (signature in self._eager or not self._budget.allows(signature)):
            if signature not in self._eager:
                self._warn(
                    f"its calls keep changing ({self._last_change(signature)}); those that recur will be compiled"
                )
            return None, parts
        try:
            if variant is None:
                variant = self._capture(args, kwargs)
            elif variant.replay is not None:
                self._confirm(variant, Trace(self._request(args, kwargs)))
        except NotReplayable as reason:
            self._eager = dict.fromkeys([*self._eager, signature][-MOST_VARIANTS:])
            self._warn(str(reason))
            return None, parts
        if variant.replay is None:
            was_built = self._build(variant)
            self._budget.spend(time.perf_counter() - start, was_built)
        if variant.trace.survivors:  # it can fill them only once
            self._forget(variant)
        return variant, self._describe(args, kwargs)[1]

    def _family(self, parts: structure.Parts) -> _Family:
        family = self._families.setdefault(key := tuple(parts.objects), _Family())
        self._families.move_to_end(key)
        if len(self._families) > MOST_VARIANTS:
            self._families.popitem(last=False)
        return family

    def _request(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Request:
        """A float argument varies once it has been seen with two values. A carried one is carried because it does."""
        parts, own = self._describe(args, kwargs)[1], structure.Parts()
        own.describe((args, kwargs))
        family = self._family(parts)
        for position, value in enumerate(own.floats):
            if family.floats.setdefault(position, value.hex()) != value.hex():
                family.floats[position] = None
        varying = {n for n in range(len(parts.floats)) if n >= len(own.floats) or family.floats[n] is None}
        return Request(self.__wrapped__, args, kwargs, list(family.carried), parts, varying)

    def _capture(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Variant:
        signature, parts = self._describe(args, kwargs)
        family = self._family(parts)
        for stale in list(self._variants.get(signature, ())):
            places = stale.trace.guards.places
            self._carry(family, [p for p in stale.trace.guards.changed_places() if _is_data(places[p], p.read())])
        trace = Trace(request := self._request(args, kwargs))
        replaced = [place for place in trace.overwritten if _holds_tensors(trace.guards.places.get(place))]
        if self._carry(family, replaced) and not trace.survivors:
            trace = Trace(request := self._request(args, kwargs))
        _refuse_repeated_effects(trace, family, request.where)
        variant, signature = Variant(trace, family.clock), self._describe(args, kwargs)[0]
        self._variants.setdefault(signature, []).insert(0, variant)
        self._uses[variant] = signature
        if len(self._uses) > MOST_VARIANTS:
            self._forget(next(iter(self._uses)))
        return variant

    def _carry(self, family: _Family, places: list[Place]) -> bool:
        """Pass these places' values as arguments from now on. The family's variants lack those arguments."""
        if new := [place for place in places if place not in family.carried]:
            family.carried += new
            self._carries = True
            for variant in [variant for variant in self._uses if variant.family_clock is family.clock]:
                self._forget(variant)
        return bool(new)

    def _forget(self, variant: Variant) -> None:
        signature = self._uses.pop(variant)
        self._variants[signature].remove(variant)
        if not self._variants[signature]:
            del self._variants[signature]

    def _build(self, variant: Variant) -> bool:
        """Whether it took a new plan: often a guard fails and the graph is the same."""
        trace = variant.trace
        key = (repr(trace.graph.fingerprint()), tuple(trace.capture.state), trace.capture.assumptions[0][1])
        replay = known = self._replays.get(key)
        if replay is None:
            replay = self._replays[key] = built(trace.graph, [s.buffer for s in trace.capture.state], variant.plan)
        variant.use(replay)
        return known is None

    def _confirm(self, variant: Variant, again: Trace) -> None:
        """With all guards holding, a second capture can differ only by a value that no guard sees."""
        first, second = variant.trace.graph, again.graph
        if first.fingerprint() != second.fingerprint() or again.survivors:
            self._forget(variant)
            raise CaptureError(
                f"{_first_difference(first, second)}: a compiled function did something else when it was called again, "
                "so it depends on a value that a replay would freeze, such as the time, a counter or a random number "
                "from the host. Compute that value outside, and pass it as an argument"
            )
        variant.confirmed = True

    def _last_change(self, signature: Any) -> str:
        if signature in self._variants:
            return self._variants[signature][0].trace.guards.explain()
        return structure.difference(next(reversed(self._uses.values()), None), signature)

    def _warn(self, reason: str) -> None:
        if not self._warned:
            self._warned = True
            name = getattr(self, "__name__", "A compiled module")
            warnings.warn(f"{name} is running eagerly, since {reason}", stacklevel=4)


class _CompiledMethod(functools.partial[Any]):
    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        return self.func.plan(*self.args, *args, **kwargs)  # type: ignore[attr-defined]


def _setting() -> str:
    setting = os.environ.get("AUTODIFF_COMPILE", "")
    if setting not in ("", "on", "off", "check"):
        raise ArgumentError(f"AUTODIFF_COMPILE must be 'on', 'off' or 'check', not {setting!r}")
    return setting


def _holds_tensors(value: Any) -> bool:
    """Whether a value is made of plain tensors. Those that are trained keep their identity instead."""
    found = [leaf for leaf in structure.leaves(value) if isinstance(leaf, Tensor)]
    return bool(found) and all(type(x) is Tensor and not (x.requires_grad and x.is_leaf) for x in found)


def _is_data(old: Any, new: Any) -> bool:
    return (isinstance(old, float) and isinstance(new, float)) or (_holds_tensors(old) and _holds_tensors(new))


def _refuse_repeated_effects(trace: Trace, family: _Family, where: str) -> None:
    """Setting something up once is fine. Doing it again at the next capture shows that every call would."""
    before, numbers = trace.guards.places, {p: n for p, n in trace.overwritten.items() if n is not None}
    for place in numbers:
        if place in family.numbers and before.get(place) == family.numbers[place] and place in before:
            raise CaptureError(
                f"{trace.lines.get(place.key, where)}: a compiled function counts in {place}, which a replay would not "
                "do. Count outside and pass the count in, or keep it in a tensor"
            )
    if trace.survivors and family.leaked:
        raise CaptureError(
            f"{trace.capture.contents(trace.survivors[-1]).line or where}: a tensor made here is kept outside the compiled "
            "function, where a replay would not put the next one. Return it in a tuple, list, dict or dataclass"
        )
    family.numbers, family.leaked = numbers, bool(trace.survivors)


def _first_difference(first: Graph, second: Graph) -> str:
    pairs = zip(second.nodes, first.fingerprint(), second.fingerprint())
    return next(
        (node.line for node, old, new in pairs if old != new and node.line),
        second.nodes[-1].line if second.nodes else "",
    )


def compile(function: Any = None, /, *, disable: bool = False, **hints: Any) -> Any:
    """Run a function, a whole training step or a module as a few generated kernels, with the results of eager mode."""
    if unknown := set(hints) - set(_HINTS):
        raise ArgumentError(f"compile takes no argument {unknown.pop()!r}")
    if function is None:
        return functools.partial(compile, disable=disable)
    if not callable(function):
        raise ArgumentError(f"compile needs a function or a module, not a {type(function).__name__}")
    if disable or hasattr(type(function), "is_compiled"):
        return function
    return compiled_module(function, CompiledFunction) if isinstance(function, Module) else CompiledFunction(function)


def capture(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Graph:
    """The graph of one call, which is not run. It prints as text."""
    compiled = CompiledFunction(function)
    try:
        return simplify(compiled._capture(args, kwargs).trace.graph)
    except NotReplayable as reason:
        raise CaptureError(f"this call cannot be captured, since {reason}") from None
