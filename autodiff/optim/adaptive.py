"""Optimizers that scale each element's step by the size of its past gradients."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from autodiff.optim.built_in import BuiltInOptimizer, Settings, blend, blend_square, plus_scaled, settings_of, wide
from autodiff.tensor_class import Tensor


class RMSprop(BuiltInOptimizer):
    """Divides the gradient by its running root mean square, or if `centered` by its running deviation."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(params, settings_of(locals()))

    def update(self, params: list[Tensor], settings: Settings) -> None:
        number, store = settings.number, settings.store
        maximize, decays, coasts, centered = settings.holds("maximize", "weight_decay", "momentum", "centered")
        gradient, lr, eps = settings.gradients(maximize, decays), number(lambda s: s["lr"]), number(lambda s: s["eps"])
        alpha, rest = number(lambda s: s["alpha"]), number(lambda s: 1 - s["alpha"])
        momentum = number(lambda s: s["momentum"]) if coasts else None
        self.count_step(params, settings)
        for p in params:
            grad, square = gradient(p), self.slot(p, "square_avg")
            spread = store(square, blend_square(alpha, wide(square), rest, grad))
            if centered:
                mean = self.slot(p, "grad_avg")
                mean = store(mean, blend(alpha, wide(mean), rest, grad))
                spread = spread - mean * mean
            direction = grad / (spread.sqrt() + eps)
            if momentum is not None:
                buffer = self.slot(p, "momentum_buffer")
                direction = store(buffer, plus_scaled(direction, momentum, wide(buffer)))
            store(p, wide(p) - lr * direction)


class Adagrad(BuiltInOptimizer):
    """Divides the gradient by the root of the sum of all its squares so far."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, settings_of(locals()))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        params = self.param_groups[-1]["params"]
        for p in params:  # PyTorch's state dict lists them before any step
            self.state[p]["step"] = 0
            self._sum(p)
        self._share_counts(params)

    def _sum(self, p: Tensor) -> Tensor:
        return self.slot(p, "sum", self.defaults["initial_accumulator_value"])

    def update(self, params: list[Tensor], settings: Settings) -> None:
        number, store = settings.number, settings.store
        gradient = settings.gradients(*settings.holds("maximize", "weight_decay"))
        lr, lr_decay, eps = number(lambda s: s["lr"]), number(lambda s: s["lr_decay"]), number(lambda s: s["eps"])
        for count, members in self.count_step(params, settings):
            step_size = lr / (1 + (count - 1) * lr_decay)
            for p in members:
                grad, total = gradient(p), self._sum(p)
                total = store(total, wide(total) + grad * grad)
                store(p, wide(p) - step_size * grad / (total.sqrt() + eps))


class Adadelta(BuiltInOptimizer):
    """Scales the gradient by the running size of past steps over the running size of past gradients."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(params, settings_of(locals()))

    def check_settings(self, group: dict[str, Any]) -> None:
        super().check_settings(group)
        self.require(group["rho"] <= 1, f"rho must be in [0, 1], got {group['rho']}")

    def update(self, params: list[Tensor], settings: Settings) -> None:
        number, store = settings.number, settings.store
        gradient = settings.gradients(*settings.holds("maximize", "weight_decay"))
        lr, eps = number(lambda s: s["lr"]), number(lambda s: s["eps"])
        rho, rest = number(lambda s: s["rho"]), number(lambda s: 1 - s["rho"])
        self.count_step(params, settings)
        for p in params:
            grad, square, moved = gradient(p), self.slot(p, "square_avg"), self.slot(p, "acc_delta")
            square = store(square, blend_square(rho, wide(square), rest, grad))
            delta = (wide(moved) + eps).sqrt() / (square + eps).sqrt() * grad
            store(moved, blend_square(rho, wide(moved), rest, delta))
            store(p, wide(p) - lr * delta)
