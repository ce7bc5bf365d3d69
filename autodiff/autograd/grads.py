"""A tensor's `.grad`, which a compiled step watches while it is captured and leaves in its own memory after."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Protocol

from dispatch import execute
from dispatch.errors import ArgumentError
from dispatch.tensor import DispatchTensor

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor


class Journal(Protocol):
    """Stands in for every `.grad` during capture."""

    def read(self, tensor: Tensor) -> Tensor | None: ...
    def write(self, tensor: Tensor, grad: Tensor | None) -> None: ...


class _Watching(threading.local):
    journal: Journal | None = None


watching = _Watching()


class Loan:
    """The gradients that one plan leaves behind. While it is intact, a replay need not set them again."""

    intact = False


class Lent:
    """A gradient in a plan's memory, which the next replay overwrites. It is copied out when first read."""

    __slots__ = ("loan", "tensor")

    def __init__(self, tensor: Tensor | None, loan: Loan) -> None:
        self.tensor, self.loan = tensor, loan


def stored(tensor: Tensor) -> Tensor | None:
    """The real `.grad`, whether or not a capture is under way."""
    grad = getattr(tensor, "_grad", None)
    if isinstance(grad, Lent):
        with execute.capturing(None):
            grad = None if grad.tensor is None else execute.copy(grad.tensor)
        store(tensor, grad)
    return grad


def exists(tensor: Tensor) -> bool:
    """Whether `.grad` is set, without copying it out."""
    grad = getattr(tensor, "_grad", None)
    return (grad.tensor if isinstance(grad, Lent) else grad) is not None


def store(tensor: Tensor, grad: Tensor | Lent | None) -> None:
    if isinstance(old := getattr(tensor, "_grad", None), Lent):
        old.loan.intact = False
    tensor._grad = grad


def read(tensor: Tensor) -> Tensor | None:
    return stored(tensor) if watching.journal is None else watching.journal.read(tensor)


def write(tensor: Tensor, grad: Tensor | None) -> None:
    if grad is not None and not (isinstance(grad, DispatchTensor) and grad.layout.dense is tensor.layout.dense):
        fits = isinstance(grad, DispatchTensor) and all(
            getattr(grad, fact) == getattr(tensor, fact) for fact in ("shape", "dtype", "device")
        )
        if not fits:
            given = f"{grad.layout} on {grad.device}" if isinstance(grad, DispatchTensor) else type(grad).__name__
            raise ArgumentError(f".grad must be None or a {tensor.layout} on {tensor.device}, not {given}")
    if watching.journal is None:
        store(tensor, grad)
    else:
        watching.journal.write(tensor, grad)
