"""Making, converting, viewing and rearranging complex tensors. Nothing here computes with their values."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff.autograd.engine import listed
from autodiff.base import trees
from autodiff.base.variants import unpaired
from autodiff.complex.operands import home_of, is_complex, joined, pairs_of, result_type
from autodiff.complex.tensor import paired
from autodiff.functions import creation
from autodiff.functions.creation.filled import Options, finished, placement
from autodiff.tape import mutation
from autodiff.tape.record import apply, apply_view
from autodiff.tensor_class import Tensor
from dispatch import dtypes
from dispatch import primitives as P
from dispatch.devices import DeviceLike
from dispatch.dtypes import DType
from dispatch.errors import GradientError
from dispatch.layout import Shape
from dispatch.wording import not_for_complex

# New tensors


def full(shape: Shape, value: Any, options: Options) -> Tensor:
    dtype, device = placement(options, result_type(value))
    if not dtype.is_complex:
        raise not_for_complex()
    return finished(paired(pairs_of(value, dtype, device).expand(*shape, 2).clone()), options)


def _part(data: Any, name: str) -> Any:
    """The real or imaginary part of all that nested sequences hold."""
    if isinstance(data, list | tuple):
        return [_part(item, name) for item in data]
    if isinstance(data, Tensor):
        return getattr(data, name) if name == "real" or data.is_complex() else data.new_zeros(data.shape)
    return getattr(data if isinstance(data, int | float | complex) else np.asarray(data), name)


def tensor(data: Any, dtype: DType | None, device: DeviceLike | None) -> Tensor:
    if dtype is not None and not dtype.is_complex:
        raise not_for_complex("a tensor of a real dtype")
    real = creation.tensor(_part(data, "real"), dtype and dtype.to_real(), device)
    return joined(real, creation.tensor(_part(data, "imag"), real.dtype, device))


def from_numpy(array: np.ndarray) -> Tensor:
    return paired(creation.from_numpy(array[..., None].view(array.real.dtype)))


def cast(x: Tensor, dtype: DType) -> Tensor:
    if dtype is dtypes.bool:
        return x.real.bool() | x.imag.bool()
    if not dtype.is_complex:
        raise not_for_complex(f"converting to {dtype.name}")
    return paired(unpaired(x).to(dtype.to_real(), copy=True) if x.is_complex() else pairs_of(x, dtype, x.device))


# Views


def _viewing(view: P.View, on_pairs: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def form(z: Tensor, *attrs: Any) -> Tensor:
        pairs = unpaired(z)
        real, _ = P.select.restride(pairs.layout, (pairs.ndim - 1, 0))
        view.restride(real, attrs)  # so that an error shows the user's shapes
        return paired(on_pairs(pairs, *attrs))

    return form


_ON_PAIRS: dict[P.View, Callable[..., Tensor]] = {
    P.reshape: lambda pairs, shape: apply_view(P.reshape, pairs, ((*shape, 2),)),
    P.expand: lambda pairs, shape: apply_view(P.expand, pairs, ((*shape, 2),)),
    P.permute: lambda pairs, order: apply_view(P.permute, pairs, ((*order, len(order)),)),
    P.slice: lambda pairs, *attrs: apply_view(P.slice, pairs, attrs),
    P.select: lambda pairs, *attrs: apply_view(P.select, pairs, attrs),
    P.unfold: lambda pairs, *attrs: apply_view(P.unfold, pairs, attrs).mT,
    P.diagonal: lambda pairs: apply_view(P.diagonal, pairs.movedim(-1, 0)).movedim(0, -1),
}
VIEWS = {view: _viewing(view, on_pairs) for view, on_pairs in _ON_PAIRS.items()}

# Rearranging and writing


def concat(*arguments: Any) -> Tensor:
    *parts, dim = arguments
    dtype, device = functools.reduce(dtypes.promote, (x.dtype for x in parts)), home_of(parts)
    P.concat.check(tuple(x.real.layout for x in parts), (dim,))
    return paired(apply(P.concat, [pairs_of(x, dtype, device) for x in parts], (dim,)))


def pad(z: Tensor, value: Any, padding: P.Padding) -> Tensor:
    if not z.is_complex():
        raise not_for_complex("padding a real tensor")
    return joined(apply(P.pad, (z.real, value.real), (padding,)), apply(P.pad, (z.imag, value.imag), (padding,)))


def indexed(primitive: P.Primitive, z: Tensor, index: Tensor, *rest: Any) -> Tensor:
    """A gather or a scatter, which takes both parts from the same place."""
    *sources, dim = rest
    if not all(x.is_complex() for x in (z, *sources)) or index.is_complex():
        raise not_for_complex(primitive.name)
    both = index.unsqueeze(-1).expand(*index.shape, 2)
    return paired(apply(primitive, (unpaired(z), both, *map(unpaired, sources)), (dim,)))


def assign(target: Tensor, value: Tensor, operation: str) -> Tensor:
    mutation.assign(unpaired(target), pairs_of(value, target.dtype, target.device), operation)
    return target


def seeds(outputs: list[Any], given: Any) -> tuple[list[Any], list[Any]]:
    """The outputs of a backward pass and their gradients, with pairs for the complex ones."""
    gradients = [None] * len(outputs) if given is None else listed(given)
    for output, gradient in zip(outputs, gradients):
        if is_complex(output) and not (isinstance(gradient, Tensor) and gradient.is_complex()):
            raise GradientError(
                f"backward needs a real loss, not a {output.layout}; take .real or .abs(), or pass a complex gradient"
            )
    return trees.mapped(unpaired, (outputs, gradients))
