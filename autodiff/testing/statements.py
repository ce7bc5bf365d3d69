"""The lines that random programs are made of."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Sequence
from typing import Any

_SIZES = (1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 12, 15, 16, 17, 31, 32, 33, 63, 64, 65, 100, 255, 256, 257)
MOST_ELEMENTS = 300_000


class StatementWriter:
    """Writes one line about a tensor `x` of a given shape, reusing earlier values or asking for new inputs."""

    def __init__(self, seed: int, long: bool) -> None:
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.inputs: dict[str, str] = {}  # each one's arguments to `make_tensor`
        self.shapes: dict[str, tuple[int, ...]] = {}  # of the floating values so far
        self._sizes = [self.pick(_SIZES) for _ in range(3)] + [self.pick(_SIZES[:9])]
        shape = [self.size() for _ in range(self.pick((1, 2, 2, 2, 3, 3, 4)))]
        if long and self.random.random() < 0.2:
            shape = [self.pick(_SIZES[:7]) for _ in shape[:2]]
            shape[self.dim(shape)] = self.pick((3000, 4096, 4099, 10_007, 32_768, 70_000))
        while math.prod(shape) > (MOST_ELEMENTS if long else 600):
            shape[shape.index(max(shape))] //= 3
        self.shapes[self.input(shape, "requires_grad=True")] = tuple(shape)

    def size(self) -> int:
        return self.pick(self._sizes)

    def dim(self, shape: Sequence[int]) -> int:
        return self.random.randrange(max(len(shape), 1))

    def input(self, shape: Sequence[int], options: str) -> str:
        name = f"x{len(self.inputs)}"
        self.inputs[name] = ", ".join(filter(None, [str(tuple(shape)), options, f"seed={len(self.inputs)}"]))
        return name

    def like(self, shape: Sequence[int]) -> str:
        known = [name for name, other in self.shapes.items() if other == tuple(shape)]
        if known and self.random.random() < 0.7:
            return self.pick(known)
        return self.input(shape, self.pick(("requires_grad=True", "requires_grad=True", "")))

    def beside(self, shape: Sequence[int]) -> str:
        """A value that broadcasts to `shape`."""
        if self.random.random() < 0.5:
            return self.like(shape)
        return self.like([self.pick((n, n, 1)) for n in shape[self.random.randint(0, len(shape)) :]])

    def index(self, shape: Sequence[int], size: int) -> str:
        return self.input(shape, f"ad.int64, low=0, high={size}")

    def subscript(self, shape: Sequence[int]) -> str:
        def part(n: int) -> str:
            start = self.random.randrange(n)
            stop = self.random.randint(start + 1, n)
            ranges = (f"{start}:{stop}", f"{start}:", f":{stop}", "1:", f"{start % 3}::2", "::3")
            return self.pick((":", ":", ":", "0", f"{start}", *ranges))

        return ", ".join(part(n) if n else ":" for n in shape) or "..."

    def line(self, name: str) -> str:
        recent = list(self.shapes)
        x = self.pick(recent[-2:] if self.random.random() < 0.7 else recent)
        kind = self.random.choices(list(_KINDS), list(_KINDS.values()))[0]
        text = kind(self, x, self.shapes[x])
        return text if kind is _write else f"{name} = {text}"


def _resized(shape: Sequence[int], dim: int, size: int) -> list[int]:
    return [size if n == dim else old for n, old in enumerate(shape)]


def _unary(w: StatementWriter, x: str, shape: Any) -> str:
    forms = (
        "{}.tanh()", "{}.sigmoid()", "{}.relu()", "-{}", "{}.abs()", "{}.sin()", "{} * 0.5", "{} + 1", "{}.clone()",
        "({} * 0.25).exp()", "({}.abs() + 1).log()", "({}.square() + 1).rsqrt()", "F.gelu({})", "{}.clamp(-1, 0.5)",
        "{}.detach()", "{} * 1", "{} + 0", "{}.contiguous()", "ad.ones_like({})", "{} ** 2", "F.dropout({}, 0.25)",
        "({0}.cpu() * 0.5).to({0}.device)",
    )  # fmt: skip
    return w.pick(forms).format(x)


def _binary(w: StatementWriter, x: str, shape: Any) -> str:
    forms = ("{0} + {1}", "{0} - {1}", "{0} * {1}", "{1} * {0}", "{0} / ({1}.abs() + 1)", "ad.maximum({0}, {1})")
    return w.pick((*forms, "ad.where({1} > 0.3, {0}, {1})", "{0} * ({1} < 0.1)")).format(x, w.beside(shape))


def _view(w: StatementWriter, x: str, shape: Any) -> str:
    dim, size = w.dim(shape), math.prod(shape)
    factor = w.pick([n for n in (*range(1, 18), *shape) if n and size % n == 0])
    return x + w.pick(
        (
            f".permute({w.random.sample(range(len(shape)), len(shape))})",
            f".transpose({dim}, -1)",
            f".reshape({factor}, {size // factor})",
            f".reshape({size // factor}, {factor})",
            f".reshape({list(shape)[::-1]})",
            f".flatten({dim})",
            f"[{w.subscript(shape)}]",
            f"[{w.subscript(shape)}]",
            f".unsqueeze({dim}).expand({[*shape[:dim], w.pick((1, 2, 3, w.size())), *shape[dim:]]})",
            f".unfold({dim}, {w.pick((2, 3))}, {w.pick((1, 2))})",
            f".diagonal({w.pick((0, 1))})",
            f".flip({dim})",
        )
    )


def _reduction(w: StatementWriter, x: str, shape: Any) -> str:
    dim, keep = w.dim(shape), w.pick(("", ", keepdim=True"))
    dims = sorted({w.dim(shape) for _ in range(w.pick((1, 1, 2, 3)))})
    forms = [f".{name}({dims}{keep})" for name in ("sum", "sum", "mean", "mean", "amax", "amin", "logsumexp")]
    forms += [f".var({dims}{keep}, correction=0)", f".max({dim}{keep})[0]", f".argmin({dim}{keep}).float()", ".mean()"]
    forms += [f".softmax({dim})", f".log_softmax({dim})", f".cumsum({dim})", f".mul(0.01).add(1).prod({dim}{keep})"]
    forms += [f".sub({x}.mean({dims}, keepdim=True))", f".gt(0.2).sum({dims}{keep}).float()"]
    return x + w.pick(forms + [f".sort({dim})[0]"] * (max(shape, default=0) < 300))


def _part(w: StatementWriter, x: str, shape: Any) -> str:
    """A value that is used both whole and, by a reduction, in part."""
    first = w.pick(("0", f":{max(shape[0] // 2, 1)}")) if shape else "..."
    part = f"{x}[{w.pick((first, first, w.subscript(shape)))}]"
    total = w.pick((f"{part}.mean()", f"{part}.mean(-1).amax()", f"{part}.softmax(-1).amax()"))
    return w.pick((f"{x} - {total}", f"{x} * {total}"))


def _product(w: StatementWriter, x: str, shape: Any) -> str:
    if not shape:
        return _unary(w, x, shape)
    n, k, m = w.size(), shape[-1], shape[-2:][0]
    forms: Sequence[Callable[[], str]] = (
        lambda: f"{x} @ {w.like((k, n))}",
        lambda: f"F.linear({x}, {w.like((n, k))}, {w.like((n,))})",
        lambda: f"{x} @ {w.like((*shape[:-2], k, n))}",
        lambda: f"{w.like((n, m))} @ {x}",
        lambda: f"{x} @ {w.like((k,))}",
        lambda: f"{x} @ {w.like(shape)}.transpose(-1, {-min(len(shape), 2)})" if m < 500 else f"{x}.mT @ {x}",
    )
    return f"({w.pick(forms)()}) * {1 / math.sqrt(max(k, m, 1)):.2g}"


def _joining(w: StatementWriter, x: str, shape: Any) -> str:
    dim = w.dim(shape)
    forms: Sequence[Callable[[], str]] = (
        lambda: f"ad.cat([{x}, {w.like(_resized(shape, dim, w.size()))}], {dim})",
        lambda: f"ad.cat([{w.like(shape)}, {x}, {w.like(shape)}], {dim})",
        lambda: f"ad.stack([{x}, {w.like(shape)}], {dim})",
        lambda: f"F.pad({x}, {[w.pick((0, 1, 2, -1)) for _ in range(2 * dim + 2)]}, value={w.pick((0, 0.5))})",
        lambda: f"{x}.roll({w.pick((1, -2))}, {dim})",
        lambda: f"{x}.tril()",
    )
    return w.pick(forms)()


def _indexing(w: StatementWriter, x: str, shape: Any) -> str:
    if not shape:
        return _unary(w, x, shape)
    dim, count = w.dim(shape), w.size()
    size, other = shape[dim], _resized(shape, dim, count)
    forms: Sequence[Callable[[], str]] = (
        lambda: f"{x}.gather({dim}, {w.index(other, size)})",
        lambda: f"{x}.index_select({dim}, {w.index([count], size)})",
        lambda: f"{x}[{w.index([count, 2], shape[0])}]",
        lambda: f"{x}.scatter_add({dim}, {w.index(other, size)}, {w.like(other)})",
        lambda: f"{x}.scatter({dim}, {w.index(other, size)}, {w.like(other)})",
        lambda: f"{w.like(other)}.index_add({dim}, {w.index([size], count)}, {x})",
    )
    return w.pick(forms)()


def _layer(w: StatementWriter, x: str, shape: Any) -> str:
    if len(shape) < 2:
        return f"{x}.reshape(1, 1, -1)"
    rank, window = max(len(shape) - 2, 1) if len(shape) < 5 else 3, w.pick((1, 2, 3, 3))
    channels, options = shape[-rank - 1], f"stride={w.pick((1, 1, 2))}, padding={w.pick((0, window // 2))}"
    groups, kernel = w.pick((1, 1, channels)), (window,) * rank
    forms: Sequence[Callable[[], str]] = (
        lambda: (
            f"F.conv{rank}d({x}, {w.like((groups * w.pick((1, 3, 8)), channels // max(groups, 1), *kernel))}, "
            f"{options}, dilation={w.pick((1, 1, 2))}, groups={groups}) * 0.2"
        ),
        lambda: f"F.conv{rank}d({x}, {w.like((4, channels, *kernel))}, {w.like((4,))}, {options}) * 0.2",
        lambda: f"F.conv_transpose{rank}d({x}, {w.like((channels, 3, *kernel))}, {options}) * 0.2",
        lambda: f"F.{w.pick(('max', 'avg'))}_pool{rank}d({x}, {window}, {options})",
        lambda: f"F.layer_norm({x}, {shape[-1:]}, {w.like(shape[-1:])}, eps=0.1)",
        lambda: f"F.cross_entropy({x}, {w.index((shape[0], *shape[2:]), shape[1])})",
    )
    return w.pick(forms)()


def _write(w: StatementWriter, x: str, shape: Any) -> str:
    subscript = w.subscript(shape)
    forms: Sequence[Callable[[], str]] = (
        lambda: f"{x}.{w.pick(('add_', 'mul_', 'copy_', 'sub_'))}({w.beside(shape)})",
        lambda: f"{x}[{subscript}] = {w.like(shape)}[{subscript}] * 2",
        lambda: f"{x}[{subscript}] += {w.like(shape)}[{subscript}]",
        lambda: f"{x}[{subscript}].{w.pick(('zero_()', 'mul_(0.5)', 'fill_(1.5)', 'tanh_()'))}",
        lambda: f"{x}.transpose(0, -1).mul_({w.beside(shape[-1:] + shape[1:-1] + shape[:1][: len(shape) - 1])})",
        lambda: f"{x}.copy_({x}.flip({w.dim(shape)}))",
        lambda: f"{x}.masked_fill_({w.beside(shape)} > 0.4, -1)",
    )
    return w.pick(forms)()


_KINDS = {
    _unary: 3, _binary: 5, _view: 5, _reduction: 4, _part: 1.5, _product: 2, _joining: 2, _indexing: 2, _layer: 2,
    _write: 4,
}  # fmt: skip
