"""What all optimizers share, a user's own included: parameter groups, state, and saving both."""

from __future__ import annotations

import copy
import reprlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

from autodiff.autograd.hooks import Hooks, RemovableHandle
from autodiff.optim import hooks, per_member
from autodiff.optim.hooks import Hook
from autodiff.tape import changes, grads
from autodiff.tensor_class import Tensor
from dispatch import execute
from dispatch.dtypes import float32
from dispatch.errors import ArgumentError, DTypeError, UnsupportedError
from dispatch.layout import Layout
from dispatch.wording import is_from_torch, type_name

State = dict[Tensor, dict[str, Any]]


class Optimizer:
    """The base of optimizers. A subclass writes `step`, from `self.param_groups` and `self.state`."""

    # Class-level defaults, since wrappers of optimizers often skip `__init__` and set only `param_groups` and `state`.
    _epoch = -1  # the value of `changes.epoch` when the state was last moved to its parameters' devices and dtypes
    _hooks: dict[str, Hooks] | None = None  # by event
    _is_stepping = False
    _claimed: set[Tensor] | None = None  # while the constructor adds its groups, the parameters so far

    _global_hooks: ClassVar[dict[str, Hooks]] = {}  # on the class, where a compiled step's guards see them
    _scalars: ClassVar[tuple[str, ...]] = ("step",)  # the state that is float32 whatever its parameter is

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if getattr(cls.step, "_runs_hooks", None) is not cls.step and cls.step is not Optimizer.step:
            cls.step = hooks.with_step_hooks(cls.step)  # type: ignore[method-assign]

    def __init__(self, params: Iterable[Any], defaults: dict[str, Any]) -> None:
        self.defaults, self._epoch = defaults, changes.epoch
        self.param_groups: list[dict[str, Any]] = []
        self._placed: dict[Tensor, Layout] = {}  # each parameter's layout when its state last followed it
        self._state: State = defaultdict(dict)
        if isinstance(params, Tensor):
            raise DTypeError(f"{type(self).__name__}: expected an iterable of tensors, got one tensor; pass [tensor]")
        entries = self._in_order(params)
        if not entries:
            raise ArgumentError(f"{type(self).__name__}: got no parameters; an iterator of them can be used only once")
        self._claimed = set()
        for group in entries if isinstance(entries[0], dict) else [{"params": entries}]:
            self.add_param_group(group)
        del self._claimed

    # Groups

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Optimize more parameters. Settings that the group leaves out are the optimizer's defaults."""
        if not isinstance(param_group, dict) or "params" not in param_group:
            raise DTypeError(f"{type(self).__name__}: a parameter group is a dict with the key 'params'")
        group = {**param_group, **{key: value for key, value in self.defaults.items() if key not in param_group}}
        params = [group["params"]] if isinstance(group["params"], Tensor) else self._in_order(group["params"])
        if params and all(isinstance(p, tuple) for p in params):
            group["param_names"], params = map(list, zip(*params))
        if self.param_groups and ("param_names" in group) != ("param_names" in self.param_groups[0]):
            raise ArgumentError(f"{type(self).__name__}: either every group names its parameters, or none does")
        self._check_new(params)
        group["params"] = params
        group |= self._per_member(group)
        for settings in per_member.each_member(group):
            self.check_settings(settings)
        self.param_groups.append(group)
        self._placed.update({p: p.layout for p in params})

    def check_settings(self, group: dict[str, Any]) -> None:
        """Raise if a new group's settings are out of range. The base class accepts any."""

    def _per_member(self, group: dict[str, Any]) -> dict[str, Any]:
        """The settings that have a value for each member of an `Ensemble`. Only built-in optimizers know of those."""
        return {}

    def _in_order(self, params: Iterable[Any]) -> list[Any]:
        if isinstance(params, set | frozenset):
            raise DTypeError(f"{type(self).__name__}: a set's order changes between runs; pass a list of parameters")
        if not isinstance(params, Iterable) and not hasattr(params, "__getitem__"):
            given = type_name(params)
            raise DTypeError(f"{type(self).__name__}: expected parameters, got a {given}; pass model.parameters()")
        return list(params)

    def _check_new(self, params: list[Any]) -> None:
        name, seen = type(self).__name__, set(self._params()) if self._claimed is None else self._claimed
        for p in params:
            if not isinstance(p, Tensor):
                hint = "build the model from autodiff.nn" if is_from_torch(p) else "use model.parameters()"
                raise DTypeError(f"{name}: can only optimize tensors, got {type_name(p)}; {hint}")
            if not p.is_leaf:
                raise ArgumentError(f"{name}: a {p.layout} is not a leaf; convert or move it before requires_grad_()")
            if p in seen:
                raise ArgumentError(f"{name}: a {p.layout} is given twice; list each parameter once, in one group")
            seen.add(p)

    def _params(self) -> list[Tensor]:
        return [p for group in self.param_groups for p in group["params"]]

    # Steps

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters from their gradients. `closure` computes the loss again, and its result is returned."""
        raise UnsupportedError(f"{type(self).__name__} must define step()")

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop every parameter's gradient, or with `set_to_none=False` fill it with zeros."""
        for p in self._params():
            if set_to_none:
                p.grad = None
            else:
                grads.zero(p)

    # Hooks

    def register_step_pre_hook(self, hook: Hook) -> RemovableHandle:
        """Call `hook(optimizer, args, kwargs)` before each step. It may return other `(args, kwargs)`."""
        return self._register("before step", hook)

    def register_step_post_hook(self, hook: Hook) -> RemovableHandle:
        """Call `hook(optimizer, args, kwargs)` after each step."""
        return self._register("after step", hook)

    def register_state_dict_pre_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Call `hook(optimizer)` before `state_dict`."""
        return self._register("before saving", hook, prepend)

    def register_state_dict_post_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Call `hook(optimizer, state_dict)` after `state_dict`. It may edit the dict, or return another."""
        return self._register("after saving", hook, prepend)

    def register_load_state_dict_pre_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Call `hook(optimizer, state_dict)` with a shallow copy of what is to be loaded. It may return another."""
        return self._register("before loading", hook, prepend)

    def register_load_state_dict_post_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Call `hook(optimizer)` after `load_state_dict`."""
        return self._register("after loading", hook, prepend)

    def _register(self, event: str, hook: Hook, prepend: bool = False) -> RemovableHandle:
        self._hooks = self._hooks or {}
        return hooks.register(self._hooks, event, hook, prepend)

    def _step_hooks(self) -> tuple[Sequence[Hook], Sequence[Hook]]:
        """The hooks to run before a step, and the hooks to run after it. The global hooks are outermost."""
        own, shared = self._hooks, self._global_hooks
        if not (own or shared):
            return (), ()
        before = hooks.listed(shared, "before step") + hooks.listed(own, "before step")
        return before, hooks.listed(own, "after step") + hooks.listed(shared, "after step")

    def _notify(self, event: str) -> None:
        for hook in hooks.listed(self._hooks, event):
            hook(self)

    def _filtered(self, event: str, state_dict: dict[str, Any]) -> dict[str, Any]:
        for hook in hooks.listed(self._hooks, event):
            if (changed := hook(self, state_dict)) is not None:
                state_dict = changed
        return state_dict

    # State

    @property
    def state(self) -> State:
        """A dict for each parameter. Its tensors follow the parameter to another device or dtype."""
        if self._epoch != changes.epoch:  # moving or converting any parameter advances `changes.epoch`
            self._follow_parameters()
            self._epoch = changes.epoch
        return self._state

    @state.setter
    def state(self, state: State) -> None:
        self._state = state
        self._placed = {p: p.layout for p in self._params()}
        self._state_replaced()

    def _follow_parameters(self) -> None:
        moved = False
        for p in self._params():
            before, self._placed[p] = self._placed.get(p, p.layout), p.layout
            if (before.device, before.dtype) != (p.device, p.dtype) and p in self._state:
                self._state[p].update(_copied_for(p, self._state[p], self._scalars))
                moved = True
        if moved:
            self._state_replaced()

    def _state_replaced(self) -> None:
        """Called after the tensors of state have been replaced by others."""

    def state_dict(self) -> dict[str, Any]:
        """The state and the groups, with each parameter replaced by its position."""
        execute.refuse_capture("an optimizer's state_dict", "call it outside")
        self._notify("before saving")
        return self._filtered("after saving", self._saved())

    def _saved(self) -> dict[str, Any]:
        position = {p: i for i, p in enumerate(self._params())}
        state = {position.get(p, p) if isinstance(p, Tensor) else p: dict(kept) for p, kept in self.state.items()}
        for kept in state.values():
            if isinstance(kept.get("step"), Tensor):
                kept["step"] = kept["step"].to("cpu", copy=True)  # parameters may share one count
        groups = [{**group, "params": [position[p] for p in group["params"]]} for group in self.param_groups]
        groups = [{name: per_member.plain(value) for name, value in group.items()} for group in groups]
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take a copy of saved settings and state. Nothing changes if they do not fit the parameters."""
        execute.refuse_capture("load_state_dict", "load before calling it")
        self._load(
            self._filtered("before loading", dict(state_dict)) if isinstance(state_dict, Mapping) else state_dict
        )
        self._notify("after loading")

    def _load(self, state_dict: dict[str, Any]) -> None:
        self._check_saved(state_dict)
        saved = copy.deepcopy(state_dict["param_groups"])
        theirs, ours = ([len(group["params"]) for group in groups] for groups in (saved, self.param_groups))
        if theirs != ours:
            raise ArgumentError(f"load_state_dict: the saved groups hold {theirs} parameters, but these hold {ours}")
        owners = dict(zip((i for group in saved for i in group["params"]), self._params()))
        state: State = defaultdict(dict)
        for key, kept in state_dict["state"].items():
            if key in owners:
                state[owners[key]] = self._restored(owners[key], kept)
            else:
                state[key] = copy.deepcopy(kept)
        for group, settings in zip(self.param_groups, saved):
            settings |= self._per_member({**self.defaults, **settings, "params": group["params"]})
        for group, settings in zip(self.param_groups, saved):
            merged = {**self.defaults, **settings, "params": group["params"]}
            if "param_names" in group:
                merged.setdefault("param_names", group["param_names"])
            group.clear()
            group.update(merged)
        self.state = state

    def _check_saved(self, saved: Any) -> None:
        if not isinstance(saved, Mapping):
            given = f"a {type_name(saved)}"
        elif "state" not in saved or "param_groups" not in saved:
            given = f"one with the keys {reprlib.repr(list(saved))}"
        else:
            return
        raise ArgumentError(
            f"{type(self).__name__}.load_state_dict takes the dict from optimizer.state_dict(), with 'state' and "
            f"'param_groups', not {given}; a model's state goes to model.load_state_dict"
        )

    def _restored(self, p: Tensor, kept: dict[str, Any]) -> dict[str, Any]:
        return _copied_for(p, kept, self._scalars)

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: value for name, value in vars(self).items() if name not in ("_hooks", "_is_stepping")}
        return {**kept, "_state": self.state, "_placed": {}, "_epoch": -1}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self.state = attributes.get("state", self._state)

    def __repr__(self) -> str:
        execute.refuse_capture("printing an optimizer", "print it outside")
        lines = [f"{type(self).__name__} ("]
        for position, group in enumerate(self.param_groups):
            lines.append(f"Parameter Group {position}")
            lines += [f"    {key}: {group[key]}" for key in sorted(group) if key != "params"]
        return "\n".join([*lines, ")"])


def register_optimizer_step_pre_hook(hook: Hook) -> RemovableHandle:
    """Call `hook(optimizer, args, kwargs)` before every optimizer's step, and before its own hooks."""
    return hooks.register(Optimizer._global_hooks, "before step", hook)


def register_optimizer_step_post_hook(hook: Hook) -> RemovableHandle:
    """Call `hook(optimizer, args, kwargs)` after every optimizer's step, and after its own hooks."""
    return hooks.register(Optimizer._global_hooks, "after step", hook)


def _copied_for(p: Tensor, value: Any, scalars: tuple[str, ...], key: str | None = None) -> Any:
    """A copy of a parameter's state, on its device and, `scalars` aside, in its dtype."""
    if isinstance(value, Tensor):
        dtype = p.dtype if value.is_complex() else p.dtype.to_real() if value.is_floating_point() else value.dtype
        with execute.capturing(None):
            return value.detach().to(p.device, float32 if key in scalars else dtype, copy=True)
    if isinstance(value, dict):
        return {name: _copied_for(p, item, scalars, name) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_copied_for(p, item, scalars) for item in value)
    return copy.deepcopy(value)
