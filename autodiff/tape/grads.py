"""A tensor's `.grad`, which a compiled step watches while it is captured and leaves in its own memory after."""

from __future__ import annotations

import threading
from collections.abc import Callable, Container
from typing import TYPE_CHECKING, Any

from autodiff.base.variants import SparseBase
from autodiff.tape.composites.patches import tensor_methods
from dispatch import execute
from dispatch.errors import ArgumentError
from dispatch.tensor import DispatchTensor

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor


def is_plain(tensor: Tensor) -> bool:
    """Whether a composite may bypass the tensor's methods, and write its `.grad` without counting a `.data` write."""
    grad = getattr(tensor, "_stored_grad", None)
    is_alias = isinstance(grad, DispatchTensor) and grad.origin is not None and grad.origin.alias is not None
    return not (is_alias or tensor_methods.are_overridden(type(tensor)))


class Journal:
    """Notes each `.grad` that a captured call reads before writing it, and each `.grad` that it writes.

    `found` may substitute another tensor for a `.grad` that is read. In a `dry` run, nothing is really written.
    """

    def __init__(self, found: Callable[[Tensor | None], Tensor | None], dry: bool = False) -> None:
        self._found, self._dry = found, dry
        self.found: dict[Tensor, Tensor | None] = {}
        self.written: dict[Tensor, Tensor | None] = {}

    def read(self, tensor: Tensor) -> Tensor | None:
        if tensor not in self.written and tensor not in self.found:
            if (grad := stored(tensor)) is not None and grad.is_sparse:
                _refuse_sparse()
                return grad
            self.found[tensor] = self._found(grad)
        if not self._dry:
            return stored(tensor)
        return self.written[tensor] if tensor in self.written else self.found[tensor]

    def write(self, tensor: Tensor, grad: Tensor | None) -> None:
        self.written[tensor] = grad
        if not self._dry:
            store(tensor, grad)

    def forget_all_but(self, ids: Container[int]) -> None:
        """Let go of the tensors that the call made, and of all that it wrote."""
        self.found, self.written = {x: grad for x, grad in self.found.items() if id(x) in ids}, {}


def _refuse_sparse() -> None:
    execute.refuse_capture("a sparse .grad", "make the embedding with sparse=False, and use Adam")


class _Watching(threading.local):
    journal: Journal | None = None


watching = _Watching()


class Lease:
    """The gradients that one plan leaves behind. While it is intact, a replay need not set them again."""

    intact = False


class Lent:
    """A gradient in a plan's memory, which the next replay overwrites. It is copied out when first read."""

    __slots__ = ("lease", "tensor", "version")

    def __init__(self, tensor: Tensor | None, lease: Lease, version: int | None) -> None:
        self.tensor, self.lease, self.version = tensor, lease, version

    def copied(self) -> Tensor | None:
        if self.tensor is None:
            return None
        with execute.capturing(None):
            grad = execute.copy(self.tensor)
        grad.storage.writes = self.version
        return grad


def stored(tensor: Tensor) -> Tensor | None:
    """The real `.grad`, whether or not a capture is under way."""
    grad = getattr(tensor, "_stored_grad", None)
    if isinstance(grad, Lent):
        store(tensor, grad := grad.copied())
    return grad


def exists(tensor: Tensor) -> bool:
    """Whether `.grad` is set, without copying it out."""
    grad = getattr(tensor, "_stored_grad", None)
    return (grad.tensor if isinstance(grad, Lent) else grad) is not None


def store(tensor: Tensor, grad: Tensor | Lent | None) -> None:
    if isinstance(old := getattr(tensor, "_stored_grad", None), Lent):
        old.lease.intact = False
    tensor._stored_grad = grad


def read(tensor: Tensor) -> Tensor | None:
    return stored(tensor) if watching.journal is None else watching.journal.read(tensor)


def write(tensor: Tensor, grad: Tensor | None) -> None:
    if grad is not None and not (isinstance(grad, DispatchTensor) and grad.layout.dense is tensor.layout.dense):
        is_sparse = isinstance(grad, SparseBase) and grad.is_sparse
        fits = (is_sparse or isinstance(grad, DispatchTensor)) and all(
            getattr(grad, fact) == getattr(tensor, fact) for fact in ("shape", "dtype", "device")
        )
        if not fits:
            given = f"{grad.layout} on {grad.device}" if isinstance(grad, DispatchTensor) else type(grad).__name__
            raise ArgumentError(f".grad must be None or a {tensor.layout} on {tensor.device}, not {given}")
        if is_sparse:
            _refuse_sparse()
    if watching.journal is None:
        store(tensor, grad)
    else:
        watching.journal.write(tensor, grad)


def zero(tensor: Tensor) -> None:
    """Fill a `.grad` with zeros. It stays the same object unless it has a history, so that a step can be replayed."""
    if (grad := tensor.grad) is not None:
        if grad.requires_grad:
            tensor.grad = grad = grad.detach()
        grad.zero_()


def elements(tensor: Tensor) -> Tensor | None:
    """The dense tensor that holds each element of a `.grad` once, to be measured or scaled in place."""
    grad: Any = tensor.grad
    if grad is None or not grad.is_sparse:
        return grad
    tensor.grad = grad = grad.coalesce()
    return grad.values()
