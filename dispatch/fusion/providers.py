"""What a fusion provider is, and the registry of those in force."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from dispatch.errors import ArgumentError

if TYPE_CHECKING:
    from dispatch.graph.nodes import Graph, Node
    from dispatch.ir.kernel import Kernel, Target


class Provider:
    """A named opinion on fusion. Override any of the four hooks; with no provider, each node is a kernel."""

    name: str

    def rewrite(self, graph: Graph) -> Graph:
        """Replace patterns of nodes with better ones."""
        return graph

    def inlined(self, graph: Graph, targets: dict[Node, Target]) -> set[Node]:
        """Nodes to compute wherever they are read, instead of storing them."""
        return set()

    def merges(self, first: Kernel, second: Kernel, merged: Kernel, target: Target) -> bool:
        """Whether to run `merged`, which is known to be right, in place of the two."""
        return False

    def packs(self, kernels: Sequence[Kernel], target: Target) -> bool:
        """Whether these independent kernels should share one launch."""
        return False


_registered: tuple[Provider, ...] | None = None


def providers() -> tuple[Provider, ...]:
    """The providers in force. Each change makes a new tuple, so a plan never sees half of one."""
    global _registered
    if _registered is None:
        from dispatch.fusion.builtin import BUILT_IN

        _registered = BUILT_IN
    return _registered


def are_built_in() -> bool:
    """Whether no user's provider is in force."""
    return _registered is None or all(type(x).__module__ == "dispatch.fusion.builtin" for x in _registered)


def register(provider: Provider) -> None:
    """Add a provider. Compiled functions plan again at their next call."""
    global _registered
    if not isinstance(provider, Provider) or not isinstance(getattr(provider, "name", None), str):
        raise ArgumentError(f"register: expected an instance of a Provider subclass with a name, got {provider!r}")
    if any(other.name == provider.name for other in providers()):
        raise ArgumentError(f"register: there is already a provider named {provider.name!r}; remove it first")
    _registered = (*providers(), provider)


def remove(name: str) -> Provider:
    """Take a provider out of force, and return it."""
    global _registered
    for provider in providers():
        if provider.name == name:
            _registered = tuple(other for other in providers() if other is not provider)
            return provider
    raise ArgumentError(f"remove: no provider is named {name!r}; there are {[other.name for other in providers()]}")
