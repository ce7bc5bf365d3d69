"""Lets einops work on our tensors. It finds a backend by looking through the subclasses of its own base class."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from einops._backends import AbstractBackend

import autodiff
from autodiff import Tensor


class AutodiffBackend(AbstractBackend):
    framework_name = "autodiff"

    def is_appropriate_type(self, tensor: Any) -> bool:
        return isinstance(tensor, Tensor)

    def is_float_type(self, x: Tensor) -> bool:
        return x.dtype.is_floating_point

    def to_numpy(self, x: Tensor) -> Any:
        return x.numpy(force=True)

    def transpose(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return x.permute(axes)

    def reduce(self, x: Tensor, operation: str, axes: Sequence[int]) -> Tensor:
        if operation == "prod":  # which takes one dimension at a time
            return x.movedim(tuple(axes), tuple(range(len(axes)))).flatten(0, len(axes) - 1).prod(0)
        return getattr(x, {"min": "amin", "max": "amax"}.get(operation, operation))(tuple(axes))

    def add_axis(self, x: Tensor, new_position: int) -> Tensor:
        return x.unsqueeze(new_position)

    def tile(self, x: Tensor, repeats: Sequence[int]) -> Tensor:
        return x.repeat(repeats)

    def stack_on_zeroth_dimension(self, tensors: list[Tensor]) -> Tensor:
        return autodiff.stack(tensors)

    def concat(self, tensors: list[Tensor], axis: int) -> Tensor:
        return autodiff.cat(tensors, axis)

    def einsum(self, pattern: str, *operands: Tensor) -> Tensor:
        return autodiff.einsum(pattern, *operands)
