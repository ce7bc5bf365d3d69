"""Changes to a tensor in place: of its values, its storage or its context.

For gradients, a write is a new tensor that the old name now refers to. The view's base gets a new node, with two
parents: the old base, whose cotangent is zero inside the view, and the written value, whose cotangent is that part.
Other views of the base rebuild their own nodes when they are next used; see `record.context_of`.
"""

from __future__ import annotations

import functools
import weakref
from typing import TYPE_CHECKING, Any, get_args

from autodiff.base.variants import Paired, complex_form
from autodiff.tape import changes, grads
from autodiff.tape.graph import Leaf, Rule, RuleNode, Zero
from autodiff.tape.modes import mode
from autodiff.tape.record import Origin, context_of, enable, origin_of, pass_on_retained
from dispatch import execute
from dispatch.errors import ArgumentError, ComplexError, DTypeError, GradientError, ShapeError
from dispatch.layout import Layout, Shape
from dispatch.primitives import Primitive
from dispatch.tensor import DISABLED, Checkpointing, Disabled, DispatchTensor, Enabled, shown_by

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor

resting: dict[int, tuple[Leaf, object]] = {}
"""By id, the old nodes of frozen leaves that have hooks, each with a weak reference that clears its entry."""

# A graph that was built before a leaf was frozen must still lead to it afterwards, so unfreezing reuses its node.
_frozen: weakref.WeakValueDictionary[int, Leaf] = weakref.WeakValueDictionary()


def assign(target: Tensor, value: Tensor, operation: str = "copy_") -> Tensor:
    """Write `value` over `target`. In the graph, the write gives `target`'s base a new node."""
    if value.layout.shape != target.layout.shape:
        _check_fits(target, value, operation)
    try:
        alias = target.origin and target.origin.alias
    except ComplexError:
        return complex_form("assign", target, value, operation)
    if mode.enabled and target.dtype.is_floating_point and (_base_of(target).requires_grad or value.requires_grad):
        check_writable(target, operation)
        written = context_of(value)
        execute.write(target, value, alias is not None)
        record_write(target, written, operation)
    else:
        execute.write(target, value, alias is not None)
    if alias is not None:
        alias.writes += 1
    return target


def is_tracked(target: Tensor) -> bool:
    """Whether autograd must record a write to `target`, even of a constant."""
    return mode.enabled and _base_of(target).requires_grad


def updated(target: Tensor, primitive: Primitive, other: Any) -> bool:
    """Compute `primitive(target, other)` straight into `target`, unseen by autograd. False if nothing was done."""
    alias = target.origin and target.origin.alias
    is_done = execute.update(primitive, target, other, alias is not None)
    if is_done and alias is not None:
        alias.writes += 1
    return is_done


def scatter_in_place(target: Tensor, scatter: Primitive, index: Tensor, source: Tensor, dim: int) -> Tensor:
    """Run a scatter straight into `target`, unseen by autograd."""
    alias = target.origin and target.origin.alias
    execute.scatter_in_place(scatter, target, index, source, dim, alias is not None)
    if alias is not None:
        alias.writes += 1
    return target


def _check_fits(target: Tensor, value: Tensor, operation: str) -> None:
    if not expands_to(value.shape, target.shape):
        raise ShapeError(
            f"{operation}: a {value.layout} cannot be written over a {target.layout}, whose shape is fixed"
        )


def expands_to(shape: Shape, wider: Shape) -> bool:
    return len(shape) <= len(wider) and all(n in (1, m) for n, m in zip(reversed(shape), reversed(wider)))


def _base_of(tensor: Tensor) -> Tensor:
    origin = origin_of(tensor)
    return origin.base if origin else tensor


def check_writable(target: Tensor, operation: str) -> None:
    """Raise unless a write to `target` can be recorded."""
    origin, base = origin_of(target), _base_of(target)
    if origin and not origin.tracked:
        raise GradientError(
            f"{operation}: this view was made inside no_grad, or by as_strided beyond its tensor's own elements, "
            "so it must be changed inside no_grad too"
        )
    if isinstance(base.context.node, Leaf):
        raise GradientError(
            f"{operation}: a leaf that requires grad, or a view of one, cannot be changed in place. "
            "Do it inside no_grad, or on a .clone()"
        )
    if origin and not base.layout.contiguous and base.layout.overlaps:
        raise GradientError(f"{operation}: cannot track a write to a view of an expanded tensor; .clone() it first")


