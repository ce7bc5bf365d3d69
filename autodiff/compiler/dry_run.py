"""Captures a call without making it, for `ad.capture` and `.plan()`. What its Python changes is put back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from autodiff.compiler import structure
from autodiff.compiler.guards.discovery import GuardDiscovery
from autodiff.compiler.guards.watching import watching
from autodiff.compiler.replay.arguments import Arguments
from autodiff.tape import grads
from autodiff.tape.composites.folding import is_spent
from autodiff.tape.modes import mode, set_grad_enabled
from autodiff.tensor_class import Tensor
from dispatch import execute
from dispatch.graph.capture import Capture
from dispatch.graph.nodes import Graph
from dispatch.plan.plan import Plan
from dispatch.plan.replay import bind
from dispatch.tensor import CapturedStorage


class DryRun:
    """The function is given a row-major stand-in for each tensor. `unsaveable` says what a file could not carry."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any, decomposes: bool) -> None:
        self.capture = capture = Capture(decomposes)
        self.unsaveable: str | None = None
        arguments, discovery = Arguments(), GuardDiscovery(lambda obstacle: None, None)
        arguments.describe((args, kwargs))
        stand_ins = {id(x): self._stand_in(x) for x in arguments.tensors}
        self.args, self.kwargs = structure.mapped((args, kwargs), lambda x: stand_ins.get(id(x), x))
        journal = grads.Journal(lambda grad: None if grad is None else capture.argument(grad.layout.dense), dry=True)
        given = structure.mapped((self.args, self.kwargs), lambda x: x)  # new containers, which it may change
        try:
            with execute.capturing(capture), set_grad_enabled(mode.enabled):
                grads.watching.journal = journal
                discovery.start(function, arguments.objects)
                with watching(discovery, lambda obstacle: None, lambda: False):
                    self.result = function(*given[0], **given[1])
            capture.settle()
            self.unsaveable = self._unsaveable(discovery, journal, list(stand_ins.values()))
        finally:
            grads.watching.journal = None
            capture.restore()
            discovery.guards.restore()
            self._fill_constants()
        self.labels = {x.storage: label for x, label in reversed(discovery.tensor_names().items())}
        self.outlived = discovery.guards.outlived
        tensors = [x for x in structure.leaves(self.result, finite=True) if isinstance(x, Tensor)]
        made = dict.fromkeys(x.storage for x in tensors if isinstance(x.storage, CapturedStorage))
        self.outputs = [x for x in made if x not in capture.arguments]
        written = [grad for x, grad in journal.written.items() if id(x) in discovery.objects and grad is not None]
        nodes = [[capture.contents(x) for x in group] for group in (self.outputs, [grad.storage for grad in written])]
        self.graph = capture.graph(*nodes)

    def _stand_in(self, tensor: Tensor) -> Tensor:
        stand_in: Tensor = self.capture.argument(tensor.layout.dense)
        return stand_in.requires_grad_(tensor.requires_grad, checkpointing=tensor.autodiff.checkpointing)

    def _unsaveable(self, discovery: GuardDiscovery, journal: grads.Journal, stand_ins: list[Tensor]) -> str | None:
        leaves = structure.leaves(self.result, finite=True)
        if any(isinstance(x, Tensor) and x.grad_fn and not is_spent(x.grad_fn, mode.passes or []) for x in leaves):
            return "its result can be differentiated; ask for the plan under no_grad(), or .detach() the result"
        if any(x in journal.written for x in stand_ins):
            return "it leaves a .grad on an argument; use autograd.grad, and return the gradient"
        for x, grad in journal.found.items():
            is_cleared = grad is None and x in journal.written and journal.written[x] is None
            if not is_cleared and (id(x) in discovery.objects or any(x is stand_in for stand_in in stand_ins)):
                return "it adds to a .grad from an earlier call; clear every gradient with zero_grad() inside it"
        if change := discovery.guards.change():
            once = "if only its first call does, make that call before asking for the plan"
            return f"it sets {change} in Python; write into a tensor with .copy_(); {once}"
        return None

    def _fill_constants(self) -> None:
        """Compute what depends on no input, since a cache of masks may have kept it."""
        constant = self.capture.constants()
        values = self.capture.values.items()
        kept = {x: node for x, node in values if isinstance(x, CapturedStorage) and node in constant}
        returned = {x.storage for x in structure.leaves(getattr(self, "result", ()), True) if isinstance(x, Tensor)}
        if kept := {x: node for x, node in kept.items() if x not in returned}:
            plan = Plan(Graph(list(constant), results=list(kept.values())), (), generate=False)
            for storage, buffer in zip(kept, bind(plan, ())([])):
                storage.fill(buffer)
