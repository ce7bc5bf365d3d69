"""A matmul's operands on their way from global memory, through shared memory, to a thread's registers."""

from __future__ import annotations

from backends.codegen.grid.tiling import Tile
from backends.codegen.writer import Scope
from dispatch.ir import index as ix
from dispatch.ir.expr import Expr, walk


class SharedTile:
    """`size` rows or columns of one operand, `tile.depth` deep.

    It lies as the operand does, so that neighbouring threads copy neighbouring elements.
    """

    def __init__(self, name: str, operand: Expr, side: Expr, k: Expr, size: int, tile: Tile, threads: int) -> None:
        self.name, self.operand, self.side, self.k, self.size = name, operand, side, k, size
        places = [load.args[0] for load in walk([operand]) if load.op == "load"]
        self.along_depth = any(ix.stride(place, k) == 1 != ix.stride(place, side) for place in places)
        fast, slow, run = ("deep", "at", tile.depth) if self.along_depth else ("at", "deep", size)
        self.count, self.pitch = size * tile.depth // threads, run + tile.padding(self.along_depth)
        self.elements = self.pitch * (size if self.along_depth else tile.depth)
        self._rounding = "as_tf32" if tile.tf32 else ""
        self._each_element = f"""UNROLL
            for (idx r = 0; r < {self.count}; r++) {{
                const idx {fast} = thread_id % {run} + r * {threads} % {run};
                const idx {slow} = thread_id / {run} + r * {threads} / {run};"""

    def element(self, at: str, deep: str) -> str:
        slow, fast = (at, deep) if self.along_depth else (deep, at)
        return f"{self.name}_shared[({slow}) * {self.pitch} + {fast}]"

    def fetch(self, start: str, tests: list[str], scope: Scope) -> str:
        inner = scope.inside()
        value = inner(self.operand)
        return f"""{self._each_element}
            const idx {self.side.data} = {self.name}_edge + at, {self.k.data} = {start} + deep;
            {self.name}_next[r] = 0;
            if ({" && ".join(tests) or 1}) {{
                {inner.flush(f"{self.name}_next[r] = {value};")}
            }}
        }}"""

    def stage(self) -> str:
        return f"{self._each_element}\n{self.element('at', 'deep')} = {self._rounding}({self.name}_next[r]);\n}}"

    def take(self, held: int, run: int, at: str, first: str) -> str:
        """Load `held` rows or columns, the h-th from `at`, and of each `run` elements from `first` on."""
        return f"""UNROLL for (idx h = 0; h < {held}; h++)
            UNROLL for (idx d = 0; d < {run}; d++)
                {self.name}[h][d] = {self.element(at, f"{first} + d")};"""
