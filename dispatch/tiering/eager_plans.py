"""Eager mode's plans: a composite that keeps recurring is compiled on its own, and from then on runs as fused kernels.
So is a large primitive on the CPU. Lazy mode hands over the composites that no trace's plan holds.

Nothing is deferred: a call has its results when it returns.

Finding a call's signature costs about as much as a small primitive, so a function is only sampled until one of its
signatures has recurred. From then on that signature skips the function's Python, and runs its `Schedule`. As in lazy
mode, it is compiled once the time that a plan would have saved repays compiling, by the estimates of `costs`. Each
thread keeps its own counts, so a program gives the same bits on every run.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from dispatch import primitives as P
from dispatch import settings
from dispatch.devices import CPU
from dispatch.layout import Layout
from dispatch.registry import backend_for, discover
from dispatch.storages import pending
from dispatch.tensor import Storage
from dispatch.tiering import costs
from dispatch.tiering.report import warn_of_failure

if TYPE_CHECKING:
    from dispatch.backend import Place
    from dispatch.graph.composite import Composite, Runner
    from dispatch.lazy.fused import FusedComposite, Scratch

_STRIDES = (11, 13, 17, 9, 15, 7, 19, 12, 14, 10, 16)  # between samples; uneven, so as not to follow a loop's period
_WEIGHT = sum(_STRIDES) // len(_STRIDES)
_WEIGHT_IF_LAZY = 0.4  # what a lazy call counts as, so that a recurring trace is compiled whole before its layers are
_FEWEST_CALLS = costs.CALLS_TO_DECOMPOSE
_CALL_SECONDS, _OPERAND_SECONDS = 20e-6, 1e-6  # what a call costs the host even when it has a plan
_LARGE_SIZE, _LARGE_SECONDS = 1 << 12, 100e-6  # of a primitive's largest operand, and of its eager time
_BLAS_SECONDS = 1e-3  # that other plans lose, while OpenBLAS's threads spin on their cores
_RENT = 0.5  # the seconds saved for each second of compiling; below 1, since savings are underestimated
_OTHER_KERNELS = (P.cast, P.cumsum, P.gather, P.scatter, P.scatter_add)
_MOST_PLANS, _MOST_SIGNATURES = 256, 1 << 12


class _Account:
    """What is known of one signature."""

    __slots__ = ("break_even", "calls")

    def __init__(self) -> None:
        self.calls = self.break_even = 0.0  # `break_even` is in calls, and 0 until the signature is decomposed


class EagerPlans:
    """The counts and plans of one thread. A composite's caller treats it as it would a `Trace`."""

    stretches = None

    def __init__(self) -> None:
        self._countdowns: dict[Any, int] = {}  # for each function, the calls until its next sample
        self._samples: dict[Any, int] = {}
        self._recurring: set[Any] = set()  # the functions whose every call is looked at
        self._function: Any = None  # of the call that is being looked at
        self._accounts: dict[int, _Account] = {}
        self._plans: dict[Composite, FusedComposite] = {}  # the most recently used last
        self._primitives: weakref.WeakKeyDictionary[P.Call, Composite] = weakref.WeakKeyDictionary()
        self._scratch: Scratch | None = None
        self.is_paused = False

    def skips(self, function: Any) -> bool:
        """Count a call. Unless it is skipped, its caller goes on to `wants` or `apply`."""
        if left := self._countdowns.get(function, _WEIGHT):
            self._countdowns[function] = left - 1
            return True
        if function not in self._recurring:
            self._samples[function] = samples = self._samples.get(function, 0) + 1
            self._countdowns[function] = _STRIDES[samples % len(_STRIDES)] - 1
        self._function = function
        return self.is_paused or settings.deterministic

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Inside the block, a call's bits do not depend on how many came before it."""
        was_paused, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = was_paused

    def wants(self, key: int, description: Any) -> bool:
        """Whether a signature has recurred enough to be decomposed. If so, `apply` follows, and counts the call."""
        account = self._account(key)
        if account.calls + self._weight < _FEWEST_CALLS:
            account.calls += self._weight
            return False
        return True

    def apply(
        self, composite: Composite, storages: list[Storage], offsets: list[int], given: Sequence[Any] = ()
    ) -> list[Storage] | None:
        """The results of a composite, or None if its parts are to be run instead."""
        if (plan := self._plans.pop(composite, None)) is None or not plan.is_current():
            account = self._account(composite.key)
            account.calls += self._weight
            if account.calls < _FEWEST_CALLS:
                return None
            if composite.may_run_now and self._function not in self._recurring:
                self._recurring.add(self._function)
                self._countdowns[self._function] = 0
            if account.calls < account.break_even or (plan := self._consider(composite, account)) is None:
                return composite.run_now(storages, offsets, given, composite.schedule)
        self._plans[composite] = plan
        return composite.run_now(storages, offsets, given, partial(self._run, plan))

    def runner_in_lazy_mode(self, composite: Composite) -> Runner:
        """Count a call that lazy mode has not fused, and give the composite's own plan, or until then its schedule."""
        if self.is_paused or settings.deterministic:
            return composite.schedule
        if (plan := self._plans.pop(composite, None)) is None or not plan.is_current():
            account = self._accounts.get(composite.key) or self._account(composite.key)
            account.calls += _WEIGHT_IF_LAZY
            is_early = account.calls < account.break_even or account.calls < _FEWEST_CALLS
            if is_early or (plan := self._consider(composite, account)) is None:
                return composite.schedule
        self._plans[composite] = plan
        return partial(self._run, plan)

    def _run(self, plan: FusedComposite, places: Sequence[Place], numbers: Sequence[Any]) -> list[Any]:
        self.is_paused = True  # a signal handler or a finalizer must not enter a plan that is under way
        try:
            return plan(places, numbers)
        finally:
            self.is_paused = False

    def composite_of(self, call: P.Call) -> Composite:
        if (composite := self._primitives.get(call)) is None:
            from dispatch.graph.composite import Composite  # which imports this module

            composite = self._primitives[call] = Composite.of_primitive(call)
        return composite

    @property
    def _weight(self) -> int:
        return 1 if self._function in self._recurring else _WEIGHT

    def _account(self, key: int) -> _Account:
        if len(self._accounts) >= _MOST_SIGNATURES and key not in self._accounts:
            self._accounts.clear()
        return self._accounts.get(key) or self._accounts.setdefault(key, _Account())

    def _consider(self, composite: Composite, account: _Account) -> FusedComposite | None:
        account.break_even = account.break_even or _break_even(composite, bool(self._plans))
        if account.calls < account.break_even:
            return None
        account.calls, account.break_even = _FEWEST_CALLS, 2 * account.break_even  # in case this plan is dropped
        with self.paused():
            plan = self._compile(composite)
        if plan is None:
            account.break_even = float("inf")
            return None
        for other in () if self._plans else self._accounts.values():
            if other is not account:
                other.break_even = 0.0  # to be recomputed, now that BLAS's spinning threads can slow a plan
        if len(self._plans) >= _MOST_PLANS:
            del self._plans[next(iter(self._plans))]
        return plan

    def _compile(self, composite: Composite) -> FusedComposite | None:
        if os.environ.get("AUTODIFF_COMPILE") == "off" or backend_for(composite.device).target() is None:
            return None
        from dispatch.lazy.fused import FusedComposite, Scratch  # which imports the planner

        self._scratch = self._scratch or Scratch()
        try:
            plan = FusedComposite(composite, self._scratch)
        except Exception as error:  # the parts need less memory, and no compiler
            warn_of_failure(error, f"The operation {composite}")
            return None
        pending.plans.add(plan)
        return plan


