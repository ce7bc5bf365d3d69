"""Jacobians, Hessians and their products with vectors, for functions of a tensor or a tuple of tensors.

Results are tracked only with `create_graph=True`. With `strict=True`, a result that is zero because nothing connects
the two sides is an error. `vectorize` is a performance hint.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from autodiff.autograd.functional.linear import Derivative, or_zeros
from autodiff.base import trees
from autodiff.functions.creation import ones_like
from dispatch.errors import ArgumentError, GradientError, ShapeError

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor

__all__ = ["hessian", "hvp", "jacobian", "jvp", "vhp", "vjp"]


def _derivative(operation: str, func: Callable[..., Any], inputs: Any, create_graph: bool) -> Derivative:
    return Derivative(operation, func, inputs if isinstance(inputs, tuple) else (inputs,), create_graph=create_graph)


def _vectors(derivative: Derivative, like: Any, v: Any, role: str) -> list[Tensor]:
    if v is not None:
        return derivative.vectors(trees.leaves(like), trees.leaves(v), role)
    if [x.layout.size for x in trees.leaves(like)] != [1]:
        raise ArgumentError(f"{derivative.operation}: v can be left out only for a single {role} with one element")
    return [ones_like(x) for x in trees.leaves(like)]


def _check_connected(operation: str, found: Sequence[Tensor | None], role: str, strict: bool) -> None:
    for position, value in enumerate(found):
        if strict and value is None:
            raise GradientError(f"{operation}: nothing connects {role} {position} to the other side; use strict=False")


def _is_forward(operation: str, strategy: str) -> bool:
    if strategy not in ("reverse-mode", "forward-mode"):
        raise ArgumentError(f"{operation}: the strategy must be 'reverse-mode' or 'forward-mode', not {strategy!r}")
    return strategy == "forward-mode"


def vjp(
    func: Callable[..., Any], inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False
) -> tuple[Any, Any]:
    """`func`'s output, and `v` times its Jacobian."""
    derivative = _derivative("vjp", func, inputs, create_graph)
    found = derivative.pull(_vectors(derivative, derivative.output, v, "output"), create_graph)
    _check_connected("vjp", found, "input", strict)
    return derivative.released(derivative.output), trees.filled(inputs, or_zeros(found, derivative.inputs))


def jvp(
    func: Callable[..., Any], inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False
) -> tuple[Any, Any]:
    """`func`'s output, and its Jacobian times `v`."""
    derivative = _derivative("jvp", func, inputs, create_graph)
    found = derivative.pusher()(_vectors(derivative, inputs, v, "input"), create_graph)
    _check_connected("jvp", found, "output", strict)
    return derivative.released(derivative.output), trees.filled(derivative.output, or_zeros(found, derivative.outputs))


def jacobian(
    func: Callable[..., Any],
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    strategy: str = "reverse-mode",
) -> Any:
    """Blocks indexed by output and then by input, where either is a tuple."""
    forward = _is_forward("jacobian", strategy)
    derivative = _derivative("jacobian", func, inputs, create_graph)
    blocks = derivative.jacobian(create_graph, forward=forward)
    for row in blocks:
        _check_connected("jacobian", row, "input", strict)
    return trees.filled(derivative.output, [trees.filled(inputs, row) for row in derivative.dense(blocks)])


def _gradient_of(operation: str, func: Callable[..., Any], inputs: Any, strict: bool, values: list[Any]) -> Any:
    """The function that gives a scalar function's gradient, and leaves its value in `values`."""

    def gradient(*arguments: Tensor) -> Any:
        derivative = Derivative(operation, func, arguments, create_graph=True)
        if [x.layout.size for x in derivative.outputs] != [1] or derivative.output is not derivative.outputs[0]:
            raise ShapeError(f"{operation}: the function must return a tensor with one element; take .sum()")
        values.append(derivative.output)
        found = derivative.pull([ones_like(derivative.output)], create_graph=True)
        _check_connected(operation, found, "input", strict)
        return trees.filled(inputs, or_zeros(found, arguments))

    return gradient


def hessian(
    func: Callable[..., Any],
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    outer_jacobian_strategy: str = "reverse-mode",
) -> Any:
    """The second derivatives of a scalar function, in blocks indexed twice by input if that is a tuple."""
    gradient = _gradient_of("hessian", func, inputs, strict, [])
    return jacobian(gradient, inputs, create_graph, strict, vectorize, outer_jacobian_strategy)


def vhp(
    func: Callable[..., Any], inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False
) -> tuple[Any, Any]:
    """A scalar function's value, and `v` times its Hessian."""
    values: list[Tensor] = []
    _, product = vjp(_gradient_of("vhp", func, inputs, strict, values), inputs, v, create_graph, strict)
    return values[0] if create_graph else values[0].detach(), product


def hvp(
    func: Callable[..., Any], inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False
) -> tuple[Any, Any]:
    """A scalar function's value, and its Hessian times `v`. `vhp` is cheaper, and equal for a smooth function."""
    values: list[Tensor] = []
    _, product = jvp(_gradient_of("hvp", func, inputs, strict, values), inputs, v, create_graph, strict)
    return values[0] if create_graph else values[0].detach(), product
