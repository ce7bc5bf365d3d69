"""Finds a loss or weights that are no longer finite, before they reach a checkpoint."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from autodiff.base.variants import unpaired
from autodiff.tensor_class import Tensor
from dispatch.errors import GradientError


def non_finite(weights: Mapping[str, Any]) -> dict[str, int]:
    """How many elements of each floating tensor are NaN or infinite. A mask may hold some from the start."""
    floating = {name: x for name, x in weights.items() if isinstance(x, Tensor) and unpaired(x).is_floating_point()}
    return {name: x.numel() - int(x.isfinite().sum().item()) for name, x in floating.items()}


def had_diverged(saved: dict[str, Any]) -> bool:
    """Whether release 0.1 saved this after a NaN loss. Not for an Ensemble, which saves while any member is finite."""
    if "best" in saved:
        return False
    losses = [saved["totals"][0].item(), *(row["loss"] for row in saved["history"]["rows"][-1:])]
    return any(map(math.isnan, losses)) and any(non_finite(saved["model"]).values())


def diverged(what: str, checkpoint: str | None) -> GradientError:
    kept = f"{checkpoint} is kept, and resume=True goes on from it" if checkpoint else "This run has no checkpoint"
    return GradientError(f"fit: {what}; check the data, lower the learning rate or set max_grad_norm. {kept}")
