"""The modules that `import torch` and `import torch.nn` give."""

from __future__ import annotations

import functools
import importlib
from types import ModuleType
from typing import Any

from autodiff.base.missing.pytorch import INHERITED, SUBMODULE, names_in
from autodiff.compat import overlays
from autodiff.compat.unsupported import placeholder
from dispatch import execute
from dispatch.errors import MissingAttributeError

_ABSENT = object()


@functools.cache
def sources_of(name: str) -> list[Any]:
    """Where a `torch.*` module's names come from, in order. Each is a dict, a module or an object with switches."""
    return [*overlays.of(name), *_counterpart(name)]


def _counterpart(name: str) -> list[Any]:
    parent, _, last = name.rpartition(".")
    if not parent:
        return [importlib.import_module("autodiff")]
    for source in sources_of(parent):
        if (names_in(parent) or {}).get(last, SUBMODULE) == SUBMODULE and (found := _submodule(source, last)):
            return [found]
    return []


def _submodule(package: Any, name: str) -> Any:
    if not isinstance(package, ModuleType):
        return None
    try:
        return importlib.import_module(f"{package.__name__}.{name}")
    except ModuleNotFoundError as error:
        if error.name != f"{package.__name__}.{name}":
            raise
    found = vars(package).get(name)  # `autodiff.random` has another name on disk
    return found if isinstance(found, ModuleType) and found.__name__.startswith("autodiff.") else None


def exists(name: str) -> bool:
    """Whether PyTorch has this module. Inside a package whose contents are not listed, any name may be one."""
    parent, _, last = name.rpartition(".")
    listed = names_in(parent)
    return listed is None or listed.get(last) == SUBMODULE or bool(overlays.of(name))


class Facade(ModuleType):
    def __init__(self, name: str) -> None:
        super().__init__(name, f"autodiff, under PyTorch's name {name}.")
        # Names are copied in, so that reading one is as quick as in any module and `ad.compile` can guard it.
        for source in reversed(sources_of(name)):
            if isinstance(source, dict | ModuleType):
                members = source if isinstance(source, dict) else vars(source)
                vars(self).update({key: x for key, x in members.items() if _is_exported(key, x)})

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            return [x for x in dir(self) if not x.startswith("_")]
        for source in sources_of(self.__name__):
            if not isinstance(source, dict | ModuleType) and not name.startswith("__") and hasattr(source, name):
                execute.refuse_capture(f"reading {self.__name__}.{name}", "read it outside")
                return getattr(source, name)  # a switch, whose value may change
        vars(self)[name] = found = self._find(name)
        return found

    def _find(self, name: str) -> Any:
        listed, full_name = names_in(self.__name__), f"{self.__name__}.{name}"
        mark = (listed or {}).get(name)
        if mark == SUBMODULE or overlays.of(full_name):
            return importlib.import_module(full_name)
        if name.startswith("__"):
            raise MissingAttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        modules = [source for source in sources_of(self.__name__) if isinstance(source, ModuleType)]
        for module in modules:  # a module's `__getattr__` may import this name on first use
            if (found := getattr(module, name, _ABSENT)) is not _ABSENT:
                return found
        if mark == INHERITED:
            return getattr(importlib.import_module(self.__name__.rpartition(".")[0]), name)
        if listed is None or name in listed:
            return placeholder(full_name)
        raise MissingAttributeError(f"module {self.__name__!r} has no attribute {name!r}, in PyTorch or here")

    def __setattr__(self, name: str, value: Any) -> None:
        """Patches and switches reach the project's own code."""
        if not name.startswith("__") and not isinstance(value, Facade):
            for source in sources_of(self.__name__):
                if not isinstance(source, dict | ModuleType):
                    execute.refuse_capture(f"setting {self.__name__}.{name}", "set it outside")
                    return setattr(source, name, value)
                if isinstance(source, ModuleType) and name in vars(source):
                    setattr(source, name, value)
                    break
        # Importing `torch.nn.utils.weight_norm` must not hide the function of that name.
        if not (isinstance(value, Facade) and callable(vars(self).get(name)) and not _is_placeholder(self, name)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        names = {name for source in sources_of(self.__name__) if not isinstance(source, dict) for name in dir(source)}
        return sorted(names | vars(self).keys())

    def __repr__(self) -> str:
        return f"<module {self.__name__!r}, provided by autodiff>"


def _is_placeholder(module: Facade, name: str) -> bool:
    return vars(module)[name] is placeholder(f"{module.__name__}.{name}")


def _is_exported(name: str, value: Any) -> bool:
    """Submodules are left out, since they get facades of their own."""
    return (name == "__version__" or not name.startswith("__")) and not isinstance(value, ModuleType)
