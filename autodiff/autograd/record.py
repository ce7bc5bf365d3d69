"""Runs primitives and views, and records them in the gradient graph."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from autodiff.autograd.graph import RuleNode, Saved
from autodiff.autograd.modes import enable_grad, mode
from dispatch import execute
from dispatch.primitives import Primitive, View
from dispatch.tensor import DISABLED, Checkpointing, Disabled, DispatchTensor, Enabled

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor

Forward = TypeVar("Forward", bound=Callable[..., Any])


class Gradient:
    """An operation's rules, one for each differentiable argument.

    A rule's parameters say what it needs, and only that is kept: first the gradient `g`, then any of the
    operation's arguments by name, `out` for its result, and `<name>_layout` for a tensor's shape and dtype alone.
    """

    def __init__(self, name: str, arguments: Sequence[str], rules: dict[str, Callable[..., Any]]) -> None:
        names = [*arguments, "out"]
        self.name = name
        self.rules = [
            (
                names.index(argument),
                rule,
                [(names.index(p.removesuffix("_layout")), p.endswith("_layout")) for p in _parameters(rule)[1:]],
            )
            for argument, rule in rules.items()
        ]

    def track(self, result: Tensor, arguments: Sequence[Any]) -> None:
        """Enable `result` if any differentiable argument is enabled."""
        values = (*arguments, result)
        contexts, rules = [], []
        for position, rule, needs in self.rules:
            operand = values[position]
            if isinstance(operand, DispatchTensor) and isinstance(context := context_of(operand), Enabled):
                contexts.append(context)
                rules.append((rule, [_keep(values[i], layout_only, result) for i, layout_only in needs]))
        if contexts:
            node = RuleNode(self.name, result.layout, [context.node for context in contexts], rules)
            result.context = Enabled(node, strategy_of(contexts))


def _parameters(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def _keep(value: Any, layout_only: bool, result: Tensor) -> Any:
    if not isinstance(value, DispatchTensor):
        return value
    return value.layout if layout_only else Saved(value, None if value is result else context_of(value))  # type: ignore[arg-type]


def strategy_of(contexts: Sequence[Enabled]) -> Checkpointing:
    for context in contexts:
        if context.checkpointing == "balanced":
            return "balanced"
    return "none"


GRADIENTS: dict[Primitive | View, Gradient] = {}


def gradient(primitive: Primitive | View, **rules: Callable[..., Any]) -> None:
    """Declare a primitive's gradient."""
    GRADIENTS[primitive] = Gradient(primitive.name, (*primitive.operands, *primitive.attrs), rules)


def composite(**rules: Callable[..., Any]) -> Callable[[Forward], Forward]:
    """Give a function of tensors its own gradient rules, where they beat those of its parts.

    The function takes its arguments by position, and returns one new tensor.
    """

    def decorate(forward: Any) -> Any:
        declared = Gradient(forward.__name__.strip("_"), _parameters(forward), rules)

        @functools.wraps(forward)
        def call(*arguments: Any) -> Any:
            if not mode.enabled:
                return forward(*arguments)
            mode.enabled = False
            try:
                result = forward(*arguments)
            finally:
                mode.enabled = True
            result.origin = None
            if result.layout.dtype.is_floating_point:
                declared.track(result, arguments)
            return result

        return call

    return decorate


def apply(primitive: Primitive, operands: Sequence[Any], attrs: tuple[Any, ...] = ()) -> Tensor:
    """Run a primitive, and record it if an operand is enabled."""
    result: Tensor = execute.run(primitive, operands, attrs)
    if mode.enabled and result.layout.dtype.is_floating_point:
        for x in operands:
            if isinstance(x, DispatchTensor) and (x.context is not DISABLED or x.origin is not None):
                GRADIENTS[primitive].track(result, (*operands, *attrs))
                break
    return result


class Origin(NamedTuple):
    """How a view was made from its base, which is not itself a view."""

    base: Tensor
    steps: tuple[Any, ...]  # a linked list: (earlier steps, view, attrs)
    base_context: Disabled | Enabled  # when the view's own context was last right
    tracked: bool  # false if `no_grad` hid an enabled base

    def replay(self, tensor: Tensor) -> Tensor:
        """The same view of another tensor shaped like the base."""
        pending, link = [], self.steps
        while link:
            link, *step = link
            pending.append(step)
        for view, attrs in reversed(pending):
            tensor = apply_view(view, tensor, attrs)
        return tensor


def origin_of(tensor: DispatchTensor) -> Origin | None:
    """None unless `tensor` is a view, and neither it nor its base has been given another storage since."""
    origin: Origin | None = tensor.origin
    return origin if origin is not None and origin.base.storage is tensor.storage else None


def apply_view(view: View, tensor: Tensor, attrs: tuple[Any, ...] = ()) -> Tensor:
    """Make a view that remembers its base, and record it if the operand is enabled."""
    result: Tensor = execute.view(view, tensor, attrs)
    base, steps, _, tracked = origin_of(tensor) or (tensor, (), None, True)
    tracked = tracked and (mode.enabled or base.context is DISABLED)
    result.origin = Origin(base, (steps, view, attrs), base.context, tracked)
    if mode.enabled and base.context is not DISABLED:
        GRADIENTS[view].track(result, (tensor, *attrs))
    return result


def context_of(tensor: DispatchTensor) -> Disabled | Enabled:
    """A tensor's context. A view's is rebuilt first if its base has been written to since."""
    origin = tensor.origin
    if origin is not None and origin.base.context is not origin.base_context and origin.tracked and origin_of(tensor):
        with enable_grad():
            fresh = origin.replay(origin.base)
        tensor.context, tensor.origin = fresh.context, fresh.origin
    return tensor.context
