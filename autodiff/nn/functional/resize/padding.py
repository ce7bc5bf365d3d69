"""Adding to an image's edges, or cropping them."""

from __future__ import annotations

from collections.abc import Sequence

from autodiff.functions.arguments import as_int
from autodiff.functions.shapes import cat, pad_dims
from autodiff.nn.functional.arguments import require_choice
from autodiff.tape.composites import composite
from autodiff.tensor_class import Tensor
from dispatch.errors import ArgumentError, ShapeError
from dispatch.layout import replaced


def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """`pad` holds (before, after) pairs, from the last dimension back. A negative amount crops."""
    require_choice("pad: mode", mode, ("constant", "reflect", "replicate", "circular"))
    if len(pad) % 2 or len(pad) > 2 * input.ndim:
        raise ArgumentError(f"pad takes a (before, after) pair for each of at most {input.ndim} dimensions, not {pad}")
    if value and mode != "constant":
        raise ArgumentError(f"pad: a value has no meaning in mode {mode!r}")
    return _padded(input, tuple(map(as_int, pad)), mode, value or 0)


@composite()
def _padded(input: Tensor, pad: Sequence[int], mode: str, value: float) -> Tensor:
    x, edges = input, [(0, 0, 0)] * input.ndim
    for dim, before, after in zip(reversed(range(input.ndim)), pad[::2], pad[1::2]):
        if mode in ("constant", "circular"):  # these crop first, and the other modes last
            x, before, after = _cropped(x, dim, before, after), max(before, 0), max(after, 0)
        if mode == "constant":
            edges[dim] = (before, after, 0)
        else:
            x = _cropped(_continued(x, dim, max(before, 0), max(after, 0), mode), dim, before, after)
    x = pad_dims(x, tuple(edges), value)
    return x.clone() if x.real.storage is input.real.storage else x


def _cropped(x: Tensor, dim: int, before: int, after: int) -> Tensor:
    start, end = max(-before, 0), x.shape[dim] + min(after, 0)
    if end < start:
        raise ShapeError(f"pad: ({before}, {after}) crops more than dimension {dim} of a {x.layout} has")
    return x if end - start == x.shape[dim] else x.narrow(dim, start, end - start)


def _continued(x: Tensor, dim: int, before: int, after: int, mode: str) -> Tensor:
    """`x` with its own elements added at both ends of `dim`."""
    n, longest = x.shape[dim], max(before, after)
    if longest == 0:
        return x
    if n == 0 or longest > {"reflect": n - 1, "circular": n}.get(mode, longest):
        raise ShapeError(f"pad: dimension {dim} of a {x.layout} is too short for {longest} more in mode {mode!r}")
    if mode == "reflect":
        head, tail = x.narrow(dim, 1, before).flip(dim), x.narrow(dim, n - 1 - after, after).flip(dim)
    elif mode == "circular":
        head, tail = x.narrow(dim, n - before, before), x.narrow(dim, 0, after)
    else:
        head, tail = (x.narrow(dim, i, 1).expand(replaced(x.shape, dim, m)) for i, m in ((0, before), (n - 1, after)))
    return cat([head, x, tail], dim)
