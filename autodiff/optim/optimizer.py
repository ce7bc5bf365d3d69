"""What all optimizers share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from autodiff import changes
from autodiff.autograd import enable_grad, no_grad
from autodiff.functions.creation import zeros, zeros_like
from autodiff.tensor_class import Tensor
from dispatch import execute
from dispatch.dtypes import float32

Group = dict[str, Any]


class Optimizer:
    def __init__(self, params: Iterable[Any], defaults: dict[str, Any]) -> None:
        self.defaults = defaults
        self.state: dict[Tensor, dict[str, Any]] = defaultdict(dict)
        self.param_groups: list[Group] = []
        self.add_param_group({"params": list(params)})

    def add_param_group(self, param_group: Group) -> None:
        self.param_groups.append({**self.defaults, **param_group})
        changes.bump()

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self.param_groups:
            for p in group["params"]:
                if set_to_none:
                    p.grad = None
                elif p.grad is not None:
                    p.grad.detach().zero_()


class Settings:
    """A parameter group as an update may read it, so that a compiled step follows later changes to it."""

    def __init__(self, optimizer: Optimizer, position: int, like: Tensor) -> None:
        self._optimizer, self._position, self._like = optimizer, position, like

    def number(self, read: Callable[[Group], float]) -> Any:
        """A number for tensor arithmetic. A compiled step reads it again at each call."""
        groups = self._optimizer
        return execute.runtime_value(
            lambda: float(read(groups.param_groups[self._position])), self._like.dtype.computed, self._like.device
        )

    def holds(self, test: Callable[[Group], Any]) -> bool:
        """A condition to branch on. A compiled step is captured again when it changes."""
        return execute.assume(lambda: bool(test(self._optimizer.param_groups[self._position])))


class BuiltInOptimizer(Optimizer):
    """Steps each group's parameters in batches of one device and dtype, which share their settings."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with enable_grad():
            loss = closure() if closure else None
        with no_grad():
            for position, group in enumerate(self.param_groups):
                batches = defaultdict(list)
                for p in group["params"]:
                    if p.grad is not None:
                        batches[p.device, p.dtype].append(p)
                for params in batches.values():
                    self.update(params, Settings(self, position, params[0]))
        return loss

    def update(self, params: list[Tensor], settings: Settings) -> None:
        raise NotImplementedError

    def slot(self, p: Tensor, name: str) -> Tensor:
        """A tensor of state shaped like `p`, which starts at zero and follows `p` to another device or dtype."""
        state = self.state[p]
        with execute.capturing(None):  # state is made outside the graph, so the first call is like every other
            state[name] = state[name].to(p) if name in state else zeros_like(p)
        return state[name]

    def count_step(self, params: list[Tensor]) -> list[tuple[Tensor, list[Tensor]]]:
        """Add one to each parameter's `step`. Gives each count with the parameters that share it.

        The count lives on the device, so a step that a fault cancels is not counted. Parameters that have
        always stepped together share one tensor, so what depends on the count is computed once.
        """
        sharing = defaultdict(list)
        for p in params:
            sharing[self.state[p].get("step")].append(p)
        holders = [id(state.get("step")) for state in self.state.values()]
        counts = []
        for count, members in sharing.items():
            device = members[0].device
            if count is None or count.device is not device or holders.count(id(count)) > len(members):
                with execute.capturing(None):
                    count = zeros((), dtype=float32, device=device) if count is None else count.to(device, copy=True)
                for p in members:
                    self.state[p]["step"] = count
                changes.bump()
            counts.append((count.add_(1), members))
        return counts
