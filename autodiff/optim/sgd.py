"""Stochastic gradient descent."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from autodiff.functions.pointwise import where
from autodiff.nn.parameter import members_of
from autodiff.optim.built_in import BuiltInOptimizer, Settings, across_members, plus_scaled, settings_of, wide
from autodiff.optim.per_member import is_on, is_several
from autodiff.tensor_class import Tensor
from dispatch.layout import Shape


class SGD(BuiltInOptimizer):
    """Steps along the gradient, with plain or Nesterov momentum if asked."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, settings_of(locals()))

    def check_settings(self, group: dict[str, Any]) -> None:
        super().check_settings(group)
        self.require(not is_several(group["dampening"]), f"dampening must be one number, got {group['dampening']}")
        if group["nesterov"]:
            self.require(group["momentum"] > 0 and not group["dampening"], "nesterov needs momentum and no dampening")

    def update(self, params: list[Tensor], settings: Settings) -> None:
        maximize, decays, coasts, damped, nesterov = settings.holds(
            "maximize", "weight_decay", "momentum", "dampening", "nesterov"
        )
        gradient, minus_lr = settings.gradients(maximize, decays), settings.number(lambda s: -s["lr"])
        momentum = settings.number(lambda s: s["momentum"]) if coasts else None
        shares = self._shares(params, settings) if coasts and damped else {}
        for p in params:
            direction = grad = gradient(p)
            if momentum is not None:
                buffer = self.slot(p, "momentum_buffer")
                joining = shares[p] * grad if damped else grad
                direction = settings.store(buffer, plus_scaled(joining, momentum, wide(buffer)))
                if nesterov:
                    direction = plus_scaled(grad, momentum, direction)
            settings.store(p, plus_scaled(wide(p), minus_lr, direction))

    def _shares(self, params: list[Tensor], settings: Settings) -> dict[Tensor, Tensor]:
        """How much of each gradient joins its buffer: all of the first, and the damped part of later ones."""
        for p in params:
            if self.state[p].get("momentum_buffer") is not None:
                self.state[p].setdefault("step", 1)  # the buffer was loaded, or began without dampening
        damped = settings.number(lambda s: 1 - s["dampening"] * is_on(s["momentum"]))  # some members lack momentum
        shares = {}
        for count, members in self.count_step(params, settings):
            shares.update(dict.fromkeys(members, where(count > 1, damped, count)))
        return shares

    def _saved(self) -> dict[str, Any]:
        """The state in PyTorch's form, which has no step count, so a buffer is saved only once it has taken a step."""
        saved = super()._saved()
        saved["state"] = {i: kept for i, kept in saved["state"].items() if kept.pop("step", 1)}
        return saved


class ASGD(BuiltInOptimizer):
    """Descent at a falling rate. From step `t0` on, the state `ax` is the average of the parameter's values."""

    _scalars = ("step", "eta", "mu")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
    ) -> None:
        super().__init__(params, settings_of(locals()))

    def shape_of(self, p: Tensor, name: str) -> Shape:
        return across_members(p) if name == "eta" and members_of(p) else super().shape_of(p, name)

    def update(self, params: list[Tensor], settings: Settings) -> None:
        number, store = settings.number, settings.store
        gradient, first_rate = settings.gradients(*settings.holds("maximize", "weight_decay")), settings.first_rate()
        lr, lambd = number(lambda s: s["lr"]), number(lambda s: s["lambd"])
        alpha, t0 = number(lambda s: s["alpha"]), number(lambda s: s["t0"])
        for count, members in self.count_step(params, settings):
            next_rate, next_weight = lr / (1 + lambd * lr * count) ** alpha, 1 / (count - t0).clamp_min(1)
            for p in members:
                eta, mu, average = self.slot(p, "eta", first_rate), self.slot(p, "mu", 1.0), self.slot(p, "ax")
                rate = eta.to(count.dtype)
                moved = store(p, wide(p) * (1 - lambd * rate) - rate * gradient(p))
                store(average, where(mu == 1, moved, wide(average) + (moved - wide(average)) * mu))
                store(eta, next_rate)
                store(mu, next_weight)
