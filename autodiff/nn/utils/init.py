"""Making a layer whose values are about to be replaced."""

from __future__ import annotations

from typing import Any

from autodiff.functions.generator import get_rng_state, set_rng_state
from autodiff.nn.modules.module import Layer, Module
from dispatch.errors import DTypeError


def skip_init(module_cls: type[Layer], *args: Any, **kwargs: Any) -> Layer:
    """Make a module without using up random numbers. Its values are unspecified, so load or initialise them."""
    if not (isinstance(module_cls, type) and issubclass(module_cls, Module)):
        raise DTypeError(f"skip_init takes a module's class and then its arguments, not {module_cls!r}")
    state = get_rng_state()
    try:
        return module_cls(*args, **kwargs)
    finally:
        set_rng_state(state)
