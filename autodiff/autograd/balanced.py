"""The "balanced" strategy: the graph keeps the recipe for a cheap result, and not the result.

A recipe holds its ingredients weakly, so it costs no memory. When an operation saves the result, the recipe takes
its place only if every ingredient is kept anyway, is small, or can be made the same way.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from autodiff.autograd.graph import Leaf, Node, Saved, changed_in_place
from autodiff.autograd.modes import no_grad
from dispatch import execute
from dispatch.tensor import DispatchTensor, Enabled, Storage, new_tensor

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor

MOST_STEPS = 8
"""The most operations that are run again for one value."""

_SMALL = 4 * MOST_STEPS  # an operand this many times smaller than the result is simply copied into the recipe

_keepers: weakref.WeakValueDictionary[int, Saved] = weakref.WeakValueDictionary()
"""By a storage's id, something in a live graph that keeps it."""


class _Ingredient:
    """A tensor as an operation saw it, held weakly."""

    __slots__ = ("is_leaf", "layout", "offset", "recipe", "storage", "version")

    def __init__(self, tensor: Tensor, steps_left: int) -> None:
        self.storage, self.version = weakref.ref(tensor.storage), tensor.storage.version
        self.layout, self.offset = tensor.layout, tensor.offset
        self.is_leaf = isinstance((tensor.origin.base if tensor.origin else tensor).context.node, Leaf)
        recipe = _recipe_for(tensor.context, tensor.storage)
        self.recipe = recipe if recipe is not None and recipe.steps <= steps_left else None

    def secured(self) -> Saved | None:
        """A way to have this value later that holds no extra memory, if there is one."""
        storage, saved = self.storage(), None
        if storage is not None and storage.version == self.version and (self.is_leaf or _is_kept(storage)):
            saved = Saved(new_tensor(storage, self.layout, self.offset), None)
        elif self.recipe is not None and (source := self.recipe.secured()) is not None:
            saved = Saved.dropped(source, self.layout, self.offset)
        return saved


class Recipe:
    """How to fill one storage again."""

    __slots__ = ("arguments", "function", "steps", "storage", "version")

    def __init__(self, function: Callable[..., Tensor], arguments: Sequence[Any], result: Tensor) -> None:
        self.function, self.steps = function, 1
        self.storage, self.version = weakref.ref(result.storage), result.storage.version
        self.arguments = [self._noted(x, result) if isinstance(x, DispatchTensor) else x for x in arguments]

    def _noted(self, operand: Any, result: Tensor) -> _Ingredient | Saved:
        ingredient = _Ingredient(operand, MOST_STEPS - self.steps)
        if operand.layout.nbytes * _SMALL <= result.layout.nbytes:
            return Saved(execute.copy(operand), None)
        self.steps += ingredient.recipe.steps if ingredient.recipe else 0
        return ingredient

    def secured(self) -> Callable[[Node], Storage] | None:
        """A function that computes the storage, and keeps what it needs alive. None if that would save nothing."""
        arguments = []
        for x in self.arguments:
            if isinstance(x, _Ingredient) and (x := x.secured()) is None:
                return None
            arguments.append(x)

        def compute(user: Node) -> Storage:
            if (storage := self.storage()) is not None:
                if storage.version != self.version:
                    raise changed_in_place(user, storage.layout)
                return storage
            with no_grad():
                return self.function(*[x.restore(user) if isinstance(x, Saved) else x for x in arguments]).storage

        return compute


def _recipe_for(context: Any, storage: Storage) -> Recipe | None:
    recipe: Recipe | None = context.recipe if isinstance(context, Enabled) else None
    return recipe if recipe is not None and recipe.storage() is storage and recipe.version == storage.version else None


def _is_kept(storage: Storage) -> bool:
    keeper = _keepers.get(id(storage))
    return keeper is not None and keeper.storage is storage


def lighten(node: Node, own: Enabled | None = None) -> None:
    """Swap what a new node saved for recipes, where that frees memory. `own` is the context of the node's result."""
    for saved in sorted(node.saved(), key=lambda saved: saved.context is None):  # the result may need the operands
        storage = saved.storage
        if not isinstance(storage, Storage) or _is_kept(storage):
            continue
        recipe = _recipe_for(saved.context or own, storage)
        if recipe is not None and (source := recipe.secured()) is not None:
            saved.storage = source
        else:
            _keepers[id(storage)] = saved
