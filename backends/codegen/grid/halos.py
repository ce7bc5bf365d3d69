"""A convolution whose input is staged once for all its taps: halo tiles, read through an indirection table.

With channels last, the matmul's column is a pixel and K runs through the channels of each tap, so the image is a matrix
with a row for each pixel, and a tap is a shift by some rows. The rows that a tile of columns reads at any tap are its
*halo*. A block stages a chunk of their channels, with the same chunk of every tap's weights, and multiplies all of that
before it fetches again. A 3 x 3 convolution then loads about 1.5 rows for each pixel, where the plain tiling loads 9.

The table gives the halo's row for each tap and column. Padding is one more row, of zeros.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import Any, NamedTuple

import numpy as np

from backends.codegen.grid.shared_tiles import Loader, MatmulOperand, SharedTile, unpadded
from backends.codegen.grid.tiling import HALO_COLUMNS, Footprint, Tile
from backends.codegen.writer import Scope
from dispatch.dtypes import DType
from dispatch.ir import index as ix
from dispatch.ir import values
from dispatch.ir.expr import Expr, walk

_FEWEST_CHANNELS = 8
_LARGEST_IMAGE = 1 << 30  # so that a halo that overhangs it still has 32-bit addresses


class Window(NamedTuple):
    """An operand that is loaded from `start + pitch * (pixel_row + tap_row) + channel`, where `mask` holds."""

    operand: MatmulOperand
    tap: Expr
    channels: int
    start: Expr
    pitch: int
    pixel_row: Expr
    tap_row: Expr
    mask: Expr

    @classmethod
    def of(cls, operand: MatmulOperand) -> Window | None:
        load, (_, pixel, k, k_stop) = unpadded(operand.stored), operand
        if load.op != "load" or k_stop is not k.args[0] or load.data.size > _LARGEST_IMAGE:
            return None
        indices = load.args[0], pixel, k, *values.conditions(load.args[1])
        if any(x.op not in ("var", "sum", "digit", "below") for x in walk(indices)):
            return None
        channels = math.gcd(ix.extent(k), ix.stride(load.args[0], pixel), *ix.boundaries([load], k))
        if not _FEWEST_CHANNELS <= channels < ix.extent(k):
            return None
        tap, channel = ix.var("tap", ix.extent(k) // channels), ix.var("channel", channels)
        address, mask = values.substitute([load], {k: ix.ravel((tap, channel))})[load].args
        start = ix.sub(address, channel)
        by_pixel, by_tap = ({x: c for x, c in ix.terms(start)[0].items() if x.free == v.free} for v in (pixel, tap))
        start = ix.sub(start, ix.linear((by_pixel | by_tap).items()))
        if not (by_pixel and by_tap) or start.free & (pixel.free | tap.free | channel.free) or mask.free & channel.free:
            return None
        pitch = math.gcd(*by_pixel.values(), *by_tap.values())
        pixel_row, tap_row = (ix.linear((x, c // pitch) for x, c in terms.items()) for terms in (by_pixel, by_tap))
        return cls(operand, tap, channels, start, pitch, pixel_row, tap_row, mask)

    def reach(self, columns: int) -> range:
        """The halo rows that any tile may read, relative to the row of the tile's first pixel."""
        low, high = _spread(self.pixel_row, self.operand.side, columns)
        shifts = _evaluated(self.tap_row, {self.tap: np.arange(ix.extent(self.tap))})
        return range(low + int(shifts.min()), high + int(shifts.max()) + 1)

    def address_of(self, row: Expr) -> Expr:
        return ix.add(self.start, ix.mul(row, self.pitch))

    def last_address(self) -> int:
        """Where the last row that is read starts. The buffer's size is no bound, as a launch may offset its pointer."""
        address, conditions = self.address_of(ix.add(self.pixel_row, self.tap_row)), values.conditions(self.mask)
        others = [x for x in walk([address, *conditions]) if x.op == "var" and x is not self.tap]
        grid = dict(zip(others, np.indices(list(map(ix.extent, others)), sparse=True)))

        def last_at(tap: int) -> int:
            found, *masks = (_evaluated(x, grid | {self.tap: tap}) for x in (address, *conditions))
            return int(np.where(functools.reduce(np.logical_and, masks, True), found, -1).max())

        return max(map(last_at, range(ix.extent(self.tap))))

    @property
    def footprint(self) -> Footprint:
        return Footprint(ix.extent(self.tap), self.channels, tuple(len(self.reach(n)) + 1 for n in HALO_COLUMNS))


