"""A whole backward pass as one composite.

Each pass walks its graph to get a signature and the operands (`pass_signature`). The first time, the ordinary engine
runs on a twin of the graph that holds stand-ins, which gives the decomposition. Nothing depends on when the graph was
built, so it makes no difference if the forward pass has been flushed, or ran eagerly.

A graph with anything else in it, such as a hook, a user's `Function` or a value that was overwritten, is left to the
engine, whose operations are recorded one by one.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from autodiff.autograd import engine
from autodiff.autograd.folded import Folds
from autodiff.autograd.pass_signature import PassDescription, Twin
from autodiff.base.variants import Paired, complex_form, paired_if, unpaired
from autodiff.tape import anomaly
from autodiff.tape.composites import cache
from autodiff.tape.composites.calls import Returned
from autodiff.tape.modes import mode
from autodiff.tape.record import context_of
from dispatch import execute
from dispatch.execute import active
from dispatch.tensor import DispatchTensor, Storage, new_tensor

if TYPE_CHECKING:
    from autodiff.autograd.engine import Seeds, Tensors
    from dispatch.graph.composite import Decomposition

# An observer is told whether the graph will be kept, and gives a `with` block to put around an outermost `backward`.
observers: list[Callable[[bool], AbstractContextManager[Any]]] = []


def backward(
    tensors: Tensors,
    grad_tensors: Seeds = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensors | None = None,
) -> None:
    """Add the gradient of `tensors` to the `.grad` of every leaf, or of `inputs` alone."""
    if inputs is not None:
        inputs = list(map(unpaired, engine.listed(inputs)))
    tensors, grad_tensors = _as_real(tensors, grad_tensors)
    if mode.has_compiled_graph and active.capture is None:
        mode.has_compiled_graph = False
        with execute.laziness(True):
            return backward(tensors, grad_tensors, retain_graph, create_graph, inputs)
    keep = bool(create_graph if retain_graph is None else retain_graph)
    if observers and not mode.is_observed:
        return _observed(partial(backward, tensors, grad_tensors, retain_graph, create_graph, inputs), keep)
    if mode.passes is not None and not keep:
        tensors = _noted(tensors, mode.passes)
    if active.capture is not None or not isinstance(tensors, DispatchTensor):
        return engine.backward(tensors, grad_tensors, retain_graph, create_graph, inputs)
    trace = execute.recorder(backward, tensors.layout.device) if inputs is None and not create_graph else None
    if not (trace and _accumulate_at_once(trace, PassDescription([tensors], [grad_tensors]), keep)):
        folds = Folds() if inputs is None and not (create_graph or anomaly.enabled) else None
        engine.backward(tensors, grad_tensors, retain_graph, create_graph, inputs, folds)
    if active.lazy:
        active.traces[tensors.layout.device].after_backward()


def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Seeds = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """The gradient of `outputs` with respect to each of `inputs`. Only `retain_grad` fills a `.grad`."""
    (outputs, grad_outputs), inputs = _as_real(outputs, grad_outputs), engine.listed(inputs)
    options = only_inputs, allow_unused, is_grads_batched, materialize_grads
    if any(isinstance(x, Paired) for x in inputs):
        slopes = grad(outputs, list(map(unpaired, inputs)), grad_outputs, retain_graph, create_graph, *options)
        return tuple(paired_if(isinstance(x, Paired), g) for x, g in zip(inputs, slopes))
    keep = create_graph if retain_graph is None else retain_graph
    if mode.passes is not None and not keep:
        outputs = _noted(outputs, mode.passes)
    if active.capture is None and only_inputs and not (is_grads_batched or materialize_grads):
        outputs = engine.listed(outputs)
        grad_outputs = [None] * len(outputs) if grad_outputs is None else engine.listed(grad_outputs)
        if found := _differentiate_at_once(PassDescription(outputs, grad_outputs, create_graph), inputs, keep):
            return found
    return engine.grad(outputs, inputs, grad_outputs, retain_graph, create_graph, *options)


def _as_real(outputs: Any, seeds: Any) -> tuple[Any, Any]:
    """The graph holds only real tensors, so a complex output and its gradient enter it as their pairs."""
    if isinstance(outputs, DispatchTensor) and not isinstance(outputs, Paired):
        return outputs, seeds
    outputs = engine.listed(outputs)
    return complex_form("seeds", outputs, seeds) if any(isinstance(x, Paired) for x in outputs) else (outputs, seeds)


def _observed(run: Callable[[], None], keep: bool) -> None:
    mode.is_observed = True
    try:
        with ExitStack() as blocks:
            for observer in observers:
                blocks.enter_context(observer(keep))
            run()
    finally:
        mode.is_observed = False


def _noted(roots: Any, passes: list[Any]) -> Any:
    """Add the roots' nodes to `passes`, and give the roots back, as a list if they came from an iterator."""
    listed = engine.listed(roots)
    passes += [x.context.node for x in listed if isinstance(x, DispatchTensor) and x.context.enabled]
    return roots if isinstance(roots, DispatchTensor) else listed


