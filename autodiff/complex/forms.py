"""Which operations take complex tensors, and how.

Most functions need no form of their own: they are made of primitives, and those have one. But a formula that is right
for real numbers may be wrong for complex ones, as `(x * x).sum()` is for a norm. So arithmetic is refused unless the
function that the user called is listed here.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from autodiff.base.variants import unpaired
from autodiff.complex import arithmetic, elementary, matrices, movement
from autodiff.complex.operands import joined, result_type
from autodiff.complex.tensor import adopt, paired
from autodiff.tape.record import apply
from autodiff.tensor_class import Tensor
from dispatch import primitives as P
from dispatch.wording import called_function, not_for_complex


def _linear(primitive: P.Primitive, z: Tensor, *attrs: Any) -> Tensor:
    return paired(apply(primitive, (unpaired(z),), attrs))


# These forms are right for complex numbers whichever function calls them.
_STRUCTURE: dict[Any, Callable[..., Any]] = {
    **movement.VIEWS,
    P.cast: movement.cast,
    P.concat: movement.concat,
    P.pad: movement.pad,
    P.gather: partial(movement.indexed, P.gather),
    P.scatter: partial(movement.indexed, P.scatter),
    "adopt": adopt,
    "assign": movement.assign,
    "complex": joined,
    "detach": lambda z: paired(z.pairs.detach()),
    "from_numpy": movement.from_numpy,
    "full": movement.full,
    "move": lambda z, device: paired(z.pairs.to(device)),
    "paired": paired,
    "reshape": lambda z, shape: paired(z.pairs.reshape(*shape, 2)),
    "result_type": result_type,
    "seeds": movement.seeds,
    "tensor": movement.tensor,
}

_ELEMENTARY = ("exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh")
FORMS: dict[Any, Callable[..., Any]] = {
    **{getattr(P, name): getattr(elementary, name) for name in (*_ELEMENTARY, "tanh", "sigmoid")},
    **{primitive: partial(_linear, primitive) for primitive in (P.sum, P.cumsum)},
    P.neg: arithmetic.neg,
    P.add: arithmetic.add,
    P.sub: arithmetic.sub,
    P.mul: arithmetic.mul,
    P.div: arithmetic.div,
    P.pow: elementary.power,
    P.abs: arithmetic.absolute,
    P.eq: arithmetic.eq,
    P.ne: lambda a, b: ~arithmetic.eq(a, b),
    P.where: arithmetic.chosen,
    P.prod: arithmetic.prod,
    P.matmul: arithmetic.matmul,
    P.scatter_add: partial(movement.indexed, P.scatter_add),
    "acosh": elementary.acosh,
    "angle": arithmetic.angle,
    "asinh": elementary.asinh,
    "atanh": elementary.atanh,
    "bilinear map": arithmetic.bilinear,
    "inv": matrices.inv,
    "matrix_exp": matrices.matrix_exp,
    "solve": matrices.solve,
    "lerp": arithmetic.lerp,
    "log10": lambda z: elementary.log(z) / math.log(10),
    "log2": lambda z: elementary.log(z) / math.log(2),
    "rsqrt": lambda z: 1 / elementary.sqrt(z),
    "sgn": arithmetic.sgn,
    "std_mean": arithmetic.std_mean,
    "var_mean": arithmetic.var_mean,
    "vector_norm": arithmetic.vector_norm,
}

# The functions whose own code is right for complex numbers.
SOUND = frozenset(
    """
    add sub rsub div pow square reciprocal addcmul addcdiv exp2 where isnan isclose allclose equal logical_not
    sum sum_to_size mean nansum prod cumsum cumprod diff var std norm dist trapezoid cumulative_trapezoid trace
    matmul mm bmm mv dot vdot inner outer addmm addmv addr baddbmm addbmm kron cross matrix_power einsum tensordot
    multi_dot vecdot tril triu diag diag_embed diagflat block_diag fill_diagonal_ masked_fill masked_scatter
    setitem index_put index_put_ index_add index_copy index_fill scatter scatter_add put nonzero argwhere
    matrix_norm renorm inverse pairwise_distance
    linear bilinear pad clip_grad_norm_ clip_grads_with_norm_ get_total_norm
    """.split()  # noqa: SIM905
)


def form_of(operation: Any) -> Callable[..., Any]:
    if operation in _STRUCTURE:
        return _STRUCTURE[operation]
    caller = called_function()
    if operation not in FORMS or not (caller is None or caller in SOUND or caller in FORMS):
        raise not_for_complex(str(operation))
    return FORMS[operation]
