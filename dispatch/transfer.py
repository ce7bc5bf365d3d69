"""The transfer matrix: the route that a buffer takes from each kind of device to each other."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dispatch import primitives
from dispatch.backend import Backend, Place
from dispatch.devices import Kind
from dispatch.layout import Layout
from dispatch.registry import kinds


@dataclass(frozen=True)
class Route:
    """A named way to copy a contiguous run of elements. `move` returns the destination's new buffer."""

    name: str
    move: Callable[[Backend, Backend, Place, Layout], Any]

    def __str__(self) -> str:
        return self.name


def _through_host(source: Backend, destination: Backend, place: Place, layout: Layout) -> Any:
    return destination.upload(source.download(place, layout))


def _download(source: Backend, destination: Backend, place: Place, layout: Layout) -> Any:
    return source.download(place, layout)  # the CPU's buffers are NumPy arrays


def _upload(source: Backend, destination: Backend, place: Place, layout: Layout) -> Any:
    array = source.alias(place, layout)
    assert array is not None
    return destination.upload(array)


def _within_kind(source: Backend, destination: Backend, place: Place, layout: Layout) -> Any:
    if source is destination:
        return source.prepare(primitives.cast.check((layout,), (layout.dtype,)))([place])
    return destination.copy_from_peer(source, place, layout)


STAGED = Route("staged through the host", _through_host)
UPLOAD = Route("upload", _upload)
DOWNLOAD = Route("download", _download)

_direct: dict[tuple[str, str], Route] = {
    (Kind.CPU, Kind.CPU): Route("same device", _within_kind),
    (Kind.CUDA, Kind.CUDA): Route("same device, or peer copy", _within_kind),
}


def register_route(source: str, destination: str, route: Route) -> None:
    """Replace the route between two kinds, as a plug-in does when it has a direct one."""
    _direct[source, destination] = route


def route_between(source: str, destination: str) -> Route:
    if (source, destination) in _direct:
        return _direct[source, destination]
    if source == destination:
        return Route("same device, or staged", _within_kind)
    return UPLOAD if source == Kind.CPU else DOWNLOAD if destination == Kind.CPU else STAGED


class TransferMatrix(dict[tuple[str, str], Route]):
    """Maps (source kind, destination kind) to its route, and prints as a table."""

    def __repr__(self) -> str:
        names = list(dict.fromkeys(source for source, _ in self))
        rows = [["from \\ to", *names]] + [[a, *(self[a, b].name for b in names)] for a in names]
        widths = [max(map(len, column)) for column in zip(*rows)]
        return "\n".join("  ".join(f"{cell:{width}}" for cell, width in zip(row, widths)).rstrip() for row in rows)


def transfer_matrix() -> TransferMatrix:
    """The route between every two registered kinds."""
    return TransferMatrix({(a, b): route_between(a, b) for a in kinds() for b in kinds()})
