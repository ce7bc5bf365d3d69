"""Optimizers that scale each element's step by the size of its past gradients."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from autodiff.functions.conversion import finfo
from autodiff.functions.pointwise import where
from autodiff.nn.parameter import members_of
from autodiff.optim.built_in import (
    BuiltInOptimizer,
    Settings,
    blend,
    blend_square,
    own_shape,
    plus_scaled,
    settings_of,
    wide,
)
from autodiff.tensor_class import Tensor
from dispatch.layout import Shape, replaced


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
        for p in params:  # PyTorch's state dict has each parameter's state before any step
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


class Rprop(BuiltInOptimizer):
    """Gives each element a step size, which grows while its gradient keeps its sign and shrinks when that flips."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(params, settings_of(locals()))

    def check_settings(self, group: dict[str, Any]) -> None:
        super().check_settings(group)
        etas, sizes = group["etas"], group["step_sizes"]
        self.require(len(etas) == 2 and 0 < etas[0] < 1 < etas[1], f"etas must be one in (0, 1) and one above: {etas}")
        self.require(len(sizes) == 2 and sizes[0] <= sizes[1], f"step_sizes must be a least and a most, got {sizes}")

    def update(self, params: list[Tensor], settings: Settings) -> None:
        number, store, first_rate = settings.number, settings.store, settings.first_rate()
        gradient = settings.gradients(settings.fixed(lambda s: bool(s["maximize"])), False)
        shrink, grow = number(lambda s: s["etas"][0]), number(lambda s: s["etas"][1])
        least, most = number(lambda s: s["step_sizes"][0]), number(lambda s: s["step_sizes"][1])
        self.count_step(params, settings)
        for p in params:
            grad, previous, kept = gradient(p), self.slot(p, "prev"), self.slot(p, "step_size", first_rate)
            agreement, size = grad * wide(previous), wide(kept)
            size = where(agreement > 0, size * grow, where(agreement < 0, size * shrink, size))
            size = store(kept, size.clamp(least, most))
            store(p, wide(p) - store(previous, where(agreement < 0, 0.0, grad)).sign() * size)


class Adafactor(BuiltInOptimizer):
    """Keeps a matrix's mean squares only by row and by column, and steps in proportion to the parameter's size."""

    _is_elementwise = False
    _pairs = ("eps",)

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, settings_of(locals()))

    def check_settings(self, group: dict[str, Any]) -> None:
        super().check_settings(group)
        eps = group["eps"]
        is_pair = isinstance(eps, tuple | list) and len(eps) == 2
        self.require(is_pair and (eps[0] or 0) >= 0 and eps[1] >= 0, f"eps must be two numbers, 0 or more, got {eps}")
        self.require(group["beta2_decay"] <= 0, f"beta2_decay must be 0 or less, got {group['beta2_decay']}")
        self.require(group["d"] >= 1, f"d must be 1 or more, got {group['d']}")

    def shape_of(self, p: Tensor, name: str) -> Shape:
        if name in ("row_var", "col_var") and len(own_shape(p)) > 1:
            return replaced(p.shape, p.ndim - (1 if name == "row_var" else 2), 1)
        return super().shape_of(p, name)

    def update(self, params: list[Tensor], settings: Settings) -> None:
        number, rounding = settings.number, finfo(params[0].dtype).eps
        gradient = settings.gradients(settings.fixed(lambda s: bool(s["maximize"])), False)
        lr, shrink = number(lambda s: s["lr"]), number(lambda s: 1 - s["lr"] * s["weight_decay"])
        floor = number(lambda s: rounding if s["eps"][0] is None else s["eps"][0])
        least_size, decay, d = (
            number(lambda s: s["eps"][1]),
            number(lambda s: s["beta2_decay"]),
            number(lambda s: s["d"]),
        )
        for count, members in self.count_step(params, settings):
            weight, rate = count**decay, count.rsqrt().clamp_max(lr)
            for p in members:
                grad = gradient(p)
                direction = grad / self._mean_square(p, grad * grad, weight, floor, settings).sqrt().clamp_min(floor)
                size = _rms(wide(p), p).clamp_min(least_size) * rate / (_rms(direction, p) / d).clamp_min(1)
                settings.store(p, wide(p) * shrink - size * direction)

    def _mean_square(self, p: Tensor, square: Tensor, weight: Tensor, floor: Any, settings: Settings) -> Tensor:
        """Update and return the running mean square. For a matrix it is a rank-one estimate, from rows and columns."""

        def running(name: str, new: Tensor) -> Tensor:
            kept = self.slot(p, name)
            return settings.store(kept, blend(1 - weight, wide(kept), weight, new))

        if len(own_shape(p)) < 2:
            return running("variance", square)
        rows, columns = running("row_var", square.mean(-1, True)), running("col_var", square.mean(-2, True))
        return rows * columns / rows.mean(-2, True).clamp_min(floor)


def _rms(x: Tensor, p: Tensor) -> Tensor:
    """Over all of `x`, or over each member's part if `p` is stacked."""
    if members_of(p) is None:
        return (x * x).mean().sqrt()
    return (x * x).mean(tuple(range(1, x.ndim)), True).sqrt() if x.ndim > 1 else x.abs()
