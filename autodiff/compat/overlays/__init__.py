"""The names that a `torch.*` module has besides, or in place of, those of its counterpart in `autodiff`."""

from __future__ import annotations

import importlib
from typing import Any

from autodiff.compat.overlays.helpers import HELPERS
from autodiff.compat.overlays.inert import INERT

_MODULES = {
    "torch": "overlays.top",
    "torch.accelerator": "overlays.accelerator",
    "torch.cuda": "overlays.cuda",
    "torch.export": "overlays.export",
    "torch.hub": "overlays.hub",
    "torch.jit": "overlays.jit",
    "torch.library": "overlays.library",
    "torch.multiprocessing": "overlays.processes",
    "torch.utils._pytree": "overlays.pytree",
    "torch.utils.model_zoo": "overlays.hub",
    "torch.version": "overlays.version",
}
_WHOLE_MODULES = {
    **dict.fromkeys(
        ("torch.nn.parallel", "torch.nn.parallel.data_parallel", "torch.nn.parallel.distributed"), "parallel"
    ),
    **dict.fromkeys(("torch.utils.tensorboard", "torch.utils.tensorboard.writer"), "tensorboard"),
}


def of(name: str) -> list[Any]:
    """A dict of names for each overlay of a module, or else a module that is all of it."""
    if name in _WHOLE_MODULES:
        return [importlib.import_module(f"autodiff.compat.{_WHOLE_MODULES[name]}")]
    found = [INERT[name]] if name in INERT else []
    if name == "torch.nn":
        found.append({"DataParallel": of("torch.nn.parallel")[0].DataParallel})
    if name in HELPERS:
        found.append(HELPERS[name]())
    if name in _MODULES:
        module = importlib.import_module(f"autodiff.compat.{_MODULES[name]}")
        found.append({member: getattr(module, member) for member in module.__all__})
    return found
