"""`@ad.kernel`: checks a definition, specialises it for a call's shapes and constants, and runs it."""

from __future__ import annotations

import difflib
import functools
import inspect
import math
import os
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

from autodiff.autograd.function import Function
from autodiff.functions.arguments import as_ints
from autodiff.functions.creation import full
from autodiff.kernels import tracing
from autodiff.kernels.blocks import Block, mistake
from autodiff.kernels.signature import Like, Signature
from autodiff.kernels.tracing import KernelBody, Pointer
from autodiff.tape.modes import mode
from autodiff.tensor_class import Tensor
from dispatch import execute, settings
from dispatch.devices import Device
from dispatch.dtypes import DType, float32, float64
from dispatch.errors import ArgumentError, GradientError, KernelDefinitionError, UnsupportedError
from dispatch.ir import index as ix
from dispatch.ir import values
from dispatch.ir.expr import Buffer
from dispatch.ir.programs.interpreter import interpret
from dispatch.ir.programs.program import Output, Program
from dispatch.layout import Size, layout_of
from dispatch.tensor import new_tensor
from dispatch.wording import OWN_CODE

_OPTIONS = ("dtypes", "grid", "outputs", "backward")
_MOST_SPECIALISATIONS = 256
_requires_grad = attrgetter("requires_grad")

DEFINED: weakref.WeakValueDictionary[str, UserKernel] = weakref.WeakValueDictionary()
"""The latest kernel of each name, by which a saved plan finds it."""


class _Checking(threading.local):
    on = os.environ.get("AUTODIFF_KERNELS") == "check"


_checking = _Checking()


@contextmanager
def checking() -> Iterator[None]:
    """Interpret kernels in NumPy, and report elements that are written twice or not at all."""
    before, _checking.on = _checking.on, True
    try:
        yield
    finally:
        _checking.on = before


def kernel(function: Any = None, /, **options: Any) -> Callable[[Callable[..., None]], UserKernel]:
    """Turn a block program into a kernel for every backend.

    `dtypes` lists those that it is for. `grid` and `outputs` are functions of any of its arguments, by name: the
    count of programs, and a `Like` or a tensor for each output (by default, the first input). `backward` takes the
    outputs' gradients and then, by name, any arguments and outputs, and returns a gradient for each input.
    """
    for name in options:
        if name not in _OPTIONS:
            nearest = difflib.get_close_matches(name, _OPTIONS, 1, cutoff=0)[0]
            raise mistake(f"kernel has no option {name!r}; did you mean {nearest!r}?")
    dtypes = options.get("dtypes")
    if function is not None or not isinstance(dtypes, list) or not dtypes:
        raise mistake(f"dtypes must be a list, as in @kernel(dtypes=[autodiff.float32], grid=...), not {dtypes!r}")
    for position, dtype in enumerate(dtypes):
        if not isinstance(dtype, DType):
            raise mistake(f"{dtype!r} is not a dtype; use one such as autodiff.float32")
        if dtype in dtypes[:position]:
            raise mistake(f"dtypes lists {dtype.name} twice")
    if "grid" not in options:
        raise mistake("kernel needs a grid, as in grid=lambda x, BLOCK: cdiv(x.numel(), BLOCK)")
    return lambda function: UserKernel(function, **options)


def _by_name(function: Any, role: str, known: Sequence[str], skipped: int = 0) -> Callable[..., Any]:
    """Call `function` with `skipped` values by position, and then with those that its parameters name."""
    if not callable(function):
        return lambda named: function
    parameters = list(inspect.signature(function).parameters.values())[skipped:]
    names = [p.name for p in parameters if p.name in known]
    if unknown := [p.name for p in parameters if p.name not in known and p.default is p.empty]:
        raise mistake(f"{role} asks for {unknown[0]!r}, but it can be given only {', '.join(known)}")
    return lambda named, *first: function(*first, **{name: named[name] for name in names})


