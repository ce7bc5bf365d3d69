"""`torch.utils._pytree`, with which libraries take nested arguments apart and put them together again."""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from dispatch.errors import ArgumentError

__all__ = [
    "TreeSpec", "_register_pytree_node", "register_pytree_node", "tree_flatten", "tree_leaves", "tree_map",
    "tree_map_only", "tree_structure", "tree_unflatten",
]  # fmt: skip

IsLeaf = Callable[[Any], bool] | None

# For each container type: a function that gives its children and a context, and one that rebuilds it from those.
_containers: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    tuple: (lambda x: (x, None), lambda children, _: tuple(children)),
    list: (lambda x: (x, None), lambda children, _: children),
    deque: (lambda x: (x, x.maxlen), deque),
    dict: (lambda x: (x.values(), list(x)), lambda children, keys: dict(zip(keys, children))),
    OrderedDict: (lambda x: (x.values(), list(x)), lambda children, keys: OrderedDict(zip(keys, children))),
    defaultdict: (
        lambda x: (x.values(), (x.default_factory, list(x))),
        lambda children, context: defaultdict(context[0], zip(context[1], children)),
    ),
}
_NAMED_TUPLE = (lambda x: (x, type(x)), lambda children, cls: cls(*children))


def register_pytree_node(cls: type, flatten_fn: Any, unflatten_fn: Any, **for_export: Any) -> None:
    _containers[cls] = flatten_fn, unflatten_fn


_register_pytree_node = register_pytree_node


def _container(cls: Any) -> Any:
    return _containers.get(cls) or (_NAMED_TUPLE if issubclass(cls, tuple) and hasattr(cls, "_fields") else None)


@dataclass(frozen=True)
class TreeSpec:
    """A tree without its leaves. A leaf's own type is None."""

    type: Any = None
    context: Any = None
    children_specs: tuple[TreeSpec, ...] = ()

    @property
    def num_leaves(self) -> int:
        return 1 if self.type is None else sum(child.num_leaves for child in self.children_specs)

    def _filled(self, leaves: Iterator[Any]) -> Any:
        if self.type is None:
            return next(leaves)
        return _container(self.type)[1]([child._filled(leaves) for child in self.children_specs], self.context)


def tree_flatten(tree: Any, is_leaf: IsLeaf = None) -> tuple[list[Any], TreeSpec]:
    if (is_leaf and is_leaf(tree)) or (container := _container(type(tree))) is None:
        return [tree], TreeSpec()
    children, context = container[0](tree)
    parts = [tree_flatten(child, is_leaf) for child in children]
    return [x for leaves, _ in parts for x in leaves], TreeSpec(type(tree), context, tuple(spec for _, spec in parts))


def tree_unflatten(leaves: Iterable[Any], treespec: TreeSpec) -> Any:
    if len(leaves := list(leaves)) != treespec.num_leaves:
        raise ArgumentError(f"tree_unflatten: the tree has {treespec.num_leaves} leaves, but {len(leaves)} were given")
    return treespec._filled(iter(leaves))


def tree_leaves(tree: Any, is_leaf: IsLeaf = None) -> list[Any]:
    return tree_flatten(tree, is_leaf)[0]


def tree_structure(tree: Any, is_leaf: IsLeaf = None) -> TreeSpec:
    return tree_flatten(tree, is_leaf)[1]


def tree_map(func: Callable[..., Any], tree: Any, *rests: Any, is_leaf: IsLeaf = None) -> Any:
    leaves, specs = zip(*(tree_flatten(x, is_leaf) for x in (tree, *rests)))
    if any(spec != specs[0] for spec in specs):
        raise ArgumentError("tree_map: the trees must be nested alike, with their keys in the same order")
    return tree_unflatten(map(func, *leaves), specs[0])


def tree_map_only(types: Any, func: Callable[[Any], Any], tree: Any, is_leaf: IsLeaf = None) -> Any:
    return tree_map(lambda x: func(x) if isinstance(x, types) else x, tree, is_leaf=is_leaf)
