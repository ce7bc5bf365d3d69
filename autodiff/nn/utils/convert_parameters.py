"""A model's parameters as one vector, and back."""

from __future__ import annotations

from collections.abc import Iterable

from autodiff.functions.shapes import cat
from autodiff.nn.functional.arguments import require_shape
from autodiff.tape.modes import no_grad
from autodiff.tensor_class import Tensor


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    """All the elements, one parameter after another."""
    return cat([parameter.flatten() for parameter in parameters])


@no_grad()
def vector_to_parameters(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    """Copy a vector's elements into the parameters, in the same order."""
    targets = list(parameters)
    sizes = [target.numel() for target in targets]
    require_shape("vector_to_parameters", "the vector", vec, (sum(sizes),))
    for target, part in zip(targets, vec.split(sizes)):
        target.copy_(part.reshape(target.shape))
