"""Limited-memory BFGS."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from autodiff.autograd import enable_grad, no_grad
from autodiff.base.variants import unpaired
from autodiff.functions.creation import zeros_like
from autodiff.functions.shapes import cat
from autodiff.nn.parameter import refuse_members
from autodiff.optim.built_in import settings_of
from autodiff.optim.line_search import LineSearch, Point
from autodiff.optim.optimizer import Optimizer
from autodiff.tensor_class import Tensor
from dispatch import execute
from dispatch.errors import ArgumentError

_LEAST_CURVATURE = 1e-10


def _dot(a: Tensor, b: Tensor) -> float:
    return (a * b).sum().item()


def _largest(x: Tensor) -> float:
    return x.abs().amax().item()


class LBFGS(Optimizer):
    """A quasi-Newton method for full batches. It branches on the loss, so it cannot be compiled; its closure can."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        max_eval = max_iter * 5 // 4 if max_eval is None else max_eval
        super().__init__(params, settings_of(locals()))

    def check_settings(self, group: dict[str, Any]) -> None:
        refuse_members(group["params"], "LBFGS", "search along one direction", "use another optimizer")
        if self.param_groups:
            raise ArgumentError("LBFGS: all parameters form one vector, so they must be in one group")
        if not (group["lr"] >= 0 and group["history_size"] > 0):
            raise ArgumentError("LBFGS: lr must be 0 or more, and history_size 1 or more")
        if group["line_search_fn"] not in (None, "strong_wolfe"):
            raise ArgumentError(f"LBFGS: line_search_fn is None or 'strong_wolfe', not {group['line_search_fn']!r}")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take up to `max_iter` steps. `closure` clears the gradients, calls `backward` and returns the loss."""
        execute.refuse_capture("LBFGS.step", "compile its closure instead")
        if closure is None:
            raise ArgumentError("LBFGS: step needs a closure that computes the loss and its gradients")
        state = self.state[self._params()[0]]
        state.setdefault("n_iter", 0)
        allowed = state.setdefault("func_evals", 0) + self.param_groups[0]["max_eval"]
        losses: list[Any] = []

        def evaluate() -> tuple[float, Tensor]:
            with enable_grad():
                loss = closure()
            if not losses:
                losses.append(loss)
            state["func_evals"] += 1
            return float(loss), cat(
                [(zeros_like(p) if p.grad is None else p.grad.to_dense()).flatten() for p in self._reals()]
            )

        with no_grad():
            self._minimize(evaluate, state, allowed)
        return losses[0]

    def _reals(self) -> list[Tensor]:
        return list(map(unpaired, self._params()))

    def _minimize(self, evaluate: Callable[[], tuple[float, Tensor]], state: dict[str, Any], allowed: int) -> None:
        settings = self.param_groups[0]
        least = settings["tolerance_change"]
        loss, grad = evaluate()
        for remaining in reversed(range(settings["max_iter"])):
            if _largest(grad) <= settings["tolerance_grad"]:
                return
            direction, t = self._direction(state, grad), float(settings["lr"])
            if state["n_iter"] == 0:  # nothing is known yet of the problem's scale
                t /= max(1.0, grad.abs().sum().item())
            state.update(n_iter=state["n_iter"] + 1, d=direction, t=t, prev_flat_grad=grad, prev_loss=loss)
            start = Point(0.0, loss, _dot(grad, direction), grad)
            if start.slope > -least:
                return
            if settings["line_search_fn"]:
                t, loss, _, grad = self._search(evaluate, start, direction, t, allowed - state["func_evals"])
                state["t"] = t
            else:
                self._place(self._reals(), direction, t)
                if remaining:
                    loss, grad = evaluate()
            if state["func_evals"] >= allowed or t * _largest(direction) <= least or abs(loss - start.loss) < least:
                return

    def _direction(self, state: dict[str, Any], grad: Tensor) -> Tensor:
        """Minus the gradient times the inverse Hessian, as the recent steps estimate it."""
        if state["n_iter"] == 0:
            state.update(old_dirs=[], old_stps=[], ro=[], H_diag=1.0)
            return -grad
        change, step = grad - state["prev_flat_grad"], state["d"] * state["t"]
        if (curvature := _dot(change, step)) > _LEAST_CURVATURE:
            for name, newest in (("old_dirs", change), ("old_stps", step), ("ro", 1 / curvature)):
                state[name] = [*state[name], newest][-self.param_groups[0]["history_size"] :]
            state["H_diag"] = curvature / _dot(change, change)
        history = list(zip(state["old_dirs"], state["old_stps"], state["ro"]))
        direction, weights = -grad, []
        for change, step, inverse in reversed(history):
            weights.append((step * direction).sum() * inverse)
            direction = direction - weights[-1] * change
        direction = direction * state["H_diag"]
        for change, step, inverse in history:
            direction = direction + (weights.pop() - (change * direction).sum() * inverse) * step
        return direction

    def _search(
        self, evaluate: Callable[[], tuple[float, Tensor]], start: Point, direction: Tensor, t: float, budget: int
    ) -> Point:
        origin = [p.clone() for p in self._reals()]

        def probe(t: float) -> Point:
            self._place(origin, direction, t)
            loss, grad = evaluate()
            return Point(t, loss, _dot(grad, direction), grad)

        found = LineSearch(probe, start, budget, resolution=1e-9 / _largest(direction)).run(t)
        self._place(origin, direction, found.t)
        return found

    def _place(self, origin: list[Tensor], direction: Tensor, t: float) -> None:
        """Set the parameters to `origin + t * direction`."""
        pieces = direction.split([p.numel() for p in origin])
        for p, start, piece in zip(self._reals(), origin, pieces):
            p.copy_(start + t * piece.reshape(p.shape))
