"""Adam and AdamW."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

from autodiff.functions.pointwise import maximum
from autodiff.optim.built_in import BuiltInOptimizer, Settings, blend, blend_square, settings_of, wide
from autodiff.optim.per_member import is_several
from autodiff.tape.formulas import formula
from autodiff.tensor_class import Tensor


def log_of(beta: float) -> float:
    return math.log(beta) if beta else -math.inf


@formula
def _stepped(p: Tensor, size: Tensor, mean: Tensor, square: Tensor, unbias: Tensor, eps: Any) -> Tensor:
    return p - size * mean / (square.sqrt() * unbias + eps)


class Moments(BuiltInOptimizer):
    """What Adam and its variants share: two running averages, which decay by `betas`."""

    def check_settings(self, group: dict[str, Any]) -> None:
        super().check_settings(group)
        betas = group["betas"]
        self.require(not any(map(is_several, betas)), "the members of an Ensemble must share their betas")
        self.require(len(betas) == 2 and all(0 <= b < 1 for b in betas), f"betas must be two in [0, 1), got {betas}")

    def decay(self, settings: Settings) -> tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]:
        """Two functions of a parameter: its gradient, and the value that its step starts from. One has weight decay."""
        maximize, decays, decoupled = settings.holds("maximize", "weight_decay", "decoupled_weight_decay")
        if not (decays and decoupled):
            return settings.gradients(maximize, decays), wide
        shrink = settings.number(lambda s: 1 - s["lr"] * s["weight_decay"])
        return settings.gradients(maximize, False), lambda p: wide(p) * shrink

    def moments(self, settings: Settings) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
        """A function that adds a gradient to a parameter's running mean and mean square, and gives both."""
        number, store = settings.number, settings.store
        beta1, beta2 = number(lambda s: s["betas"][0]), number(lambda s: s["betas"][1])
        rest1, rest2 = number(lambda s: 1 - s["betas"][0]), number(lambda s: 1 - s["betas"][1])

        def advance(p: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
            mean, square = self.slot(p, "exp_avg"), self.slot(p, "exp_avg_sq")
            mean = store(mean, blend(beta1, wide(mean), rest1, grad))
            return mean, store(square, blend_square(beta2, wide(square), rest2, grad))

        return advance

    def correction(self, which: int, count: Tensor, settings: Settings) -> Tensor:
        """`1 - betas[which] ** count`, by expm1, since the plain form loses half its digits in float32."""
        return -(count * settings.number(lambda s: log_of(s["betas"][which]))).expm1()


class Adam(Moments):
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
        lr, first, second = (isinstance(x, Tensor) for x in (group["lr"], *group["betas"]))
        self.require(first == second, "betas must be two numbers or two tensors")
        is_refused = (lr or first) and group["foreach"] and not group["capturable"]
        self.require(not is_refused, "as in PyTorch, foreach=True with a tensor for lr or betas needs capturable=True")

    def update(self, params: list[Tensor], settings: Settings) -> None:
        (gradient, shrunk), moments = self.decay(settings), self.moments(settings)
        amsgrad = settings.fixed(lambda s: bool(s["amsgrad"]))
        lr, eps = settings.number(lambda s: s["lr"]), settings.number(lambda s: s["eps"])
        for count, members in self.count_step(params, settings):
            step_size = lr / self.correction(0, count, settings)
            unbias = 1 / self.correction(1, count, settings).sqrt()
            for p in members:
                mean, square = moments(p, gradient(p))
                if amsgrad:
                    largest = self.slot(p, "max_exp_avg_sq")
                    square = settings.store(largest, maximum(wide(largest), square))
                settings.store(p, _stepped(shrunk(p), step_size, mean, square, unbias, eps))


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
