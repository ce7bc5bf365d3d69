"""Derivatives as transformations of functions. They nest, and fill no leaf's `.grad`.

Arguments and outputs may be tensors nested in tuples, lists and dicts.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from autodiff.autograd.batching import vmap
from autodiff.autograd.batching.scanning import scan
from autodiff.autograd.functional.linear import Derivative, or_zeros
from autodiff.base import trees
from autodiff.functions.creation import ones_like
from autodiff.functions.shapes import stack
from autodiff.tensor_class import Tensor
from dispatch.errors import ArgumentError, DTypeError, GradientError, ShapeError

__all__ = [
    "functional_call",
    "grad",
    "grad_and_value",
    "hessian",
    "jacfwd",
    "jacrev",
    "jvp",
    "scan",
    "stack_module_state",
    "vjp",
    "vmap",
]

Argnums = int | tuple[int, ...]
Transformed = Callable[..., Any]


def _by_arguments(
    operation: str, func: Transformed, argnums: Argnums, has_aux: bool, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Derivative, Any]:
    """The derivative by the arguments at `argnums`, and those arguments as a result should be nested."""
    given = argnums if isinstance(argnums, tuple) else (argnums,)
    if not given or not all(isinstance(n, int) and -len(args) <= n < len(args) for n in given):
        raise ArgumentError(f"{operation}: argnums={argnums!r} must choose among the {len(args)} positional arguments")
    positions = [n % len(args) for n in given]
    if len(set(positions)) != len(positions):
        raise ArgumentError(f"{operation}: argnums={argnums!r} names one argument twice")

    def partial(*chosen: Any) -> Any:
        replaced = dict(zip(positions, chosen))
        return func(*[replaced.get(position, x) for position, x in enumerate(args)], **kwargs)

    derivative = Derivative(operation, partial, [args[position] for position in positions], has_aux=has_aux)
    return derivative, derivative.arguments if isinstance(argnums, tuple) else derivative.arguments[0]


def grad_and_value(func: Transformed, argnums: Argnums = 0, has_aux: bool = False) -> Transformed:
    """A function that gives `(gradient, value)`, or `(gradient, (value, aux))`, of a function with a 0-d result."""

    def transformed(*args: Any, **kwargs: Any) -> Any:
        derivative, nesting = _by_arguments("grad", func, argnums, has_aux, args, kwargs)
        value = derivative.output
        if not isinstance(value, Tensor) or value.ndim:
            given = value.layout if isinstance(value, Tensor) else type(value).__name__
            raise ShapeError(f"grad: the function must return a 0-d tensor, not a {given}; use jacrev, vjp or has_aux")
        found = or_zeros(derivative.pull([ones_like(value)], retain_graph=False), derivative.inputs)
        return trees.filled(nesting, found), derivative.released((value, derivative.aux) if has_aux else value)

    return transformed


def grad(func: Transformed, argnums: Argnums = 0, has_aux: bool = False) -> Transformed:
    """A function that gives the gradient, or `(gradient, aux)`, of a function with a 0-d result."""
    both = grad_and_value(func, argnums, has_aux)

    def transformed(*args: Any, **kwargs: Any) -> Any:
        gradient, value = both(*args, **kwargs)
        return (gradient, value[1]) if has_aux else gradient

    return transformed


def vjp(func: Transformed, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`(output, pull)`, and `aux` if there is one. `pull(cotangents)` gives a gradient for each primal."""
    derivative = Derivative("vjp", func, primals, has_aux=has_aux)

    def pull(cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None) -> tuple[Any, ...]:
        found = derivative.pull(derivative.vectors(derivative.output, cotangents, "output"), create_graph, retain_graph)
        return trees.filled(primals, or_zeros(found, derivative.inputs))

    output, aux = derivative.released((derivative.output, derivative.aux))
    return (output, pull, aux) if has_aux else (output, pull)


def jvp(
    func: Transformed, primals: tuple[Any, ...], tangents: Any, *, strict: bool = False, has_aux: bool = False
) -> tuple[Any, ...]:
    """`(output, its derivative along tangents)`, and `aux` if there is one."""
    if not isinstance(primals, tuple):
        raise DTypeError(f"jvp: primals must be a tuple of arguments, not a {type(primals).__name__}; write (x,)")
    derivative = Derivative("jvp", func, primals, has_aux=has_aux)
    found = derivative.pusher()(derivative.vectors(primals, tangents, "input"))
    if strict and any(value is None for value in found):
        raise GradientError("jvp: an output does not depend on the inputs; use strict=False for zeros")
    output, aux = derivative.released((derivative.output, derivative.aux))
    pushed = trees.filled(derivative.output, or_zeros(found, derivative.outputs))
    return (output, pushed, aux) if has_aux else (output, pushed)


