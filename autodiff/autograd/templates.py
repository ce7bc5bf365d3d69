"""Operations that a kernel template computes, with a second template for their gradient.

The templates serve an ordinary backward pass. Any other pass, as when it is itself differentiated or under `vmap`,
runs the operation's decomposition again and goes back through that.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from autodiff.autograd import engine
from autodiff.tape import balanced
from autodiff.tape.graph import JointRule, RuleNode, Saved
from autodiff.tape.modes import inference_mode, mode, no_grad
from autodiff.tape.record import context_of, enable
from dispatch import execute
from dispatch.fusion.providers import are_built_in
from dispatch.primitives.templates import Template
from dispatch.registry import backend_for
from dispatch.tensor import DISABLED

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor


class Templated(Protocol):
    """An operation with its settings. It is hashable, so that it can be part of a signature. An operand may be None."""

    def forward(self, operands: Sequence[Any]) -> tuple[Tensor, Tensor]:
        """The result, in memory of its own, and what the template gave."""

    def backward(self, operands: Sequence[Any], saved: Tensor, g: Tensor, positions: list[int]) -> list[Tensor]:
        """The cotangents of the operands at these positions."""

    def decomposed(self, operands: Sequence[Any]) -> Tensor: ...


def is_offered(template: Template, like: Tensor, *sizes: int) -> bool:
    """Whether a template may be run, here and now, on this tensor's device and dtype."""
    dtype, device = like.layout.dtype, like.layout.device
    return dtype.is_floating_point and backend_for(device).runs_template(template, dtype, sizes) and _may_run()


def _may_run() -> bool:
    """No template runs under `vmap`, which has no rule for one, nor in a `scan`, whose step may be mapped later.

    A graph that is to be saved, or shown to a user's fusion provider, gets the decomposition too.
    """
    capture = execute.active.capture
    return (capture is None or not (capture.is_transform or capture.decomposes)) and execute.assume(are_built_in)


def _note_template() -> None:
    if (capture := execute.active.capture) is not None:
        capture.has_templates = True


def run(name: str, operation: Templated, operands: Sequence[Any]) -> Tensor:
    """Run an operation whose template `is_offered`, and record it."""
    _note_template()
    with no_grad():
        result, saved = operation.forward(operands)
    result.origin = None
    contexts: list[Any] = [DISABLED if x is None or not mode.enabled else context_of(x) for x in operands]
    if positions := tuple(n for n, context in enumerate(contexts) if context is not DISABLED):
        kept = [
            None if x is None else Saved(x, context) for x, context in zip([saved, *operands], [DISABLED, *contexts])
        ]
        parents = [contexts[n].node for n in positions]
        node = RuleNode(name, result.layout, parents, [(_RULE, [operation, positions, *kept])])
        enable(result, node, [contexts[n] for n in positions])
        if result.context.checkpointing != "none" and balanced.applies():
            balanced.lighten(node)
    return result


def _cotangents(
    g: Tensor, needed: Sequence[bool], operation: Templated, positions: Any, saved: Any, *operands: Any
) -> Any:
    wanted = [position for position, is_needed in zip(positions, needed) if is_needed]
    if mode.enabled or not _may_run():
        found = _through_decomposition(operation, list(operands), g, wanted)
    else:
        _note_template()
        found = operation.backward(operands, saved, g, wanted)
    return list(map(dict(zip(wanted, found)).get, positions))


_RULE = JointRule(_cotangents)


def _through_decomposition(operation: Templated, operands: list[Any], g: Tensor, wanted: list[int]) -> Sequence[Any]:
    create_graph = mode.enabled
    with inference_mode(False):
        for position in wanted:  # a node of its own, in case one operand is another or was made from it
            operands[position] = operands[position].clone()
        result = operation.decomposed(operands)
    return engine.grad(result, [operands[position] for position in wanted], g, create_graph=create_graph)
