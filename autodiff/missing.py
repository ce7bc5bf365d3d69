"""What a module says when asked for a PyTorch name that it lacks."""

from collections.abc import Callable
from typing import NoReturn

from dispatch.errors import MissingAttributeError


def explain_missing(module: str) -> Callable[[str], NoReturn]:
    """A `__getattr__` for a module, whose error says where to look."""

    def refuse(name: str) -> NoReturn:
        raise MissingAttributeError(
            f"module {module!r} has no attribute {name!r}; docs/pytorch.md lists what is supported"
        )

    return refuse
