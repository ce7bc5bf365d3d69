"""Placeholders for what PyTorch has and this project lacks.

Libraries name far more of PyTorch on import than they go on to use: in annotations, as base classes, in tables and in
`isinstance`. A placeholder is an empty class, so all of that works. Any real use raises an error that names it.
"""

from __future__ import annotations

import functools
from typing import Any, NoReturn

from autodiff.base.missing import SEE_THE_MANUAL
from autodiff.base.missing.pytorch import names_in
from autodiff.functions.absent import Absent
from autodiff.tensor_class import Tensor
from dispatch.errors import MissingAttributeError, UnsupportedError


def refuse(name: str, remedy: str = SEE_THE_MANUAL) -> NoReturn:
    raise UnsupportedError(f"{name} is not supported by autodiff; {remedy}")


class _Placeholder(type):
    _stands_for: str

    def __getattr__(cls, name: str) -> Any:
        if name.startswith(("__", "_abc_", "_is_")) or name == "dtype":  # which Python and NumPy ask of any class
            raise MissingAttributeError(name)
        return placeholder(f"{cls._stands_for}.{name}")

    def __getitem__(cls, parameters: Any) -> Any:
        return cls  # as in an annotation

    def __repr__(cls) -> str:
        return cls._stands_for

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        refuse(cls._stands_for)

    __bool__ = __iter__ = __len__ = __contains__ = __enter__ = __exit__ = __index__ = __float__ = __call__
    __lt__ = __le__ = __gt__ = __ge__ = __add__ = __radd__ = __mul__ = __rmul__ = __sub__ = __rsub__ = __call__


@functools.cache
def placeholder(name: str) -> Any:
    """The one placeholder for a full name, such as `torch.fx.Tracer`."""
    facts = {"_stands_for": name, "__doc__": f"{name} is not supported.", "__module__": __name__}
    short_name = name.rpartition(".")[2]
    if short_name.endswith(("Warning", "Error", "Exception")) or ".exc." in name:
        # Programs name these in `except` and in filters of warnings. Nothing here raises them.
        return type(short_name, (Warning if name.endswith("Warning") else RuntimeError,), facts)
    return _Placeholder(short_name, (), facts)


def mark_absent_methods() -> None:
    """Make each of PyTorch's tensor methods that ours lack say so."""
    for name in names_in("torch.Tensor") or ():
        if not hasattr(Tensor, name):
            setattr(Tensor, name, Absent(name))
