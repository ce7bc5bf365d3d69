"""Many models of one architecture as one module."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Iterable, Iterator
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from autodiff.functions.shapes import stack
from autodiff.nn.modules.module import Module
from autodiff.nn.parameter import Parameter, StackedParameter, is_lazy
from autodiff.tape.modes import no_grad
from autodiff.tensor_class import Tensor
from dispatch.errors import ArgumentError, DTypeError, IndexingError, MissingAttributeError, UnsupportedError
from dispatch.wording import type_name

_REGISTRIES = ("_parameters", "_buffers", "_modules")
_SHARED = (
    *_REGISTRIES, "_non_persistent_buffers_set",
    "_state_dict_pre_hooks", "_state_dict_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks",
)  # fmt: skip


class Ensemble(Module):
    """Copies of `models`, which differ only in their parameters and buffers, run together under `vmap`.

    The first dimension of a result indexes the members. With `in_dims=None` all members get the same arguments; a
    dimension, or a tuple with one for each argument, says which dimension of the arguments indexes the members.
    A call may give other `in_dims`.
    """

    def __init__(self, models: Iterable[Module], in_dims: Any = None) -> None:
        super().__init__()
        members = _checked(models)
        stacked = {id(column[0]): _stacked(column) for column in zip(*map(_tensors, members))}
        # One model whose tensors are the stacked ones. It is no submodule, since that would show in every name.
        vars(self).update(_model=copy.deepcopy(members[0], stacked), _size=len(members), in_dims=in_dims)
        self._adopt()

    def _adopt(self) -> None:
        vars(self).update({name: vars(self._model)[name] for name in _SHARED}, _version=self._model._version)

    def forward(self, *args: Any, in_dims: Any = ..., **kwargs: Any) -> Any:
        from autodiff import func  # imported here, since `import autodiff` does not need it

        model = self._model

        def member(tensors: dict[str, Tensor], args: tuple[Any, ...]) -> Any:
            after = dict(tensors)
            result = func.functional_call(model, after, args, kwargs)
            for name, x in tensors.items():
                if after[name] is not x:  # the model assigned a new buffer
                    x.copy_(after[name].detach())
            return result

        tensors = {**dict(model.named_parameters()), **dict(model.named_buffers())}
        dims = self.in_dims if in_dims is ... else in_dims
        return func.vmap(member, (0, dims), randomness="different")(tensors, args)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> Module:
        """A copy of one member, as an ordinary module."""
        if not -self._size <= (index := operator.index(index)) < self._size:
            raise IndexingError(f"an Ensemble of {self._size} has no member {index}")
        return copy.deepcopy(
            self._model, {id(x): _like(x, x.detach()[index].clone(), Parameter) for x in _tensors(self)}
        )

    def __iter__(self) -> Iterator[Module]:
        return map(self.__getitem__, range(self._size))

    # The methods below let an ensemble stand in for the model that it holds.

    @property
    def training(self) -> bool:
        """Whether the members are in training mode."""
        return self._model.training

    @training.setter
    def training(self, mode: bool) -> None:
        self._model.training = mode

    def train(self, mode: bool = True) -> Ensemble:
        """Choose training or evaluation behaviour for all members."""
        self._model.train(mode)
        return self

    def __getattr__(self, name: str) -> Any:
        for kind in _REGISTRIES:
            if name in vars(self)[kind]:
                return vars(self)[kind][name]
        raise MissingAttributeError(f"Ensemble has no attribute {name!r}; for a member's own, use ensemble[i].{name}")

    def _save_to_state_dict(self, *args: Any) -> None:
        self._model._save_to_state_dict(*args)

    def _load_from_state_dict(self, *args: Any) -> None:
        self._model._load_from_state_dict(*args)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self._adopt()

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [f"{self._size} x {self._model._get_name()}", self._model.extra_repr()]))


def _tensors(model: Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]


@no_grad()
def _stacked(column: tuple[Tensor, ...]) -> Tensor:
    return _like(column[0], stack(column), StackedParameter)


def _like(original: Tensor, values: Tensor, kind: type[Parameter]) -> Tensor:
    if not isinstance(original, Parameter):
        return values
    return kind(values).requires_grad_(original.requires_grad, checkpointing=original.autodiff.checkpointing)


def _checked(models: Iterable[Module]) -> list[Module]:
    if not isinstance(models, Iterable) or (isinstance(models, Module) and type(models).forward is not Module.forward):
        raise DTypeError(f"Ensemble takes a list of modules, not one {type_name(models)}")
    members = list(models)
    if not members:
        raise ArgumentError("Ensemble needs at least one model")
    for n, model in enumerate(members):
        if not isinstance(model, Module):
            raise DTypeError(f"Ensemble: member {n} is a {type_name(model)}, not a module")
        if not (tensors := _tensors(model)) or any(is_lazy(x) or isinstance(x, StackedParameter) for x in tensors):
            raise ArgumentError(
                f"Ensemble: member {n} must have parameters or buffers, none of them a lazy layer's or an Ensemble's"
            )
        if any(x.is_complex() for x in tensors):
            raise UnsupportedError("Ensemble: complex parameters and buffers are not supported; keep their two parts")
        if (name := next(_Comparison(members[0], model).differences(), None)) is not None:
            raise ArgumentError(
                f"Ensemble: {name} of member {n} cannot be shared with member 0. Members may differ only in the values "
                "of their parameters and buffers, and must reach those through their registered names"
            )
    return members


class _Comparison:
    """Compares two models. One model's code runs for all members, so only their registered tensors may differ."""

    def __init__(self, first: Module, other: Module) -> None:
        self._modules = [dict(x.named_modules(remove_duplicate=False)) for x in (first, other)]
        self._twins = {
            id(a): b for a, b in zip([*first.modules(), *_tensors(first)], [*other.modules(), *_tensors(other)])
        }
        self._seen: dict[tuple[int, int, bool], Any] = {}

    def differences(self) -> Iterator[str]:
        ours, theirs = self._modules
        yield from sorted(ours.keys() ^ theirs.keys())
        for path, a in ours.items():
            b, prefix = theirs[path], f"{path}." if path else ""
            if a.__class__ is not b.__class__ and not _are_made_alike(a.__class__, b.__class__):
                yield f"the class of {path}" if path else "the class"
            yield from (prefix + name for name in sorted(vars(a).keys() ^ vars(b).keys()))
            for name, x in vars(a).items():
                y = vars(b)[name]
                if name in a._parameters or name in a._buffers:
                    is_alike = _facts(x) == _facts(y) and self._twins.get(id(x)) is y
                elif name.endswith("_hooks") and isinstance(x, dict):  # their keys are serial numbers
                    is_alike = self._same([*x.values()], [*y.values()])
                else:
                    is_alike = name in (*_REGISTRIES, "_compiled") or self._same(x, y)
                if not is_alike:
                    yield prefix + name

    def _same(self, a: Any, b: Any, is_copied: bool = True) -> bool:
        """A function is not copied with its model, so one that closes over the model would go on using the original."""
        if id(a) in self._twins:
            return is_copied and isinstance(a, Module) and self._twins[id(a)] is b
        if type(a) is not type(b):
            return False
        if isinstance(a, Tensor):
            return not a.requires_grad and _facts(a) == _facts(b) and a.equal(b)
        if isinstance(a, np.ndarray):
            return np.array_equal(a, b)
        if (key := (id(a), id(b), is_copied)) in self._seen:
            return True
        self._seen[key] = a, b  # kept alive, so that no id is reused
        if (parts := _parts(a)) is not None and not (a is b and hasattr(a, "__dict__") and not callable(a)):
            others, is_copied = _parts(b) or [], is_copied and not isinstance(a, FunctionType)
            return len(parts) == len(others) and all(self._same(x, y, is_copied) for x, y in zip(parts, others))
        return a is b or bool(a == b)


def _facts(x: Tensor | None) -> Any:
    return None if x is None else (x.shape, x.dtype, x.device, x.requires_grad)


def _are_made_alike(a: type, b: type) -> bool:
    """A parametrization gives each module a class of its own."""
    return a.__name__.startswith("Parametrized") and (a.__name__, a.__bases__) == (b.__name__, b.__bases__)


def _parts(x: Any) -> list[Any] | None:
    """What an object is made of, unless it is to be compared as a whole."""
    if isinstance(x, list | tuple):
        return list(x)
    if isinstance(x, dict):
        return [*x, *x.values()]
    if isinstance(x, FunctionType):
        return [x.__code__, x.__defaults__, x.__kwdefaults__, *(cell.cell_contents for cell in x.__closure__ or ())]
    if isinstance(x, MethodType):
        return [x.__func__, x.__self__]
    if isinstance(x, functools.partial):
        return [x.func, x.args, x.keywords]
    return [vars(x)] if type(getattr(x, "__dict__", None)) is dict else None
