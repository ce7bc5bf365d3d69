"""Runs primitives and views, and records them in the gradient graph.

`apply` is the path of every differentiable operation. It has `dispatch` compute the result, and if an operand requires
grad, gives the result a node that holds the operation's rules and the values that those name. Nothing is differentiated
here: `autograd` calls the rules, which are vector-Jacobian products, during a backward pass.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from autodiff.base.variants import complex_form
from autodiff.tape import anomaly, balanced
from autodiff.tape.graph import DataAlias, GradNode, Rule, RuleNode, Saved
from autodiff.tape.modes import inference_mode, mode
from dispatch import execute
from dispatch import primitives as P
from dispatch.errors import ArgumentError, ComplexError
from dispatch.layout import Layout
from dispatch.primitives import Primitive, View
from dispatch.tensor import DISABLED, Checkpointing, Disabled, DispatchTensor, Enabled, new_tensor

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor

_OUT = -1  # stands for the result among the positions of arguments


class Gradient:
    """An operation's rules, one for each differentiable argument.

    A rule's parameters say what it needs, and only that is kept: first the gradient `g`, then any of the
    operation's arguments by name, `out` for its result, and `<name>_layout` for a tensor's shape and dtype alone.
    """

    def __init__(
        self,
        name: str,
        arguments: Sequence[str],
        rules: dict[str, Callable[..., Any]],
        recompute: Callable[..., Tensor] | None = None,
    ) -> None:
        positions = {argument: position for position, argument in enumerate(arguments)} | {"out": _OUT}
        for argument, rule in rules.items():
            named = [argument, *(p.removesuffix("_layout") for p in _parameters(rule)[1:])]
            if unknown := [x for x in named if x not in positions]:
                raise ArgumentError(f"a gradient rule of {name} names {unknown[0]}, which is none of {list(positions)}")
        self.name = name
        self.recompute = recompute  # the operation itself, if it is cheap enough to run twice
        self.rules = [
            (
                positions[argument],
                rule,
                [(positions[p.removesuffix("_layout")], p.endswith("_layout")) for p in _parameters(rule)[1:]],
            )
            for argument, rule in rules.items()
        ]

    def track(self, result: Tensor, arguments: Sequence[Any]) -> None:
        """Enable `result` if any differentiable argument is enabled."""
        parents: list[GradNode] = []
        rules: list[Rule] = []
        strategy: Checkpointing = "none"
        for position, rule, needs in self.rules:
            operand = arguments[position]
            if isinstance(operand, DispatchTensor):
                context: Any = operand.context if operand.origin is None else context_of(operand)
                if context is not DISABLED:
                    parents.append(context.node)
                    rules.append((rule, _kept(needs, arguments, result) if needs else needs))
                    if context.checkpointing != "none":
                        strategy = context.checkpointing
        if parents:
            node = RuleNode(self.name, result.layout, parents, rules)
            result.context = Enabled(node, strategy)
            if anomaly.enabled:
                anomaly.note(node, result)
            if strategy != "none" and balanced.applies():
                balanced.remember(result, self.recompute, arguments)
                balanced.lighten(node)


def _parameters(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def _kept(needs: Sequence[tuple[int, bool]], arguments: Sequence[Any], result: Tensor) -> list[Any]:
    kept = []
    for position, layout_only in needs:
        value: Any = result if position == _OUT else arguments[position]
        if isinstance(value, DispatchTensor):
            value = value.layout if layout_only else Saved(value, None if value is result else context_of(value))  # type: ignore[arg-type]
        kept.append(value)
    return kept


def enable(result: Tensor, node: GradNode, contexts: Sequence[Enabled]) -> None:
    """Make `node`, whose operands had `contexts`, the maker of `result`."""
    result.context = Enabled(node, strategy_of(contexts))
    if anomaly.enabled:
        anomaly.note(node, result)


def strategy_of(contexts: Sequence[Enabled]) -> Checkpointing:
    for context in contexts:
        if context.checkpointing == "balanced":
            return "balanced"
    return "none"


GRADIENTS: dict[Primitive | View, Gradient] = {}


def gradient(primitive: Primitive | View, **rules: Callable[..., Any]) -> None:
    """Declare a primitive's gradient."""
    arguments = (*primitive.operands, *primitive.attrs)
    GRADIENTS[primitive] = Gradient(primitive.name, arguments, rules, balanced.rerun(primitive))


