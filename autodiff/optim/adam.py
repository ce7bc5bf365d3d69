"""Adam and AdamW."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from autodiff.optim.optimizer import BuiltInOptimizer, Settings
from autodiff.tensor_class import Tensor


def _log(beta: float) -> float:
    return math.log(beta) if beta else -math.inf


class Adam(BuiltInOptimizer):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
    ) -> None:
        super().__init__(
            params,
            {
                "lr": lr,
                "betas": betas,
                "eps": eps,
                "weight_decay": weight_decay,
                "decoupled_weight_decay": decoupled_weight_decay,
            },
        )

    def update(self, params: list[Tensor], settings: Settings) -> None:
        number = settings.number
        beta1, beta2 = number(lambda s: s["betas"][0]), number(lambda s: s["betas"][1])
        rest1, rest2 = number(lambda s: 1 - s["betas"][0]), number(lambda s: 1 - s["betas"][1])
        eps = number(lambda s: s["eps"])
        decays = settings.holds(lambda s: s["weight_decay"])
        decoupled = settings.holds(lambda s: s["decoupled_weight_decay"])
        decay = number(lambda s: 1 - s["lr"] * s["weight_decay"] if decoupled else s["weight_decay"])
        for count, members in self.count_step(params):
            # 1 - beta**count, by expm1, since the plain form loses half its digits in float32.
            count = count.to(params[0].dtype.computed)
            step_size = number(lambda s: -s["lr"]) / (count * number(lambda s: _log(s["betas"][0]))).expm1()
            unbias = 1 / (-(count * number(lambda s: _log(s["betas"][1]))).expm1()).sqrt()
            for p in members:
                grad: Any = p.grad
                grad = grad + decay * p if decays and not decoupled else grad
                mean, square = self.slot(p, "exp_avg"), self.slot(p, "exp_avg_sq")
                mean.copy_(beta1 * mean + rest1 * grad)
                square.copy_(beta2 * square + rest2 * (grad * grad))
                p.copy_((p * decay if decays and decoupled else p) - step_size * mean / (square.sqrt() * unbias + eps))
