"""Hypothesis strategies that draw what the table's own examples do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from autodiff.tensor_class import Tensor
from autodiff.testing.samples import placed
from autodiff.testing.table import ROWS, Example
from autodiff.testing.table.drawing import Draw
from autodiff.testing.table.rows import ANY, FLOATS
from dispatch import registry
from dispatch.devices import CPU, Device
from dispatch.dtypes import DType, float32
from dispatch.errors import ArgumentError

try:
    from hypothesis import strategies as st
except ImportError as error:
    raise ImportError("the strategies need Hypothesis; pip install 'autodiff-dispatch[testing]'") from error

_CHOICES = st.randoms(use_true_random=False)


def shapes(min_dims: int = 0, max_dims: int = 4, min_side: int = 0) -> st.SearchStrategy[tuple[int, ...]]:
    """Shapes with small sides, one of which may lie just around the width of a vector, a tile or a work-group."""
    if not 0 <= min_dims <= max_dims or min_side < 0:
        raise ArgumentError(
            f"shapes needs 0 <= min_dims <= max_dims and min_side >= 0, got {min_dims}, {max_dims}, {min_side}"
        )
    return _CHOICES.map(lambda source: Draw(source, float32, "smooth").shape(min_dims, max_dims, min_side))


def dtypes(*, floating: bool = False, device: Any = CPU) -> st.SearchStrategy[DType]:
    """The dtypes that a device has, or only the floating ones."""
    missing = registry.backend_for(Device(device)).missing_dtypes
    return st.sampled_from([dtype for dtype in (FLOATS if floating else ANY) if dtype not in missing])


def devices() -> st.SearchStrategy[Device]:
    """The devices that work here."""
    return st.sampled_from(registry.devices())


@st.composite
def tensors(
    draw: st.DrawFn,
    shape: Sequence[int] | st.SearchStrategy[Any] | None = None,
    dtype: DType | st.SearchStrategy[DType] = float32,
    device: Any = CPU,
    *,
    special: bool = True,
    requires_grad: bool = False,
) -> Tensor:
    """Tensors and views with ties and, if `special`, NaN, infinities, signed zeros and extremes.

    Each of the first three arguments is a value or a strategy.
    """
    given = (shapes() if shape is None else shape, dtype, device)
    sizes, kind, home = (draw(x) if isinstance(x, st.SearchStrategy) else x for x in given)
    values = draw(st.sampled_from(("smooth", "ties", *("special", "far") * special)))
    x = Draw(draw(_CHOICES), kind, values).tensor(*sizes)  # type: ignore[arg-type,misc]
    return placed(x, Device(home)).requires_grad_(requires_grad)  # type: ignore[arg-type]


def examples(operation: str) -> st.SearchStrategy[Example]:
    """Valid arguments for a row of the table."""
    return _CHOICES.map(ROWS[operation].draw)
