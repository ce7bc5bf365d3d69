"""What a module says when asked for a PyTorch name that it lacks."""

import sys
from collections.abc import Callable
from typing import NoReturn

from dispatch.errors import MissingAttributeError


def explain_missing(module: str) -> Callable[[str], NoReturn]:
    """A `__getattr__` for a module, whose error says where to look."""

    def refuse(name: str) -> NoReturn:
        nearest = None if name.startswith("_") else _nearest(name, _public_names(module))
        hint = f" (the nearest name is {nearest!r})" if nearest else ""
        raise MissingAttributeError(
            f"module {module!r} has no attribute {name!r}{hint}; docs/pytorch.md lists what is supported"
        )

    return refuse


def _public_names(name: str) -> list[str]:
    members = vars(sys.modules[name])
    names = members["__dir__"]() if "__dir__" in members else members.get("__all__", members)
    return [name for name in names if not name.startswith("_")]


def _nearest(name: str, names: list[str]) -> str | None:
    """The most similar name, whatever its case."""
    import difflib  # here, to keep `import autodiff` quick

    by_lower = {known.lower(): known for known in names}
    return next((by_lower[match] for match in difflib.get_close_matches(name.lower(), by_lower, 1, 0.75)), None)
