"""The base of the built-in optimizers, written so that one capture of `step` serves every later call."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

from autodiff.autograd import enable_grad, no_grad
from autodiff.base import trees
from autodiff.base.variants import Paired, unpaired
from autodiff.functions.creation import full, tensor
from autodiff.functions.pointwise import where
from autodiff.nn.parameter import members_of
from autodiff.optim import per_member
from autodiff.optim.at_once import step_at_once
from autodiff.optim.optimizer import Optimizer
from autodiff.optim.per_member import PerMember
from autodiff.tape.formulas import formula
from autodiff.tensor_class import Tensor
from dispatch import execute
from dispatch.dtypes import float32
from dispatch.errors import ArgumentError, ShapeError, UnsupportedError
from dispatch.layout import Shape

Read = Callable[[dict[str, Any]], Any]
Current = Callable[[], dict[str, Any]]

_NEVER_NEGATIVE = (
    "lr", "eps", "weight_decay", "momentum", "alpha", "lr_decay", "initial_accumulator_value", "rho", "momentum_decay"
)  # fmt: skip


class Flags:
    """Reads whether some of a group's settings are on."""

    def __init__(self, current: Current, names: tuple[str, ...]) -> None:
        self._current, self._pick = current, itemgetter(*names)

    def __call__(self) -> tuple[bool, ...]:
        return tuple(map(bool, self._pick(self._current())))


class _Derived(Flags):
    """Reads any function of a group's settings."""

    def __init__(self, current: Current, read: Read) -> None:
        self._current, self._read = current, read

    def __call__(self) -> Any:
        return self._read(self._current())


class _Spread(Flags):
    """Reads whether some of a group's settings have a value for each member of an `Ensemble`."""

    def __init__(self, current: Current, names: tuple[str, ...]) -> None:
        self._current, self._names = current, names

    def __call__(self) -> tuple[bool, ...]:
        group = self._current()
        return tuple(per_member.is_several(group.get(name)) for name in self._names)


class Settings:
    """A parameter group as an update may read it, so that a compiled step follows later changes to it."""

    def __init__(self, current: Current, like: Tensor, condition: Tensor | None, holders: Counter[int]) -> None:
        self.current = current  # gives the settings as a plain dict, which a compiled step does not watch
        self.holders = holders  # how many parameters, of all groups, share the count with each id
        self._like = unpaired(like)
        self._condition = None if condition is None else condition.to(like.device)

    def store(self, target: Tensor, value: Tensor) -> Tensor:
        """Write `value` to a parameter or its state, unless the step is skipped. Gives it back unrounded."""
        target = unpaired(target)
        target.copy_(value if self._condition is None else where(self._condition, value, target))
        return value

    def number(self, read: Read) -> Any:
        """A number for tensor arithmetic. A compiled step reads it again at each call."""
        current = self.current
        return execute.runtime_value(lambda: float(read(current())), self._like.dtype.computed, self._like.device)

    def holds(self, first: str, second: str, *others: str) -> tuple[bool, ...]:
        """Whether each setting is on, to branch on. A compiled step is captured again when that changes."""
        return execute.assume(Flags(self.current, (first, second, *others)))

    def fixed(self, read: Read) -> Any:
        """A value that shapes the update. A compiled step is captured again when it changes."""
        return execute.assume(_Derived(self.current, read))

    def first_rate(self) -> Any:
        """The current learning rate, for state that starts from it. A step that makes state is never replayed."""
        return per_member.as_rate(self.current()["lr"])

    def gradients(self, maximize: bool, decays: bool) -> Callable[[Tensor], Tensor]:
        """A function from a parameter to the gradient to descend, weight decay included."""
        decay = self.number(lambda s: s["weight_decay"]) if decays else None

        def gradient(p: Tensor) -> Tensor:
            assert p.grad is not None
            grad = wide(p.grad.to_dense())
            grad = -grad if maximize else grad
            return grad if decay is None else plus_scaled(grad, decay, wide(p))

        return gradient


