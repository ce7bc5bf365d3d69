"""Loading a state dict, wholly or not at all. The functions that take `self` are methods of `Module`.

A load is checked in full before anything is written. That cannot be done where hooks or overrides of
`_load_from_state_dict` take part, since they expect to run once and to see the values loaded so far. Then the module's
tensors are copied first, and put back if the load fails.
"""

from __future__ import annotations

import contextlib
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from autodiff.base.variants import unpaired
from autodiff.nn.checks import require_flag
from autodiff.nn.hooks import Hook, HookHandle
from autodiff.nn.parameter import Parameter, StackedParameter, is_lazy
from autodiff.nn.state import EXTRA, own_tensors
from autodiff.tape.modes import no_grad
from autodiff.tensor_class import Tensor
from dispatch.errors import ArgumentError
from dispatch.wording import type_name, warn_user

if TYPE_CHECKING:
    from autodiff.nn.modules.module import Module

_ASSIGN = "assign_to_params_buffers"  # the key of a module's metadata by which PyTorch passes on `assign`
_CONVERT = "Convert the values with {key: autodiff.tensor(value) for key, value in state.items()}"


class IncompatibleKeys(NamedTuple):
    """The keys that only the module has, and those that only the state dict has."""

    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if not (self.missing_keys or self.unexpected_keys):
            return "<All keys matched successfully>"
        return f"IncompatibleKeys(missing_keys={self.missing_keys}, unexpected_keys={self.unexpected_keys})"


class _Held(NamedTuple):
    """A name under which a module held a tensor before the load."""

    key: str
    module: Module
    name: str
    tensor: Tensor


def load_state_dict(
    self: Module, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
) -> IncompatibleKeys:
    """Copy a state dict in. If anything does not fit, the error lists it all and nothing changes."""
    if not isinstance(state_dict, Mapping):
        raise ArgumentError(
            f"load_state_dict takes a dict, not {type_name(state_dict)}; read a file with autodiff.load"
        )
    require_flag("load_state_dict: strict", strict)
    require_flag("load_state_dict: assign", assign)
    places, metadata = _places(self), getattr(state_dict, "_metadata", {})
    state = state_dict if assign else _unshared(state_dict, places)
    is_customised = any(map(_customises_loading, self.modules()))
    if not is_customised:
        _Pass(metadata, assign, writes=False).run(self, state, strict)
    with _restored_on_error(places) if is_customised else contextlib.nullcontext():
        keys = _Pass(metadata, assign, writes=True).run(self, state, strict)
    if assign:
        _keep_ties(places)
    return keys


