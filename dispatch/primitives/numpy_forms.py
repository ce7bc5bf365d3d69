"""The NumPy forms that take more than a line, mostly where NumPy's own answer is inexact or slow."""

from __future__ import annotations

import math
import threading
from functools import cache, lru_cache
from typing import Any

import numpy as np

from dispatch.layout import Shape

_ERF_KNOTS_PER_UNIT, _ERF_SATURATES = 1024, 6
_ERF_BLOCK = 1 << 15
# A minimax fit of atanh(erf(x)) / x in x * x, highest power first. It gives erf to 3.1 last places of float32.
_ERF_AS_TANH = np.array([
    5.42161249e-9, 2.75759238e-8, -4.79460459e-6, 8.45965842e-5, -6.14838267e-4, -1.95288128e-4, 0.102769867, 1.12837923
], np.float32)  # fmt: skip
_SUM_BLOCK = 256
_SHORT = 16
_LONG_SORT = 512
_STRIP, _PAGE = 16, 4096  # elements; bytes
FEW = 4 * _SUM_BLOCK  # elements, up to which no sum is cut into blocks
MANY = 4096  # elements, from which on a faster method repays its extra calls
_NOTHING_BUFFERED = {"bit_generator": "Philox", "buffer": (0, 0, 0, 0), "buffer_pos": 4, "has_uint32": 0, "uinteger": 0}
_per_thread = threading.local()


def erf(a: Any) -> Any:
    if a.size <= _ERF_BLOCK:
        return _erf_by_tanh(a) if a.dtype == np.float32 else _erf_by_table(a)
    result = np.empty_like(a, order="C")  # in blocks, the temporaries stay in cache
    flat, out = a.reshape(-1), result.reshape(-1)
    for start in range(0, a.size, _ERF_BLOCK):
        out[start : start + _ERF_BLOCK] = erf(flat[start : start + _ERF_BLOCK])
    return result


def _erf_by_tanh(a: Any) -> Any:
    highest, *middle, lowest = _ERF_AS_TANH
    square = a * a
    total = square * highest
    for coefficient in middle:
        total += coefficient
        total *= square
    total += lowest
    total *= a
    return np.tanh(total)


@cache
def _erf_table() -> np.ndarray:
    """Taylor coefficients of erf at each knot, highest power first, in units of the knot spacing."""
    x = np.arange(_ERF_SATURATES * _ERF_KNOTS_PER_UNIT + 1) / _ERF_KNOTS_PER_UNIT
    derivatives = [np.array([math.erf(knot) for knot in x]), 2 / math.sqrt(math.pi) * np.exp(-x * x)]
    for order in range(2, 6):
        derivatives.append(-2 * x * derivatives[-1] - 2 * (order - 2) * derivatives[-2])
    terms = [d / math.factorial(order) / _ERF_KNOTS_PER_UNIT**order for order, d in enumerate(derivatives)]
    return np.array(terms[::-1])


def _erf_by_table(a: Any) -> Any:
    highest, *others = _erf_table()
    position = np.minimum(np.abs(a), _ERF_SATURATES) * _ERF_KNOTS_PER_UNIT
    nearest = np.rint(position)
    position -= nearest
    knot = nearest.astype(np.intp)
    total = highest.take(knot, mode="clip")  # NaN has no knot, and reaches the result through `position`
    for coefficients in others:
        total *= position
        total += coefficients.take(knot, mode="clip")
    return np.copysign(total, a)


def sigmoid(a: Any) -> Any:
    total = np.exp(np.negative(a))
    total += 1
    return np.reciprocal(total)


def power(a: Any, b: Any) -> Any:
    if a.dtype.kind == "f":
        return np.power(a, b + np.zeros_like(a) if np.size(b) == 1 else b)  # NumPy's shortcuts differ at -inf and -0
    reciprocal = np.where(np.abs(a) == 1, np.power(a, b & 1), 0)
    return np.where(b < 0, reciprocal, np.power(a, np.maximum(b, 0))).astype(a.dtype)


