"""Operations whose gradient the user writes."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from autodiff.base.variants import Paired, paired_if, unpaired
from autodiff.functions.creation import zeros
from autodiff.tape import anomaly, balanced, mutation
from autodiff.tape.graph import GradNode, JointNode, ResultNode, Saved, freed
from autodiff.tape.modes import mode, no_grad
from autodiff.tape.record import context_of, strategy_of
from dispatch import execute
from dispatch.errors import DTypeError, GradientError, UnsupportedError
from dispatch.layout import Layout
from dispatch.tensor import DispatchTensor, Enabled, Storage, new_tensor

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor


class FunctionCtx:
    """What a `Function`'s forward pass leaves for its backward pass. It takes any attribute."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self._to_save: tuple[Tensor | None, ...] = ()
        self._dirty: tuple[Tensor, ...] = ()
        self._constant: tuple[Tensor, ...] = ()
        self._materialize = True
        self._saved_complex: list[bool] = []
        self._node: weakref.ref[_FunctionNode] | None = None

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keep tensors for `saved_tensors`. They are checked for changes in place, and freed after backward."""
        for position, x in enumerate(tensors):
            if not isinstance(x, DispatchTensor | None):
                raise DTypeError(
                    f"save_for_backward takes tensors or None, but argument {position} is a {type(x).__name__}; "
                    "set it as an attribute of ctx"
                )
        self._to_save, self._saved_complex = tuple(map(unpaired, tensors)), _are_complex(tensors)

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        node = self._node() if self._node else None
        if node is None:
            raise GradientError("ctx.saved_tensors can be read only in backward")
        return tuple(map(paired_if, self._saved_complex, node.restored()))

    def mark_dirty(self, *tensors: Tensor) -> None:
        """Declare the inputs that `forward` changed in place. It must also return them."""
        self._dirty = tuple(map(unpaired, tensors))

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        """Declare the outputs that have no gradient."""
        self._constant = tuple(map(unpaired, tensors))

    def set_materialize_grads(self, value: bool) -> None:
        """With False, `backward` gets None instead of zeros for an output that was not used."""
        self._materialize = value


class Function:
    """Subclass it with static `forward` and `backward` methods, and call `apply`.

    Either `forward(ctx, *inputs)` fills the context, or `forward(*inputs)` is followed by
    `setup_context(ctx, inputs, output)`. `backward(ctx, *gradients)` returns a gradient or None for each input.
    """

    forward: Any
    backward: Any
    setup_context: Any = None
    generate_vmap_rule = False  # under `vmap`, `forward` and `backward` see one example, whatever this says

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise UnsupportedError(f"a Function is not called through an instance; use {type(self).__name__}.apply(...)")

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        """Run `forward`, and record it if an input is enabled."""
        inputs = _bound(cls, args, kwargs)
        reals = list(map(unpaired, inputs))
        needs_input_grad = tuple([isinstance(x, DispatchTensor) and context_of(x).enabled for x in reals])
        enabled = {position: x.context for position, x in enumerate(reals) if needs_input_grad[position]}
        ctx = FunctionCtx(needs_input_grad)
        with no_grad():
            if cls.setup_context is None:
                output = cls.forward(ctx, *inputs)
            else:
                output = cls.forward(*inputs)
                cls.setup_context(ctx, inputs, output)
        outputs = output if isinstance(output, tuple) else (output,)
        if enabled and mode.enabled:
            node = _FunctionNode(cls, ctx, inputs, enabled)
            node.complex_outputs = _are_complex(outputs)
            tracked = node.adopt(reals, list(map(unpaired, outputs)), list(enabled.values()))
            results = [x if y is unpaired(x) else paired_if(isinstance(x, Paired), y) for x, y in zip(outputs, tracked)]
        else:
            results = [x.detach() if _is_enabled(x) and not _among(unpaired(x), ctx._dirty) else x for x in outputs]
        return getattr(output, "_make", tuple)(results) if isinstance(output, tuple) else results[0]


def _bound(function: type[Function], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """The arguments of `forward`, by position."""
    if not hasattr(function, "forward"):
        raise UnsupportedError(f"{function.__name__} has no forward; define it as a static method")
    if function.setup_context is None and not kwargs:
        return args
    context = [None] if function.setup_context is None else []
    bound = inspect.signature(function.forward).bind(*context, *args, **kwargs)
    bound.apply_defaults()
    if bound.kwargs:
        raise DTypeError(f"{function.__name__}.forward cannot have keyword-only arguments, such as {[*bound.kwargs]}")
    return bound.args[len(context) :]


def _is_enabled(value: Any) -> bool:
    return isinstance(value, DispatchTensor) and context_of(unpaired(value)).enabled


def _are_complex(values: Sequence[Any]) -> list[bool]:
    return [isinstance(x, Paired) for x in values]


def _among(value: Any, values: Sequence[Any]) -> bool:
    return id(value) in map(id, values)


def _layouts(values: Sequence[Any]) -> list[Layout | None]:
    return [x.layout if isinstance(x, DispatchTensor) else None for x in values]


class _FunctionNode(JointNode):
    """The graph holds only real tensors, so where the user's code sees a complex tensor, this node has its pairs."""

    complex_outputs: list[bool]
    __slots__ = ("complex_outputs", "ctx", "function", "inputs", "kept", "outputs", "positions", "results")

    def __init__(
        self, function: type[Function], ctx: FunctionCtx, inputs: Sequence[Any], enabled: dict[int, Enabled]
    ) -> None:
        super().__init__(function.__name__, unpaired(inputs[min(enabled)]).layout, [x.node for x in enabled.values()])
        self.function, self.ctx, self.inputs, self.positions = function, ctx, _layouts(inputs), list(enabled)
        self.outputs: list[Layout | None] = []
        self.kept: list[tuple[Saved | None, int | None]] | None = []  # each with its position, if it is an output
        self.results: dict[int, weakref.ref[GradNode]] = {}
        ctx._node = weakref.ref(self)

    def adopt(self, inputs: Sequence[Any], outputs: Sequence[Any], contexts: Sequence[Enabled]) -> list[Any]:
        """The tracked forms of `forward`'s outputs."""
        ctx, results = self.ctx, []
        if not all(_among(x, inputs) and _among(x, outputs) for x in ctx._dirty):
            raise GradientError(f"{self.name}: mark_dirty takes inputs that forward changes in place and returns")
        self.outputs = _layouts(outputs)
        taken = {x.storage for x in inputs if isinstance(x, DispatchTensor)}
        tracked: dict[int, int] = {}
        for position, x in enumerate(outputs):
            if not isinstance(x, DispatchTensor):
                results.append(x)
                continue
            context = None
            if x.dtype.is_floating_point and not _among(x, ctx._constant):
                context = Enabled(self._result(position), strategy_of(contexts))
                if _among(x, ctx._dirty) or not _among(x, inputs):
                    tracked.setdefault(id(x), position)
            results.append(self._tracked(x, context, taken))
        self.kept = [
            (None if x is None else Saved(x, None if id(x) in tracked else context_of(x)), tracked.get(id(x)))
            for x in ctx._to_save
        ]
        ctx._to_save = ctx._dirty = ctx._constant = ()
        if anomaly.enabled:
            for node in (self, *map(self._result, self.results)):
                anomaly.note(node, *results)
        if strategy_of(contexts) == "balanced" and execute.active.capture is None:
            balanced.lighten(self)
        return results

    def _tracked(self, output: Any, context: Enabled | None, taken: set[Storage]) -> Tensor:
        if _among(output, self.ctx._dirty):
            if context is not None:
                mutation.check_writable(output, self.name)
                mutation.record_write(output, context, self.name)
            return output
        # A write to an output must not reach an input or another output behind the graph's back.
        shared = output.storage in taken
        result: Tensor = execute.copy(output) if shared else new_tensor(output.storage, output.layout, output.offset)
        taken.add(result.storage)
        result.context = context or result.context
        return result

    def _result(self, position: int) -> GradNode:
        if position not in self.results or (node := self.results[position]()) is None:
            node = ResultNode(self, position, self.outputs[position])  # type: ignore[arg-type]
            self.results[position] = weakref.ref(node)
        return node

    def restored(self) -> tuple[Tensor | None, ...]:
        if self.kept is None:
            raise freed(self)
        return tuple(
            None if saved is None else saved.restore(self if position is None else self._result(position))
            for saved, position in self.kept
        )

    def saved(self) -> list[Saved]:
        return [saved for saved, _ in self.kept or () if saved is not None]

    def release(self) -> None:
        if self.kept:
            self.kept = None

    def backward(self, gradient: dict[int, Tensor], needed: Sequence[bool]) -> Sequence[Any]:
        if not hasattr(self.function, "backward"):
            raise UnsupportedError(
                f"{self.name} has no backward; define it as a static method, or .detach() its inputs"
            )
        arguments = [
            zeros(layout.shape, dtype=layout.dtype, device=layout.device)
            if layout is not None and position not in gradient and self.ctx._materialize
            else gradient.get(position)
            for position, layout in enumerate(self.outputs)
        ]
        answer = self.function.backward(self.ctx, *map(paired_if, self.complex_outputs, arguments))
        cotangents = answer if isinstance(answer, tuple) else (answer,)
        if len(cotangents) < len(self.inputs) or any(extra is not None for extra in cotangents[len(self.inputs) :]):
            raise GradientError(
                f"{self.name}.backward returned {len(cotangents)} gradients for {len(self.inputs)} inputs; "
                "return one for each, with None for those that have no gradient"
            )
        for position, cotangent in enumerate(cotangents[: len(self.inputs)]):
            if cotangent is not None:
                self._check(position, cotangent)
        chosen = [unpaired(cotangents[position]) for position in self.positions]
        if mode.transposing and any(map(_is_enabled, arguments)):
            self._check_traced(
                [cotangent for cotangent, is_needed in zip(chosen, needed) if is_needed and cotangent is not None]
            )
        return chosen

    def _check(self, position: int, cotangent: Any) -> None:
        layout, gave = self.inputs[position], f"{self.name}.backward returned a"
        if layout is None:
            raise GradientError(f"{gave} gradient for input {position}, which is not a tensor; return None for it")
        if not isinstance(cotangent, DispatchTensor):
            raise GradientError(f"{gave} {type(cotangent).__name__} for input {position}; return a tensor or None")
        fits = (
            mutation.expands_to(layout.shape, cotangent.shape) and layout.dtype.is_complex == cotangent.dtype.is_complex
        )
        if position in self.positions and not fits:
            raise GradientError(f"{gave} {cotangent.layout} as the gradient of input {position}, which is a {layout}")

    def _check_traced(self, cotangents: Sequence[Tensor]) -> None:
        if not all(map(_is_enabled, cotangents)):
            raise GradientError(
                f"jvp and jacfwd differentiate {self.name}.backward, but its result is not tracked from the gradient "
                "that it was given. Write it in tensor operations, with None for a zero, or use vjp or jacrev"
            )


class _Undifferentiable(Function):
    """Links a `backward`'s results to the gradients that it was given, and raises if they are differentiated."""

    @staticmethod
    def forward(ctx: Any, name: str, cotangents: tuple[Any, ...], *gradients: Any) -> tuple[Any, ...]:
        ctx.name = name
        return cotangents

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> None:
        raise GradientError(f"{ctx.name} is marked once_differentiable, so it cannot be differentiated twice")


def once_differentiable(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a `backward` that is not written in tracked operations, so that a second derivative is an error."""

    @functools.wraps(backward)
    def call(ctx: FunctionCtx, *gradients: Any) -> Any:
        with no_grad():
            answer = backward(ctx, *gradients)
        return _Undifferentiable.apply(backward.__qualname__, answer, *gradients) if mode.enabled else answer

    return call
