"""Composite operations: library calls that lazy mode records as one operation each, gradient graph included.

Under `ad.compile`'s capture a composite is simply its Python function. In lazy mode that function runs once for each
signature, on stand-ins (`calls`). Later calls skip it, and give their results one folded gradient node in place of
the function's many (`folding`). A whole backward pass becomes a composite in the same way (`autograd.passes`).

Eager mode runs the Python function until a signature has recurred, and then does likewise (`eager_plans`).
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from autodiff.tape.composites.calls import RUN_PARTS, as_own, call_at_once
from autodiff.tape.composites.own_rules import with_gradient
from autodiff.tape.modes import Function, autocasting, mode
from dispatch.errors import ComplexError
from dispatch.execute import active


def composite(*, extras: str = "", **rules: Callable[..., Any]) -> Callable[[Function], Function]:
    """Make a function of tensors one operation. Its body is its decomposition into primitives.

    The function must depend on nothing but its arguments, grad mode and the random generators. It gives a tensor, None
    or a tuple of those. `rules` are its own gradient, as for a primitive. With rules it has one result, after which it
    may return `extras`: constants that the rules take by name.
    """
    assert rules or not extras

    def decorate(decomposition: Any) -> Any:
        function = with_gradient(decomposition, rules, extras.split()) if rules else decomposition

        @functools.wraps(decomposition)
        def call(*args: Any, **kwargs: Any) -> Any:
            if mode.autocast:  # a cached decomposition must not depend on autocast
                with autocasting(()):
                    return call(*args, **kwargs)
            if active.capture is not None:
                return as_own(active.capture.call_composite(call, function, args, kwargs), args, kwargs)
            try:
                result = call_at_once(function, args, kwargs)
            except ComplexError:
                result = RUN_PARTS
            return as_own(function(*args, **kwargs), args, kwargs) if result is RUN_PARTS else result

        return call

    return decorate
