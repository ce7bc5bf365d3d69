"""Finds the decomposition for a signature, or makes one if lazy mode is about to record it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from dispatch import execute
from dispatch.caches import IdentityCache
from dispatch.graph.composite import Composite, Decomposition
from dispatch.lazy.pending import lock


class Specialisation:
    """A composite for one signature, and whatever its caller needs to finish a call. None if its parts are to be run.

    `constants` are the numbers that are built into it. If they change, they would change the plan each time, so the
    signature goes back to its parts for good, where every number is an input of the plan.
    """

    __slots__ = ("__weakref__", "composite", "constants", "details")

    def __init__(self, composite: Composite | None, constants: Any = None, details: Any = None) -> None:
        self.composite, self.constants, self.details = composite, constants, details


Decompose = Callable[[Decomposition], tuple[list[Any], Any]]
"""Makes the call on stand-ins. Gives the storages of its results, and the details."""

_known: IdentityCache[tuple[Any, ...], Specialisation] = IdentityCache(1 << 12)

execute.depend_on_default_dtype.append(_known)


def known(signature: tuple[Any, ...], constants: Any, given: Sequence[Any] = ()) -> Specialisation | None:
    """None if the call has yet to be decomposed."""
    found = _known.get(signature)
    if found is None or (composite := found.composite) is None:
        return found
    if found.constants != constants:
        found.composite = None
    return found if not composite.is_conditional or composite.holds(given) else None


def decomposed(name: str, signature: tuple[Any, ...], constants: Any, decompose: Decompose) -> Specialisation:
    """Any error means that the parts are run instead, which raises it again if it is the user's."""
    capture = Decomposition()
    with lock:
        try:
            results, details = decompose(capture)
            found = Specialisation(Composite(name, hash(signature), capture, results), constants, details)
            found.composite.owner = found  # type: ignore[union-attr]
        except Exception:
            found = Specialisation(None)
        capture.given.clear()
        _known.pop(signature, None)
        return _known.add(signature, found)