class MemberSettings(Settings):
    """For an `Ensemble`'s parameters of one rank. A number that differs between members is a tensor that broadcasts."""

    def __init__(self, current: Current, like: Tensor, condition: Tensor | None, holders: Counter[int]) -> None:
        def checked() -> dict[str, Any]:  # a list may be assigned to a group at any time
            group = current()
            return group | per_member.converted(group | {"params": [like]}, per_member.SETTINGS)

        super().__init__(checked, like, condition, holders)
        execute.assume(_Spread(current, per_member.SETTINGS))

    def number(self, read: Read) -> Any:
        current, like = self.current, self._like
        if not isinstance(read(current()), PerMember):
            return super().number(read)
        vector = per_member.runtime_vector(lambda: read(current()).tolist(), like.dtype.computed, like.device)
        return vector.view(across_members(like))


def across_members(p: Tensor) -> Shape:
    """The shape of one number for each member, which broadcasts against a stacked parameter."""
    return (p.shape[0], *[1] * (p.ndim - 1))


def own_shape(p: Tensor) -> Shape:
    """A parameter's shape in one model."""
    return p.shape if members_of(p) is None else p.shape[1:]


def _has_tensor(group: dict[str, Any]) -> bool:
    """A replay under a schedule asks at each call, so the plain kinds of setting are passed over quickly."""
    others = [x for name, x in group.items() if type(x) not in (float, bool, int, type(None)) and name != "params"]
    return bool(others and trees.tensors(others))


def _kind(p: Tensor) -> tuple[Any, ...]:
    """Parameters of one kind can share their settings' numbers."""
    members = members_of(p)
    return p.device, p.dtype, members and (members, p.ndim)


def wide(x: Tensor) -> Tensor:
    """A tensor in the dtype that it is computed in: in float16, `eps` and small squares would be zero.

    A complex one is given as its pairs, so each part is stepped as a parameter of its own.
    """
    if isinstance(x, Paired):
        return x.pairs
    dtype = x.layout.dtype
    return x if dtype.itemsize > 2 else x.to(dtype.computed)


@formula
def plus_scaled(x: Tensor, scale: Any, y: Tensor) -> Tensor:
    return x + scale * y


@formula
def blend(keep: Any, old: Tensor, rest: Any, new: Tensor) -> Tensor:
    return keep * old + rest * new


@formula
def blend_square(keep: Any, old: Tensor, rest: Any, new: Tensor) -> Tensor:
    return keep * old + rest * (new * new)


