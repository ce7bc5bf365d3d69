"""The ten dtypes that devices hold, the two complex ones that are pairs of those, and how they combine."""

from __future__ import annotations

import builtins
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from dispatch.errors import DTypeError, UnsupportedDTypeError

Scalar = builtins.bool | int | float


class Category(IntEnum):
    BOOL = 0
    INTEGER = 1
    FLOAT = 2
    COMPLEX = 3


class DType:
    """An element type. There is one instance of each, so compare them with `is` or `==`."""

    __slots__ = ("_limits", "category", "is_complex", "is_floating_point", "itemsize", "name", "numpy")

    def __init__(self, numpy_type: Any, category: Category) -> None:
        self.numpy: np.dtype[Any] = np.dtype(numpy_type)
        self.name = self.numpy.name
        self.itemsize = self.numpy.itemsize
        self.category = category
        self.is_floating_point = category is Category.FLOAT
        self.is_complex = category is Category.COMPLEX
        self._limits: tuple[Scalar, Scalar] = (-np.inf, np.inf) if self.is_floating_point else (False, True)
        if category is Category.INTEGER:
            self._limits = int(np.iinfo(self.numpy).min), int(np.iinfo(self.numpy).max)

    def to_real(self) -> DType:
        """The dtype of a complex number's parts. Any other dtype gives itself."""
        return self if not self.is_complex else float32 if self is complex64 else float64

    def to_complex(self) -> DType:
        """The complex dtype that holds this one. Integers count as the default floating dtype."""
        parts = self.to_real() if self.category >= Category.FLOAT else _default_float
        return complex128 if parts is float64 else complex64

    @property
    def computed(self) -> DType:
        """The dtype that arithmetic uses: the 16-bit floats are only stored narrow."""
        return float32 if self.is_floating_point and self.itemsize == 2 else self

    @property
    def limits(self) -> tuple[Scalar, Scalar]:
        """The least and the greatest value."""
        return self._limits

    def __repr__(self) -> str:
        return f"autodiff.{self.name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)


class _BFloat16(DType):
    """NumPy learns this dtype from `ml_dtypes`, which takes ten times as long to import, so it loads on first use."""

    __slots__ = ()

    def __init__(self) -> None:
        self.name, self.itemsize, self.category, self.is_floating_point = "bfloat16", 2, Category.FLOAT, True
        self.is_complex = False
        self._limits = -np.inf, np.inf

    def __getattr__(self, name: str) -> Any:
        if name != "numpy":
            return object.__getattribute__(self, name)  # which raises
        import ml_dtypes

        self.numpy = np.dtype(ml_dtypes.bfloat16)
        return self.numpy


bool = DType(np.bool_, Category.BOOL)
uint8, int8, int16, int32, int64 = (DType(name, Category.INTEGER) for name in ("u1", "i1", "i2", "i4", "i8"))
float16, float32, float64 = (DType(name, Category.FLOAT) for name in ("f2", "f4", "f8"))
bfloat16: DType = _BFloat16()
ALL = (bool, uint8, int8, int16, int32, int64, float16, bfloat16, float32, float64)
complex64, complex128 = (DType(name, Category.COMPLEX) for name in ("c8", "c16"))  # no `Layout` has these

_BY_NAME = {dtype.name: dtype for dtype in (*ALL, complex64, complex128)}
# NumPy works out a dtype's name in Python each time, which takes microseconds.
_BY_NUMPY = {dtype.numpy: dtype for dtype in _BY_NAME.values() if dtype is not bfloat16}
_default_float = float32


def default_float() -> DType:
    """The dtype that Python floats become."""
    return _default_float


def set_default_float(dtype: DType) -> None:
    """Use `dispatch.execute.set_default_dtype`, which also forgets the checks that relied on the old default."""
    global _default_float
    if not (isinstance(dtype, DType) and dtype.is_floating_point):
        raise DTypeError(f"the default dtype must be a floating one, not {dtype!r}")
    _default_float = dtype


def as_dtype(value: Any) -> DType:
    """The dtype meant by a dtype, its name, a NumPy dtype, or Python's `bool`, `int` or `float`."""
    if isinstance(value, DType):
        return value
    if isinstance(value, np.dtype) and (found := _BY_NUMPY.get(value)) is not None:
        return found
    try:
        return _BY_NAME[value if value in _BY_NAME else np.dtype(value).name]
    except (KeyError, TypeError):
        known = ", ".join(_BY_NAME)
        raise UnsupportedDTypeError(f"{value!r} is not a supported dtype; use one of {known}") from None


