"""Two things that a plain `import autodiff` arranges, without importing anything more.

einops is told of our tensors, whether it is imported before or after. And the parts of this package that are useful
without the alias can be imported from where PyTorch keeps them, as in `autodiff.utils.tensorboard`.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_HOMES = {
    "autodiff.hub": "autodiff.compat.overlays.hub",
    "autodiff.jit": "autodiff.compat.overlays.jit",
    "autodiff.nn.parallel": "autodiff.compat.parallel",
    "autodiff.utils.tensorboard": "autodiff.compat.tensorboard",
}
_EINOPS_BACKENDS = "einops._backends"


def _tell_einops() -> None:
    importlib.import_module("autodiff.compat.einops_backend")


class _Finder:
    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in _HOMES:
            return ModuleSpec(name, cls)  # type: ignore[arg-type]
        if name != _EINOPS_BACKENDS or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_tell(module: ModuleType) -> None:
            execute(module)
            _tell_einops()

        loader.exec_module = execute_and_tell
        return spec

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        """The default module will do, since `exec_module` replaces it."""

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_HOMES[module.__name__])


def install() -> None:
    sys.meta_path.insert(0, _Finder)
    if _EINOPS_BACKENDS in sys.modules:
        _tell_einops()
