"""Makes `import torch` give this project."""

from __future__ import annotations

import gc
import importlib.metadata
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from autodiff.compat import devices, members, subclasses, unsupported
from autodiff.compat.facade import Facade, exists
from autodiff.compat.overlays.version import __version__
from autodiff.lazy_mode import set_lazy
from autodiff.tape.composites.patches import tensor_methods
from autodiff.tensor_class import Tensor
from dispatch.devices import DeviceLike
from dispatch.errors import UnsupportedError


def as_torch(device: DeviceLike | None = None, *, lazy: bool = True) -> ModuleType:
    """Make `import torch` give this project, as `autodiff run` does, and return that module.

    `"cuda"` then means `device`, or else the best one here. Call it before anything imports PyTorch.
    """
    if not isinstance(sys.modules.get("torch"), Facade | None):
        raise UnsupportedError(
            "as_torch: the real PyTorch has been imported already, and the two cannot mix. Restart Python, or the "
            "notebook's kernel, and call as_torch() before importing torch or any library that uses it"
        )
    name = devices.chosen(device)
    set_lazy(lazy)
    os.environ.update(devices.environment(name, lazy))  # these two lines reach workers that are spawned
    sys.path[:] = [devices.SEARCH_PATH, *(x for x in sys.path if x != devices.SEARCH_PATH)]
    devices.announce(name)
    return install()


def install() -> ModuleType:
    """`AUTODIFF_DEVICE` says what "cuda" is to mean."""
    devices.stand_in_for_cuda(os.environ.get("AUTODIFF_DEVICE") or devices.chosen(None))
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
        was_patched = tensor_methods.are_patched()
        members.install()
        subclasses.install()
        unsupported.mark_absent_methods()
        _collect_less_often()
        if not was_patched:
            tensor_methods.trust(Tensor)
    if sys.modules.get("torch") is None:  # the import system may be holding its lock for this name
        sys.modules["torch"] = importlib.util.module_from_spec(ModuleSpec("torch", _Finder, is_package=True))  # type: ignore[arg-type]
    return sys.modules["torch"]


def _collect_less_often() -> None:
    """A gradient graph is made of Python objects here, where PyTorch's is in C++ and never sets off the collector.

    At Python's own threshold, collecting took half of the forward pass of a hand-written recurrence over 1,000 steps.
    """
    young, *older = gc.get_threshold()
    gc.set_threshold(10 * young, *older)


class _Finder:
    """The import system's finder and loader for every `torch.*` module."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_ours = name.partition(".")[0] == "torch" and exists(name)
        return ModuleSpec(name, cls, is_package=True) if is_ours else None  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: ModuleSpec) -> ModuleType:
        return Facade(spec.name)

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        """A facade is complete once it is made."""

    @staticmethod
    def find_distributions(context: Any) -> list[importlib.metadata.Distribution]:
        """Libraries ask `importlib.metadata` for PyTorch's version before they import it."""
        return [_Distribution()] if context.name == "torch" else []


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        return f"Name: torch\nVersion: {__version__}\n" if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        return os.path.join(devices.SEARCH_PATH, path)