def _jacobian(
    operation: str, func: Transformed, argnums: Argnums, has_aux: bool, forward: bool, chunk_size: int | None = None
) -> Transformed:
    def transformed(*args: Any, **kwargs: Any) -> Any:
        derivative, nesting = _by_arguments(operation, func, argnums, has_aux, args, kwargs)
        rows = derivative.dense(derivative.jacobian(forward=forward, chunk_size=chunk_size))
        blocks = trees.filled(derivative.output, [trees.filled(nesting, row) for row in rows])
        return (blocks, derivative.released(derivative.aux)) if has_aux else blocks

    return transformed


def jacrev(
    func: Transformed, argnums: Argnums = 0, *, has_aux: bool = False, chunk_size: int | None = None
) -> Transformed:
    """A function that gives the Jacobian, by a backward pass under `vmap`, `chunk_size` rows at a time."""
    return _jacobian("jacrev", func, argnums, has_aux, False, chunk_size)


def jacfwd(func: Transformed, argnums: Argnums = 0, has_aux: bool = False, *, randomness: str = "error") -> Transformed:
    """A function that gives the Jacobian, by a forward pass under `vmap`. Every input element sees the same draws."""
    if randomness not in ("error", "same"):
        raise ArgumentError(f"jacfwd runs the function once, so its randomness cannot be {randomness!r}; use 'same'")
    return _jacobian("jacfwd", func, argnums, has_aux, forward=True)


def hessian(func: Transformed, argnums: Argnums = 0) -> Transformed:
    """A function that gives the second derivatives."""
    return jacrev(jacrev(func, argnums), argnums)


def functional_call(
    module: Any,
    parameter_and_buffer_dicts: Mapping[str, Tensor] | Sequence[Mapping[str, Tensor]],
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """Call `module` with the named parameters and buffers replaced for that one call."""
    places = {
        f"{prefix}.{name}" if prefix else name: (members, name)
        for prefix, part in module.named_modules(remove_duplicate=False)
        for members in (part._parameters, part._buffers)
        for name in members
    }
    originals = {path: members[name] for path, (members, name) in places.items()}
    given = _merged(parameter_and_buffer_dicts)
    values = _tied(given, originals) if tie_weights else given
    unknown = [path for path in values if path not in places]
    missing = [path for path, original in originals.items() if strict and original is not None and path not in values]
    if unknown or missing:
        raise ArgumentError(f"functional_call: {type(module).__name__} has no {unknown}, and was not given {missing}")
    try:
        for path, value in values.items():
            members, name = places[path]
            members[name] = value
        return module(*(() if args is None else args if isinstance(args, tuple) else (args,)), **kwargs or {})
    finally:
        for path in values:
            members, name = places[path]
            if isinstance(parameter_and_buffer_dicts, dict) and path in given and members[name] is not given[path]:
                parameter_and_buffer_dicts[path] = members[name]  # the module assigned a new buffer
        for path in values:
            members, name = places[path]
            members[name] = originals[path]


def stack_module_state(models: Sequence[Any]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The parameters and the buffers of modules of one class, each stacked, for `functional_call` under `vmap`."""
    if len({(type(model), model.training) for model in models}) != 1:
        raise ArgumentError("stack_module_state needs one or more modules, all of one class and in one mode")

    def stacked(members: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        if any(found.keys() != members[0].keys() for found in members):
            raise ArgumentError("stack_module_state: the modules must have the same parameters and buffers")
        return {
            name: stack([found[name].detach() for found in members]).requires_grad_(first.requires_grad)
            for name, first in members[0].items()
        }

    return stacked([dict(x.named_parameters()) for x in models]), stacked([dict(x.named_buffers()) for x in models])


def _merged(dicts: Mapping[str, Tensor] | Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    merged: dict[str, Tensor] = {}
    for part in [dicts] if isinstance(dicts, Mapping) else dicts:
        for path, value in part.items():
            if path in merged:
                raise ArgumentError(f"functional_call: {path!r} is in more than one of the dictionaries")
            if not isinstance(value, Tensor | None):
                raise DTypeError(f"functional_call: {path!r} must be a tensor, not {type(value).__name__}")
            merged[path] = value
    return merged


def _tied(given: dict[str, Tensor], originals: dict[str, Tensor | None]) -> dict[str, Tensor]:
    """`given`, with each value under every name of the tensor that it replaces."""
    chosen: dict[int, Tensor] = {}
    for path, value in given.items():
        if originals.get(path) is not None and chosen.setdefault(id(originals[path]), value) is not value:
            raise ArgumentError(f"functional_call: {path!r} is tied, but got a value of its own; use tie_weights=False")
    return given | {path: chosen[id(original)] for path, original in originals.items() if id(original) in chosen}
