"""Loss scaling, which keeps small gradients from vanishing in float16."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from autodiff.autograd import no_grad
from autodiff.base import trees
from autodiff.base.variants import unpaired
from autodiff.functions.creation import full
from autodiff.functions.pointwise import where
from autodiff.functions.shapes import stack
from autodiff.nn.parameter import refuse_members
from autodiff.optim.built_in import BuiltInOptimizer, wide
from autodiff.optim.optimizer import Optimizer
from autodiff.tape import grads
from autodiff.tape.composites import composite
from autodiff.tensor_class import Tensor
from dispatch import execute
from dispatch.devices import CPU
from dispatch.dtypes import float16, float32, int32
from dispatch.errors import ArgumentError
from dispatch.wording import type_name

_SAVED = ("scale", "growth_factor", "backoff_factor", "growth_interval", "_growth_tracker")


class _ScalerError(ArgumentError, AssertionError):
    """Misuse of a scaler. PyTorch raises one of three built-in errors for misuse, and this class inherits all three."""


def _require(holds: Any, problem: str) -> None:
    if not holds:
        raise _ScalerError(f"GradScaler: {problem}")


def _all(flags: list[Tensor]) -> Tensor:
    return flags[0] if len(flags) == 1 else stack([flag.to(flags[0].device) for flag in flags]).all()


@composite()
def _unscale(gradients: list[Tensor], scale: Tensor) -> Tensor:
    """Divide gradients in place. Gives whether they are then all finite."""
    inverse = 1 / scale
    return _all([unpaired(grad).copy_(wide(grad) * inverse).isfinite().all() for grad in gradients])


@composite()
def _adapt(scale: Tensor, streak: Tensor, finite: Tensor, growth: float, backoff: float, interval: int) -> None:
    """Lower the scale after an overflow, and raise it after `interval` steps in a row without one."""
    longer, grown = where(finite, streak + 1, 0), scale * growth
    is_due = longer >= interval
    scale.copy_(where(finite, where(is_due & grown.isfinite(), grown, scale), scale * backoff))
    streak.copy_(where(is_due, 0, longer))


class GradScaler:
    """Scales the loss so that small gradients survive float16, and skips the steps whose gradients overflow.

    `device` is only a hint: the scale is kept on the device of the first loss.
    """

    def __init__(
        self,
        device: str = "cuda",
        init_scale: float = 65536.0,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        self._enabled, self._has_scaled = enabled, False
        self._configure(growth_factor, backoff_factor, growth_interval)
        _require(not enabled or init_scale > 0, f"init_scale must be positive, got {init_scale}")
        self._scale = full((), init_scale, dtype=float32, device=CPU)
        self._growth_tracker = full((), 0, dtype=int32, device=CPU)  # steps since the scale last changed
        # These two are empty again after `update`, which lets a compiled step be replayed.
        self._finite: dict[int, Tensor | None] = {}  # by the id of each unscaled optimizer; None if it had no gradients
        self._stepped: set[int] = set()

    def _configure(self, growth: float, backoff: float, interval: int) -> None:
        if self._enabled:
            _require(growth > 1, f"growth_factor must be above 1, got {growth}")
            _require(0 < backoff < 1, f"backoff_factor must be between 0 and 1, got {backoff}")
            _require(interval > 0, f"growth_interval must be positive, got {interval}")
        self._growth_factor, self._backoff_factor, self._growth_interval = growth, backoff, interval

    # One iteration

    def scale(self, outputs: Any) -> Any:
        """Multiply a tensor by the scale, or each tensor in nested lists, tuples and dicts."""
        return trees.mapped(self._scaled, outputs) if self._enabled else outputs

    def _scaled(self, output: Any) -> Any:
        if not isinstance(output, Tensor):
            is_iterable = isinstance(output, Iterable) and not (isinstance(output, str) or hasattr(output, "shape"))
            _require(is_iterable, f"scale() takes a tensor or an iterable of tensors, got {type_name(output)}")
            return map(self.scale, output)
        if not self._has_scaled:
            with execute.capturing(None):  # outside the graph, like optimizer state, so all calls capture alike
                self._scale, self._growth_tracker = (x.to(output.device) for x in (self._scale, self._growth_tracker))
            self._has_scaled = True
        return output * self._scale.to(output.device)

    @no_grad()
    def unscale_(self, optimizer: Optimizer) -> None:
        """Divide an optimizer's gradients by the scale, so that they can be clipped. Otherwise `step` does it."""
        if not self._enabled:
            return
        _require(self._has_scaled, "nothing has been scaled; call scaler.scale(loss).backward() first")
        _require(id(optimizer) not in self._stepped, "unscale_() is being called after step(); call update() first")
        _require(id(optimizer) not in self._finite, "unscale_() has already been called since the last update()")
        refuse_members(Optimizer._params(optimizer), "GradScaler", "skip a step if one overflows", "use bfloat16")
        by_device = defaultdict(list)
        for p in Optimizer._params(optimizer):  # a wrapper need not be a subclass
            if (grad := grads.elements(p)) is not None:
                _require(grad.dtype is not float16, "FP16 gradients would underflow; keep the parameters in float32")
                by_device[grad.device].append(grad)
        flags = [_unscale(gradients, self._scale.to(device)) for device, gradients in by_device.items()]
        self._finite[id(optimizer)] = _all(flags) if flags else None

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Step the optimizer with unscaled gradients, unless one of them is infinite or NaN."""
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        _require("closure" not in kwargs, "a closure is not supported, since its gradients would not be unscaled")
        _require(id(optimizer) not in self._stepped, "step() has already been called since the last update()")
        if id(optimizer) not in self._finite:
            self.unscale_(optimizer)
        finite = self._finite[id(optimizer)]
        _require(finite is not None, "No inf checks were recorded for this optimizer, as it has no gradients")
        result = _step_if(finite, optimizer, args, kwargs)
        self._stepped.add(id(optimizer))
        return result

    @no_grad()
    def update(self, new_scale: float | Tensor | None = None) -> None:
        """End an iteration, once every optimizer has stepped: adapt the scale, or set it to `new_scale`."""
        if not self._enabled:
            return
        _require(self._has_scaled, "nothing has been scaled; call scaler.scale(loss).backward() first")
        if isinstance(new_scale, Tensor):
            _require(new_scale.numel() == 1, f"new_scale must be one number, got a {new_scale.layout}")
            self._scale.copy_(new_scale.reshape(()))
        elif new_scale is not None:
            _require(new_scale > 0, f"new_scale must be positive, got {new_scale}")
            self._scale.fill_(new_scale)
        else:
            flags = [flag.to(self._scale.device) for flag in self._finite.values() if flag is not None]
            _require(flags, "No inf checks were recorded prior to update; call scaler.step(optimizer) first")
            settings = self._growth_factor, self._backoff_factor, self._growth_interval
            _adapt(self._scale, self._growth_tracker, _all(flags), *settings)
        self._finite.clear()
        self._stepped.clear()

    # Settings

    def get_scale(self) -> float:
        """The scale, or 1 if disabled. This reads from the device."""
        return self._scale.item() if self._enabled else 1.0

    def is_enabled(self) -> bool:
        """Whether scaling is on. If not, `step` only steps the optimizer, and the other methods change nothing."""
        return self._enabled

    def get_growth_factor(self) -> float:
        """What the scale is multiplied by when it grows."""
        return self._growth_factor

    def set_growth_factor(self, new_factor: float) -> None:
        """Change what the scale is multiplied by when it grows."""
        self._configure(new_factor, self._backoff_factor, self._growth_interval)

    def get_backoff_factor(self) -> float:
        """What the scale is multiplied by after an overflow."""
        return self._backoff_factor

    def set_backoff_factor(self, new_factor: float) -> None:
        """Change what the scale is multiplied by after an overflow."""
        self._configure(self._growth_factor, new_factor, self._growth_interval)

    def get_growth_interval(self) -> int:
        """How many steps in a row without an overflow make the scale grow."""
        return self._growth_interval

    def set_growth_interval(self, new_interval: int) -> None:
        """Change how many steps in a row without an overflow make the scale grow."""
        self._configure(self._growth_factor, self._backoff_factor, new_interval)

    def state_dict(self) -> dict[str, Any]:
        """The scale and the settings, as plain numbers. Empty if disabled."""
        if not self._enabled:
            return {}
        settings = self._growth_factor, self._backoff_factor, self._growth_interval
        return dict(zip(_SAVED, (self.get_scale(), *settings, self._growth_tracker.item())))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume from a saved state. An empty one, from a scaler that did not scale, changes nothing."""
        if not self._enabled or state_dict == {}:
            return
        fits = isinstance(state_dict, Mapping) and state_dict.keys() >= set(_SAVED)
        _require(fits, f"load_state_dict takes the dict from scaler.state_dict(), with {', '.join(_SAVED)}")
        scale, streak = float(state_dict["scale"]), int(state_dict["_growth_tracker"])
        self._configure(state_dict["growth_factor"], state_dict["backoff_factor"], state_dict["growth_interval"])
        self._scale.fill_(scale)
        self._growth_tracker.fill_(streak)


def _step_if(finite: Any, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The user's code must not run in a skipped step, so where there is any, the host has to read `finite`."""
    has_arguments = kwargs or any(x is not None for x in args)  # wrappers pass None for the closure
    if isinstance(optimizer, BuiltInOptimizer) and optimizer.is_plain() and not has_arguments:
        return optimizer.step_if(finite)
    execute.refuse_capture("a scaler's decision to skip your own code", "use a built-in optimizer without step hooks")
    return optimizer.step(*args, **kwargs) if finite.item() else None
