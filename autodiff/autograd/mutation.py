"""Changing a tensor in place: its values, its storage or its context."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, get_args

from autodiff import changes
from autodiff.autograd import grads
from autodiff.autograd.graph import Leaf, RuleNode
from autodiff.autograd.modes import mode
from autodiff.autograd.record import Origin, context_of, origin_of, strategy_of
from dispatch import execute
from dispatch.errors import ArgumentError, DTypeError, GradientError
from dispatch.tensor import DISABLED, Checkpointing, DispatchTensor, Enabled

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor


def assign(target: Tensor, value: Tensor, operation: str = "copy_") -> Tensor:
    """Write `value` over `target`. In the graph, the write gives `target`'s base a new node."""
    if not (mode.enabled and target.dtype.is_floating_point and (target.requires_grad or value.requires_grad)):
        execute.write(target, value)
        return target
    origin = origin_of(target)
    base = origin.base if origin else target
    _check_writable(base, origin, operation)
    rules: list[Any] = []
    contexts = []
    if origin and isinstance(base.context, Enabled):
        contexts.append(base.context)
        rules.append((_outside_view, [origin._replace(base=None)]))  # without the base, which would be a cycle
    if isinstance(written := context_of(value), Enabled):
        contexts.append(written)
        rules.append((_inside_view, [origin._replace(base=None)]) if origin else (lambda g: g, []))
    elif not origin:
        contexts.append(base.context)  # type: ignore[arg-type]
        rules.append((lambda g: g.new_zeros(g.shape), []))
    execute.write(target, value)
    node = RuleNode(operation, base.layout, [context.node for context in contexts], rules)
    base.context = Enabled(node, strategy_of(contexts))
    return target


def _check_writable(base: Tensor, origin: Origin | None, operation: str) -> None:
    if isinstance(base.context.node, Leaf):
        raise GradientError(
            f"{operation}: a leaf that requires grad, or a view of one, cannot be changed in place. "
            "Do it inside no_grad, or on a .clone()"
        )
    if origin and not origin.tracked:
        raise GradientError(f"{operation}: this view was made inside no_grad, so it must be changed inside no_grad too")
    if origin and not base.layout.contiguous:
        raise GradientError(f"{operation}: cannot track a write through a view of a strided tensor; .clone() it first")


def _inside_view(g: Tensor, origin: Origin) -> Tensor:
    return origin.replay(g.contiguous())


def _outside_view(g: Tensor, origin: Origin) -> Tensor:
    g = g.clone()
    origin.replay(g).zero_()
    return g


def in_place(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The form of an operation that writes its result over its first operand."""
    name = f"{function.__name__}_"

    def update(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        old = self
        operands = (self, *args, *kwargs.values())
        if mode.enabled and any(getattr(x, "requires_grad", False) for x in operands):
            old = self.clone()  # the gradient may need the values that are about to be overwritten
            args = tuple(old if x is self else x for x in args)
        result = function(old, *args, **kwargs)
        if result.dtype.category > self.dtype.category:
            raise DTypeError(f"{name}: a {result.dtype.name} result cannot be stored in a {self.layout}")
        return assign(self, result, name)

    update.__name__, update.__doc__ = name, f"`{function.__name__}`, in place."
    return update


def set_requires_grad(tensor: Tensor, enabled: bool, checkpointing: Checkpointing | None = None) -> None:
    if checkpointing not in (None, *get_args(Checkpointing)):
        raise ArgumentError(f"checkpointing must be 'none' or 'balanced', not {checkpointing!r}")
    context = context_of(tensor)
    if enabled == context.enabled and (not enabled or checkpointing in (None, context.checkpointing)):
        return
    if not enabled:
        if not isinstance(context.node, Leaf):
            raise GradientError("only a leaf can be disabled; use .detach() for a result that needs no gradient")
        tensor.context = DISABLED
    elif not tensor.dtype.is_floating_point:
        raise DTypeError(f"only floating tensors can require grad, not a {tensor.layout}; convert it with .float()")
    elif context.enabled:
        tensor.context = Enabled(context.node, checkpointing or "none")
    else:
        tensor.context, tensor.origin = Enabled(Leaf(tensor), checkpointing or "none"), None
    changes.bump()


def rebind(tensor: Tensor, values: Tensor) -> None:
    """Make `tensor` show another tensor's storage, keeping its identity, as `tensor.data = values` does."""
    if not isinstance(values, DispatchTensor):
        raise DTypeError(f".data must be a tensor, not {type(values).__name__}")
    if tensor.requires_grad and not values.dtype.is_floating_point:
        raise DTypeError(f"a tensor that requires grad cannot hold a {values.layout}")
    if values.storage is tensor.storage and (values.layout, values.offset) == (tensor.layout, tensor.offset):
        return  # `p.data -= x` has already written
    if execute.active.capture is not None and execute.active.capture.keeps_address(tensor, values):
        execute.write(tensor, values)
        return
    tensor.storage, tensor.layout, tensor.offset, tensor.origin = values.storage, values.layout, values.offset, None
    if isinstance(node := tensor.context.node, Leaf):
        node.layout = values.layout
    if (grad := grads.stored(tensor)) is not None:
        grads.store(tensor, grad.to(values.device, values.dtype) if grad.shape == values.shape else None)
    changes.bump()
