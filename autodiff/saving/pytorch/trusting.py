"""Really unpickles a checkpoint, which runs whatever code it names. PyTorch's names give this project's objects."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import autodiff
from autodiff.nn.modules.module import Module
from autodiff.nn.parameter import Parameter
from autodiff.saving.pytorch import allowed, layers, tensors
from autodiff.saving.pytorch.records import full_name
from autodiff.tensor_class import Tensor
from dispatch.errors import FileFormatError
from dispatch.wording import is_from_torch


class Trust(NamedTuple):
    """The caller's leave to run a file's code, with the unpickler's options for files from Python 2."""

    encoding: str = "utf-8"
    errors: str = "strict"
    fix_imports: bool = True


def _of_class(rebuild: Callable[..., Tensor], kind: type[Tensor], arguments: Any, attributes: Any) -> Tensor:
    return tensors.of_class(kind, rebuild(*arguments), attributes)


_STAND_INS: dict[str, Any] = {
    **{name: value for name, value in (allowed.CONSTANTS | allowed.CALLS).items() if name.startswith("torch.")},
    **{name: allowed.CALLS[name] for name in ("pathlib.PosixPath", "pathlib.WindowsPath")},
    "torch.Tensor": Tensor,
    "torch.nn.parameter.Parameter": Parameter,
    "torch._tensor._rebuild_from_type_v2": _of_class,
    "torch._C._VariableFunctionsClass": autodiff,  # `torch.relu` and its like are pickled as attributes of this
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], resolve: Callable[[Any], Any], trust: Trust) -> None:
        super().__init__(file, **trust._asdict())
        self._resolve = resolve

    def persistent_load(self, pid: Any) -> Any:
        return self._resolve(pid)

    def find_class(self, module: str, name: str) -> Any:
        dotted = full_name(module, name)
        if dotted in _STAND_INS:
            return _STAND_INS[dotted]
        if not dotted.startswith("torch."):
            return self._imported(module, name)
        if (found := layers.stand_in(module, name)) is None:
            raise FileFormatError(
                f"it refers to {dotted}, which nothing here can stand for; in PyTorch, {allowed.remedy(dotted)}"
            )
        return found

    def _imported(self, module: str, name: str) -> Any:
        try:
            found = super().find_class(module, name)
        except (AttributeError, ImportError) as error:
            raise FileFormatError(
                f"it refers to {module}.{name}, which cannot be imported ({error}); define it as it was for saving"
            ) from None
        if is_from_torch(found):
            raise FileFormatError(
                f"it refers to {module}.{name}, which is built on the real PyTorch here; "
                "make that module import autodiff in its place, or start the program with `autodiff run`"
            )
        return found


def unpickled(file: IO[bytes], resolve: Callable[[Any], Any], trust: Trust) -> Any:
    """The value in a pickle. `resolve` gives what each reference to something outside the pickle stands for."""
    unpickler = _Unpickler(file, resolve, trust)
    value = unpickler.load()
    memo: Any = unpickler.memo  # which has every object that was made, wherever in the value it is
    for made in memo.copy().values():
        if isinstance(made, Module):
            layers.adapt(made)
    return value