def load_own(
    self: Module,
    state_dict: dict[str, Any],
    prefix: str,
    local_metadata: dict[str, Any],
    strict: bool,
    missing_keys: list[str],
    unexpected_keys: list[str],
    error_msgs: list[str],
) -> None:
    """Load this module's own entries, and add what does not fit to the three lists. A subclass may override it."""
    arguments = (state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
    for hook in list(self._load_state_dict_pre_hooks.values()):
        hook.function(*((self, *arguments) if hook.with_module else arguments))
    assign = local_metadata.get(_ASSIGN, False)
    fitting = _fitting(self, state_dict, prefix, assign, error_msgs)
    if strict:
        _compare_keys(self, state_dict, prefix, IncompatibleKeys(missing_keys, unexpected_keys))
    for name, (target, value) in fitting.items():
        if assign:
            setattr(self, name, _in_place_of(target, value))
        else:
            _copy(target, value)
    if hasattr(self, "set_extra_state") and prefix + EXTRA in state_dict:
        self.set_extra_state(state_dict[prefix + EXTRA])


def register_load_state_dict_pre_hook(self: Module, hook: Callable[..., Any]) -> HookHandle:
    """Call `hook` with the module and the arguments of `_load_from_state_dict`, before its entries are loaded."""
    return register_bare_pre_hook(self, hook, with_module=True)


def register_bare_pre_hook(self: Module, hook: Callable[..., Any], with_module: bool = False) -> HookHandle:
    """`register_load_state_dict_pre_hook`, for a hook that by default does not take the module."""
    return HookHandle(self._load_state_dict_pre_hooks, Hook(hook, with_module=with_module))


def register_load_state_dict_post_hook(self: Module, hook: Callable[..., Any]) -> HookHandle:
    """Call `hook(module, incompatible_keys)` once the module and all below it are loaded. It may edit the lists."""
    return HookHandle(self._load_state_dict_post_hooks, Hook(hook))


class _Pass:
    """One walk over the modules, which either loads them or only checks that it could."""

    def __init__(self, metadata: Mapping[str, Any], assign: bool, writes: bool) -> None:
        self.metadata, self.assign, self.writes = metadata, assign, writes
        self.keys = IncompatibleKeys([], [])
        self.faults: list[str] = []

    def run(self, root: Module, state: Mapping[str, Any], strict: bool) -> IncompatibleKeys:
        self._visit(root, OrderedDict(state), "")  # a copy, which hooks may edit
        faults = [fault for fault in self.faults if fault != _CONVERT]
        for kind, keys in zip(("Missing", "Unexpected"), self.keys):
            if strict and keys:
                faults.append(f"{kind} keys: {', '.join(map(repr, keys))}")
        if faults:
            heading = f"the state dict does not fit {type(root).__name__}; nothing was loaded:"
            raise ArgumentError("\n  ".join([heading, *faults, *[_CONVERT] * (_CONVERT in self.faults)]))
        return self.keys

    def _visit(self, module: Module, state: dict[str, Any], prefix: str) -> None:
        if self.writes:
            metadata = {**self.metadata.get(prefix[:-1], {}), **({_ASSIGN: True} if self.assign else {})}
            module._load_from_state_dict(state, prefix, metadata, True, *self.keys, self.faults)
        else:
            _fitting(module, state, prefix, self.assign, self.faults)
            _compare_keys(module, state, prefix, self.keys)
        parts: dict[str | None, dict[str, Any]] = defaultdict(dict)
        for key, value in state.items():
            parts[_child_of(key, prefix)][key] = value
        for name, child in module._modules.items():
            if child is not None:
                self._visit(child, parts[name], f"{prefix}{name}.")
        for hook in list(module._load_state_dict_post_hooks.values()):
            if hook.function(module, self.keys) is not None:
                raise ArgumentError("a load_state_dict post-hook must return None; change the lists of keys in place")


def _child_of(key: Any, prefix: str) -> str | None:
    """The submodule that a key leads into, if any."""
    name, dot, _ = str(key).removeprefix(prefix).partition(".")
    return name if dot and str(key).startswith(prefix) else None


def _compare_keys(module: Module, state: Mapping[str, Any], prefix: str, keys: IncompatibleKeys) -> None:
    names = [name for name, _ in own_tensors(module)] + [EXTRA] * hasattr(module, "set_extra_state")
    own = dict.fromkeys(prefix + name for name in names)
    keys.missing_keys.extend(key for key in own if key not in state and not key.endswith("num_batches_tracked"))
    for key in state:
        if str(key).startswith(prefix) and key not in own and module._modules.get(_child_of(key, prefix) or "") is None:
            keys.unexpected_keys.append(key)


def _fitting(
    module: Module, state: Mapping[str, Any], prefix: str, assign: bool, faults: list[str]
) -> dict[str, tuple[Tensor, Tensor]]:
    """By name, each of the module's own tensors with the value that fits it. Other values add to `faults`."""
    fitting = {}
    for name, target in own_tensors(module):
        if (key := prefix + name) not in state:
            continue
        if not isinstance(value := state[key], Tensor):
            faults += [f"{key!r} is a {type_name(value)}, not an autodiff tensor", _CONVERT]
        elif fault := _misfit(key, target, value, assign):
            faults.append(fault)
        elif not is_lazy(value):
            fitting[name] = target, value
    return fitting


def _misfit(key: str, target: Tensor, value: Tensor, assign: bool) -> str | None:
    if is_lazy(value):
        return None if is_lazy(target) else f"{key!r} has no values: it comes from a lazy layer that was never called"
    if assign and target.requires_grad and not unpaired(value).dtype.is_floating_point:
        return f"{key!r} is {value.dtype.name}, which cannot require grad"
    if not assign and value.is_complex() and not target.is_complex():
        return f"{key!r} is {value.dtype.name}, and the module's is real; make the module with a complex dtype"
    if is_lazy(target):
        return None
    if value.shape != target.shape and (target.shape, value.shape) != ((), (1,)):
        return f"size mismatch for {key}: the state dict has {list(value.shape)} and the module {list(target.shape)}"
    if not assign and not _is_writable(unpaired(target)):
        return f"the module's {key!r} is a view that cannot be written to; register a .clone() of it"
    return None


def _is_writable(tensor: Tensor) -> bool:
    return not (tensor.layout.overlaps or tensor.storage.refusal)


@no_grad()
def _copy(target: Any, value: Tensor) -> None:
    if is_lazy(target):
        target.materialize(value.shape)
    target.copy_(value.to(dtype=target.dtype).reshape(target.shape))


def _in_place_of(old: Tensor, value: Tensor) -> Tensor:
    if not isinstance(old, Parameter):
        return value
    kind = StackedParameter if isinstance(old, StackedParameter) else Parameter
    new = value if isinstance(value, kind) else kind(value, requires_grad=False)
    return new.requires_grad_(old.requires_grad, checkpointing=old.autodiff.checkpointing)


def _places(root: Module) -> list[_Held]:
    return [
        _Held(f"{path}.{name}" if path else name, module, name, tensor)
        for path, module in root.named_modules(remove_duplicate=False)
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None
    ]


def _unshared(state: Mapping[str, Any], places: list[_Held]) -> dict[str, Any]:
    """A value may be one of the module's own tensors under another key, which an earlier copy would overwrite."""
    written = {id(unpaired(place.tensor).storage) for place in places if not is_lazy(place.tensor)}
    return {
        key: value.detach().clone() if isinstance(value, Tensor) and id(unpaired(value).storage) in written else value
        for key, value in state.items()
    }


def _customises_loading(module: Module) -> bool:
    overrides = getattr(module._load_from_state_dict, "__func__", None) is not load_own
    return overrides or bool(module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks)


@contextlib.contextmanager
def _restored_on_error(places: list[_Held]) -> Iterator[None]:
    """If the block raises, restore each module's tensors and their values. Lazy tensors become lazy again."""
    tensors = dict.fromkeys(place.tensor for place in places)
    saved = [(x, type(x), x.data, x.data.clone() if _is_writable(x) else None) for x in tensors]
    try:
        yield
    except BaseException:
        for tensor, kind, data, values in saved:
            tensor.data = data if values is None else data.copy_(values)
            tensor.__class__ = kind
        for place in places:
            setattr(place.module, place.name, place.tensor)
        raise


def _keep_ties(places: list[_Held]) -> None:
    """After an assigning load, give the names of one old tensor one new tensor, even those that the state dict lacks.

    Names that were given different values stay apart, since one value would otherwise be lost.
    """
    heirs: dict[Tensor, dict[str, Tensor]] = defaultdict(dict)  # each old tensor's distinct replacements, by first key
    for key, module, name, old in places:
        if (new := getattr(module, name, None)) is not old and new is not None:
            same = next((heir for heir in heirs[old].values() if heir is new or _same_values(heir, new)), None)
            if same is None:
                heirs[old][key] = new
            else:
                setattr(module, name, same)
    for keys in (" and ".join(map(repr, made)) for made in heirs.values() if len(made) > 1):
        warn_user(f"load_state_dict: {keys} were tied in the module, but are given different values")
    for _, module, name, old in places:
        if old in heirs and getattr(module, name, None) is old:
            setattr(module, name, next(iter(heirs[old].values())))


def _same_values(a: Tensor, b: Tensor) -> bool:
    return a.numpy(force=True).tobytes() == b.to(a.dtype).numpy(force=True).tobytes()
