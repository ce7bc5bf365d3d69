"""How an operator's sample is called, so that only what is well defined is compared."""

import re

from tests.torch_parity.samples.sides import find, leaves

RENAMED = {name: f"{name}_" for name in ("cauchy", "exponential", "geometric", "log_normal", "uniform")}
RENAMED |= {"normal.in_place": "normal_", "__rdiv__": "__rtruediv__"}
# Their samples give the first two arguments in the other order.
SWAPPED = r"einsum|where|nn.functional.embedding(_bag)?|normal.number_mean|(special.)?polygamma.*"


def public_name(info):
    return RENAMED.get(info.full_name, info.name)


def on_a_clone(function, x, *args, **kwargs):
    return function(x.clone(), *args, **kwargs)


def stably(function, x, *args, **kwargs):
    return function(x, *args, **kwargs if args else kwargs | {"stable": True})


def without_tied_indices(function, x, *args, **kwargs):
    """Integers repeat, and an index may be that of any equal element."""
    return leaves(function(x, *args, **kwargs))[: None if x.is_floating_point() else 1]


def without_signs(function, *args, **kwargs):
    return [factor.abs() for factor in function(*args, **kwargs)]


def without_null_space(function, *args, **kwargs):
    """The extra vectors of a full SVD may be any basis, and PyTorch drops the gradient that reaches them."""
    U, S, V = without_signs(function, *args, **kwargs)
    k = S.shape[-1]
    return [U[..., :k], S, V[..., :k, :] if "full_matrices" in kwargs else V[..., :k], *U.shape, *V.shape]


def of_a_triangle(function, *args, upper=False):
    """PyTorch gives a gradient to the half of a Cholesky factor that it never reads. The true one there is zero."""
    *others, factor = args
    return function(*others, factor.triu() if upper else factor.tril(), upper=upper)


def of_a_symmetric_matrix(function, A, **kwargs):
    """These samples are not symmetric. PyTorch's result reads one triangle of them, but its gradient reads both."""
    return function(A.tril() + A.tril(-1).mT, **kwargs)


def of_a_product(function, left, right):
    return function(left @ right.mT)


def plainly(function, *args, **kwargs):
    return function(*args, **kwargs)


WAYS = {
    r"cauchy|exponential|geometric|log_normal|uniform|normal.in_place|.*[a-z]_": on_a_clone,
    r"sort|argsort": stably,
    r"topk|kthvalue|mode|(nan)?median": without_tied_indices,
    r"(linalg.)?(qr|eigh)": without_signs,
    r"(linalg.)?svd": without_null_space,
    r"cholesky_(inverse|solve)": of_a_triangle,
    r"linalg.pinv.singular": of_a_product,
    r"linalg.pinv.hermitian": of_a_symmetric_matrix,
}


def run_operator(info, sample, side):
    function = find(side.library, public_name(info))
    way = next((way for names, way in WAYS.items() if re.fullmatch(names, info.full_name)), plainly)
    args, kwargs = side.copy(([sample.input, *sample.args], sample.kwargs))
    if re.fullmatch(SWAPPED, info.full_name):
        args[:2] = args[1::-1]
    return side.observe(lambda *args, **kwargs: way(function, *args, **kwargs), args, kwargs)