def where(condition: Any, a: Any, b: Any) -> Any:
    if condition.size < 2048 or a.dtype.kind != "f" or type(condition) is not np.ndarray:
        return np.where(condition, a, b)
    # np.where branches on each element, which on a random mask is several times slower than masking bits.
    bits = np.dtype(f"i{a.dtype.itemsize}")
    first, second = np.asarray(a).view(bits), np.asarray(b).view(bits)
    if second.ndim == 0 and second == 0:
        return (first * condition).view(a.dtype)
    return ((first ^ second) * condition ^ second).view(a.dtype)


def with_filled_number(combine: np.ufunc, a: Any, b: Any) -> Any:
    """NumPy vectorises `maximum` and `minimum` only between two arrays."""
    result = np.full_like(a, b, order="C")
    return combine(a, result, out=result)


def blocked_sum(a: Any, dims: Shape) -> Any:
    """NumPy sums pairwise only along the dimension that is contiguous, so long ones are cut into blocks."""
    if a.dtype.kind != "f":
        return np.sum(a, dims, np.int64, keepdims=True)
    for dim in dims:
        while a.shape[dim] > 4 * _SUM_BLOCK and a.strides[dim] != a.itemsize:
            rows = np.moveaxis(a, dim, 0)
            whole = len(rows) - len(rows) % _SUM_BLOCK
            blocks = rows[:whole].reshape(whole // _SUM_BLOCK, _SUM_BLOCK, *rows.shape[1:]).sum(1)
            a = np.moveaxis(np.concatenate([blocks, rows[whole:]]), 0, dim)
        if dim == a.ndim - 1 and a.shape[dim] <= 4 * _SUM_BLOCK and a.size > MANY and a.strides[dim] == a.itemsize:
            a = np.einsum("...i->...", a)[..., None]  # einsum has a third of the overhead per row
        else:
            a = np.add.reduce(a, dim, keepdims=True)
    return a if dims else a.copy()


def extreme(combine: np.ufunc, a: Any, dims: Shape) -> Any:
    """NumPy's reductions have an overhead per row, so a short dimension is folded slice by slice, or put first."""
    for dim in dims:
        if 1 < a.shape[dim] <= _SHORT and a.size > MANY:
            first, second, *rest = np.split(a, a.shape[dim], dim)
            a = combine(first, second)
            for part in rest:
                combine(a, part, out=a)
        elif dim == a.ndim - 1 and a.shape[dim] <= 4 * _SHORT and a.size > MANY:
            a = combine.reduce(np.moveaxis(a, -1, 0).copy())[..., None]
        else:
            a = combine.reduce(a, dim, keepdims=True)
    return a if dims else a.copy()


def first_true(a: Any, dims: Shape) -> Any:
    """The position of the first true element within `dims`, or the last position if none is true."""
    if len(dims) == 1 and a.size <= MANY:
        marked = a.copy()
        marked.swapaxes(0, dims[0])[-1] = True
        return marked.argmax(dims[0], keepdims=True)
    kept = [dim for dim in range(a.ndim) if dim not in dims]
    length = math.prod(a.shape[dim] for dim in dims)
    rows = a.transpose(*kept, *dims).reshape(-1, length)
    if length <= _SHORT and a.size > MANY:  # count the columns before the first hit, instead of visiting each row
        missed, position = np.ones_like(rows[:, 0]), np.zeros_like(rows[:, 0], np.uint8)
        for column in range(length - 1):
            missed &= ~rows[:, column]
            position += missed
    else:
        position = np.argmax(rows, 1)
        position[(position == 0) & ~rows[:, 0]] = length - 1
    return position.reshape([1 if dim in dims else n for dim, n in enumerate(a.shape)])


def integer_matmul(a: Any, b: Any) -> Any:
    """BLAS takes no integers, but float64 holds every partial sum exactly if they are small enough."""
    if min(*a.shape[-2:], b.shape[-1]) >= _SHORT:
        largest_a, largest_b = (max(int(x.max()), -int(x.min())) for x in (a, b))
        if largest_a * largest_b * a.shape[-1] <= 2**53:
            return np.matmul(a.astype(np.float64), b.astype(np.float64)).astype(np.int64).astype(a.dtype, copy=False)
    return np.matmul(a, b)


def argsort(a: Any) -> Any:
    """NumPy vectorises only the sorts that are not stable, so long rows are sorted by keys that cannot tie."""
    if a.shape[-1] < _LONG_SORT or a.itemsize < 4 or type(a) is not np.ndarray:  # narrow types get a radix sort
        return np.argsort(a, -1, kind="stable")
    keys = _ordered_bits(a) if a.dtype.kind == "f" else a
    if a.itemsize == 8:
        return _argsort_by_prefix(np.ascontiguousarray(keys))
    keys = keys.astype(np.int64, order="C")
    keys <<= 32
    return _sorted_with_positions(keys) & 0xFFFFFFFF


def _sorted_with_positions(keys: Any) -> Any:
    """Sort the keys in place, with each key's position put in its low bits, which must be zero."""
    keys |= np.arange(keys.shape[-1])
    keys.sort()
    return keys


def _argsort_by_prefix(keys: Any) -> Any:
    """A 64-bit key makes room for its position by losing low bits. Keys that then tie are put in order afterwards."""
    length = keys.shape[-1]
    room, widest = (length - 1).bit_length(), max(int(keys.max(initial=0)), ~int(keys.min(initial=0))).bit_length()
    lost = max(widest + room - 63, 0)
    packed = _sorted_with_positions(keys >> lost << room)
    order = packed & ((1 << room) - 1)
    if lost:
        packed >>= room
        is_tied = np.zeros(keys.shape, bool)
        is_tied[..., 1:] = packed[..., 1:] == packed[..., :-1]
        is_tied[..., :-1] |= is_tied[..., 1:]
        tied, flat = np.flatnonzero(is_tied), order.reshape(-1)
        starts, positions = tied // length * length, flat[tied]
        flat[tied] = positions[np.lexsort((keys.reshape(-1)[starts + positions], starts))]
    return order


def _ordered_bits(a: Any) -> Any:
    """Integers in the order of these floats, with both zeros equal and every NaN greatest."""
    bits = a.view(f"i{a.itemsize}")
    greatest = np.iinfo(bits.dtype).max
    magnitude, sign = bits & greatest, bits >> 8 * a.itemsize - 1
    keys = (magnitude ^ sign) - sign
    keys[np.isnan(a)] = greatest
    return keys


def copy(a: Any, dtype: object = None) -> Any:
    """NumPy has an overhead per row, so a very short last dimension that is strided is copied slice by slice.

    A long one with a long stride, as after a transpose, is copied in strips that stay in cache.
    """
    if a.size < MANY or a.flags.c_contiguous:
        return a.copy()
    is_transposed = a.shape[-1] >= 4 * _STRIP and abs(a.strides[-1]) >= _PAGE // 4 and a.size > 16 * MANY
    if a.shape[-1] > 4 and not is_transposed:
        return a.copy()
    result = np.empty_like(a, order="C")
    if is_transposed:
        for start in range(0, a.shape[-1], _STRIP):
            result[..., start : start + _STRIP] = a[..., start : start + _STRIP]
        return result
    for n in range(a.shape[-1]):
        result[..., n] = copy(a[..., n])
    return result


def pad(a: Any, value: Any, padding: tuple[tuple[int, int, int], ...]) -> Any:
    spans = [n + max(n - 1, 0) * between for n, (_, _, between) in zip(a.shape, padding)]
    result = np.full_like(a, value, shape=[before + span + after for span, (before, after, _) in zip(spans, padding)])
    result[tuple(slice(before, before + span, between + 1) for span, (before, _, between) in zip(spans, padding))] = a
    return result


def _one_row(index: Any, dim: int) -> Any | None:
    """The index as a vector, if it is merely repeated along every other dimension."""
    if index.size and all(other == dim or index.strides[other] == 0 or n == 1 for other, n in enumerate(index.shape)):
        return index[tuple(slice(None) if other == dim else 0 for other in range(index.ndim))]
    return None


def gather(a: Any, index: Any, dim: int) -> Any:
    if index.size <= _SHORT:
        return a[_places(index, dim)]
    if (row := _one_row(index, dim)) is not None:
        return a.take(row, dim) if a.flags.c_contiguous else a[_slices(row, dim)]  # `take` would copy all of `a` first
    if index.size > MANY and a.size and a.flags.c_contiguous:  # one flat index is twice as fast as one for each axis
        return np.take(a, _flat_positions(a.shape, index, dim)).reshape(index.shape)
    return a[_places(index, dim)]


@lru_cache(maxsize=1 << 8)
def _grid(shape: Shape) -> tuple[Any, ...]:
    return np.indices(shape, sparse=True)


def _places(index: Any, dim: int) -> tuple[Any, ...]:
    """An index for each dimension. Only short ones are cached."""
    if index.ndim == 1:
        return (index,)
    grid = (_grid if index.size <= MANY else _grid.__wrapped__)(index.shape)
    return (*grid[:dim], index, *grid[dim + 1 :])


def _slices(row: Any, dim: int) -> tuple[Any, ...]:
    return (*[slice(None)] * dim, row)


def _wrapped(index: Any, length: int) -> Any:
    """`index % length`, skipped for a large index in range, since dividing costs ten times as much as testing."""
    is_inside = index.size > MANY and index.min() >= 0 and index.max() < length
    return index if is_inside else index % max(length, 1)


def _flat_positions(shape: Shape, index: Any, dim: int) -> Any:
    row = _one_row(index, dim)
    places = list(np.indices(index.shape, sparse=True))
    places[dim] = (index if row is None else row.reshape(places[dim].shape)).astype(np.intp, copy=False)
    places[dim] = _wrapped(places[dim], shape[dim])
    terms = [place * math.prod(shape[other + 1 :]) for other, place in enumerate(places)]
    positions = sum(sorted(terms, key=np.size))  # the full-sized one is added last, and so only once
    return np.broadcast_to(positions, index.shape).reshape(-1)


def scatter(a: Any, index: Any, source: Any, dim: int) -> Any:
    result = a.copy()
    result.reshape(-1)[_flat_positions(a.shape, index, dim)] = source.reshape(-1)
    return result


def scatter_add(a: Any, index: Any, source: Any, dim: int) -> Any:
    result = a.copy()
    if index.size <= _SHORT**2:
        np.add.at(result, _places(index % max(a.shape[dim], 1), dim), source)
        return result
    np.add.at(result.reshape(-1), _flat_positions(a.shape, index, dim), source.reshape(-1))
    return result


def scatter_into(a: Any, index: Any, source: Any, dim: int) -> None:
    row = _one_row(index, dim)
    a[_places(index, dim) if row is None else _slices(row, dim)] = source


def scatter_add_into(a: Any, index: Any, source: Any, dim: int) -> None:
    """`add.at` takes one element at a time, so it is kept for indices that may repeat."""
    if (row := _one_row(index, dim)) is not None and np.diff(np.sort(row.astype(np.intp) % a.shape[dim])).all():
        a[_slices(row, dim)] += source
    else:
        np.add.at(a, _places(index, dim), source)


def random_bits(seed: Any, counter: Any, blocks: int, device: object) -> Any:
    """Setting a generator's state takes a tenth of the time to make one."""
    if (generator := getattr(_per_thread, "philox", None)) is None:
        generator = _per_thread.philox = np.random.Philox()
    place = {"counter": (int(counter) % 2**64, 0, 0, 0), "key": (int(seed) % 2**64, 0)}
    generator.state = {"state": place, **_NOTHING_BUFFERED}
    return generator.random_raw(4 * blocks).view(np.int32).reshape(blocks, 8)