def _evaluated(x: Expr, variables: dict[Expr, Any]) -> Any:
    """An index or a bounds test, at arrays of its variables' values."""
    if x.op == "var":
        return variables[x]
    args = [_evaluated(arg, variables) for arg in x.args]
    if x.op == "sum":
        return sum(map(operator.mul, args, x.data[0]), x.data[1])
    if x.op == "digit":
        div, mod = x.data
        return args[0] // div % mod if mod else args[0] // div
    return (args[0] >= 0) & (args[0] < args[1])


@functools.lru_cache(maxsize=1 << 10)
def _spread(row: Expr, pixel: Expr, columns: int) -> tuple[int, int]:
    """The least and greatest row offsets from a tile's first pixel. Wide padding can make the least negative."""
    rows = _evaluated(row, {pixel: np.arange(ix.extent(pixel))})
    offsets = rows - rows[::columns].repeat(columns)[: len(rows)]
    return int(offsets.min()), int(offsets.max())


class _HaloTile(SharedTile):
    """Indexed by column and K, through the table. `first` is where the inner step starts in K, and gives the tap."""

    def element(self, at: str, deep: str) -> str:
        row = f"halo_rows[(uidx)first / {self.depth} * {self.size} + {at}]"
        return super().element(row, f"(uidx)first % {self.depth} + ({deep} - first)")


class HaloLoader(Loader):
    """Stages one chunk of the halo's channels. The kernel's variable `stretch` counts the chunks."""

    def __init__(self, window: Window, tile: Tile, dtype: DType, start: int, threads: int, scope: Scope) -> None:
        operand, reach, chunk = window.operand, window.reach(tile.columns), tile.depth // ix.extent(window.tap)
        edge = ix.var("right_edge", ix.extent(operand.side))
        first_row = ix.add(values.substitute([window.pixel_row], {operand.side: edge})[window.pixel_row], reach.start)
        row, channel = ix.var("halo_row", len(reach)), ix.var("channel", chunk)
        row_start = window.address_of(ix.add(first_row, row))
        address = ix.add(row_start, ix.mul(_stretch(window, chunk), chunk), channel)
        load = values.load(unpadded(operand.stored).data, address, values.below(row_start, window.last_address() + 1))
        rows = MatmulOperand(values.cast(load, operand.value.dtype), row, channel, channel.args[0])
        # A loader fills with zeros what lies past the end of its operand, which here is the last row.
        layout = "right_tile", len(reach) + 1, chunk, True, dtype, tile.arithmetic, start
        super().__init__(SharedTile(*layout), rows, threads, scope)
        self.as_read = _HaloTile(*layout)
        self.as_read.size = tile.columns
        self._table = _table(window, first_row, tile.columns, self.tile, threads, scope)

    @property
    def declaration(self) -> str:
        return f"{super().declaration}\n{self._table}"


def _table(window: Window, first_row: Expr, columns: int, halo: SharedTile, threads: int, scope: Scope) -> str:
    pixel, inner = window.operand.side, scope.inside()
    row, zeros = inner(ix.sub(ix.add(window.pixel_row, window.tap_row), first_row)), halo.size - 1
    entry = f"halo_rows[e] = {pixel.data} < {ix.extent(pixel)} && {inner(window.mask)} ? {row} : {zeros};"
    return f"""LOCAL u16 *halo_rows = (LOCAL u16 *)(scratch + {halo.end // 8});
        for (uidx e = thread_id; e < {ix.extent(window.tap) * columns}; e += {threads}) {{
            const idx {window.tap.data} = e / {columns}, {pixel.data} = right_edge + e % {columns};
            {inner.flush(entry)}
        }}"""


def chunked(weights: MatmulOperand, window: Window, depth: int) -> MatmulOperand:
    """The weights of every tap, for the same chunk of channels as the halo holds."""
    chunk, k = depth // ix.extent(window.tap), ix.var(weights.k.data, depth)
    tap, channel = ix.unravel(k, [ix.extent(window.tap), chunk])
    place = ix.linear([(tap, window.channels), (_stretch(window, chunk), chunk), (channel, 1)])
    return MatmulOperand(
        values.substitute([weights.value], {weights.k: place})[weights.value], weights.side, k, k.args[0]
    )


def _stretch(window: Window, chunk: int) -> Expr:
    return ix.var("stretch", window.channels // chunk)