def apply(primitive: Primitive, operands: Sequence[Any], attrs: tuple[Any, ...] = ()) -> Tensor:
    """Run a primitive, and record it if an operand is enabled."""
    try:
        result: Tensor = execute.run(primitive, operands, attrs)
    except ComplexError:
        return complex_form(primitive, *operands, *attrs)
    if mode.enabled:
        for x in operands:
            if isinstance(x, DispatchTensor) and (
                x.context is not DISABLED or (x.origin is not None and x.origin.base.context is not DISABLED)
            ):
                if result.layout.dtype.is_floating_point:
                    GRADIENTS[primitive].track(result, (*operands, *attrs) if attrs else operands)
                break
        if balanced.recipes and result.context is DISABLED:
            balanced.follow(primitive, (*operands, *attrs), result)
    elif primitive is P.matmul:
        mode.matmuls += 1
    return result


class Origin(NamedTuple):
    """How a view was made from its base, which is not itself a view."""

    base: Tensor
    steps: tuple[Any, ...]  # a linked list: (earlier steps, view, attrs)
    base_context: Disabled | Enabled  # the base's context when the view's own was last brought up to date
    tracked: bool  # false if `no_grad` hid an enabled base
    base_layout: Layout
    base_offset: int
    alias: DataAlias | None  # if it comes from a `.data`

    def replay(self, tensor: Tensor) -> Tensor:
        """The same view of another tensor shaped like the base."""
        pending, link = [], self.steps
        while link:
            link, *step = link
            pending.append(step)
        for view, attrs in reversed(pending):
            tensor = apply_view(view, tensor, attrs)
        return tensor


_new_origin = functools.partial(tuple.__new__, Origin)  # twice as fast as the named tuple's own constructor


_NO_BASE = new_tensor(None, None)  # type: ignore[arg-type]


def aliased(tensor: Tensor, alias: DataAlias | None) -> Tensor:
    """Mark a new tensor as coming from a `.data`. Autograd sees no view, since the dummy base shares no storage."""
    if alias is not None:
        tensor.origin = _new_origin((_NO_BASE, (), DISABLED, False, None, 0, alias))
    return tensor


def alias_of(tensor: DispatchTensor) -> DataAlias | None:
    return tensor.origin and tensor.origin.alias


def origin_of(tensor: DispatchTensor) -> Origin | None:
    """None unless `tensor` is a view, and neither it nor its base has been given other `.data` since."""
    origin: Origin | None = tensor.origin
    if origin is None:
        return None
    base = origin.base
    intact = base.storage is tensor.storage and base.layout is origin.base_layout and base.offset == origin.base_offset
    return origin if intact else None


def apply_view(view: View, tensor: Tensor, attrs: tuple[Any, ...] = ()) -> Tensor:
    """Make a view that remembers its base, and record it if the operand is enabled."""
    try:
        result: Tensor = execute.view(view, tensor, attrs)
    except ComplexError:
        return complex_form(view, tensor, *attrs)
    if tensor.origin is None or (origin := origin_of(tensor)) is None:
        base, steps, tracked = tensor, ((), view, attrs), True
    else:
        base, steps, tracked = origin.base, (origin.steps, view, attrs), origin.tracked
    if base.context is not DISABLED:
        if mode.enabled:
            GRADIENTS[view].track(result, (tensor, *attrs))
        else:
            tracked = False
    alias = tensor.origin and tensor.origin.alias
    result.origin = _new_origin((base, steps, base.context, tracked, base.layout, base.offset, alias))
    return result


def untracked_view(tensor: Tensor, layout: Layout, offset: int) -> Tensor:
    """Any other part of a tensor's storage. As with a view made inside `no_grad`, a write to it cannot be recorded."""
    result: Tensor = new_tensor(tensor.storage, layout, offset)
    base = origin.base if (origin := origin_of(tensor)) else tensor
    result.origin = _new_origin((base, (), base.context, False, base.layout, base.offset, alias_of(tensor)))
    return result


def context_of(tensor: DispatchTensor) -> Disabled | Enabled:
    """A tensor's context. A view's is rebuilt first if its base has been written to since."""
    origin = tensor.origin
    if origin is not None and origin.base.context is not origin.base_context and origin.tracked and origin_of(tensor):
        with inference_mode(False):
            fresh = origin.replay(origin.base)
        pass_on_retained(tensor.context.node, fresh.context.node)
        tensor.context, tensor.origin = fresh.context, fresh.origin
    return tensor.context


def pass_on_retained(old: GradNode | None, new: GradNode | None) -> None:
    """`retain_grad` follows a tensor through a write, whereas hooks stay with the value that they were put on."""
    if old is not None and new is not None:
        new.retained, old.retained = old.retained, None
