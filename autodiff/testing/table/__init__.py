"""The table of operations: how to draw each one's arguments, and its answer in NumPy's float64 or exact integers."""

from autodiff.testing.table import (
    creation,
    indexing,
    layers,
    losses,
    pointwise,
    products,
    reductions,
    shapes,
    solvers,
    spectra,
    windows,
)
from autodiff.testing.table.rows import ROWS, Example, Row

__all__ = [
    "ROWS", "Example", "Row", "creation", "indexing", "layers", "losses", "pointwise", "products", "reductions",
    "shapes", "solvers", "spectra", "windows",
]  # fmt: skip