def is_large(call: P.Call) -> bool:
    """Whether a primitive is worth a plan of its own. NumPy runs it on one thread, and often without vectors."""
    if (
        call.result.device is not CPU
        or max([x.size for x in call.operands if isinstance(x, Layout)] + [0]) < _LARGE_SIZE
    ):
        return False
    seconds = costs.eager_seconds(call, gpu=False)
    if call.primitive is P.matmul:  # only to keep BLAS's threads asleep, which matters if the matmul is short
        is_suited = call.result.dtype.is_floating_point and costs.wakes_blas_threads(call) and seconds < _BLAS_SECONDS
    else:
        is_kernel = isinstance(call.primitive, P.Elementwise | P.Reduction) or call.primitive in _OTHER_KERNELS
        is_suited = is_kernel and seconds > _LARGE_SECONDS
    operands = zip(call.operands, call.dtypes)
    return is_suited and all(
        not x.before if isinstance(x, Layout) else dtype.is_floating_point for x, dtype in operands
    )


def _break_even(composite: Composite, has_plans: bool) -> float:
    """After how many calls a plan would have repaid compiling it."""
    device, calls = composite.device, composite.calls
    eager = sum(costs.eager_seconds(call, discover(device.type)[device.index].gpu) for call in calls)
    if [call.primitive for call in calls] == [P.matmul]:
        eager = 0.0  # a vendor's routine is as fast
    if has_plans and device is CPU and any(map(costs.wakes_blas_threads, calls)):
        eager += _BLAS_SECONDS
    saving = eager - _CALL_SECONDS - _OPERAND_SECONDS * len(composite.operands)
    if not composite.may_run_now or saving <= costs.LEAST_SAVING * eager:
        return float("inf")
    return max(_RENT * costs.compile_seconds(calls) / saving, _FEWEST_CALLS)
