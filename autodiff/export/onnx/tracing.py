"""Runs a model on stand-ins, and builds the ONNX values of its results.

A plan's graph reads storages through strides, which ONNX lacks. So here each view is remembered by how it was made, and
is made again from its storage's new value after a write.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from autodiff.base import trees
from autodiff.export.onnx import values as V
from autodiff.export.onnx.layers import FORMS, SHAPED_FORMS
from autodiff.export.onnx.primitives import of_primitive, of_view
from autodiff.export.onnx.values import NoForm, Provenance, Value
from autodiff.nn import Module
from dispatch import execute
from dispatch import primitives as P
from dispatch.dtypes import float32
from dispatch.errors import ComplexError, UnsupportedError
from dispatch.graph.capture import Capture
from dispatch.layout import Layout, layout_of
from dispatch.tensor import CapturedStorage, DispatchTensor, Storage, fills_storage, new_tensor, shown_by
from dispatch.wording import OWN_CODE

Shown = tuple[Any, ...]
"""A storage, a layout and an offset. A serial number follows for a slice whose bounds may differ at another size."""


class Tracer(Capture):
    has_symbolic_sizes = True

    def __init__(self, setting: V.Setting, module_names: dict[int, str]) -> None:
        super().__init__(decomposes=True)
        self.setting, self.module_names = setting, module_names
        self.wholes: dict[Storage, Value] = {}
        self.written: list[Storage] = []  # the real storages, not stand-ins, that the model writes
        self.shown: dict[Storage, dict[Shown, Value]] = {}  # each view's value, until the storage is written
        self.views: dict[Shown, tuple[Shown, P.View, tuple[Any, ...], slice | None]] = {}
        self.bounds: slice | None = None  # of the slice that is about to be taken
        self.bounded: dict[int, tuple[DispatchTensor, Shown]] = {}  # by id, slices with bounds and views of them

    def provenance(self) -> Provenance:
        """The innermost module, the user's innermost line, and the function of ours that this line called."""
        frame: Any = sys._getframe(1)
        module = line = operation = ""
        while frame and not (module and line):
            code = frame.f_code
            if code is Module.__call__.__code__:
                module = module or self.module_names.get(id(frame.f_locals["self"]), "")
            elif not line and not code.co_filename.startswith((*OWN_CODE, contextlib.__file__)):
                line = f"{code.co_filename}:{frame.f_lineno}"
            elif not line and "<" not in code.co_qualname and "export" not in frame.f_globals["__name__"].split("."):
                operation = code.co_qualname if code.co_name in ("forward", "__init__") else code.co_name
            frame = frame.f_back
        return Provenance(module, line, operation)

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        token = V.setting.set(self.setting._replace(provenance=self.provenance()))
        try:
            yield
        finally:
            V.setting.reset(token)

    def refuse(self, reason: str) -> NoReturn:
        raise UnsupportedError(f"{self.user_line()}: the model has no ONNX form, since {reason}")

    # Tensors and their values

    def holding(self, value: Value, layout: Layout) -> Any:
        storage = CapturedStorage(layout)
        self.wholes[storage] = value.shaped(layout.shape)
        return new_tensor(storage, layout)

    def value_of(self, tensor: DispatchTensor) -> Value:
        return self._value(self._shown_by(tensor))

    def _shown_by(self, tensor: DispatchTensor) -> Shown:
        _, numbered = self.bounded.get(id(tensor), (None, ()))
        return numbered if numbered[:3] == shown_by(tensor) else shown_by(tensor)

    def _value(self, shown: Shown) -> Value:
        known = self.shown.setdefault(shown[0], {})
        if shown not in known:
            known[shown] = self._derived(shown, self._value, self.wholes.get(shown[0]))
        return known[shown]

    def _derived(self, shown: Shown, of_parent: Callable[[Shown], Value], whole: Value | None) -> Value:
        storage, layout = shown[:2]
        if shown in self.views:
            parent, view, attrs, bounds = self.views[shown]
            return _formed(view.name, layout, lambda: of_view(view, of_parent(parent), attrs, bounds))
        if whole is None:
            _ = storage.buffer  # raises if it belongs to another capture
            return Value(V.WEIGHT, layout.dtype, data=shown, known_shape=tuple(layout.shape))
        return whole.reshape(layout.shape) if fills_storage(new_tensor(*shown)) else _strided(whole, shown)

    # The hooks of `Capture`

    def argument(self, layout: Layout) -> Any:
        with self.building():
            return self.holding(Value(V.INPUT, layout.dtype, data=len(self.wholes)), layout)

    def constant(self, array: np.ndarray, layout: Layout) -> Any:
        with self.building():
            return self.holding(V.constant(array.copy(), layout.dtype), layout)

    def record(self, call: P.Call, operands: Sequence[Any]) -> Any:
        with self.building():
            inputs = [self.value_of(x) if isinstance(x, DispatchTensor) else x for x in operands]
            value = _formed(call.primitive.name, call.result, lambda: of_primitive(call, inputs), inputs)
            return self.holding(value, call.result)

    def slicing(self, bounds: slice) -> bool:
        self.bounds = None if bounds.start is bounds.stop is bounds.step is None else bounds
        return self.bounds is not None

    def viewed(self, view: P.View, tensor: DispatchTensor, attrs: tuple[Any, ...], result: DispatchTensor) -> None:
        making, self.bounds = (self._shown_by(tensor), view, attrs, self.bounds), None
        with self.building():
            self.value_of(tensor)
            if shown_by(result) not in self.shown[tensor.storage]:
                self.views.setdefault(shown_by(result), making)
            if making[-1] or id(tensor) in self.bounded:
                numbered = *shown_by(result), len(self.bounded)
                self.bounded[id(result)], self.views[numbered] = (result, numbered), making
            self.value_of(result)

    def call_composite(self, composite: Any, body: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if composite in FORMS:
            bound = inspect.signature(composite).bind(*args, **kwargs)
            bound.apply_defaults()
            with self.building(), contextlib.suppress(NoForm, ComplexError):  # a complex call is traced as real parts
                return self._by_form(composite, body, bound.args)
        return body(*args, **kwargs)

    def _by_form(self, composite: Any, body: Callable[..., Any], args: Any) -> Any:
        operands = trees.mapped(lambda x: self.value_of(x) if isinstance(x, DispatchTensor) else x, args)
        if composite in SHAPED_FORMS:
            values = FORMS[composite](*operands)
            return tuple(self.holding(x, layout_of(x.shape, x.dtype, args[0].device)) for x in values)
        result = _dry_result(body, args)
        pairs = list(zip(trees.leaves(FORMS[composite](*operands)), trees.leaves(result), strict=True))
        V.require(all(value.dtype is tensor.dtype for value, tensor in pairs))
        return trees.filled(result, [self.holding(value, tensor.layout.dense) for value, tensor in pairs])

    def take_as_input(self, storage: Storage) -> None:
        """ONNX has no state, so a real storage that the model writes goes in and comes out like an argument."""
        self.writes_before[storage] = storage.writes, storage.data_writes
        self.wholes[storage] = self.wholes[self.argument(storage.layout).storage]
        self.written.append(storage)

    def write(self, target: DispatchTensor, source: DispatchTensor) -> None:
        if (storage := target.storage) not in self.wholes:
            self.take_as_input(storage)
        with self.building():
            self.wholes[storage] = _formed("a write", storage.layout, lambda: self._written(target, source))
        self.shown.pop(storage, None)

    def _written(self, target: DispatchTensor, source: DispatchTensor) -> Value:
        """The storage's new value. A partial write scatters, at the same view of the elements' positions."""
        whole, new = target.storage.layout, self.value_of(source)
        if fills_storage(target) and id(target) not in self.bounded:
            return new.reshape(whole.shape)
        numbered = V.arange(whole.size).reshape(whole.shape)

        def positions(shown: Shown) -> Value:
            return self._derived(shown, positions, numbered)

        old, index = self.wholes[target.storage].reshape([whole.size]), positions(self._shown_by(target))
        flat = [x.reshape([target.layout.size]) for x in (index, new)]
        return V.op("ScatterElements", old, *flat).reshape(whole.shape)

    def rebinds(self, tensor: DispatchTensor, values: DispatchTensor) -> bool:
        if not isinstance(tensor.storage, CapturedStorage):
            self.refuse(f"it sets the .data of a {tensor.layout} that outlives the call; write to it with .copy_()")
        return False

    def feed(self, read: Callable[[], Any], layout: Layout) -> Any:
        return self.constant(np.asarray(read()), layout)

    def draw(self, *request: Any) -> tuple[int, int]:
        """Any key will do: random bits have no ONNX form, so only a composite with a form of its own can draw."""
        return 0, 0


def _dry_result(body: Callable[..., Any], args: Any) -> Any:
    """Run a composite's body on stand-ins, to check arguments and get shapes. A body that writes raises `NoForm`."""
    capture = Capture(decomposes=True)
    stand_ins = trees.mapped(lambda x: capture.argument(x.layout.dense) if isinstance(x, DispatchTensor) else x, args)
    with execute.capturing(capture):
        result = body(*stand_ins)
    if capture.graph([]).updates:
        raise NoForm
    return result


def _formed(name: str, layout: Layout, form: Callable[[], Value], operands: Sequence[Any] = ()) -> Value:
    """A missing form is an error only if a result turns out to need it."""
    try:
        if not layout.size:  # runtimes mishandle empty tensors in many operators
            return (
                V.op("ConstantOfShape", V.constant(layout.shape), dtype=float32).to(layout.dtype).shaped(layout.shape)
            )
        return form().shaped(layout.shape)
    except NoForm as missing:
        inputs = tuple(x for x in operands if isinstance(x, Value))  # so that the error names the earliest missing form
        return Value(V.MISSING, layout.dtype, inputs, data=(name, str(missing))).shaped(layout.shape)


def _strided(whole: Value, shown: Shown) -> Value:
    """A view that was made from strides alone."""
    _, layout, offset = shown
    positions = V.constant(offset)
    for size, stride in zip(layout.shape, layout.strides):
        positions = V.op("Unsqueeze", positions, axes=[-1]) + V.arange(size) * stride
    return V.op("Gather", whole.reshape([-1]), positions).shaped(layout.shape)


def require_forms(outputs: list[Value]) -> None:
    for value in V.needed_for(outputs):
        if value.kind == V.MISSING:
            (primitive, reason), (module, line, operation) = value.data, value.provenance
            name = (
                primitive
                if operation in ("", primitive) or operation[0] == "_"
                else f"{operation}, which needs {primitive},"
            )
            where = f" in {module}" if module else ""
            raise UnsupportedError(f"{line}: {name}{where} has no ONNX form" + (f": {reason}" if reason else ""))
