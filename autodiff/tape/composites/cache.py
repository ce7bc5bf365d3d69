"""Finds the decomposition for a signature, or makes one if a trace is about to record it, or eager mode to plan it.

A signature's last item holds the *constants*: numbers, such as a dropout probability, that are built into the
decomposition. One stretch may use a signature with several sets of them, as a model's layers do. Constants new in a
later stretch are changing, and each change would need a new plan. Those calls run their parts, whose numbers are
inputs of the plan.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from autodiff.tape.composites.patches import tensor_methods
from dispatch import execute
from dispatch.caches import IdentityCache

if TYPE_CHECKING:
    from dispatch.graph.composite import Composite, Decomposition

Signature = tuple[Any, ...]

Decompose = Callable[["Decomposition"], tuple[list[Any], Any]]
"""Makes the call on stand-ins. Gives the storages of its results, and the details."""


class CachedComposite:
    """A composite, or None if the call's parts are to be run, and the `details` that its caller needs afterwards."""

    __slots__ = ("__weakref__", "composite", "details", "older", "stretch")

    def __init__(self, composite: Composite | None = None, details: Any = None, stretch: Any = None) -> None:
        self.composite, self.details, self.stretch = composite, details, stretch
        self.older: list[CachedComposite] = []  # for the same signature, such as an optimizer's with other flags


_MOST_OLDER = 7
_PARTS = CachedComposite()
_known: IdentityCache[Signature, CachedComposite] = IdentityCache(1 << 12)
_first: IdentityCache[Signature, CachedComposite] = IdentityCache(1 << 12)  # by the signature without its constants
execute.depend_on_defaults += _known, _first


def known(signature: Signature, given: Sequence[Any] = ()) -> CachedComposite | None:
    """None if the call has yet to be decomposed."""
    found = _PARTS if tensor_methods.are_patched() else _known.get(signature)
    if found is None or (composite := found.composite) is None:
        return found
    if not composite.is_conditional or composite.holds(given):
        return found
    return next((x for x in found.older if x.composite is not None and x.composite.holds(given)), None)


def specialised(trace: Any, name: str, signature: Signature, shown: Any, decompose: Decompose) -> CachedComposite:
    """Decompose a call that is not `known`, if the trace would record it. `shown` describes it in a report."""
    has_constants = signature[-1] and trace.stretches is not None
    stretch, first = (id(trace), trace.stretches), _first.get(signature[:-1]) if has_constants else None
    if (first is not None and first.stretch != stretch) or not trace.wants(hash(signature), shown):
        return _PARTS
    from dispatch.graph.composite import Composite, Decomposition  # here, to keep `import autodiff` quick

    capture = Decomposition()
    try:
        results, details = decompose(capture)
        composite = Composite(name, hash(signature), capture, results)
        found = composite.owner = CachedComposite(composite, details, stretch)
    except Exception:  # if the error is the user's, running the parts raises it again
        found = CachedComposite(stretch=stretch)
    capture.given.clear()
    if has_constants:
        _first.add(signature[:-1], found)
    if (latest := _known.pop(signature, None)) is not None:
        found.older, latest.older = [latest, *latest.older][:_MOST_OLDER], []
    return _known.add(signature, found)
