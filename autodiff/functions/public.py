"""The functions that `autodiff` exports."""

# ruff: noqa: F403, F405, RUF022
from autodiff.functions import foreach as _foreach
from autodiff.functions.arguments import (
    _assert,
    channels_last,
    channels_last_3d,
    contiguous_format,
    get_default_device,
    preserve_format,
    set_default_device,
    strided,
)
from autodiff.functions.autocasting import follow_autocast as _follow_autocast
from autodiff.functions.conversion import *
from autodiff.functions.conversion.exchange import *
from autodiff.functions.creation import *
from autodiff.functions.creation.legacy import *
from autodiff.functions.creation.sampling import *
from autodiff.functions.foreach import *
from autodiff.functions.generator import *
from autodiff.functions.indexing import *
from autodiff.functions.linalg import *
from autodiff.functions.pointwise import *
from autodiff.functions.reductions import *
from autodiff.functions.shapes import *

__all__ = [
    # New tensors
    "tensor", "as_tensor", "asarray", "from_numpy", "full", "full_like", "zeros", "zeros_like", "ones", "ones_like",
    "empty", "empty_like", "arange", "linspace", "logspace", "eye", "get_default_device", "set_default_device",
    "BoolTensor", "ByteTensor", "CharTensor", "ShortTensor", "IntTensor", "LongTensor", "HalfTensor", "BFloat16Tensor",
    "FloatTensor", "DoubleTensor", "frombuffer", "empty_strided", "scalar_tensor",
    # Random draws
    "Generator", "default_generator", "manual_seed", "seed", "initial_seed", "get_rng_state", "set_rng_state", "rand",
    "rand_like", "randn", "randn_like", "randint", "randint_like", "randperm", "normal", "bernoulli", "multinomial",
    # Conversion and dtypes
    "clone", "detach", "is_tensor", "is_floating_point", "is_complex", "numel", "finfo", "iinfo", "promote_types",
    "result_type", "can_cast", "set_printoptions", "contiguous_format", "preserve_format", "channels_last",
    "conj", "real", "from_dlpack", "to_dlpack", "channels_last_3d", "strided", "is_signed", "is_nonzero",
    "is_same_size", "_assert", "conj_physical", "resolve_conj", "resolve_neg",
    "complex", "polar", "imag", "view_as_real", "view_as_complex",
    # Shapes
    "reshape", "flatten", "ravel", "unflatten", "permute", "swapdims", "swapaxes", "movedim", "moveaxis",
    "broadcast_to", "narrow", "select", "split", "chunk", "tensor_split", "hsplit", "vsplit", "unbind", "flip",
    "fliplr", "flipud", "rot90", "roll", "tile", "repeat_interleave", "diagonal", "diag", "diag_embed", "diagflat",
    "trace", "squeeze", "unsqueeze", "transpose", "t", "tril", "triu", "tril_indices", "triu_indices", "block_diag",
    "broadcast_shapes", "broadcast_tensors", "atleast_1d", "atleast_2d", "atleast_3d", "cat", "concat", "concatenate",
    "stack", "hstack", "vstack", "row_stack", "dstack", "column_stack", "meshgrid", "cartesian_prod", "as_strided",
    "adjoint", "dsplit", "split_with_sizes", "unsafe_split", "unsafe_chunk", "combinations",
    # Indexing
    "gather", "index_select", "take", "take_along_dim", "masked_select", "nonzero", "argwhere", "index_put", "unique",
    "unique_consecutive", "bincount", "histc", "masked_fill", "masked_scatter", "scatter", "scatter_add",
    "scatter_reduce", "index_add", "index_copy", "index_fill", "unravel_index", "index_reduce", "put", "fill",
    "select_scatter", "slice_scatter", "diagonal_scatter", "nonzero_static", "histogram",
    # Reductions
    "sum", "prod", "mean", "nansum", "nanmean", "count_nonzero", "any", "all", "logsumexp", "softmax", "log_softmax",
    "amax", "amin", "aminmax", "argmax", "argmin", "max", "min", "logcumsumexp", "cummax", "cummin", "diff", "var",
    "std", "norm", "dist", "cov", "corrcoef", "sort", "argsort", "msort", "topk", "kthvalue", "median", "nanmedian",
    "mode", "quantile", "nanquantile", "cumsum", "cumprod", "renorm", "var_mean", "std_mean", "trapezoid", "trapz",
    "searchsorted", "bucketize", "isin", "cumulative_trapezoid", "gradient",
    # Products
    "matmul", "mm", "bmm", "mv", "dot", "vdot", "inner", "outer", "ger", "kron", "cross", "matrix_power", "addmm",
    "addmv", "addr", "baddbmm", "addbmm", "einsum", "tensordot", "cdist",
    # Solvers and factorisations
    "inverse", "pinverse", "det", "slogdet", "logdet", "matrix_exp", "cholesky", "cholesky_solve", "cholesky_inverse",
    "qr", "svd", "lu", "lu_solve", "lu_unpack", "triangular_solve",
    # Functions of each element
    "neg", "negative", "abs", "absolute", "floor", "ceil", "trunc", "fix", "round", "frac", "sqrt", "rsqrt",
    "reciprocal", "square", "sign", "sgn", "copysign", "add", "sub", "subtract", "mul", "multiply", "div", "divide",
    "true_divide", "floor_divide", "remainder", "fmod", "pow", "addcmul", "addcdiv", "lerp", "exp", "exp2", "expm1",
    "log", "log1p", "log2", "log10", "logit", "xlogy", "hypot", "sigmoid", "relu", "sin", "cos", "tan", "asin", "acos",
    "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "sinc", "deg2rad", "rad2deg", "erf", "erfc",
    "erfinv", "lgamma", "digamma", "eq", "ne", "lt", "le", "gt", "ge", "bitwise_and", "bitwise_or", "bitwise_xor",
    "bitwise_not", "bitwise_left_shift", "bitwise_right_shift", "logical_and", "logical_or", "logical_xor",
    "logical_not", "clamp", "clip", "clamp_min", "clamp_max", "nan_to_num", "rsub", "positive", "arcsin", "arccos",
    "arctan", "arctan2", "arcsinh", "arccosh", "arctanh", "logaddexp", "logaddexp2", "heaviside", "maximum", "minimum",
    "fmax", "fmin", "not_equal", "less", "less_equal", "greater", "greater_equal", "isnan", "isinf", "isposinf",
    "isneginf", "isfinite", "signbit", "isclose", "allclose", "equal", "where", "nextafter", "ldexp", "frexp",
    "float_power", "gcd", "lcm", "angle", "isreal", "i0", "polygamma", "mvlgamma",
]  # fmt: skip
__all__ += _foreach.__all__


_follow_autocast(__name__)