class UserKernel:
    """A kernel made by `kernel`. Call it with its arguments other than the outputs, which it returns."""

    _guarded = ("function", "_grid", "_outputs", "_backward")  # see `compiler.guards.discovery`

    def __init__(
        self, function: Callable[..., None], dtypes: list[DType], grid: Any, outputs: Any = None, backward: Any = None
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function, self.dtypes, self.signature = function, dtypes, Signature(function)
        self.name = self.signature.name
        given = list(self.signature.public.parameters)
        self._grid = self._of_constants(grid, "grid", given)
        self._outputs = None if outputs is None else self._of_constants(outputs, "outputs", given)
        if backward is not None and not callable(backward):
            raise mistake(f"backward must be a function, not {backward!r}")
        self._backward = backward and _by_name(
            backward, "backward", list(self.signature.kinds), len(self.signature.outputs)
        )
        self._operands = [name for name in given if name in (*self.signature.tensors, *self.signature.floats)]
        self._programs: dict[Any, tuple[Program, list[Size]]] = {}
        DEFINED[self.name] = self

    def _of_constants(self, function: Any, role: str, given: list[str]) -> Callable[..., Any]:
        """Refuse a `grid` or `outputs` function that takes a float argument, since one program serves every value."""
        asked = inspect.signature(function).parameters if callable(function) else ()
        if floats := [name for name in self.signature.floats if name in asked]:
            raise mistake(f"{role} cannot depend on {floats[0]}, which is a run-time value; annotate it as constexpr")
        return _by_name(function, role, given)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments = self.signature.bind(args, kwargs)
        specialised = self.specialised(arguments)
        inputs = [arguments[name] for name in self.signature.tensors]
        if not (mode.enabled and any(map(_requires_grad, inputs))):
            outputs = self._run(arguments, *specialised)
        elif self._backward is None:
            raise GradientError(
                f"kernel {self.name} has no backward, but an input requires grad; give it one, or .detach()"
            )
        else:
            outputs = self._recorded.apply(self, arguments, *inputs)
        return outputs[0] if len(outputs) == 1 else outputs

    @functools.cached_property
    def _recorded(self) -> type[Function]:
        return type(self.name, (_Differentiable,), {})  # so that errors name the kernel

    def specialised(self, arguments: dict[str, Any]) -> tuple[Program, list[Size]]:
        """The program for these shapes, dtypes and constants, and the shapes of its outputs."""
        key = self.signature.key(arguments)
        if key not in self._programs:
            if len(self._programs) >= _MOST_SPECIALISATIONS:
                self._programs.clear()
            self._programs[key] = self._trace(arguments, self.signature.check(arguments, self.dtypes))
        return self._programs[key]

    def _declared_outputs(self, arguments: dict[str, Any], dtype: DType) -> list[tuple[Size, Output]]:
        names = self.signature.outputs
        declared = self._outputs(arguments) if self._outputs else [arguments[self.signature.tensors[0]]] * len(names)
        declared = [declared] if isinstance(declared, Like | Tensor) else declared
        if (
            not isinstance(declared, list | tuple)
            or len(declared) != len(names)
            or not all(isinstance(x, Like | Tensor) for x in declared)
        ):
            raise mistake(f"outputs must give a Like or a tensor for each of {', '.join(names)}, not {declared!r}")
        found = []
        for name, like in zip(names, (x if isinstance(x, Like) else Like(x) for x in declared)):
            model = like.model
            shape, own = (model.shape, model.dtype) if isinstance(model, Tensor) else (Size(as_ints((model,))), dtype)
            found.append((shape, Output(name, Buffer(like.dtype or own, math.prod(shape)), like.fill)))
        return found

    def _trace(self, arguments: dict[str, Any], dtype: DType) -> tuple[Program, list[Size]]:
        count = self._grid(arguments)
        if type(count) is not int or count < 1:
            raise ArgumentError(
                f"kernel {self.name}: the grid must be one program or more, not {count!r}; skip an empty input"
            )
        declared, passed, inputs = self._declared_outputs(arguments, dtype), dict(arguments), []
        for name, value in arguments.items():
            if name in self.signature.tensors:
                inputs.append(Buffer(value.dtype, value.numel()))
                passed[name] = Pointer(name, value.shape, inputs[-1], writable=False)
            elif name in self.signature.floats:
                inputs.append(Buffer(float64 if dtype is float64 else float32, 1))
                passed[name] = Block(values.load(inputs[-1], ix.as_index(0)))
        passed |= {
            out.name: Pointer(out.name, shape, out.buffer, True, out.fill is not None) for shape, out in declared
        }
        recording = self._record(passed, count)
        lane, outputs = recording.lane or ix.var("column", 1), [output for _, output in declared]
        program = Program(self.name, recording.grid, lane, inputs, outputs, recording.stores, recording.accesses)
        program.arguments = {  # what a saved plan needs to make it again
            name: (x.shape, x.dtype) if isinstance(x, Tensor) else 0.0 if name in self.signature.floats else x
            for name, x in arguments.items()
        }
        return program, [shape for shape, _ in declared]

    def _record(self, passed: dict[str, Any], count: int) -> KernelBody:
        outer, tracing.active.recording = tracing.active.recording, KernelBody(ix.var("row", count))
        try:
            if self.function(**passed) is not None:
                raise mistake(f"kernel {self.name} must store its results in its outputs, and return nothing")
            return tracing.active.recording
        except KernelDefinitionError:
            raise
        except Exception as error:
            frame = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(OWN_CODE)][:1]
            where = "".join(f"{f.filename}:{f.lineno}: " for f in frame)
            raise KernelDefinitionError(f"{where}kernel {self.name} raised {error!r} while it was traced") from error
        finally:
            tracing.active.recording = outer

    def _run(self, arguments: dict[str, Any], program: Program, shapes: list[Size]) -> tuple[Tensor, ...]:
        if program.has_float_atomics and execute.assume(_deterministic):
            raise UnsupportedError(
                f"kernel {self.name} uses atomics on floats, whose order varies, so use_deterministic_algorithms "
                "refuses it; reduce within a program instead"
            )
        device = arguments[self.signature.tensors[0]].device
        operands = [_operand(arguments[name], x.dtype, device) for name, x in zip(self._operands, program.inputs)]
        packed: dict[DType, Tensor] = {}
        outputs = []
        for (dtype, start), shape in zip(program.places, shapes):
            if dtype not in packed:
                packed[dtype] = _launched(program, operands, dtype, device)
            outputs.append(new_tensor(packed[dtype].storage, layout_of(shape, dtype, device), start))
        return tuple(outputs)


