"""Trades time for memory: a block keeps only its inputs, and runs again when backward needs its values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from autodiff.autograd.checkpointing import checkpointed
from dispatch.errors import ArgumentError, UnsupportedError

__all__ = ["checkpoint", "checkpoint_sequential"]


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    **kwargs: Any,
) -> Any:
    """`function(*args, **kwargs)`, without keeping the values that it saves for backward.

    The second run draws the same random numbers. Either value of `use_reentrant` gives the same behaviour.
    """
    for option in ("context_fn", "determinism_check", "debug", "early_stop"):
        if option in kwargs:
            raise UnsupportedError(f"checkpoint: {option} is not supported; leave it out")
    return checkpointed(function, args, kwargs, preserve_rng_state)


def checkpoint_sequential(
    functions: Iterable[Callable[..., Any]], segments: int, input: Any, use_reentrant: bool | None = None, **kwargs: Any
) -> Any:
    """Run layers one after another in `segments` groups, and checkpoint each group but the last."""
    layers = list(functions)
    if not 1 <= segments <= len(layers):
        raise ArgumentError(f"checkpoint_sequential: segments must be from 1 to {len(layers)}, not {segments}")
    size = len(layers) // segments
    last = size * (segments - 1)
    for start in range(0, last, size):
        input = checkpoint(functools.partial(_in_turn, layers[start : start + size]), input, **kwargs)
    return _in_turn(layers[last:], input)


def _in_turn(layers: Sequence[Callable[..., Any]], value: Any) -> Any:
    for layer in layers:
        value = layer(value)
    return value
