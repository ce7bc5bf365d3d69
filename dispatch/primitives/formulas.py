"""Several elementwise primitives as one, so that eager mode makes one launch and one pass over memory for them."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from dispatch.dtypes import DType
from dispatch.primitives import elementwise
from dispatch.primitives.elementwise import Elementwise, Takes

_BLOCK = 1 << 14  # elements that NumPy takes through all the steps while they are in cache


class Formula(Elementwise):
    """What `function` does to numbers and tensors of `dtype`. Each step rounds as it would alone.

    The function may use arithmetic operators, finite constants, and the methods that `_Text` and `_Array` have.
    """

    def __init__(self, function: Callable[..., Any], dtype: DType) -> None:
        names = [chr(ord("a") + n) for n in range(len(inspect.signature(function).parameters))]
        text = function(*(_Text(name, dtype) for name in names)).text
        name = function.__name__.strip("_").replace("<lambda>", "formula")
        super().__init__(name, " ".join(names), Takes.FLOATS, None, text)
        self.numpy = self._in_blocks  # set late, to keep formulas out of the table of primitives
        self.function, self._dtype = function, dtype
        self._calls = re.search(r"\w\(", text) is not None  # without function calls, faster plain arrays will do

    def _in_blocks(self, *operands: Any) -> Any:
        arrays = [x.view(_Array) if isinstance(x, np.ndarray) else x for x in operands] if self._calls else operands
        if max([x.size for x in arrays]) <= 4 * _BLOCK:
            return self.function(*arrays)
        result = np.empty(np.broadcast_shapes(*(x.shape for x in arrays)), self._dtype.numpy)
        rows = max(_BLOCK * len(result) // result.size, 1)
        for start in range(0, len(result), rows):
            pieces = (x[start : start + rows] if x.ndim == result.ndim and len(x) > 1 else x for x in arrays)
            result[start : start + rows] = self.function(*pieces)
        return result


def _written(primitive: Elementwise, reflected: bool = False) -> Callable[..., _Text]:
    def write(first: _Text, *others: Any) -> _Text:
        texts = [first.text, *(x.text if isinstance(x, _Text) else _literal(x, first.dtype) for x in others)]
        named = dict(zip(primitive.operands, reversed(texts) if reflected else texts))
        return _Text(re.sub(r"\b[a-z]\b", lambda name: f"({named[name[0]]})", primitive.c), first.dtype)

    return write


def _literal(number: float, dtype: DType) -> str:
    """A C literal with a digit before its `e`, since a lone `e` would be taken for an operand's name."""
    return np.format_float_scientific(dtype.numpy.type(number), trim="0") + "f" * (dtype.itemsize == 4)


class _Text:
    """Stands for a tensor, and gathers a C expression."""

    def __init__(self, text: str, dtype: DType) -> None:
        self.text, self.dtype = text, dtype

    __add__, __radd__ = _written(elementwise.add), _written(elementwise.add, reflected=True)
    __sub__, __rsub__ = _written(elementwise.sub), _written(elementwise.sub, reflected=True)
    __mul__, __rmul__ = _written(elementwise.mul), _written(elementwise.mul, reflected=True)
    __truediv__, __rtruediv__ = _written(elementwise.div), _written(elementwise.div, reflected=True)
    __neg__, sqrt, exp = _written(elementwise.neg), _written(elementwise.sqrt), _written(elementwise.exp)
    erf, tanh, sigmoid = _written(elementwise.erf), _written(elementwise.tanh), _written(elementwise.sigmoid)


def _computed(primitive: Elementwise) -> Callable[[_Array], _Array]:
    return lambda x: np.asarray(primitive.numpy(x.view(np.ndarray))).view(_Array)


class _Array(np.ndarray):
    """Stands for a tensor, and computes with NumPy."""

    sqrt, exp = _computed(elementwise.sqrt), _computed(elementwise.exp)
    erf, tanh, sigmoid = _computed(elementwise.erf), _computed(elementwise.tanh), _computed(elementwise.sigmoid)
