"""Estimates of what running eagerly and compiling cost, from counts and sizes.

No clock and no cache is asked, so a program switches to fused kernels, whose sums round differently, at the same step
on every run.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from dispatch import primitives as P
from dispatch.layout import Layout
from dispatch.primitives.recurrence import RECURRENCES

CALLS_TO_DECOMPOSE = 39  # calls after which capturing a composite pays, since later calls skip its Python body
LEAST_SAVING = 0.25  # the least share of the eager time that a plan must save
_BLAS_THREADS_FROM = 1 << 18  # multiplications
_ELEMENTARY = re.compile(r"\b(?:a?(?:sin|cos|tan)|exp|log|erf|pow|fmod)\w*\(")  # in a primitive's C text


def eager_seconds(call: P.Call, gpu: bool) -> float:
    """A call's eager time, underestimated so that compiling is never thought to have been repaid when it has not."""
    read = [x for x in call.operands if isinstance(x, Layout)][call.primitive is P.gather :]
    traffic = call.result.nbytes + sum(min(x.nbytes, x.span.nbytes) for x in read)
    multiplications = call.result.size * call.layout(0).shape[-1] if call.primitive is P.matmul else 0
    if gpu:
        return 12e-6 + traffic / 2e12 + multiplications / 2e13
    if call.primitive in RECURRENCES:  # whose NumPy form takes about twenty calls, and a matmul, for each step
        *_, steps, batch, _ = call.layout(0).shape
        return 20e-6 * steps + 2 * traffic / 1e10 + steps * batch * call.layout(1).size / 5e10
    gathered = call.result.size if call.primitive is P.cast and not read[0].contiguous else 0  # as for a convolution
    elementary = call.result.size * len(_ELEMENTARY.findall(getattr(call.primitive, "c", "")))
    return 7e-6 + traffic / 1e10 + multiplications / 5e10 + gathered / 1e9 + elementary / 5e8


def wakes_blas_threads(call: P.Call) -> bool:
    """Whether OpenBLAS would share an eager call among its threads."""
    if call.primitive in RECURRENCES:
        return call.layout(0).shape[-2] * call.layout(1).size > _BLAS_THREADS_FROM
    return (
        call.primitive is P.matmul and math.prod(call.result.shape[-2:]) * call.layout(0).shape[-1] > _BLAS_THREADS_FROM
    )


def compile_seconds(calls: Sequence[P.Call]) -> float:
    """With a cold cache. Planning time grows with all calls, and build time with distinct calls: kernels are shared."""
    kinds = {(call.primitive, call.result, *call.operands) for call in calls}
    return 0.5 + 0.006 * len(kinds) + 0.001 * len(calls) * (1 + len(calls) / 8000)
