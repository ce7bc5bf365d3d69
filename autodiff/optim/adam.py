"""Adam and AdamW."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from autodiff.autograd.formulas import formula
from autodiff.functions.pointwise import maximum
from autodiff.optim.built_in import BuiltInOptimizer, Settings, blend, blend_square, settings_of, wide
from autodiff.tensor_class import Tensor


def _log(beta: float) -> float:
    return math.log(beta) if beta else -math.inf


@formula
def _stepped(p: Tensor, size: Tensor, mean: Tensor, square: Tensor, unbias: Tensor, eps: Any) -> Tensor:
    return p - size * mean / (square.sqrt() * unbias + eps)


class Adam(BuiltInOptimizer):
    """Steps along a running mean of the gradient, divided by its running root mean square."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
    ) -> None:
        super().__init__(params, settings_of(locals()))

    def check_settings(self, group: dict[str, Any]) -> None:
        super().check_settings(group)
        betas = group["betas"]
        self.require(len(betas) == 2 and all(0 <= b < 1 for b in betas), f"betas must be two in [0, 1), got {betas}")

    def update(self, params: list[Tensor], settings: Settings) -> None:
        number, store = settings.number, settings.store
        maximize, decays, decoupled, amsgrad = settings.holds(
            "maximize", "weight_decay", "decoupled_weight_decay", "amsgrad"
        )
        gradient = settings.gradients(maximize, decays and not decoupled)
        shrink = number(lambda s: 1 - s["lr"] * s["weight_decay"]) if decays and decoupled else None
        beta1, beta2 = number(lambda s: s["betas"][0]), number(lambda s: s["betas"][1])
        rest1, rest2 = number(lambda s: 1 - s["betas"][0]), number(lambda s: 1 - s["betas"][1])
        log1, log2 = number(lambda s: _log(s["betas"][0])), number(lambda s: _log(s["betas"][1]))
        minus_lr, eps = number(lambda s: -s["lr"]), number(lambda s: s["eps"])
        for count, members in self.count_step(params, settings):
            # 1 - beta**count, by expm1, since the plain form loses half its digits in float32.
            step_size = minus_lr / (count * log1).expm1()
            unbias = 1 / (-(count * log2).expm1()).sqrt()
            for p in members:
                grad, mean, square = gradient(p), self.slot(p, "exp_avg"), self.slot(p, "exp_avg_sq")
                mean = store(mean, blend(beta1, wide(mean), rest1, grad))
                square = store(square, blend_square(beta2, wide(square), rest2, grad))
                if amsgrad:
                    largest = self.slot(p, "max_exp_avg_sq")
                    square = store(largest, maximum(wide(largest), square))
                start = wide(p) if shrink is None else wide(p) * shrink
                store(p, _stepped(start, step_size, mean, square, unbias, eps))


class AdamW(Adam):
    """Adam whose weight decay shrinks the parameters directly, instead of joining the gradient."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, **settings_of(locals()), decoupled_weight_decay=True)

    def _load(self, state_dict: dict[str, Any]) -> None:
        super()._load(state_dict)
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True  # even if plain Adam saved it