def _accumulate_at_once(trace: Any, graph: PassDescription, keep: bool) -> bool:
    with engine.accumulating:
        if not graph.walk(accumulates=True) or not (done := _applied(trace, "backward", graph, keep, _accumulate)):
            return False
        for position, storage in zip(*done):
            leaf = graph.leaves[position]
            leaf._stored_grad = new_tensor(storage, leaf.layout.dense)
    return True


def _accumulate(twin: Twin, capture: Decomposition) -> tuple[list[Storage], list[int]]:
    """Gives the gradients of the leaves that had none, and their positions. `accumulate_grad` makes them row-major."""
    without = [n for n, leaf in enumerate(twin.leaves) if leaf.grad is None]
    with execute.capturing(capture):
        engine.backward(twin.outputs, twin.seeds)
    new = {n: grad.storage for n in without if (grad := twin.leaves[n].grad) is not None}
    return list(new.values()), list(new)


def _differentiate_at_once(graph: PassDescription, inputs: list[Any], keep: bool) -> Any:
    if not (graph.outputs and inputs and all(isinstance(x, DispatchTensor) for x in (*graph.outputs, *inputs))):
        return None
    if (trace := execute.recorder(grad, graph.outputs[0].layout.device)) is None:
        return None
    wanted = [context_of(x).node for x in inputs]
    if not graph.walk(accumulates=False) or not all(node in graph.numbers for node in wanted):
        return None
    graph.signature += "by", *(graph.numbers[node] for node in wanted)
    if not (done := _applied(trace, "grad", graph, keep, partial(_differentiate, wanted, graph.create_graph))):
        return None
    returned, results = done
    return returned.value(results, graph.storages, graph.offsets, graph.contexts)


def _differentiate(wanted: list[Any], create_graph: bool, twin: Twin, capture: Decomposition) -> tuple[Any, Any]:
    with execute.capturing(capture):
        found = engine.grad(twin.outputs, [twin.tensor_of(node) for node in wanted], twin.seeds, False, create_graph)
    return Returned.of("grad", twin.operands, found, capture)


def _applied(trace: Any, name: str, graph: PassDescription, keep: bool, run: Callable[..., Any]) -> Any:
    """Record the pass, and free what the engine would. Gives `run`'s details and the results, or else None."""

    def decompose(capture: Decomposition) -> tuple[list[Storage], Any]:
        twin = Twin(graph, capture)
        results, details = run(twin, capture)
        return results, (details, twin.freed())

    if anomaly.enabled:
        return None
    signature = (*graph.signature, name, tuple(graph.constants))
    if (found := cache.known(signature, graph.floats)) is None:
        found = cache.specialised(trace, name, signature, f"{name} through {len(graph.nodes)} nodes", decompose)
    if found.composite is None:
        return None
    if (results := trace.apply(found.composite, graph.storages, graph.offsets, graph.floats)) is None:
        return None
    details, freed = found.details
    if not keep:
        graph.release(freed)
    return details, results
