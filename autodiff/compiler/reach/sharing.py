"""Whether anything else holds the memory of a tensor whose `.data` a function sets.

Eagerly, the others would keep the old values. A replay writes the new ones in their place.
"""

from __future__ import annotations

import gc
import sys

from autodiff.autograd.graph import Saved
from dispatch.tensor import DispatchTensor


class SoleOwner:
    def __init__(self, tensor: DispatchTensor) -> None:
        self._tensor, self._references = tensor, -1

    def holds(self) -> bool:
        """Searching the heap is slow, so it is done only when the storage has gained a reference."""
        references = sys.getrefcount(self._tensor.storage)
        if references > self._references:
            holders = gc.get_referrers(self._tensor.storage)
            if any(isinstance(x, DispatchTensor | Saved) and x is not self._tensor for x in holders):
                return False
        self._references = references
        return True
