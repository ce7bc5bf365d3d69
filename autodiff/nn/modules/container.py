"""Modules that hold a list or a dict of modules or parameters."""

from __future__ import annotations

import operator
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, Self

from autodiff.nn.modules.module import Module
from autodiff.nn.parameter import Parameter
from autodiff.tensor_class import Tensor
from dispatch.errors import IndexingError


class _OfModules(Module):
    """Where a container keeps its entries."""

    @property
    def _entries(self) -> dict[str, Any]:
        return self._modules

    def _put(self, name: str, entry: Any) -> None:
        self.add_module(name, entry)

    def __len__(self) -> int:
        return len(self._entries)


class _OfParameters(_OfModules):
    @property
    def _entries(self) -> dict[str, Any]:
        return self._parameters

    def _put(self, name: str, entry: Any) -> None:
        plain = isinstance(entry, Tensor) and not isinstance(entry, Parameter)
        self.register_parameter(name, Parameter(entry) if plain else entry)

    def extra_repr(self) -> str:
        return "\n".join(
            f"({name}): {entry if entry is None else entry.layout}" for name, entry in self._entries.items()
        )


class _List(_OfModules):
    def _name_at(self, index: int) -> str:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexingError(f"index {index} is out of range for a {type(self).__name__} of {len(self)}")
        return list(self._entries)[index]

    def _renumber(self, entries: list[Any]) -> None:
        self._entries.clear()
        self.extend(entries)

    def _like(self, entries: dict[str, Any]) -> Any:
        return type(self)().extend(entries.values())

    def __iter__(self) -> Iterator[Any]:
        return iter(self._entries.values())

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self._like(dict(list(self._entries.items())[index]))
        return self._entries[self._name_at(index)]

    def __setitem__(self, index: int, entry: Any) -> None:
        self._put(self._name_at(index), entry)

    def __delitem__(self, index: int | slice) -> None:
        entries = list(self)
        del entries[index]
        self._renumber(entries)

    def __iadd__(self, entries: Iterable[Any]) -> Self:
        return self.extend(entries)

    def __add__(self, entries: Iterable[Any]) -> Self:
        return self._like({}).extend([*self, *entries])

    def append(self, module: Any) -> Self:
        """Add an entry at the end."""
        position = len(self)
        while str(position) in self._entries:  # a slice of a Sequential keeps its old numbers
            position += 1
        self._put(str(position), module)
        return self

    def extend(self, modules: Iterable[Any]) -> Self:
        """Add several entries at the end."""
        for entry in list(modules):
            self.append(entry)
        return self

    def insert(self, index: int, module: Any) -> Self:
        """Add an entry before position `index`, and number them all again."""
        *entries, added = self.append(module)
        entries.insert(index, added)
        self._renumber(entries)
        return self

    def pop(self, key: int | slice) -> Any:
        """Remove and return what is at `key`."""
        entry = self[key]
        del self[key]
        return entry


class _Dict(_OfModules):
    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def __getitem__(self, key: str) -> Any:
        return self._entries[key]

    def __setitem__(self, key: str, entry: Any) -> None:
        self._put(key, entry)

    def __delitem__(self, key: str) -> None:
        del self._entries[key]

    def keys(self) -> KeysView[str]:
        """The names, in order."""
        return self._entries.keys()

    def values(self) -> ValuesView[Any]:
        """The entries, in order."""
        return self._entries.values()

    def items(self) -> ItemsView[str, Any]:
        """The (name, entry) pairs, in order."""
        return self._entries.items()

    def pop(self, key: str) -> Any:
        """Remove and return an entry."""
        return self._entries.pop(key)

    def clear(self) -> None:
        """Remove every entry."""
        self._entries.clear()

    def update(self, modules: Any) -> None:
        """Add the entries of a mapping, or of (name, entry) pairs."""
        for name, entry in dict(modules).items():
            self[name] = entry


class Sequential(_List):
    """Calls modules one after another. Give them in order, or as one dict of named ones."""

    def __init__(self, *args: Any) -> None:
        named = args[0].items() if len(args) == 1 and isinstance(args[0], Mapping) else enumerate(args)
        for name, module in named:
            self.add_module(str(name), module)

    def _like(self, entries: dict[str, Any]) -> Sequential:
        return Sequential(entries)

    def __mul__(self, times: int) -> Sequential:
        return Sequential(*list(self) * times)

    __rmul__ = __mul__

    def forward(self, input: Any) -> Any:
        for module in self._modules.values():
            input = module(input)
        return input


class ModuleList(_List):
    """A list whose modules are registered."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self.extend(() if modules is None else modules)


class ModuleDict(_Dict):
    """A dict whose modules are registered."""

    def __init__(self, modules: Any = None) -> None:
        self.update(() if modules is None else modules)


class ParameterList(_List, _OfParameters):
    """A list of registered parameters. A plain tensor becomes one."""

    def __init__(self, values: Iterable[Tensor] | None = None) -> None:
        self.extend(() if values is None else values)


class ParameterDict(_Dict, _OfParameters):
    """A dict of registered parameters. A plain tensor becomes one."""

    def __init__(self, parameters: Any = None) -> None:
        self.update(() if parameters is None else parameters)

    def get(self, key: str, default: Any = None) -> Any:
        """The parameter named `key`, or `default`."""
        return self._entries.get(key, default)

    def update(self, modules: Any) -> None:
        """Add the entries of a mapping, or of pairs. A plain dict goes in sorted, as in PyTorch."""
        super().update(sorted(modules.items()) if type(modules) is dict else modules)
