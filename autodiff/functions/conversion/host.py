"""A tensor as a NumPy array, as Python numbers, or as a pickle."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

import numpy as np

from autodiff.base.variants import Paired, complex_form
from autodiff.tape.modes import is_grad_enabled
from autodiff.tape.record import apply_view
from dispatch import execute
from dispatch import primitives as P
from dispatch.devices import CPU, Device
from dispatch.dtypes import Category
from dispatch.errors import DTypeError, GradientError, ShapeError
from dispatch.registry import backend_for
from dispatch.storages.pending import Loan
from dispatch.tensor import DISABLED, Checkpointing, DispatchTensor, new_tensor

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor


def numpy(self: Tensor, *, force: bool = False) -> np.ndarray:
    """An array that shares a CPU tensor's memory. With `force`, any tensor is detached and brought to the CPU."""
    execute.refuse_capture(".numpy()", "return the tensor, and read it outside")
    if force and self.device is not CPU:
        return execute.to_host(self)
    if self.device is not CPU:
        raise DTypeError(f"NumPy cannot read a tensor on {self.device}; use .cpu().numpy()")
    if self.requires_grad and is_grad_enabled() and not force:
        raise GradientError("NumPy cannot take a tensor that requires grad; use .detach().numpy()")
    loan = execute.lend(self)
    array = on_loan(backend_for(CPU).alias((self.storage.buffer, self.offset), self.layout), loan)
    if self.storage.refusal:
        array.flags.writeable = False
    return array


def on_loan(array: Any, loan: Loan) -> np.ndarray:
    """A new array on the same memory. Its base is `loan`, which therefore lives until every view of it is gone."""
    loan.array, loan.__array_struct__ = array, array.__array_struct__
    shared = np.asarray(loan)
    return shared if shared.dtype == array.dtype else shared.view(array.dtype)  # the interface has no bfloat16


def as_array(self: Tensor, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    """What `numpy.asarray` calls."""
    return np.array(numpy(self), dtype, copy=copy)


def from_array(self: Tensor, array: Any, context: Any = None, return_scalar: bool = False) -> Tensor:
    """What NumPy calls on the result of a function such as `numpy.exp(tensor)`."""
    return execute.from_host(np.asarray(array), CPU)


def item(self: Tensor) -> Any:
    """The one element, as a Python number."""
    if self.layout.size != 1:
        raise ShapeError(f"a {self.layout} is not one number; index it, or reduce it with .sum(), .any() or .all()")
    return execute.to_host(self, ".item(), or a tensor used as a Python number or condition,").item()


def tolist(self: Tensor) -> Any:
    """The elements as nested lists of Python numbers."""
    return execute.to_host(self, ".tolist()").tolist()


def as_index(self: Tensor) -> int:
    """What Python calls to use a tensor as an index or a size."""
    if self.dtype.category > Category.INTEGER or self.layout.size != 1:
        raise DTypeError(f"only an integer tensor of one element can stand for an integer, not a {self.layout}")
    return int(item(self))


def adopt(cls: type[Tensor], values: Tensor, checkpointing: Checkpointing | None = None) -> Tensor:
    """A leaf of any tensor class that shares `values`' storage, enabled if `checkpointing` is given."""
    if isinstance(values, Paired):
        result = complex_form("adopt", cls, values)
    else:
        result = object.__new__(cls)
        result.storage, result.layout, result.offset = values.storage, values.layout, values.offset
        result.context, result.origin = DISABLED, None
    return result.requires_grad_(checkpointing=checkpointing) if checkpointing else result


def as_subclass(self: Tensor, cls: type[Tensor]) -> Tensor:
    """A view of all of this tensor that is an instance of `cls`. Gradients flow through it."""
    if not (isinstance(cls, type) and issubclass(cls, DispatchTensor)):
        raise DTypeError(f"as_subclass takes Tensor or a subclass of it, not {cls!r}")
    view = apply_view(P.expand, self, (self.layout.shape,))
    result = adopt(cls, view)
    result.context, result.origin = view.context, view.origin
    return result


def make_subclass(cls: type[Tensor], data: Tensor, require_grad: bool = False) -> Tensor:
    """A leaf of the class `cls` that shares the storage of `data`."""
    return adopt(cls, data, "none" if require_grad else None)


def unpickled(cls: type[Tensor], array: np.ndarray, device: Device, checkpointing: Checkpointing | None) -> Tensor:
    """The tensor that `pickled` describes."""
    return adopt(cls, execute.from_host(array, device), checkpointing)


def pickled(self: Tensor) -> tuple[Any, ...]:
    """What `pickle` calls. The values, the device and the context are kept; the history and `.grad` are not."""
    facts = (type(self), execute.to_host(self, "pickling a tensor"), self.device, self.autodiff.checkpointing)
    return unpickled, facts, vars(self) or None


def shallow_copy(self: Tensor) -> Tensor:
    """What `copy.copy` calls: a leaf that shares the storage."""
    result = adopt(type(self), self, self.autodiff.checkpointing)
    vars(result).update(vars(self))
    return result


def deep_copy(self: Tensor, memo: dict[int, Any]) -> Tensor:
    """What `copy.deepcopy` calls. Tensors that share a storage get copies that share one."""
    if not self.is_leaf:
        raise GradientError(f"a {self.layout} with a history cannot be deep-copied; use .clone() or .detach()")
    if id(self.storage) not in memo:
        whole = execute.copy(new_tensor(self.storage, self.storage.layout))
        memo[id(self.storage)] = (whole.storage, self.storage)  # the original stays alive, so its id is not reused
    values = new_tensor(memo[id(self.storage)][0], self.layout, self.offset)
    result = memo[id(self)] = adopt(type(self), values, self.autodiff.checkpointing)
    if self.grad is not None:
        result.grad = copy.deepcopy(self.grad, memo)
    vars(result).update(copy.deepcopy(vars(self), memo))
    return result
