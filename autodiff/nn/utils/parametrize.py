"""Makes a module's parameter or buffer a function of others, which is computed each time that it is read.

The module gets a subclass of its own, with a property under the tensor's name. The tensors that are really trained
move to `module.parametrizations[name]`.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

from autodiff.nn.modules.container import ModuleDict, ModuleList
from autodiff.nn.modules.module import Module
from autodiff.nn.parameter import Parameter, is_lazy
from autodiff.tape.modes import no_grad
from autodiff.tensor_class import Tensor
from dispatch.errors import ArgumentError, DTypeError, MemberNameError, ShapeError, UnsupportedError
from dispatch.wording import type_name

__all__ = [
    "ParametrizationList",
    "cached",
    "is_parametrized",
    "register_parametrization",
    "remove_parametrizations",
    "type_before_parametrizations",
]


class ParametrizationList(ModuleList):
    """The parametrizations of one tensor, in order, and what the first takes: `original`, or `original0` and so on."""

    # While `cached` is active, the value of each list. It is kept here because compiled steps guard a layer's class.
    _cache: dict[ParametrizationList, Tensor] | None = None

    def __init__(self, modules: Sequence[Module], original: Tensor, unsafe: bool = False) -> None:
        if not modules:
            raise ArgumentError("a ParametrizationList needs at least one parametrization")
        super().__init__(modules)
        self.unsafe, shown = unsafe, original.detach()
        with no_grad():
            source = original
            for module in reversed(list(self)):
                with contextlib.suppress(NotImplementedError):  # without an inverse, the values stay as they are
                    source = module.right_inverse(source) if hasattr(module, "right_inverse") else source
        sources = _as_tensors(source)
        self.is_tensor, self.ntensors = isinstance(source, Tensor), len(sources)
        if self.is_tensor:
            _require_like("right_inverse", source, original, same_shape=False)
        if not unsafe:
            _require_like("the parametrization", self._computed(sources), shown)
        if self.is_tensor:
            original.data = source  # it stays the same object, so an optimizer made earlier still trains it
            _register(self, "original", original)
        else:
            for name, part in zip(self._names(), sources):
                trained = isinstance(original, Parameter)
                _register(self, name, Parameter(part, original.requires_grad) if trained else part.detach())

    def _names(self) -> list[str]:
        return ["original"] if self.is_tensor else [f"original{n}" for n in range(self.ntensors)]

    def _originals(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._names()]

    def _computed(self, sources: Sequence[Tensor]) -> Any:
        for module in self:
            sources = (module(*sources),)
        return sources[0]

    def forward(self) -> Tensor:
        return self._computed(self._originals())

    def _value(self) -> Tensor:
        if (cache := self._cache) is None:
            return self()
        if self not in cache:
            cache[self] = self()
        return cache[self]

    @no_grad()
    def right_inverse(self, value: Tensor) -> None:
        """Set the originals so that the parametrized tensor has this value."""
        for module in reversed(list(self)):
            if not hasattr(module, "right_inverse"):
                raise UnsupportedError(
                    f"{type(module).__name__} has no right_inverse, so its tensor cannot be assigned"
                )
            value = module.right_inverse(value)
        sources = _as_tensors(value)
        if len(sources) != self.ntensors:
            raise ArgumentError(
                f"right_inverse gave {len(sources)} tensors, but {self.ntensors} when it was registered"
            )
        for source, original in zip(sources, self._originals()):
            _require_like("right_inverse", source, original, same_shape=False)
        for source, original in zip(sources, self._originals()):
            original.data = source


def _as_tensors(value: Any) -> Sequence[Tensor]:
    tensors = value if isinstance(value, Sequence) else (value,)
    if not all(isinstance(x, Tensor) for x in tensors):
        raise ArgumentError(f"right_inverse must give a tensor or a sequence of tensors, not {type_name(value)}")
    return tensors


def _require_like(source: str, value: Any, model: Tensor, same_shape: bool = True) -> None:
    if not isinstance(value, Tensor):
        raise ArgumentError(f"{source} must give a tensor, not {type_name(value)}")
    if value.dtype is not model.dtype or (same_shape and value.shape != model.shape):
        remedy = "; pass unsafe=True if that is meant" if same_shape else ""
        raise ShapeError(f"{source} turns a {model.layout} into a {value.layout}{remedy}")


def _register(module: Module, name: str, tensor: Tensor) -> None:
    if isinstance(tensor, Parameter):
        module.register_parameter(name, tensor)
    else:
        module.register_buffer(name, tensor)


def _parametrized_class(base: Any) -> type[Module]:
    """A subclass for one module alone, since its properties must not affect other instances."""

    def __setattr__(self: Module, name: str, value: Any) -> None:
        if isinstance(value, Parameter) and is_parametrized(self, name):
            raise MemberNameError(f"{name!r} is parametrized, so it cannot become a parameter; assign a plain tensor")
        base.__setattr__(self, name, value)

    def __deepcopy__(self: Module, memo: dict[int, Any]) -> Module:
        memo[id(self)] = twin = base.__new__(_parametrized_class(base))
        twin.__setstate__(copy.deepcopy(vars(self), memo))
        for name in twin.parametrizations:
            _add_property(twin, name)
        return twin

    def __reduce_ex__(self: Module, protocol: Any) -> Any:
        raise UnsupportedError("a parametrized module cannot be pickled; save its state_dict()")

    methods = {method.__name__: method for method in (__setattr__, __deepcopy__, __reduce_ex__)}
    return type(base)(f"Parametrized{base.__name__}", (base,), {**methods, "__module__": __name__})


def _add_property(module: Module, name: str) -> None:
    def read(self: Module) -> Tensor:
        return self.parametrizations[name]._value()

    def write(self: Module, value: Tensor) -> None:
        self.parametrizations[name].right_inverse(value)

    setattr(type(module), name, property(read, write))


def register_parametrization(
    module: Module, tensor_name: str, parametrization: Module, *, unsafe: bool = False
) -> Module:
    """Make `module.<tensor_name>` the result of `parametrization`, after any that it has already.

    An optional `right_inverse` method gives the inputs for a wanted result, at registration and on assignment. Unless
    `unsafe`, the result must keep the tensor's shape and dtype.
    """
    if not isinstance(parametrization, Module):
        raise DTypeError(f"a parametrization must be an nn.Module, not {type_name(parametrization)}")
    if getattr(type(module), "is_compiled", False):
        raise UnsupportedError("register the parametrization before the module is given to autodiff.compile")
    parametrization.train(module.training)
    if is_parametrized(module, tensor_name):
        _extend(module.parametrizations[tensor_name], parametrization, unsafe)
        return module
    chain = ParametrizationList([parametrization], own_tensor(module, tensor_name), unsafe)
    delattr(module, tensor_name)
    if not is_parametrized(module):
        module.parametrizations = ModuleDict()
        module.__class__ = _parametrized_class(type(module))
    module.parametrizations[tensor_name] = chain
    _add_property(module, tensor_name)
    return module


def own_tensor(module: Module, name: str) -> Tensor:
    """The parameter or buffer that is about to be parametrized."""
    tensor = module._parameters.get(name, module._buffers.get(name))
    if tensor is None:
        raise ArgumentError(f"{type(module).__name__} has no parameter or buffer named {name!r}")
    if is_lazy(tensor):
        raise ArgumentError(f"{type(module).__name__}.{name} has no shape yet; call the lazy layer once first")
    return tensor


def _extend(chain: ParametrizationList, parametrization: Module, unsafe: bool) -> None:
    if not unsafe:
        current = chain()
        result = parametrization(current)
        _require_like("the parametrization", result, current)
        if hasattr(parametrization, "right_inverse"):
            with contextlib.suppress(NotImplementedError):
                _require_like("right_inverse", parametrization.right_inverse(result), current)
    chain.append(parametrization)
    chain.unsafe |= unsafe


def is_parametrized(module: Module, tensor_name: str | None = None) -> bool:
    """Whether the named tensor of a module has a parametrization, or without a name whether any has."""
    chains = getattr(module, "parametrizations", None)
    return isinstance(chains, ModuleDict) and (len(chains) > 0 if tensor_name is None else tensor_name in chains)


def type_before_parametrizations(module: Module) -> type:
    """The class that the module had before any parametrization."""
    return type(module).__bases__[0] if is_parametrized(module) else type(module)


def remove_parametrizations(module: Module, tensor_name: str, leave_parametrized: bool = True) -> Module:
    """Make the tensor an ordinary one again, with its parametrized value, or else with that of its `original`."""
    if not is_parametrized(module, tensor_name):
        raise ArgumentError(f"{type(module).__name__} has no parametrization of {tensor_name!r}")
    chain = module.parametrizations[tensor_name]
    if not (chain.is_tensor or leave_parametrized):
        raise ArgumentError(f"{tensor_name!r} is computed from several tensors, so leave_parametrized must be True")
    tensor = chain._originals()[0]
    if leave_parametrized:
        with no_grad():
            value = chain().detach()
        if chain.is_tensor:
            tensor.data = value
        else:
            tensor = Parameter(value, tensor.requires_grad) if isinstance(tensor, Parameter) else value
    base = type_before_parametrizations(module)
    delattr(type(module), tensor_name)
    del module.parametrizations[tensor_name]
    _register(module, tensor_name, tensor)
    if not is_parametrized(module):
        del module.parametrizations
        module.__class__ = base
    return module


@contextlib.contextmanager
def cached() -> Iterator[None]:
    """Within this block each parametrized tensor is computed once, as a loop over time steps wants."""
    outer = ParametrizationList._cache
    ParametrizationList._cache = {} if outer is None else outer
    try:
        yield
    finally:
        ParametrizationList._cache = outer
