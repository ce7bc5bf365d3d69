"""Muon: momentum, orthogonalised by a Newton-Schulz iteration."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from autodiff.functions.linalg import addmm, baddbmm
from autodiff.optim.built_in import BuiltInOptimizer, Settings, blend, own_shape, settings_of, wide
from autodiff.tensor_class import Tensor
from dispatch.dtypes import bfloat16


class Muon(BuiltInOptimizer):
    """Steps each matrix along its momentum, with all singular values brought near 1. It takes only matrices."""

    _is_elementwise = False

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        super().__init__(params, settings_of(locals()))

    def check_settings(self, group: dict[str, Any]) -> None:
        super().check_settings(group)
        rule, steps, coefficients = group["adjust_lr_fn"], group["ns_steps"], group["ns_coefficients"]
        known = rule in (None, "original", "match_rms_adamw")
        self.require(known, f"adjust_lr_fn is None, 'original' or 'match_rms_adamw', not {rule!r}")
        self.require(steps in range(100), f"ns_steps must be an integer from 0 to 99, got {steps}")
        self.require(len(coefficients) == 3, f"ns_coefficients must be three numbers, got {coefficients}")
        for p in group["params"]:
            self.require(
                len(own_shape(p)) == 2, f"a {p.layout} is not a matrix; give it to another optimizer, such as AdamW"
            )

    def update(self, params: list[Tensor], settings: Settings) -> None:
        number, store = settings.number, settings.store
        nesterov, rule, steps, *coefficients = settings.fixed(
            lambda s: (bool(s["nesterov"]), s["adjust_lr_fn"], int(s["ns_steps"]), *map(float, s["ns_coefficients"]))
        )
        gradient, lr, eps = settings.gradients(False, False), number(lambda s: s["lr"]), number(lambda s: s["eps"])
        momentum, rest = number(lambda s: s["momentum"]), number(lambda s: 1 - s["momentum"])
        shrink = number(lambda s: 1 - s["lr"] * s["weight_decay"])
        for p in params:
            grad, buffer = gradient(p), self.slot(p, "momentum_buffer")
            direction = store(buffer, blend(momentum, wide(buffer), rest, grad))
            if nesterov:
                direction = blend(momentum, direction, rest, grad)
            direction = _orthogonalised(direction, coefficients, steps, eps).to(grad.dtype)
            store(p, wide(p) * shrink - lr * _rate_factor(rule, *own_shape(p)) * direction)


def _orthogonalised(matrix: Tensor, coefficients: list[float], steps: int, eps: Any) -> Tensor:
    """The algorithm is defined in bfloat16, since it needs the singular values only roughly."""
    a, b, c = coefficients
    is_tall = matrix.shape[-2] > matrix.shape[-1]  # the Gram matrix is taken along the shorter side
    x = (matrix.mT if is_tall else matrix).to(bfloat16)
    add, norm = (addmm, x.norm()) if x.ndim == 2 else (baddbmm, x.norm(dim=(1, 2), keepdim=True))  # 3-d in an Ensemble
    x = (wide(x) / wide(norm).clamp_min(eps)).to(bfloat16)
    for _ in range(steps):
        gram = x @ x.mT
        x = add(x, add(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if is_tall else x


def _rate_factor(rule: str | None, rows: int, columns: int) -> float:
    """Makes the size of an element's step independent of the matrix's shape."""
    if rule == "match_rms_adamw":
        return 0.2 * math.sqrt(max(rows, columns))
    return math.sqrt(max(1, rows / max(columns, 1)))
