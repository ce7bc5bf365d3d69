"""Optimizers that change one part of Adam."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from autodiff.functions.pointwise import maximum, where
from autodiff.optim.adam import Moments, log_of
from autodiff.optim.built_in import Current, Settings, blend, blend_square, settings_of, wide
from autodiff.tensor_class import Tensor


class Adamax(Moments):
    """Adam with a decaying maximum of the gradient's size in place of its root mean square."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
    ) -> None:
        super().__init__(params, settings_of(locals()))

    def update(self, params: list[Tensor], settings: Settings) -> None:
        number, store = settings.number, settings.store
        gradient = settings.gradients(*settings.holds("maximize", "weight_decay"))
        beta1, rest1 = number(lambda s: s["betas"][0]), number(lambda s: 1 - s["betas"][0])
        beta2, lr, eps = number(lambda s: s["betas"][1]), number(lambda s: s["lr"]), number(lambda s: s["eps"])
        for count, members in self.count_step(params, settings):
            step_size = lr / self.correction(0, count, settings)
            for p in members:
                grad, mean, largest = gradient(p), self.slot(p, "exp_avg"), self.slot(p, "exp_inf")
                mean = store(mean, blend(beta1, wide(mean), rest1, grad))
                largest = store(largest, maximum(beta2 * wide(largest), grad.abs() + eps))
                store(p, wide(p) - step_size * mean / largest)


class NAdam(Moments):
    """Adam with Nesterov momentum, which rises towards `betas[0]` at a pace set by `momentum_decay`."""

    _scalars = ("step", "mu_product")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(params, settings_of(locals()))

    def update(self, params: list[Tensor], settings: Settings) -> None:
        number, store = settings.number, settings.store
        (gradient, shrunk), moments = self.decay(settings), self.moments(settings)
        lr, eps, beta1 = number(lambda s: s["lr"]), number(lambda s: s["eps"]), number(lambda s: s["betas"][0])
        pace = number(lambda s: s["momentum_decay"] * math.log(0.96))
        for count, members in self.count_step(params, settings):
            now, following = (beta1 * (1 - 0.5 * (t * pace).exp()) for t in (count, count + 1))
            of_grad, of_mean, correction = lr * (1 - now), lr * following, self.correction(1, count, settings)
            for p in members:
                product, grad = self.slot(p, "mu_product", 1.0), gradient(p)
                product = store(product, product * now.to(product.dtype)).to(count.dtype)
                mean, square = moments(p, grad)
                ahead = of_grad / (1 - product) * grad + of_mean / (1 - product * following) * mean
                store(p, shrunk(p) - ahead / ((square / correction).sqrt() + eps))


class RAdam(Moments):
    """Rectified Adam: plain momentum until the second moment can be trusted, and then a step that warms up."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(params, settings_of(locals()))

    def update(self, params: list[Tensor], settings: Settings) -> None:
        (gradient, shrunk), moments = self.decay(settings), self.moments(settings)
        lr, eps = settings.number(lambda s: s["lr"]), settings.number(lambda s: s["eps"])
        limit = settings.number(lambda s: _longest_window(s["betas"][1]))
        for count, members in self.count_step(params, settings):
            length, step_size = _window(count, settings), lr / self.correction(0, count, settings)
            rectifier = (length - 4) * (length - 2) * limit / (length * (limit - 4) * (limit - 2))
            is_trusted, scale = length > 5, (rectifier * self.correction(1, count, settings)).sqrt()
            for p in members:
                mean, square = moments(p, gradient(p))
                settings.store(p, shrunk(p) - step_size * mean * where(is_trusted, scale / (square.sqrt() + eps), 1.0))


def _longest_window(beta: float) -> float:
    return 2 / (1 - beta) - 1


def _window(count: Tensor, settings: Settings) -> Tensor:
    """The length of the plain average that the running one is worth: the paper's rho.

    The paper has it as a difference of two numbers near 2 / (1 - beta), which in float32 can fall on the wrong side of
    5. With x = -count * log(beta), the part that cancels is 1 - x / expm1(x), and for a small x that has a series.
    """
    rate = settings.number(lambda s: -log_of(s["betas"][1]))
    offset = settings.number(lambda s: _longest_window(s["betas"][1]) + 2 / log_of(s["betas"][1]))
    x = count * rate
    square = x * x
    series = x / 2 - square * (1 / 12 - square * (1 / 720 - square / 30240))
    return offset + 2 * where(x < 0.1, series, 1 - x / x.expm1()) / rate


class SparseAdam(Moments):
    """Adam for sparse gradients. Only the elements that a gradient names move, and only their averages decay."""

    _is_elementwise = False

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, settings_of(locals()))

    def update_groups(self, groups: list[tuple[list[Tensor], Current]]) -> None:
        is_sparse = all(p.grad is None or p.grad.is_sparse for params, _ in groups for p in params)
        self.require(is_sparse, "a gradient is dense; use Adam for it, or make the Embedding with sparse=True")
        super().update_groups(groups)

    def update(self, params: list[Tensor], settings: Settings) -> None:
        number, maximize = settings.number, settings.fixed(lambda s: bool(s["maximize"]))
        beta1, beta2 = number(lambda s: s["betas"][0]), number(lambda s: s["betas"][1])
        rest1, rest2 = number(lambda s: 1 - s["betas"][0]), number(lambda s: 1 - s["betas"][1])
        lr, eps = number(lambda s: s["lr"]), number(lambda s: s["eps"])
        for count, members in self.count_step(params, settings):
            step_size = lr * self.correction(1, count, settings).sqrt() / self.correction(0, count, settings)
            for p in members:
                sparse: Any = p.grad
                # An index that occurs twice reads the summed gradient both times, and so writes the same value twice.
                at = tuple(sparse.coordinates)
                grad = (-sparse if maximize else sparse).to(count.dtype).to_dense()[at]
                means, squares = self.slot(p, "exp_avg"), self.slot(p, "exp_avg_sq")
                mean = blend(beta1, wide(means[at]), rest1, grad)
                square = blend_square(beta2, wide(squares[at]), rest2, grad)
                moved = wide(p[at]) - step_size * mean / (square.sqrt() + eps)
                for target, values in ((means, mean), (squares, square), (p, moved)):
                    settings.store(target, target.index_put(at, values.to(target.dtype)))

    def _saved(self) -> dict[str, Any]:
        """PyTorch keeps this optimizer's count as an integer."""
        saved = super()._saved()
        for kept in saved["state"].values():
            kept.update({"step": int(kept["step"])} if "step" in kept else {})
        return saved
