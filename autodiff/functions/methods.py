"""The table of functions that are also methods. Plain assignments let editors and type checkers see them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from autodiff.functions import conversion, creation, indexing, linalg, pointwise, reductions, shapes
from autodiff.functions.autocasting import follow_autocast
from autodiff.functions.conversion import exchange, sparsity
from autodiff.functions.creation import legacy, sampling
from autodiff.functions.pointwise.forms import operator
from autodiff.functions.updates import in_place
from dispatch import dtypes
from dispatch import primitives as P
from dispatch.tensor import DispatchTensor

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor

Operator = Callable[[Any, Any], "Tensor"]
Function = TypeVar("Function", bound="Callable[..., Tensor]")


def _both(function: Function) -> tuple[Function, Callable[..., Tensor]]:
    """A function and its in-place form."""
    return function, in_place(function)


def _operators(
    operation: P.Primitive | Callable[..., Tensor], update: Callable[..., Tensor]
) -> tuple[Operator, Operator, Operator]:
    """The operators for `x + y`, `y + x` and `x += y`."""
    return operator(operation), operator(operation, reflected=True), operator(update, in_place=True)


def polygamma(self: Tensor, n: int) -> Tensor:
    """The `n`th derivative of `digamma`."""
    return pointwise.polygamma(n, self)


def _short_time(name: str) -> Callable[..., Tensor]:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        from autodiff.fft import short_time  # which imports this module

        return getattr(short_time, name)(self, *args, **kwargs)

    method.__doc__ = f"`autodiff.{name}` of this tensor."
    return method


class Methods(DispatchTensor):
    """The methods of `Tensor` that are functions of `autodiff.functions`."""

    __slots__ = ()

    # Conversion
    to = conversion.to
    type_as = conversion.type_as
    cpu = conversion.cpu
    cuda = conversion.cuda
    pin_memory = conversion.pin_memory
    conj, real, imag = conversion.conj, property(conversion.real), property(conversion.imag_of)
    clone = conversion.clone
    conj_physical, conj_physical_ = _both(conversion.conj_physical)
    resolve_conj = resolve_neg = conversion.resolve_conj
    contiguous = conversion.contiguous
    is_contiguous = conversion.is_contiguous
    detach = conversion.detach
    detach_ = conversion.detach_
    to_dense, to_sparse = sparsity.to_dense, sparsity.to_sparse
    to_sparse_coo, to_sparse_csr = sparsity.to_sparse_coo, sparsity.to_sparse_csr
    sparse_mask = sparsity.sparse_mask
    numpy = conversion.numpy
    item = conversion.item
    tolist = conversion.tolist
    __dlpack__, __dlpack_device__ = exchange.dlpack, exchange.dlpack_device
    __cuda_array_interface__ = property(exchange.cuda_array_interface)
    type = legacy.type_of
    bool = conversion.caster(dtypes.bool)
    byte = conversion.caster(dtypes.uint8)
    char = conversion.caster(dtypes.int8)
    short = conversion.caster(dtypes.int16)
    int = conversion.caster(dtypes.int32)
    long = conversion.caster(dtypes.int64)
    half = conversion.caster(dtypes.float16)
    bfloat16 = conversion.caster(dtypes.bfloat16)
    float = conversion.caster(dtypes.float32)
    double = conversion.caster(dtypes.float64)
    cfloat = conversion.caster(dtypes.complex64)
    cdouble = conversion.caster(dtypes.complex128)

    # New tensors and random draws
    new_empty = creation.new_empty
    new_zeros = creation.new_zeros
    new_ones = creation.new_ones
    new_full = creation.new_full
    new_tensor = creation.new_tensor_like
    new = legacy.new
    bernoulli = sampling.bernoulli
    multinomial = sampling.multinomial
    uniform_ = sampling.uniform_
    normal_ = sampling.normal_
    log_normal_ = sampling.log_normal_
    bernoulli_ = sampling.bernoulli_
    exponential_ = sampling.exponential_
    cauchy_ = sampling.cauchy_
    geometric_ = sampling.geometric_
    random_ = sampling.random_

    # Shapes
    view = shapes.view
    view_as = shapes.view_as
    reshape_as = shapes.reshape_as
    expand = shapes.expand
    expand_as = shapes.expand_as
    unfold = shapes.unfold
    as_strided, as_strided_ = shapes.as_strided, shapes.reshaping_in_place(shapes.as_strided)
    set_, resize_, resize_as_ = shapes.set_, shapes.resize_, shapes.resize_as_
    repeat = shapes.repeat
    fill_diagonal_ = shapes.fill_diagonal_
    reshape = shapes.reshape
    flatten = shapes.flatten
    ravel = shapes.ravel
    unflatten = shapes.unflatten
    permute = shapes.permute
    swapdims = shapes.swapdims
    swapaxes = shapes.swapaxes
    movedim = shapes.movedim
    moveaxis = shapes.moveaxis
    broadcast_to = shapes.broadcast_to
    narrow = shapes.narrow
    select = shapes.select
    split = shapes.split
    chunk = shapes.chunk
    tensor_split = shapes.tensor_split
    hsplit = shapes.hsplit
    vsplit = shapes.vsplit
    dsplit = shapes.dsplit
    split_with_sizes = shapes.split_with_sizes
    unsafe_split = shapes.unsafe_split
    unsafe_chunk = shapes.unsafe_chunk
    adjoint, mH = shapes.adjoint, property(shapes.adjoint)
    unbind = shapes.unbind
    flip = shapes.flip
    fliplr = shapes.fliplr
    flipud = shapes.flipud
    rot90 = shapes.rot90
    roll = shapes.roll
    tile = shapes.tile
    repeat_interleave = shapes.repeat_interleave
    diagonal = shapes.diagonal
    diag = shapes.diag
    diag_embed = shapes.diag_embed
    diagflat = shapes.diagflat
    trace = shapes.trace
    tril, tril_ = _both(shapes.tril)
    triu, triu_ = _both(shapes.triu)
    squeeze, squeeze_ = shapes.squeeze, shapes.reshaping_in_place(shapes.squeeze)
    unsqueeze, unsqueeze_ = shapes.unsqueeze, shapes.reshaping_in_place(shapes.unsqueeze)
    transpose, transpose_ = shapes.transpose, shapes.reshaping_in_place(shapes.transpose)
    t, t_ = shapes.t, shapes.reshaping_in_place(shapes.t)

    # Indexing
    __getitem__ = indexing.getitem
    __setitem__ = indexing.setitem
    gather = indexing.gather
    index_select = indexing.index_select
    take = indexing.take
    take_along_dim = indexing.take_along_dim
    masked_select = indexing.masked_select
    nonzero = indexing.nonzero
    argwhere = indexing.argwhere
    index_put = indexing.index_put
    unique = indexing.unique
    unique_consecutive = indexing.unique_consecutive
    bincount = indexing.bincount
    histc = indexing.histc
    histogram = indexing.histogram
    nonzero_static = indexing.nonzero_static
    select_scatter = indexing.select_scatter
    slice_scatter = indexing.slice_scatter
    diagonal_scatter = indexing.diagonal_scatter
    put, put_ = _both(indexing.put)
    index_reduce, index_reduce_ = _both(indexing.index_reduce)
    index_put_ = indexing.index_put_
    fill_ = indexing.fill_
    zero_ = indexing.zero_
    copy_ = indexing.copy_
    masked_fill, masked_fill_ = _both(indexing.masked_fill)
    masked_scatter, masked_scatter_ = _both(indexing.masked_scatter)
    scatter, scatter_ = indexing.scatter, indexing.scatter_
    scatter_add, scatter_add_ = indexing.scatter_add, indexing.scatter_add_
    scatter_reduce, scatter_reduce_ = _both(indexing.scatter_reduce)
    index_add, index_add_ = indexing.index_add, indexing.index_add_
    index_copy, index_copy_ = indexing.index_copy, indexing.index_copy_
    index_fill, index_fill_ = indexing.index_fill, indexing.index_fill_

    # Reductions
    sum = reductions.sum
    sum_to_size = reductions.sum_to_size
    prod = reductions.prod
    mean = reductions.mean
    nansum = reductions.nansum
    nanmean = reductions.nanmean
    count_nonzero = reductions.count_nonzero
    any = reductions.any
    all = reductions.all
    logsumexp = reductions.logsumexp
    softmax = reductions.softmax
    log_softmax = reductions.log_softmax
    amax = reductions.amax
    amin = reductions.amin
    aminmax = reductions.aminmax
    argmax = reductions.argmax
    argmin = reductions.argmin
    max = reductions.max
    min = reductions.min
    logcumsumexp = reductions.logcumsumexp
    cummax = reductions.cummax
    cummin = reductions.cummin
    diff = reductions.diff
    var = reductions.var
    std = reductions.std
    norm = reductions.norm
    dist = reductions.dist
    cov = reductions.cov
    corrcoef = reductions.corrcoef
    sort = reductions.sort
    argsort = reductions.argsort
    msort = reductions.msort
    topk = reductions.topk
    kthvalue = reductions.kthvalue
    median = reductions.median
    nanmedian = reductions.nanmedian
    mode = reductions.mode
    quantile = reductions.quantile
    nanquantile = reductions.nanquantile
    cumsum, cumsum_ = _both(reductions.cumsum)
    cumprod, cumprod_ = _both(reductions.cumprod)
    renorm, renorm_ = _both(reductions.renorm)

    # Products
    matmul = linalg.matmul
    mm = linalg.mm
    bmm = linalg.bmm
    mv = linalg.mv
    dot = linalg.dot
    vdot = linalg.vdot
    inner = linalg.inner
    outer = linalg.outer
    ger = linalg.ger
    kron = linalg.kron
    cross = linalg.cross
    matrix_power = linalg.matrix_power
    inverse = linalg.inverse
    pinverse = linalg.pinverse
    det = linalg.det
    slogdet = linalg.slogdet
    logdet = linalg.logdet
    matrix_exp = linalg.matrix_exp
    cholesky = linalg.cholesky
    cholesky_solve = linalg.cholesky_solve
    cholesky_inverse = linalg.cholesky_inverse
    qr = linalg.qr
    svd = linalg.svd
    lu = linalg.lu
    lu_solve = linalg.lu_solve
    triangular_solve = linalg.triangular_solve
    addmm, addmm_ = _both(linalg.addmm)
    addmv, addmv_ = _both(linalg.addmv)
    addr, addr_ = _both(linalg.addr)
    baddbmm, baddbmm_ = _both(linalg.baddbmm)
    addbmm, addbmm_ = _both(linalg.addbmm)
    stft, istft = _short_time("stft"), _short_time("istft")

    # Functions of each element
    neg, neg_ = _both(pointwise.neg)
    negative, negative_ = _both(pointwise.negative)
    abs, abs_ = _both(pointwise.abs)
    absolute, absolute_ = _both(pointwise.absolute)
    floor, floor_ = _both(pointwise.floor)
    ceil, ceil_ = _both(pointwise.ceil)
    trunc, trunc_ = _both(pointwise.trunc)
    fix, fix_ = _both(pointwise.fix)
    round, round_ = _both(pointwise.round)
    frac, frac_ = _both(pointwise.frac)
    sqrt, sqrt_ = _both(pointwise.sqrt)
    rsqrt, rsqrt_ = _both(pointwise.rsqrt)
    reciprocal, reciprocal_ = _both(pointwise.reciprocal)
    square, square_ = _both(pointwise.square)
    sign, sign_ = _both(pointwise.sign)
    sgn, sgn_ = _both(pointwise.sgn)
    copysign, copysign_ = _both(pointwise.copysign)
    nextafter, nextafter_ = _both(pointwise.nextafter)
    add, add_ = _both(pointwise.add)
    sub, sub_ = _both(pointwise.sub)
    subtract, subtract_ = _both(pointwise.subtract)
    mul, mul_ = _both(pointwise.mul)
    multiply, multiply_ = _both(pointwise.multiply)
    div, div_ = _both(pointwise.div)
    divide, divide_ = _both(pointwise.divide)
    true_divide, true_divide_ = _both(pointwise.true_divide)
    floor_divide, floor_divide_ = _both(pointwise.floor_divide)
    remainder, remainder_ = _both(pointwise.remainder)
    fmod, fmod_ = _both(pointwise.fmod)
    pow, pow_ = _both(pointwise.pow)
    addcmul, addcmul_ = _both(pointwise.addcmul)
    addcdiv, addcdiv_ = _both(pointwise.addcdiv)
    lerp, lerp_ = _both(pointwise.lerp)
    exp, exp_ = _both(pointwise.exp)
    exp2, exp2_ = _both(pointwise.exp2)
    expm1, expm1_ = _both(pointwise.expm1)
    log, log_ = _both(pointwise.log)
    log1p, log1p_ = _both(pointwise.log1p)
    log2, log2_ = _both(pointwise.log2)
    log10, log10_ = _both(pointwise.log10)
    logit, logit_ = _both(pointwise.logit)
    xlogy, xlogy_ = _both(pointwise.xlogy)
    hypot, hypot_ = _both(pointwise.hypot)
    sigmoid, sigmoid_ = _both(pointwise.sigmoid)
    relu, relu_ = _both(pointwise.relu)
    sin, sin_ = _both(pointwise.sin)
    cos, cos_ = _both(pointwise.cos)
    tan, tan_ = _both(pointwise.tan)
    asin, asin_ = _both(pointwise.asin)
    acos, acos_ = _both(pointwise.acos)
    atan, atan_ = _both(pointwise.atan)
    atan2, atan2_ = _both(pointwise.atan2)
    sinh, sinh_ = _both(pointwise.sinh)
    cosh, cosh_ = _both(pointwise.cosh)
    tanh, tanh_ = _both(pointwise.tanh)
    asinh, asinh_ = _both(pointwise.asinh)
    acosh, acosh_ = _both(pointwise.acosh)
    atanh, atanh_ = _both(pointwise.atanh)
    sinc, sinc_ = _both(pointwise.sinc)
    deg2rad, deg2rad_ = _both(pointwise.deg2rad)
    rad2deg, rad2deg_ = _both(pointwise.rad2deg)
    erf, erf_ = _both(pointwise.erf)
    erfc, erfc_ = _both(pointwise.erfc)
    erfinv, erfinv_ = _both(pointwise.erfinv)
    lgamma, lgamma_ = _both(pointwise.lgamma)
    digamma, digamma_ = _both(pointwise.digamma)
    eq, eq_ = _both(pointwise.eq)
    ne, ne_ = _both(pointwise.ne)
    lt, lt_ = _both(pointwise.lt)
    le, le_ = _both(pointwise.le)
    gt, gt_ = _both(pointwise.gt)
    ge, ge_ = _both(pointwise.ge)
    bitwise_and, bitwise_and_ = _both(pointwise.bitwise_and)
    bitwise_or, bitwise_or_ = _both(pointwise.bitwise_or)
    bitwise_xor, bitwise_xor_ = _both(pointwise.bitwise_xor)
    bitwise_not, bitwise_not_ = _both(pointwise.bitwise_not)
    bitwise_left_shift, bitwise_left_shift_ = _both(pointwise.bitwise_left_shift)
    bitwise_right_shift, bitwise_right_shift_ = _both(pointwise.bitwise_right_shift)
    logical_and, logical_and_ = _both(pointwise.logical_and)
    logical_or, logical_or_ = _both(pointwise.logical_or)
    logical_xor, logical_xor_ = _both(pointwise.logical_xor)
    logical_not, logical_not_ = _both(pointwise.logical_not)
    clamp, clamp_ = _both(pointwise.clamp)
    clip, clip_ = _both(pointwise.clip)
    clamp_min, clamp_min_ = _both(pointwise.clamp_min)
    clamp_max, clamp_max_ = _both(pointwise.clamp_max)
    nan_to_num, nan_to_num_ = _both(pointwise.nan_to_num)
    positive = pointwise.positive
    gcd, gcd_ = _both(pointwise.gcd)
    lcm, lcm_ = _both(pointwise.lcm)
    ldexp, ldexp_ = _both(pointwise.ldexp)
    i0, i0_ = _both(pointwise.i0)
    mvlgamma, mvlgamma_ = _both(pointwise.mvlgamma)
    polygamma, polygamma_ = _both(polygamma)
    float_power = pointwise.float_power
    frexp = pointwise.frexp
    angle = pointwise.angle
    isreal = pointwise.isreal
    arcsin, arcsin_ = _both(pointwise.arcsin)
    arccos, arccos_ = _both(pointwise.arccos)
    arctan, arctan_ = _both(pointwise.arctan)
    arctan2, arctan2_ = _both(pointwise.arctan2)
    arcsinh, arcsinh_ = _both(pointwise.arcsinh)
    arccosh, arccosh_ = _both(pointwise.arccosh)
    arctanh, arctanh_ = _both(pointwise.arctanh)
    logaddexp = pointwise.logaddexp
    logaddexp2 = pointwise.logaddexp2
    heaviside, heaviside_ = _both(pointwise.heaviside)
    maximum = pointwise.maximum
    minimum = pointwise.minimum
    fmax = pointwise.fmax
    fmin = pointwise.fmin
    not_equal, not_equal_ = _both(pointwise.not_equal)
    less, less_ = _both(pointwise.less)
    less_equal, less_equal_ = _both(pointwise.less_equal)
    greater, greater_ = _both(pointwise.greater)
    greater_equal, greater_equal_ = _both(pointwise.greater_equal)
    isnan = pointwise.isnan
    isinf = pointwise.isinf
    isposinf = pointwise.isposinf
    isneginf = pointwise.isneginf
    isfinite = pointwise.isfinite
    signbit = pointwise.signbit
    isclose = pointwise.isclose
    allclose = pointwise.allclose
    equal = pointwise.equal

    # Operators
    __neg__, __pos__, __abs__, __invert__ = neg, positive, abs, bitwise_not
    __add__, __radd__, __iadd__ = _operators(P.add, add_)
    __sub__, __rsub__, __isub__ = _operators(P.sub, sub_)
    __mul__, __rmul__, __imul__ = _operators(P.mul, mul_)
    __truediv__, __rtruediv__, __itruediv__ = _operators(P.div, div_)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(floor_divide, floor_divide_)
    __mod__, __rmod__, __imod__ = _operators(remainder, remainder_)
    __pow__, __rpow__, __ipow__ = _operators(pow, pow_)
    __and__, __rand__, __iand__ = _operators(P.bitwise_and, bitwise_and_)
    __or__, __ror__, __ior__ = _operators(P.bitwise_or, bitwise_or_)
    __xor__, __rxor__, __ixor__ = _operators(P.bitwise_xor, bitwise_xor_)
    __lshift__, __rlshift__, __ilshift__ = _operators(P.shift_left, bitwise_left_shift_)
    __rshift__, __rrshift__, __irshift__ = _operators(P.shift_right, bitwise_right_shift_)
    __matmul__, __rmatmul__ = operator(matmul), operator(matmul, reflected=True)
    __lt__, __gt__ = operator(P.lt), operator(P.lt, reflected=True)
    __le__, __ge__ = operator(P.le), operator(P.le, reflected=True)
    __eq__, __ne__ = operator(P.eq), operator(P.ne)  # type: ignore[assignment]
    __hash__ = DispatchTensor.__hash__


follow_autocast(Methods)
