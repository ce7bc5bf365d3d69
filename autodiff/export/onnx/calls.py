"""A model with its example arguments, which can be traced or run at other sizes and is left as it was found."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from autodiff.autograd import no_grad
from autodiff.base import trees
from autodiff.export.onnx.tracing import Tracer, require_forms
from autodiff.export.onnx.values import WEIGHT, Provenance, Setting, Value, needed_for
from autodiff.functions.generator import get_rng_state, set_rng_state
from autodiff.nn import Module
from autodiff.tape import changes
from autodiff.tensor_class import Tensor
from dispatch import execute
from dispatch.devices import Device
from dispatch.dtypes import DType
from dispatch.errors import ArgumentError, DTypeError, UnsupportedError
from dispatch.layout import Shape, layout_of
from dispatch.tensor import Storage, new_tensor
from dispatch.wording import type_name

_FIXED = (type(None), bool, int, float, str, DType, Device)


class Traced(NamedTuple):
    inputs: list[Value]
    outputs: list[Value]


class ExampleCall:
    def __init__(self, model: Callable[..., Any], args: Any, kwargs: Any, opset: int, training: bool | None) -> None:
        """`training` is the mode to put a module in, or None to leave it."""
        self.model, self.arguments, self.opset, self.training = model, (args, kwargs), opset, training
        self.inputs: list[Tensor] = trees.tensors(self.arguments)
        self.state: list[Tensor] = []  # tensors that the model writes and that outlive a call; tracing finds them
        self.module = _module_of(model)
        for leaf in trees.leaves(self.arguments):
            if not isinstance(leaf, (Tensor, *_FIXED)):
                raise DTypeError(
                    f"onnx.export: an argument is a {type_name(leaf)}, whose contents would be fixed in the file. "
                    "Pass tensors, alone or in tuples, lists and dicts"
                )

    def by_parameter(self) -> dict[str, Any]:
        args, kwargs = self.arguments
        parameters = inspect.signature(getattr(self.model, "forward", self.model)).parameters.values()
        named = [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
        return dict(zip(named + numbered("inputs", len(args) - len(named)), args)) | kwargs

    def input_names(self) -> list[str]:
        return [name for stem, x in self.by_parameter().items() for name in numbered(stem, len(trees.tensors(x)))]

    def trace(self, shapes: Sequence[Shape], is_general: bool = False) -> Traced:
        names = {id(x): name for name, x in self.module.named_modules()}
        tracer = Tracer(Setting(self.opset, Provenance(), is_general), names)
        stand_ins = [tracer.argument(layout_of(tuple(n), x.dtype, x.device)) for x, n in zip(self.inputs, shapes)]
        for x in self.state:
            tracer.take_as_input(x.storage)
        inputs = [tracer.wholes[x.storage] for x in [*stand_ins, *self.state]]
        with self._undone(), execute.capturing(tracer), contextlib.ExitStack() as stack:
            stack.callback(tracer.restore)
            results, kept = self._call(stand_ins), self.tensors_by_name()
        if len(tracer.written) > len(self.state):  # new state may have been read as a weight, so trace again
            self.state = [new_tensor(storage, storage.layout) for storage in tracer.written]
            return self.trace(shapes, is_general)
        with tracer.building():
            outputs = [tracer.value_of(x) for x in [*results, *self.state]]
        require_forms(outputs)
        self._refuse_replaced(kept, {x.data[0] for x in needed_for(outputs) if x.kind == WEIGHT})
        return Traced(inputs, outputs)

    def tensors_by_name(self) -> dict[str, Tensor]:
        """Parameters and buffers, then tensors in other attributes."""
        found = dict([*self.module.named_parameters(), *self.module.named_buffers()])
        for prefix, module in self.module.named_modules():
            others = {key: x for key, x in vars(module).items() if key not in ("_parameters", "_buffers")}
            found |= {name.lstrip("."): x for name, x in _named_tensors(prefix, others)}
        return found

    def state_names(self) -> list[str]:
        names = {x.storage: name for name, x in reversed(self.tensors_by_name().items())}
        return [names.get(x.storage, f"state_{n}") for n, x in enumerate(self.state)]

    def _refuse_replaced(self, after: dict[str, Tensor], read: set[Storage]) -> None:
        for name, x in self.tensors_by_name().items():
            if f"{name}_orig" in after:  # `spectral_norm` recomputes it from `_orig`, whose memory it shares at first
                continue
            if x.storage in read and name in after and after[name].storage is not x.storage:
                raise UnsupportedError(
                    f"onnx.export: the model reads {name} and replaces it for the next call, which a graph cannot. "
                    "Write into it with .copy_(), and it becomes an input and an output"
                )

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The results, followed by the new state."""
        with self._undone():
            before = [x.clone() for x in self.state]
            try:
                return [x.clone() for x in [*self._call([x.clone() for x in inputs]), *self.state]]
            finally:
                for x, old in zip(self.state, before):
                    x.copy_(old)

    def _call(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        remaining = iter(inputs)
        args, kwargs = trees.mapped(lambda x: next(remaining) if isinstance(x, Tensor) else x, self.arguments)
        results = [x for x in trees.leaves(self.model(*args, **kwargs)) if x is not None]
        if others := [type_name(x) for x in results if not isinstance(x, Tensor)]:
            raise DTypeError(f"onnx.export: the model returns a {others[0]}; return tensors, alone or in containers")
        if not results:
            raise ArgumentError("onnx.export: the model returns no tensor")
        return results

    @contextlib.contextmanager
    def _undone(self) -> Iterator[None]:
        """Restore the modules' attributes afterwards, so that no stand-in stays there as a mask or a hidden state."""
        members = [vars(x) for x in self.module.modules()]
        containers = members + [x for found in members for x in found.values() if isinstance(x, dict | list)]
        before, rng_state = [copy.copy(x) for x in containers], get_rng_state()
        try:
            if self.training is not None:
                self.module.train(self.training)
            with no_grad(), execute.laziness(False):
                yield
        finally:
            for container, contents in zip(containers, before):
                container.clear()
                (container.update if isinstance(container, dict) else container.extend)(contents)
            set_rng_state(rng_state)
            changes.bump()


def _module_of(model: Any) -> Module:
    """The model if it is a module, or else a holder of the modules that the function names or the object has."""
    owner = getattr(model, "__self__", model)
    if isinstance(owner, Module):
        return owner
    if isinstance(owner, functools.partial):
        return _module_of(owner.func)
    named = getattr(owner, "__dict__", {})
    if inspect.isfunction(function := inspect.unwrap(owner)):
        with contextlib.suppress(ValueError):  # a variable that has no value yet
            found = inspect.getclosurevars(function)
            named = {**found.globals, **found.nonlocals}
    holder = Module()
    holder._modules.update({name: x for name, x in named.items() if isinstance(x, Module)})
    return holder


def _named_tensors(name: str, tree: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(tree, Tensor):
        yield name, tree
    elif isinstance(tree, dict | list | tuple):
        for key, branch in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _named_tensors(f"{name}.{key}", branch)


def numbered(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}_{n}" for n in range(count)]
