"""Composite operations: library calls that lazy mode records as one operation each, gradient graph included.

Eagerly, and under `ad.compile`'s capture, a composite is simply its Python function. In lazy mode that function runs
once for each signature, on stand-ins (`calls`). Later calls skip it, and give their results one folded gradient node
in place of the function's many (`folding`). A whole backward pass becomes a composite in the same way (`backward`).
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from autodiff.autograd.composites.calls import RUN_PARTS, call_lazily
from autodiff.autograd.modes import Function
from autodiff.autograd.record import with_gradient
from dispatch.execute import active


def composite(**rules: Callable[..., Any]) -> Callable[[Function], Function]:
    """Make a function of tensors one operation. Its body is its decomposition, and `rules` its own gradient, if any.

    The function must depend on nothing but its arguments, grad mode and the random generators. It gives a tensor, None
    or a tuple of those.
    """

    def decorate(decomposition: Any) -> Any:
        function = with_gradient(decomposition, rules) if rules else decomposition

        @functools.wraps(decomposition)
        def call(*args: Any, **kwargs: Any) -> Any:
            if (
                active.lazy
                and active.capture is None
                and (result := call_lazily(function, args, kwargs)) is not RUN_PARTS
            ):
                return result
            return function(*args, **kwargs)

        return call

    return decorate