def of_scalar(scalar_type: type) -> DType:
    """The dtype of a tensor made from a Python number of this type."""
    return {builtins.bool: bool, int: int64, float: _default_float}[scalar_type]


def promote(a: DType, b: DType) -> DType:
    """The smallest dtype of the higher category that holds both."""
    if a is b:
        return a
    if a.is_complex or b.is_complex:
        return promote(a.to_real(), b.to_real()).to_complex()
    if a.category != b.category:
        return a if a.category > b.category else b
    if {a, b} == {uint8, int8}:
        return int16
    if a.itemsize == b.itemsize:  # float16 with bfloat16
        return float32
    return a if a.itemsize > b.itemsize else b


def promote_ranked(ranked: Iterable[tuple[int, DType]]) -> DType:
    """Promote operands of rank 2 (tensors), 1 (0-d tensors) and 0 (numbers).

    A lower rank counts only when its category is higher, so a Python float never widens a tensor.
    """
    (rank, result), *rest = sorted(ranked, key=lambda pair: -pair[0])
    for other_rank, other in rest:
        if other_rank == rank:
            result = promote(result, other)
        elif other.category > result.category:
            rank, result = other_rank, result.to_complex() if other.is_complex and result.is_floating_point else other
    return result


def is_bfloat16(value: Any) -> builtins.bool:
    """Whether a NumPy array or scalar holds bfloat16."""
    return isinstance(dtype := getattr(value, "dtype", None), np.dtype) and dtype.type.__name__ == "bfloat16"


def float_facts(dtype: DType) -> Any:
    """NumPy's `finfo`, for any of the floating dtypes."""
    if dtype is not bfloat16:
        return np.finfo(dtype.numpy)
    import ml_dtypes

    return ml_dtypes.finfo(dtype.numpy)


def convert(array: Any, dtype: DType) -> Any:
    """Cast an array by the project's rule: a float saturates an integer, and NaN gives 0."""
    if array.dtype == dtype.numpy:
        return array
    if is_bfloat16(array) or array.dtype == float16.numpy or dtype.computed is not dtype:
        array = array.astype(np.float32)  # as kernels do, which know the narrow floats only through float32
    if array.dtype.kind == "f" and dtype.category is Category.INTEGER:
        least, greatest = dtype.limits
        if array.size and _lies_between(array, least, greatest):
            return array.astype(dtype.numpy)
        if dtype.itemsize < 4 and array.ndim:  # a float holds both limits, so clipping is exact, and much faster
            clipped = np.clip(array, least, greatest)
            clipped[np.isnan(clipped)] = 0
            return clipped.astype(dtype.numpy)
        inside = np.where((array > least) & (array < greatest), array, 0).astype(dtype.numpy)
        return np.where(array >= greatest, greatest, np.where(array <= least, least, inside))
    return array.astype(dtype.numpy, copy=False)


def _lies_between(array: Any, low: Scalar, high: Scalar) -> builtins.bool:
    """False if there is a NaN. For a small array, `argmin` has a fifth of the cost of `min`."""
    if type(array) is np.ndarray and array.size < 1024:
        return builtins.bool(low < array.item(array.argmin()) and array.item(array.argmax()) < high)
    return builtins.bool(low < array.min() and array.max() < high)


def array_of(numbers: Sequence[Scalar], dtype: DType) -> Any:
    """Python numbers as a vector of `dtype`, each converted as it would be as an operand."""
    if (array := np.array(numbers)).dtype == dtype.numpy:
        return array
    with np.errstate(over="ignore"):
        return convert(array, dtype)


def convert_scalar(value: Scalar, dtype: DType) -> Any:
    """A Python number as a NumPy scalar of `dtype`. Integers wrap, and floats follow `convert`."""
    if dtype is float64 or (dtype is float32 and -3e38 < value < 3e38):
        return dtype.numpy.type(value)
    if dtype.category is Category.INTEGER and type(value) is int and dtype.limits[0] <= value <= dtype.limits[1]:
        return dtype.numpy.type(value)
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        if not dtype.is_floating_point:
            raise DTypeError(f"{value} does not fit in int64; write it as a float")
        value = float(value)
    with np.errstate(all="ignore"):
        return convert(np.asarray(value), dtype)[()]
