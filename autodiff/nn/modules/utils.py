"""Small helpers for writing layers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from autodiff.functions.creation import full
from autodiff.nn.parameter import Parameter
from dispatch.devices import DeviceLike
from dispatch.dtypes import DType
from dispatch.errors import ArgumentError
from dispatch.layout import Shape


def new_parameter(shape: Shape, device: DeviceLike | None, dtype: DType | None, wanted: bool = True) -> Any:
    """A parameter for `reset_parameters` to fill, or None if it is not `wanted`."""
    if min(shape, default=0) < 0:
        raise ArgumentError(f"a layer's sizes cannot be negative, got {list(shape)}")
    return Parameter(full(shape, 0.0, dtype=dtype, device=device)) if wanted else None


def _ntuple(n: int) -> Callable[[Any], tuple[Any, ...]]:
    return lambda value: tuple(value) if isinstance(value, Iterable) else (value,) * n


# Layers written for PyTorch import these private names from this module, to spread one size over each dimension.
_single, _pair, _triple, _quadruple = map(_ntuple, (1, 2, 3, 4))


def _reverse_repeat_tuple(t: Sequence[int], n: int) -> tuple[int, ...]:
    """Turns a convolution's padding into what `pad` takes, for `n` of 2."""
    return tuple(size for size in reversed(t) for _ in range(n))


def consume_prefix_in_state_dict_if_present(state_dict: dict[str, Any], prefix: str) -> None:
    """Strip `prefix`, such as a wrapper's `"module."`, from the keys that have it. The dict changes in place."""
    for key in [key for key in state_dict if key.startswith(prefix)]:
        state_dict[key.removeprefix(prefix)] = state_dict.pop(key)
    metadata = getattr(state_dict, "_metadata", {})
    for path in [path for path in metadata if path and f"{path}.".startswith(prefix)]:
        metadata[path[len(prefix) :]] = metadata.pop(path)