def _operand(x: Tensor | float, dtype: DType, device: Device) -> Tensor:
    if not isinstance(x, Tensor):
        return full((), x, dtype=dtype, device=device)
    return x if x.layout.contiguous else execute.copy(x)


def _launched(program: Program, operands: list[Tensor], dtype: DType, device: Device) -> Tensor:
    """The outputs of one dtype, end to end."""
    if not execute.assume(_is_checking):
        return execute.run(program, operands, (dtype, device))
    execute.refuse_capture(f"the kernel {program.name}, which checking mode interprets,", "turn that off")
    return execute.from_host(interpret(program, [execute.to_host(x) for x in operands], dtype, True), device)


def _deterministic() -> bool:
    return settings.deterministic


def _is_checking() -> bool:
    return _checking.on


class _Differentiable(Function):
    @staticmethod
    def forward(ctx: Any, kernel: UserKernel, arguments: dict[str, Any], *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs = kernel._run(arguments, *kernel.specialised(arguments))
        ctx.kernel, ctx.others = kernel, {name: x for name, x in arguments.items() if not isinstance(x, Tensor)}
        ctx.save_for_backward(*inputs, *outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Any, ...]:
        signature = ctx.kernel.signature
        named = dict(zip([*signature.tensors, *signature.outputs], ctx.saved_tensors))
        shares = ctx.kernel._backward(named | ctx.others, *gradients)
        return None, None, *(shares if isinstance(shares, tuple | list) else [shares])
