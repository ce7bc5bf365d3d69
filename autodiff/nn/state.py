"""A module's state dict: collecting it, and loading one."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from autodiff.autograd.modes import no_grad
from autodiff.nn.parameter import Parameter
from autodiff.tensor_class import Tensor
from dispatch.errors import ArgumentError, UnsupportedError
from dispatch.wording import type_name

if TYPE_CHECKING:
    from autodiff.nn.modules.module import Module

EXTRA = "_extra_state"


class IncompatibleKeys(NamedTuple):
    """The keys that only the module has, and those that only the state dict has."""

    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if not (self.missing_keys or self.unexpected_keys):
            return "<All keys matched successfully>"
        return f"IncompatibleKeys(missing_keys={self.missing_keys}, unexpected_keys={self.unexpected_keys})"


def own_tensors(module: Module) -> Iterator[tuple[str, Tensor]]:
    """The saved tensors of one module, without those of its submodules."""
    for method in ("_save_to_state_dict", "_load_from_state_dict"):
        if hasattr(module, method):
            raise UnsupportedError(
                f"{type(module).__name__}.{method} would not be called; use get_extra_state and set_extra_state"
            )
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None and name not in module._non_persistent_buffers_set:
            yield name, tensor


def load(root: Module, state: Mapping[str, Any], strict: bool, assign: bool) -> IncompatibleKeys:
    """Check all of `state` against `root`, and only then copy it in."""
    if not isinstance(state, Mapping):
        raise ArgumentError(f"load_state_dict takes a dict, not {type_name(state)}; read a file with autodiff.load")
    places, extras = {}, {}
    for path, module in root.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        places.update({prefix + name: (module, name) for name, _ in own_tensors(module)})
        if hasattr(module, "set_extra_state"):
            extras[prefix + EXTRA] = module
    keys = IncompatibleKeys(
        [key for key in (*places, *extras) if key not in state and not key.endswith("num_batches_tracked")],
        [key for key in state if key not in places and key not in extras],
    )
    given = {key: place for key, place in places.items() if key in state}
    faults = [fault for key, place in given.items() if (fault := _misfit(key, getattr(*place), state[key], assign))]
    if strict:
        faults += [f"{kind} keys: {', '.join(map(repr, k))}" for kind, k in zip(("Missing", "Unexpected"), keys) if k]
    if not all(isinstance(state[key], Tensor) for key in given):
        faults.append("Convert the values with {key: autodiff.tensor(value) for key, value in state.items()}")
    if faults:
        raise ArgumentError(
            "\n  ".join([f"the state dict does not fit {type(root).__name__}; nothing was loaded:", *faults])
        )
    if assign:
        _assign_all(root, given, state)
    else:
        _copy_all([(getattr(*place), state[key]) for key, place in given.items()])
    for key, module in extras.items():
        if key in state:
            module.set_extra_state(state[key])
    return keys


def _misfit(key: str, target: Tensor, value: Any, assign: bool) -> str | None:
    if not isinstance(value, Tensor):
        return f"{key!r} is a {type_name(value)}, not an autodiff tensor"
    if value.shape != target.shape and (target.shape, value.shape) != ((), (1,)):
        return f"size mismatch for {key}: the state dict has {list(value.shape)} and the module {list(target.shape)}"
    if assign and target.requires_grad and not value.dtype.is_floating_point:
        return f"{key!r} is {value.dtype.name}, which cannot require grad"
    if not assign and (target.layout.overlaps or target.storage.refusal):
        return f"the module's {key!r} is a view that cannot be written to; register a .clone() of it"
    return None


def _same_values(a: Tensor, b: Tensor) -> bool:
    return a.numpy(force=True).tobytes() == b.to(a.dtype).numpy(force=True).tobytes()


def _assign_all(root: Module, places: dict[str, tuple[Module, str]], state: Mapping[str, Tensor]) -> None:
    """Replace each tensor under all of its names, even those that the state dict lacks, so that ties hold.

    Names that are given different values come apart, since one value would otherwise be lost.
    """
    heirs: dict[Tensor, dict[str, Tensor]] = {}  # of each old tensor, by the first key that has each value
    chosen = {}
    for key, (module, name) in places.items():
        made = heirs.setdefault(old := getattr(module, name), {})
        same = next((other for other in made if _same_values(state[other], state[key])), key)
        if same == key:
            made[key] = _in_place_of(old, state[key])
        chosen[id(module), name] = made[same]
    for keys in (" and ".join(map(repr, made)) for made in heirs.values() if len(made) > 1):
        warnings.warn(f"load_state_dict: {keys} were tied in the module, but are given different values", stacklevel=4)
    for module in root.modules():
        for name, old in (*module._parameters.items(), *module._buffers.items()):
            if old in heirs:
                setattr(module, name, chosen.get((id(module), name), next(iter(heirs[old].values()))))


def _in_place_of(old: Tensor, value: Tensor) -> Tensor:
    if not isinstance(old, Parameter):
        return value
    new = value if isinstance(value, Parameter) else Parameter(value, requires_grad=False)
    return new.requires_grad_(old.requires_grad, checkpointing=old.autodiff.checkpointing)


@no_grad()
def _copy_all(pairs: list[tuple[Tensor, Tensor]]) -> None:
    # A value may be one of the module's own tensors under another key, which an earlier copy would overwrite.
    written = {id(target.storage) for target, _ in pairs}
    values = [value.clone() if id(value.storage) in written else value for _, value in pairs]
    for (target, _), value in zip(pairs, values):
        target.copy_(value.to(dtype=target.dtype).reshape(target.shape))
