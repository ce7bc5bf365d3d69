"""The "balanced" strategy: the graph keeps the recipe for a cheap result, and not the result.

A recipe holds its ingredients weakly, so it costs no memory. When an operation saves the result, the recipe takes
its place only if every ingredient is kept anyway, is small, or can be made the same way.

Recipes belong to storages and not to contexts. One recipe then serves all views, and constants can have one: masks, and
what a norm computes from its detached input.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from autodiff.tape.graph import GradNode, Leaf, Saved, changed_in_place
from autodiff.tape.modes import no_grad
from dispatch import execute
from dispatch import primitives as P
from dispatch.tensor import DispatchTensor, Storage, new_tensor

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor

MOST_STEPS = 8
"""The most operations that are run again for one value."""

_SMALL = 2 * MOST_STEPS  # an operand this many times smaller than the result is simply copied into the recipe

recipes: dict[int, Recomputation] = {}
"""By id, every live storage that was computed from a balanced tensor. It is empty unless the strategy is in use."""

_keepers: weakref.WeakValueDictionary[int, Saved] = weakref.WeakValueDictionary()
"""By a storage's id, a `Saved` in a live graph that keeps that storage alive."""


class _Ingredient:
    """A tensor as an operation saw it, held weakly."""

    __slots__ = ("is_leaf", "layout", "offset", "recipe", "storage", "version")

    def __init__(self, tensor: Tensor, steps_left: int) -> None:
        self.storage, self.version = weakref.ref(tensor.storage), tensor.storage.writes
        self.layout, self.offset = tensor.layout, tensor.offset
        self.is_leaf = isinstance((tensor.origin.base if tensor.origin else tensor).context.node, Leaf)
        recipe = None if _is_kept(tensor.storage) else _recipe_for(tensor.storage)
        self.recipe = recipe if recipe is not None and recipe.steps <= steps_left else None

    def is_lost(self) -> bool:
        return self.storage() is None and (self.recipe is None or self.recipe.is_lost())

    def secured(self) -> Saved | None:
        """A way to have this value later that holds no extra memory, if there is one."""
        storage = self.storage()
        if storage is not None and storage.writes == self.version and (self.is_leaf or _is_kept(storage)):
            return Saved(new_tensor(storage, self.layout, self.offset), None)
        source = None if self.recipe is None else self.recipe.secured(checked=False)
        return None if source is None else Saved.of(source, self.layout, self.offset)


class Recomputation:
    """How to fill one storage again. Without a function, it only marks the storage as balanced."""

    __slots__ = ("arguments", "function", "steps", "storage", "version")

    def __init__(self, function: Callable[..., Tensor] | None, arguments: Sequence[Any], result: Tensor) -> None:
        self.function, self.steps, self.version = function, 1, result.storage.writes
        self.storage = weakref.ref(result.storage, functools.partial(recipes.pop, id(result.storage)))
        self.arguments = [self._noted(x, result) for x in arguments] if function else []

    def _noted(self, operand: Any, result: Tensor) -> Any:
        if not isinstance(operand, DispatchTensor):
            return operand
        if operand.layout.nbytes * _SMALL <= result.layout.nbytes:
            return Saved(execute.copy(operand), None)
        ingredient = _Ingredient(operand, MOST_STEPS - self.steps)  # type: ignore[arg-type]
        self.steps += ingredient.recipe.steps if ingredient.recipe else 0
        return ingredient

    def is_lost(self) -> bool:
        return self.function is None or any(isinstance(x, _Ingredient) and x.is_lost() for x in self.arguments)

    def secured(self, *, checked: bool) -> Callable[[GradNode], Storage] | None:
        """A function that computes the storage, and keeps what it needs alive. None if that would save nothing.

        If `checked`, the function raises if the storage is still alive and has been changed, as a saved value would.
        """
        function: Any = self.function
        arguments = []
        for x in self.arguments:
            if isinstance(x, _Ingredient) and (x := x.secured()) is None:
                return None
            arguments.append(x)
        # A write through `.data` counts here too, since it would change a value that stands for an earlier result.
        writes = [(x, x.storage.writes) for x in arguments if isinstance(x, Saved) and isinstance(x.storage, Storage)]

        def compute(user: GradNode) -> Storage:
            storage = self.storage()
            if storage is not None and storage.writes == self.version:
                return storage
            if storage is not None and checked:
                raise changed_in_place(user, storage.layout)
            for ingredient, count in writes:
                if ingredient.storage.writes != count:  # type: ignore[union-attr]
                    raise changed_in_place(user, ingredient.layout)
            execute.fence()  # or a plan would keep the first result after all
            with no_grad():
                return function(*[x.restore(user) if isinstance(x, Saved) else x for x in arguments]).storage

        return compute


def _recipe_for(storage: Storage) -> Recomputation | None:
    recipe = recipes.get(id(storage))
    return recipe if recipe is not None and recipe.version == storage.writes and not recipe.is_lost() else None


def _is_kept(storage: Storage) -> bool:
    keeper = _keepers.get(id(storage))
    return keeper is not None and keeper.storage is storage


@functools.cache
def rerun(primitive: P.Primitive | P.View) -> Callable[..., Tensor] | None:
    """A cheap primitive as a function of its operands and attributes. None for any other."""
    if primitive is P.cast:
        return execute.copy
    if isinstance(primitive, P.Elementwise) and not primitive.costly:
        return lambda *operands: execute.run(primitive, operands)
    return None


def applies() -> bool:
    """Under `vmap` or `scan` a storage stands for many, and a composite's decomposition can hold no recipe."""
    capture = execute.active.capture
    return capture is None or not (capture.is_transform or capture.keeps_formulas)


def remember(result: Tensor, function: Callable[..., Tensor] | None, arguments: Sequence[Any]) -> None:
    """Note that `function(*arguments)` made a balanced result. A view has its base's recipe already."""
    if function is execute.copy and result.dtype is arguments[0].dtype:
        function = None  # a clone is how one keeps a value that is about to change
    if id(result.storage) not in recipes:
        recipes[id(result.storage)] = Recomputation(function, arguments, result)


def follow(primitive: P.Primitive, arguments: Sequence[Any], constant: Tensor) -> None:
    """Give a recipe to a disabled result, if it came cheaply from a balanced value."""
    function = rerun(primitive)
    if function is None or not applies():
        return
    if any(isinstance(x, DispatchTensor) and id(x.storage) in recipes for x in arguments):
        remember(constant, function, arguments)


def lighten(node: GradNode) -> None:
    """Swap what a new node saved for recipes, where that frees memory."""
    for saved in sorted(node.saved(), key=lambda saved: saved.context is None):  # the result may need the operands
        storage = saved.storage
        if not isinstance(storage, Storage) or _is_kept(storage):
            continue
        recipe = _recipe_for(storage)
        if recipe is not None and (source := recipe.secured(checked=True)) is not None:
            saved.storage = source
        else:
            _keepers[id(storage)] = saved
