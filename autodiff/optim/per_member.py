"""Settings that have a value for each member of an `Ensemble`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from autodiff.functions.creation import tensor
from autodiff.nn.parameter import members_of
from autodiff.tensor_class import Tensor
from dispatch import execute
from dispatch.devices import Device
from dispatch.dtypes import DType
from dispatch.errors import ArgumentError
from dispatch.layout import layout_of
from dispatch.tensor import new_tensor

SETTINGS = ("lr", "weight_decay", "momentum")
_OF_SCHEDULES = ("initial_lr", "max_lr", "min_lr", "swa_lr", "base_momentum", "max_momentum")


def _elementwise(operation: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    def values(x: Any) -> Any:
        return x.values if isinstance(x, PerMember) else x

    return (
        lambda self, other: PerMember(operation(self.values, values(other))),
        lambda self, other: PerMember(operation(values(other), self.values)),
    )


class PerMember:
    """Numbers that never change, and that calculate like one number, so that updates and schedules serve both.

    Unlike an array it compares as a whole, and is true if any member's number is.
    """

    __slots__ = ("values",)
    __array_ufunc__ = None  # so that `numpy_scalar * per_member` uses this class's operators

    def __init__(self, values: Any) -> None:
        self.values = np.array(values, np.float64)

    __add__, __radd__ = _elementwise(operator.add)
    __sub__, __rsub__ = _elementwise(operator.sub)
    __mul__, __rmul__ = _elementwise(operator.mul)
    __truediv__, __rtruediv__ = _elementwise(operator.truediv)

    def __neg__(self) -> PerMember:
        return PerMember(-self.values)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PerMember | list | tuple) and self.tolist() == list(other)

    def __bool__(self) -> bool:
        return bool(self.values.any())

    def __float__(self) -> float:
        raise ArgumentError(
            f"one number is needed here, but there is one for each of {len(self)} members; only {', '.join(SETTINGS)} "
            "may differ between them, in a group that holds only an Ensemble's parameters"
        )

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: Any) -> Any:
        return self.values[index].tolist()

    def __iter__(self) -> Iterator[float]:
        return iter(self.tolist())

    def __copy__(self) -> PerMember:
        return self

    def tolist(self) -> list[float]:
        return self.values.tolist()

    def __repr__(self) -> str:
        return repr(self.tolist())


def is_several(value: Any) -> bool:
    """A tensor or an array of one element is one number, as in PyTorch."""
    if isinstance(value, Tensor | np.ndarray):
        return any(size != 1 for size in value.shape)
    return isinstance(value, PerMember | list | tuple)


def as_setting(value: Any) -> Any:
    """A sequence or a vector as a `PerMember`, and anything else as it is."""
    if isinstance(value, PerMember) or not is_several(value):
        return value
    values = value.tolist() if isinstance(value, Tensor | np.ndarray) else value
    if any(is_several(x) or not hasattr(x, "__float__") for x in values):
        raise ArgumentError(f"a setting is one number, or one for each member of an Ensemble, not {value!r}")
    return PerMember([float(x) for x in values])


def as_rate(value: Any) -> Any:
    """A float or a `PerMember`."""
    return value if type(value) is float else as_setting(value) if is_several(value) else float(value)


def plain(value: Any) -> Any:
    """A setting as it is saved: a `PerMember` becomes a list."""
    return value.tolist() if isinstance(value, PerMember) else value


def is_on(value: Any) -> Any:
    """1 where a setting is not zero, and else 0."""
    return PerMember(value.values != 0) if isinstance(value, PerMember) else float(bool(value))


def converted(group: dict[str, Any], names: tuple[str, ...] = SETTINGS + _OF_SCHEDULES) -> dict[str, PerMember]:
    """A group's per-member settings, as `PerMember`s. Raises unless each has one value for every member."""
    found = {name: as_setting(group[name]) for name in names if is_several(group.get(name))}
    sizes: set[Any] = set(map(members_of, group["params"])) if found else set()
    for name, values in found.items():
        if sizes != {len(values)}:
            held = (
                "parameters that are not an Ensemble's"
                if None in sizes
                else f"an Ensemble of {min(sizes - {len(values)})}"
            )
            raise ArgumentError(f"{name} has {len(values)} values, one for each member, but its group holds {held}")
    return found


def each_member(group: dict[str, Any]) -> list[dict[str, Any]]:
    """The group as each member would have it alone."""
    several = {name: value for name, value in group.items() if isinstance(value, PerMember)}
    return [group | dict(zip(several, values)) for values in zip(*several.values())] or [group]


def runtime_vector(read: Callable[[], list[float]], dtype: DType, device: Device) -> Tensor:
    """`execute.runtime_value` for several numbers."""
    latest, capture = read(), execute.active.capture
    if capture is None:
        return tensor(latest, dtype, device)

    def first() -> float:  # a feed's numbers are read in order, and lie side by side
        latest[:] = read()
        return latest[0]

    reads: list[Any] = [first, *(partial(latest.__getitem__, n) for n in range(1, len(latest)))]
    start, *_ = [execute.runtime_value(each, dtype, device) for each in reads]
    return new_tensor(start.storage, layout_of((len(reads),), dtype, device), start.offset)