class BuiltInOptimizer(Optimizer):
    """Steps each group's parameters in batches of one device and dtype, which share their settings."""

    _condition: Tensor | None = None  # see `step_if`
    _is_elementwise = True  # if so, it can step complex parameters
    _planned: Callable[[int], dict[str, Any]] | None = None  # gives a group's settings; see `lr_scheduler.lookahead`
    _pairs: tuple[str, ...] = ()  # the settings that are one number in other optimizers, and two in this

    def _per_member(self, group: dict[str, Any]) -> dict[str, Any]:
        return per_member.converted(group)

    def check_settings(self, group: dict[str, Any]) -> None:
        for name in _NEVER_NEGATIVE:
            if name in self.defaults and name not in self._pairs:
                self.require(not per_member.is_several(group[name]), f"{name} must be one number, got {group[name]}")
                self.require(group[name] >= 0, f"{name} must be 0 or more, got {group[name]}")
        if not self._is_elementwise and any(p.is_complex() for p in group["params"]):
            raise UnsupportedError(f"{type(self).__name__} does not take complex parameters; use Adam for those")
        if group.get("differentiable"):
            raise UnsupportedError(f"{type(self).__name__}: differentiable=True is not supported; see docs/optim.md")

    def require(self, holds: Any, problem: str) -> None:
        if not holds:
            raise ArgumentError(f"{type(self).__name__}: {problem}")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else enable_grad()(closure)()
        if (planned := self._planned) is not None:
            self.update_groups([(group["params"], partial(planned, n)) for n, group in enumerate(self.param_groups)])
        elif execute.active.capture is not None or not step_at_once(self):
            self.update_groups([(group["params"], group.copy) for group in self.param_groups])
        if execute.active.lazy and execute.active.capture is None:
            execute.cut()
        return loss

    def is_plain(self) -> bool:
        """Whether `step` runs none of the user's code, and so can be made conditional."""
        return type(self).step is BuiltInOptimizer.step and "step" not in vars(self) and not any(self._step_hooks())

    def step_if(self, condition: Tensor) -> None:
        """A step that writes nothing unless a 0-d bool tensor is true. The device decides, without a read."""
        self._condition = condition
        try:
            self.step()
        finally:
            del self._condition

    @no_grad()
    def update_groups(self, groups: list[tuple[list[Tensor], Current]]) -> None:
        counts = [kept.get("step") for kept in self.state.values()]  # kept alive, so that no id is reused
        holders = Counter(map(id, counts))
        for params, current in groups:
            for batch in self._batches(params, current):
                kind = Settings if members_of(batch[0]) is None else MemberSettings
                self.update(batch, kind(current, batch[0], self._condition, holders))

    def _batches(self, params: list[Tensor], current: Current) -> list[list[Tensor]]:
        batches = defaultdict(list)
        if execute.active.capture is not None and execute.assume(_Derived(current, _has_tensor)):
            execute.refuse_capture("a setting that is a tensor", "use a number, which a replay follows")
        for p in params:
            if p.grad is not None:
                batches[_kind(p)].append(p)
        return list(batches.values())

    def update(self, params: list[Tensor], settings: Settings) -> None:
        """Do the arithmetic of one batch. Every write goes through `settings.store`."""
        raise NotImplementedError

    def slot(self, p: Tensor, name: str, start: float | PerMember = 0.0) -> Tensor:
        """A tensor of state, which is made when it is first needed."""
        state = self.state[p]
        if state.get(name) is None:
            with execute.capturing(None):  # state is made outside the graph, so the first call is like every other
                dtype = float32 if name in self._scalars else p.dtype
                if isinstance(start, PerMember):
                    starts = tensor(start.tolist(), dtype, p.device).view(across_members(p))
                    state[name] = starts.expand(self.shape_of(p, name)).contiguous()
                else:
                    state[name] = full(self.shape_of(p, name), start, dtype=dtype, device=p.device)
                    if dtype.is_complex:
                        state[name].imag.fill_(start)
        return state[name]

    def shape_of(self, p: Tensor, name: str) -> Shape:
        """The shape of one of a parameter's tensors of state."""
        return () if name in self._scalars else p.shape

    def count_step(self, params: list[Tensor], settings: Settings) -> list[tuple[Tensor, list[Tensor]]]:
        """Add one to each parameter's `step`. Gives each count with the parameters that share it.

        The count lives on the device, so a step that a fault cancels is not counted. Parameters that have
        always stepped together share one tensor, so what depends on the count is computed once.
        """
        state = self.state
        sharing = defaultdict(list)
        for p in params:
            sharing[state[p].get("step", 0)].append(p)
        counts = []
        for count, members in sharing.items():
            if not isinstance(count, Tensor) or settings.holders[id(count)] > len(members):
                count = self._new_count(count, members)
            counts.append((settings.store(count, count + 1).to(params[0].dtype.to_real().computed), members))
        return counts

    def _new_count(self, start: Tensor | float, members: list[Tensor]) -> Tensor:
        device = members[0].device
        if isinstance(start, Tensor) and not execute.is_dry_run():
            execute.refuse_capture("a first step without some parameters", "later ones can be")
        with execute.capturing(None):
            if isinstance(start, Tensor):
                count = start.to(device, copy=True)
            else:
                count = full((), start, dtype=float32, device=device)
        for p in members:
            self._state[p]["step"] = count
        return count

    def _state_replaced(self) -> None:
        for group in self.param_groups:
            self._share_counts(group["params"])

    def _share_counts(self, params: list[Tensor]) -> None:
        """Give one tensor to those of a group's parameters whose counts are equal."""
        equal = defaultdict(list)
        with execute.capturing(None):
            for p in params:
                if (count := self._state.get(p, {}).get("step")) is not None:
                    equal[count.item() if isinstance(count, Tensor) else count, _kind(p)].append(p)
        for (value, *_), members in equal.items():
            self._new_count(value, members)

    def _restored(self, p: Tensor, kept: dict[str, Any]) -> dict[str, Any]:
        for name, value in kept.items():
            if name != "step" and isinstance(value, Tensor) and value.shape != self.shape_of(p, name):
                raise ShapeError(
                    f"load_state_dict: {name} has shape {tuple(value.shape)}, but its parameter has {tuple(p.shape)}; "
                    "give the optimizer its parameters in the order that they were saved in"
                )
        return super()._restored(p, kept)


def settings_of(arguments: dict[str, Any]) -> dict[str, Any]:
    """An optimizer's defaults, from the `locals()` of its constructor."""
    return {name: value for name, value in arguments.items() if name not in ("self", "params", "__class__")}
