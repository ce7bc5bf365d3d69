"""The nodes of the gradient graph. Tensors own them, and they own only their parents, so there are no cycles."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from dispatch.errors import GradientError
from dispatch.layout import Layout
from dispatch.tensor import Disabled, Enabled, Storage, new_tensor

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor

next_order = itertools.count().__next__

Rule = tuple[Callable[..., Any], Sequence[Any]]
"""A function that gives one parent's cotangent, and the arguments that it takes after the gradient."""


class GradNode:
    """How one tensor was made. A node's `order` is greater than its parents'."""

    __slots__ = ("__weakref__", "hooks", "layout", "name", "order", "parents", "retained")

    def __init__(self, name: str, layout: Layout, parents: Sequence[GradNode]) -> None:
        self.name = name
        self.layout = layout
        self.parents = parents
        self.order: float = next_order()
        self.hooks: dict[object, Callable[[Tensor], Tensor | None]] | None = None
        self.retained: weakref.ref[Tensor] | None = None  # the result whose `.grad` is filled, by `retain_grad`

    def backward(self, gradient: Any, needed: Sequence[bool]) -> Sequence[Any]:
        """For each parent that is needed, its cotangent, or None. A node's gradient is the sum of its cotangents.

        The engine sums a cotangent down to the parent's shape, and converts it to its dtype and device.
        """
        raise NotImplementedError

    def saved(self) -> list[Saved]:
        """The values kept for `backward` that checkpointing may drop and compute again."""
        return []

    def release(self) -> None:
        """Drop the values kept for `backward`."""

    def __repr__(self) -> str:
        return f"<{self.name} backward>"


class Leaf(GradNode):
    """The node of a tensor that the user enabled."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: Tensor) -> None:
        super().__init__("leaf", tensor.layout, ())
        self.tensor = weakref.ref(tensor)


class EntryNode(GradNode):
    """Under `vmap`, one example of a tensor whose own node is `outer`. Under `scan`, an input of the step."""

    __slots__ = ("level", "outer")

    def __init__(self, level: object, example: Tensor, outer: GradNode | None = None) -> None:
        super().__init__("argument", example.layout, ())
        self.level, self.outer = level, outer


finished: weakref.WeakSet[GradNode] = weakref.WeakSet()
"""The input nodes of the `func` transforms that have returned. No enclosing computation can differentiate by them."""


class DataAlias:
    """Shared by one `x.data` and its views. A write through them invalidates only the values saved from them."""

    __slots__ = ("writes",)

    def __init__(self) -> None:
        self.writes = 0


class Saved:
    """A tensor as an operation saw it. `context` is None for the node's own result, which would be a cycle.

    Checkpointing replaces `storage` with a function that computes it again for the node that asks.
    """

    __slots__ = ("__weakref__", "alias", "context", "layout", "offset", "storage", "version")

    def __init__(self, tensor: Tensor, context: Disabled | Enabled | None) -> None:
        storage, origin = tensor.storage, tensor.origin
        self.storage: Storage | Callable[[GradNode], Storage] = storage
        self.layout = tensor.layout
        self.offset = tensor.offset
        self.alias = alias = origin and origin.alias
        self.version = storage.writes - storage.data_writes + (alias.writes if alias else 0)
        self.context = context

    @classmethod
    def of(cls, storage: Any, layout: Layout, offset: int, version: int = 0, context: Any = None) -> Saved:
        saved = cls.__new__(cls)
        saved.storage, saved.layout, saved.offset = storage, layout, offset
        saved.version, saved.context, saved.alias = version, context, None
        return saved

    def is_current(self) -> bool:
        """Whether its storage is kept, and has had no write that a backward pass must refuse."""
        storage, alias = self.storage, self.alias
        return isinstance(storage, Storage) and storage.version + (alias.writes if alias else 0) == self.version

    def restore(self, user: GradNode) -> Tensor:
        storage = self.storage
        if not isinstance(storage, Storage):
            storage = storage(user)
        elif storage.writes - storage.data_writes + (self.alias.writes if self.alias else 0) != self.version:
            raise changed_in_place(user, self.layout)
        tensor: Tensor = new_tensor(storage, self.layout, self.offset)
        tensor.context = self.context or Enabled(user)
        return tensor


def changed_in_place(user: GradNode, layout: Layout) -> GradientError:
    return GradientError(
        f"backward through {user.name} needs a {layout} that has since been changed in place. "
        "Use the out-of-place operation, or .clone() the tensor before changing it"
    )


def freed(node: GradNode) -> GradientError:
    return GradientError(
        f"backward through {node.name} a second time, but the values it saved were freed by the first. "
        "Pass retain_graph=True to the first backward, or .detach() what is carried over between steps"
    )


class JointRule(functools.partial[Sequence[Any]]):
    """A node's only rule, if its parents' cotangents share work. Its second argument flags the needed ones."""


class RuleNode(GradNode):
    """An operation with one rule for each parent, or else a `JointRule`."""

    __slots__ = ("fold", "output", "rules")
    fold: Any  # these two are a `FoldedNode`'s, which turns into this class in place and so needs the same slots
    output: Any

    def __init__(self, name: str, layout: Layout, parents: Sequence[GradNode], rules: list[Rule]) -> None:
        # One is made for every operation, and calling `Node.__init__` would double the cost.
        self.name = name
        self.layout = layout
        self.parents = parents
        self.order = next_order()
        self.hooks = self.retained = None
        self.rules: list[Rule] | None = rules

    def backward(self, gradient: Tensor, needed: Sequence[bool]) -> Sequence[Any]:
        if self.rules is None:
            raise freed(self)
        cotangents: list[Any] = []
        for (rule, arguments), is_needed in zip(self.rules, needed):
            if type(rule) is JointRule:
                return rule(gradient, needed, *[x.restore(self) if type(x) is Saved else x for x in arguments])
            if not is_needed:
                cotangents.append(None)
            elif arguments:
                cotangents.append(rule(gradient, *[x.restore(self) if type(x) is Saved else x for x in arguments]))
            else:
                cotangents.append(rule(gradient))
        return cotangents

    def saved(self) -> list[Saved]:
        return [x for _, arguments in self.rules or () for x in arguments if type(x) is Saved]

    def release(self) -> None:
        for _, arguments in self.rules or ():
            if Saved in map(type, arguments):
                self.rules = None
                return


class JointNode(GradNode):
    """An operation with several results. Its `backward` takes {position of a result: gradient}."""

    __slots__ = ()


class ResultCotangent(NamedTuple):
    position: int
    gradient: Tensor


class ResultNode(GradNode):
    """One result of a `JointNode`."""

    __slots__ = ("position",)

    def __init__(self, joint: JointNode, position: int, layout: Layout) -> None:
        super().__init__(joint.name, layout, (joint,))
        self.position = position

    def backward(self, gradient: Tensor, needed: Sequence[bool]) -> Sequence[Any]:
        return [ResultCotangent(self.position, gradient)]


class Patch(NamedTuple):
    """A cotangent that is zero outside one range of one dimension.

    The engine joins patches end to end, so a loop over `x[:, t]` costs one pass over `x` and not one a step.
    """

    dim: int
    start: int
    gradient: Tensor


class Zero:
    """A cotangent that is zero everywhere. It is made only if no other cotangent arrives."""

    __slots__ = ()
