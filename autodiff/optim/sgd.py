"""Stochastic gradient descent."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from autodiff.functions.pointwise import where
from autodiff.optim.built_in import BuiltInOptimizer, Settings, plus_scaled, settings_of, wide
from autodiff.tensor_class import Tensor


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
                self.state[p].setdefault("step", 1)  # it was loaded, or began without dampening
        damped = settings.number(lambda s: 1 - s["dampening"])
        shares = {}
        for count, members in self.count_step(params, settings):
            shares.update(dict.fromkeys(members, where(count > 1, damped, count)))
        return shares

    def _saved(self) -> dict[str, Any]:
        """As PyTorch writes it: without a count, so a buffer is saved only once it has taken a step."""
        saved = super()._saved()
        saved["state"] = {i: kept for i, kept in saved["state"].items() if kept.pop("step", 1)}
        return saved
