"""A built-in optimizer's whole update as one composite.

Parameters, gradients and state are gathered afresh at each step, as the operands. So nothing that the user does to
them between steps can go unseen, and optimizers of one architecture share a decomposition and its plans.
"""

from __future__ import annotations

from collections import defaultdict
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

from autodiff.nn.parameter import StackedParameter
from autodiff.tape import grads
from autodiff.tape.composites import cache
from autodiff.tape.record import alias_of
from autodiff.tensor_class import Tensor
from dispatch import execute
from dispatch.errors import ComplexError
from dispatch.graph import NotComposite
from dispatch.graph.composite import Decomposition
from dispatch.tensor import Storage

if TYPE_CHECKING:
    from autodiff.optim.built_in import BuiltInOptimizer


_UPDATING = frozenset({"update", "update_groups", "slot", "shape_of", "count_step"})


@lru_cache(maxsize=1 << 8)
def _overrides_update(cls: type) -> bool:
    """A user's part of the update may read anything, so its Python must run at every step."""
    return any(not _UPDATING.isdisjoint(vars(x)) for x in cls.__mro__ if not x.__module__.startswith("autodiff."))


def step_at_once(optimizer: BuiltInOptimizer) -> bool:
    """Run the whole update as one composite. Returns False if it cannot, and the caller must then make the update."""
    first = next((p for group in optimizer.param_groups for p in group["params"]), None)
    if first is None or (trace := execute.recorder(type(optimizer), first.layout.device)) is None:
        return False
    kind: type = type(optimizer)
    if _overrides_update(kind) or not _UPDATING.isdisjoint(vars(optimizer)):
        return False
    groups = [group.copy() for group in optimizer.param_groups]
    try:
        described = _described(optimizer, groups)
    except ComplexError:
        return False
    if described is None:
        return False
    signature, tensors = described
    if (found := cache.known(signature, groups)) is None:
        name = f"{type(optimizer).__name__}.step"
        found = cache.specialised(trace, name, signature, name, partial(_decompose, optimizer, groups))
    if (composite := found.composite) is None:
        return False
    return trace.apply(composite, [x.storage for x in tensors], [x.offset for x in tensors], groups) is not None


def _described(optimizer: BuiltInOptimizer, groups: list[dict[str, Any]]) -> tuple[Any, list[Tensor]] | None:
    signature: list[Any] = [type(optimizer)]
    tensors: list[Tensor] = []
    counts: dict[Tensor, int] = {}  # parameters that step together share one step count
    state, covered = optimizer.state, 0
    if (condition := optimizer._condition) is not None:
        signature.append(condition.layout)
        tensors.append(condition)
    for group in groups:
        signature.append(len(group["params"]))
        for p in group["params"]:
            if alias_of(p) or not grads.is_plain(p):
                return None
            if type(grad := getattr(p, "_stored_grad", None)) is grads.Lent:
                grad = grads.stored(p)
            if grad is None:
                signature.append(None)
            elif grad.is_sparse or isinstance(p, StackedParameter):
                return None
            else:
                signature += p.layout, grad.layout
                tensors += p, grad
            if (kept := state.get(p)) is not None:
                covered += 1
                for name, value in kept.items():
                    if not isinstance(value, Tensor):
                        return None
                    if name == "step" and value in counts:
                        signature.append(counts[value])
                        continue
                    if name == "step":
                        counts[value] = len(counts)
                    signature += name, value.layout
                    tensors.append(value)
    return ((*signature, ()), tensors) if covered == len(state) else None


def _decompose(optimizer: Any, groups: list[dict[str, Any]], capture: Decomposition) -> tuple[list[Storage], Any]:
    """Step a copy of the optimizer that holds placeholders, made in the order that `_described` lists the tensors."""
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), _state=defaultdict(dict), _placed={}, param_groups=[])
    if optimizer._condition is not None:
        twin._condition = capture.operand(optimizer._condition.layout)
    counts: dict[Tensor, Tensor] = {}
    for group in groups:
        twin.param_groups.append({"params": (params := [])})
        for p in group["params"]:
            params.append(stand_in := _stand_in(p, capture))
            for name, value in optimizer.state.get(p, {}).items():
                if name == "step" and value not in counts:
                    counts[value] = capture.operand(value.layout)
                twin._state[stand_in][name] = counts[value] if name == "step" else capture.operand(value.layout)
    given, before = capture.given, _held(twin)
    given[:] = groups
    with execute.capturing(capture):
        twin.update_groups(
            [(group["params"], partial(given.__getitem__, n)) for n, group in enumerate(twin.param_groups)]
        )
    if _held(twin) != before:
        raise NotComposite("it makes new state")
    return [], None


def _held(optimizer: Any) -> list[int]:
    return [id(value) for kept in optimizer._state.values() for value in kept.values()]


def _stand_in(p: Tensor, capture: Decomposition) -> Any:
    if (grad := grads.stored(p)) is None:
        return p.detach()
    stand_in = capture.operand(p.layout)
    stand_in.grad = capture.operand(grad.layout)
    return stand_in