def record_write(target: Tensor, written: Disabled | Enabled, operation: str) -> None:
    """Give `target`'s base the node of a write, whose value had the context `written`."""
    origin, base = origin_of(target), _base_of(target)
    # The rules get the view's steps without its base, which would be a cycle.
    place = [origin._replace(base=None, base_context=DISABLED)] if origin else []  # type: ignore[arg-type]
    rules: list[Rule] = []
    contexts = []
    if isinstance(base.context, Enabled):
        contexts.append(base.context)
        rules.append((_outside_view if origin else _overwritten, place))
    if isinstance(written, Enabled):
        contexts.append(written)
        rules.append((_inside_view if origin else _written, place))
    node = RuleNode(operation, base.layout, [context.node for context in contexts], rules)
    pass_on_retained(base.context.node, node)
    enable(base, node, contexts)


def _overwritten(g: Tensor) -> Zero:
    return Zero()


def _written(g: Tensor) -> Tensor:
    return g


def _inside_view(g: Tensor, origin: Origin) -> Tensor:
    fits = g.layout.contiguous and origin.base_layout.contiguous
    return origin.replay(g if fits else _copy_like(g, origin.base_layout))


def _outside_view(g: Tensor, origin: Origin) -> Tensor:
    g = _copy_like(g, origin.base_layout)
    origin.replay(g).zero_()
    return g


def _copy_like(g: Tensor, layout: Layout) -> Tensor:
    """A copy with its dimensions in the same order in memory as `layout`'s, so that it allows the same views."""
    if layout.contiguous:
        return g.clone()
    order = sorted(range(layout.ndim), key=lambda dim: -abs(layout.strides[dim]))
    return g.permute(order).clone().permute([order.index(dim) for dim in range(layout.ndim)])


def set_requires_grad(tensor: Tensor, enabled: bool, checkpointing: Checkpointing | None = None) -> None:
    if checkpointing not in (None, *get_args(Checkpointing)):
        raise ArgumentError(f"checkpointing must be 'none' or 'balanced', not {checkpointing!r}")
    context = context_of(tensor)
    if enabled == context.enabled and (not enabled or checkpointing in (None, context.checkpointing)):
        return
    if not enabled:
        if not isinstance(context.node, Leaf):
            raise GradientError("only a leaf can be disabled; use .detach() for a result that needs no gradient")
        if context.node.hooks:
            resting[id(tensor)] = context.node, weakref.ref(tensor, functools.partial(resting.pop, id(tensor)))
        _frozen[id(tensor)], tensor.context = context.node, DISABLED
    elif not tensor.dtype.is_floating_point:
        raise DTypeError(f"only floating tensors can require grad, not a {tensor.layout}; convert it with .float()")
    elif context.enabled:
        tensor.context = Enabled(context.node, checkpointing or "none")
    else:
        if resting.get(id(tensor)):
            execute.refuse_capture("unfreezing a tensor that has a hook", "remove the hook")
        old, _ = _frozen.pop(id(tensor), None), resting.pop(id(tensor), None)
        leaf = old if old is not None and old.tensor() is tensor else Leaf(tensor)
        leaf.layout = tensor.layout  # it may have been given other `.data` meanwhile
        tensor.context, tensor.origin = Enabled(leaf, checkpointing or "none"), None


def rebind(tensor: Tensor, values: Tensor) -> None:
    """Make `tensor` show another tensor's storage, keeping its identity, as `tensor.data = values` does."""
    if not isinstance(values, DispatchTensor):
        raise DTypeError(f".data must be a tensor, not {type(values).__name__}")
    if isinstance(tensor, Paired) and isinstance(values, Paired):
        return rebind(tensor.pairs, values.pairs)
    if tensor.requires_grad and not values.dtype.is_floating_point:
        raise DTypeError(f"a tensor that requires grad cannot hold a {values.layout}")
    if shown_by(values) == shown_by(tensor):
        return  # `p.data -= x` has already written
    if execute.active.capture is not None and execute.active.capture.rebinds(tensor, values):
        return
    reshapes = values.layout.shape != tensor.layout.shape  # a lazy layer's tensor refuses `.shape`
    if tensor.grad_fn is not None and reshapes:
        raise GradientError(f"a {tensor.layout} with a history cannot take a {values.layout} as .data; .detach() it")
    moves = values.device is not tensor.device or values.dtype is not tensor.dtype
    tensor.storage, tensor.layout, tensor.offset, tensor.origin = values.storage, values.layout, values.offset, None
    if isinstance(node := tensor.context.node, Leaf):
        node.layout = values.layout
    if (moves or reshapes) and (grad := grads.read(tensor)) is not None:
        grads.write(tensor, grad.to(values.device, values.dtype) if grad.shape == values.shape else None)
    if moves:
        changes.bump()
