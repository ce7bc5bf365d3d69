"""What a module says when asked for a name that it lacks."""

import sys
from collections.abc import Callable
from typing import NoReturn

from autodiff.base.missing.pytorch import names_in
from dispatch.errors import MissingAttributeError, UnsupportedAttributeError

SEE_THE_MANUAL = "docs/pytorch.md lists what is supported"


def explain_missing(module: str) -> Callable[[str], NoReturn]:
    """A `__getattr__` for a module. It suggests a spelling only if PyTorch lacks the name too, as with a typo."""

    def refuse(name: str) -> NoReturn:
        message = f"module {module!r} has no attribute {name!r}"
        if name.startswith("_"):
            raise MissingAttributeError(f"{message}; {SEE_THE_MANUAL}")
        is_old_spelling = f"{name}_" in _public_names(module)  # as in `nn.init`
        if name in (names_in(module.replace("autodiff", "torch", 1)) or ()) and not is_old_spelling:
            raise UnsupportedAttributeError(f"{message}: PyTorch's is not supported here; {SEE_THE_MANUAL}")
        nearest = _nearest(name, _public_names(module))
        hint = f" (the nearest name is {nearest!r})" if nearest else ""
        raise MissingAttributeError(f"{message}{hint}; {SEE_THE_MANUAL}")

    return refuse


def _public_names(name: str) -> list[str]:
    members = vars(sys.modules[name])
    names = members["__dir__"]() if "__dir__" in members else members.get("__all__", members)
    return [name for name in names if not name.startswith("_")]


def _nearest(name: str, names: list[str]) -> str | None:
    """The most similar name, whatever its case."""
    import difflib  # here, to keep `import autodiff` quick

    by_lower = {known.lower(): known for known in names}
    matches = difflib.get_close_matches(name.lower(), by_lower, 2, 0.75)
    matches.sort(key=lambda match: sorted(match) != sorted(name.lower()))  # swapped letters are the likeliest slip
    return by_lower[matches[0]] if matches else None
