"""Data loading, checkpointing and logging, where PyTorch keeps them. Each is imported on first use."""

import importlib
from typing import Any

from autodiff.base.missing import explain_missing


def __getattr__(name: str) -> Any:
    if name in ("checkpoint", "data", "tensorboard"):
        return importlib.import_module(f"{__name__}.{name}")
    return explain_missing(__name__)(name)
