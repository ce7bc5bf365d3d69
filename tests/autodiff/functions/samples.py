"""Expressions that cover the tensor functions, in a module `T` with PyTorch's spelling. Four spaces part them.

The gradient and capture tests run them here, and `tests/torch_parity` runs them in PyTorch too.
"""

import re

import numpy as np

_rng = np.random.default_rng(0)
ARRAYS = {
    "x": _rng.normal(size=(3, 4)),
    "y": _rng.normal(size=(3, 4)),
    "z": _rng.normal(size=(2, 3, 4)),
    "v": _rng.normal(size=4),
    "s": np.array(0.7),
    "p": _rng.uniform(0.1, 0.9, (3, 4)),
    "sq": _rng.normal(size=(3, 3)),
    "e": np.zeros((0, 3)),
    "ties": np.array([[2.0, 0, 2, 1], [1, 1, 1, 1], [0, 3, -0.0, 3]]),
    "odd": np.array([[np.nan, 1, -np.inf, 0], [2, np.inf, -0.0, -3], [4, np.nan, np.nan, 4]]),
    "n": np.array([[7, -7, 0, 3], [2, 2, -5, 9], [1, 0, 4, -1]]),
    "i": np.array([2, 0, 1]),
    "j": np.array([[0, 3], [2, 1], [1, 0]]),
    "m": np.array([[1, 0, 0, 1], [0, 0, 0, 0], [1, 1, 0, 1]], bool),
}


def inputs(T, expression, dtype, device="cpu", requires_grad=False):
    """The tensors that an expression names, with the floating ones in `dtype`."""
    made = {}
    for name, array in ARRAYS.items():
        if re.search(rf"(?<![\w.'])({name})\b(?!=|')", expression):
            floating = array.dtype.kind == "f"
            made[name] = T.tensor(array, dtype=dtype if floating else None, device=device)
            made[name].requires_grad_(requires_grad and floating)
    return made


def evaluate(T, expression, tensors):
    """Run statements parted by `;`, and give the value of the last."""
    scope = {"T": T, "np": np, "inf": np.inf, "nan": np.nan, **tensors}
    *statements, last = expression.split("; ")
    for statement in statements:
        exec(statement, scope)
    return eval(last, scope)


def leaves(result):
    return [leaf for part in result for leaf in leaves(part)] if isinstance(result, tuple | list) else [result]


def _lines(text):
    return [entry.strip() for line in text.strip().splitlines() for entry in line.strip().split(" " * 4)]


UNARY = """
    neg abs floor ceil trunc round frac sqrt rsqrt reciprocal square sign exp exp2 expm1 log log1p log2 log10 logit
    sigmoid relu sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh sinc deg2rad rad2deg erf erfc erfinv
    lgamma digamma nan_to_num isnan isinf isposinf isneginf isfinite signbit logical_not
""".split()  # noqa: SIM905
SPECIAL = ["entr", "erfcx", "log_ndtr", "ndtr", "ndtri"]
BINARY = """
    add sub rsub mul div floor_divide remainder fmod pow atan2 hypot copysign xlogy logaddexp logaddexp2 maximum
    minimum fmax fmin eq ne lt le gt ge logical_and logical_or logical_xor isclose
""".split()  # noqa: SIM905

# Differentiable where they are evaluated, and with shapes that do not depend on values.
SMOOTH = [
    *(f"T.{name}(p + 1)" if name == "acosh" else f"T.{name}(p)" for name in UNARY),
    *(f"T.special.{name}(p)" for name in SPECIAL),
    *(f"T.{name}(p, v.abs())" for name in BINARY),
    *_lines("""
    2 - x    2 / p    2**x    x % 0.7    3 // p    +x    abs(x)    x**3    p**-1    p**-0.5    p**1.5
    np.float64(2) * x    x * n    x.add(y, alpha=2)    x.sub(n, alpha=0.5)    x.div(p, rounding_mode='trunc')
    x.round(decimals=1)    x.lgamma()    (x * 9).lgamma()    (x * 9).digamma()    (x * 3).erfc()
    T.special.xlog1py(x, p)    p.logit(0.3)    x.addcmul(y, v, value=2)    x.addcdiv(y, p, value=-0.5)    x.lerp(y, 0.3)
    x.lerp(y, 0.8)    x.lerp(y, p)    x.clamp(-0.5, 0.5)    x.clamp(min=0)    x.clamp(max=y)    x.clamp(y, v)
    x.clamp(1, -1)    x.where(m, y)    T.where(m, x, 0.0)    x.masked_fill(m, 2)    x.masked_fill(m[0], s)
    x.masked_scatter(m, z)    z.sum((0, 2))    z.sum(axis=1, keepdims=True)    z.mean(-1)    z.prod(1)    z.prod()
    s.sum(0)    z.nanmean(1)    z.logsumexp((0, 1))    z.softmax(1)    z.log_softmax(axis=-1)    s.softmax(0)
    s.logsumexp(0)    z.amin((0, 2), True)    z.max()    z.max(1)    z.min(dim=-1, keepdim=True)    s.max(0)
    T.max(x, y)    z.argmin(1)    z.argmax(keepdim=True)    z.var()    z.var(1, False)    z.var(False)
    z.std((0, 1), correction=2, keepdim=True)    T.std_mean(z, 1)    T.var_mean(z, dim=0, unbiased=False)    z.norm()
    z.norm(1, 1)    z.norm(3, (0, 2))    z.norm(inf)    z.norm(-inf, 0)    z.norm(0.5, -1, True)    z.norm(-1, 1)
    x.dist(y)    z.renorm(2, 1, 2.0)    x.cov()    v.cov()    x.corrcoef()    z.cumsum(1)    s.cumsum(0)
    z.cumprod(-1)    z.logcumsumexp(2)    z.cummax(2)    z.cummin(1)    z.diff(2)    x.diff(dim=0, prepend=y)
    T.trapezoid(x, v)    T.trapezoid(x, dx=0.5, dim=0)    z.sort(1)    z.sort(descending=True)    s.sort()    z.topk(2)
    z.topk(1, 0, largest=False)    z.topk(0)    z.kthvalue(2, 1)    z.median()    z.median(2)    z.quantile(0.3)
    z.quantile(z.new_tensor([0.2, 1]), 1, True)    z.msort()    z.quantile(0.4, -1, interpolation='midpoint')
    z.quantile(0.4, 1, interpolation='nearest')    T.searchsorted(v.sort()[0], x)
    T.searchsorted(x.sort()[0], y, right=True)    T.bucketize(n, i.sort()[0])    z.view(-1, 4)
    z.mT.reshape(shape=(6, 4))    z.flatten(1)    z.unflatten(2, (2, -1))    z.ravel()    x.T    x.t()
    z[None, :, :1].squeeze()    z[None, :, :1].squeeze((0, 1))    z.unsqueeze(-1)    z.permute(2, 0, 1)    s.squeeze(0)
    z.movedim((0, 1), (2, 0))    v.expand(2, -1)    T.broadcast_tensors(v, z)    z.narrow(2, -3, 2)    z.select(1, -1)
    z.unfold(2, 2, 1)    T.atleast_2d(s, v)    T.atleast_3d(v)    T.cat([x, y], 1)    T.cat([x.new_zeros(0), x, n])
    T.stack([x, y], -1)    T.hstack([v, s])    T.vstack([v, x])    T.dstack([x, y])    T.column_stack([x, x[:, 0]])
    z.split(3, 2)    z.split([1, 0, 2], 1)    z.chunk(3, -1)    z.tensor_split(3, 2)    z.tensor_split([3, 1, 9], 2)
    x.hsplit(2)    x.vsplit([1])    z.unbind(1)    list(x)    reversed(x)    z.flip(0, 2)    s.flip(0)    x.rot90()
    x.rot90(2)    x.rot90(-1)    z.roll(5)    z.roll((1, -1), (0, 2))    x.repeat(2, 1, 2)    x.repeat(0, 2)
    x.tile(2)    s.repeat(3)    x.repeat_interleave(2)    x.repeat_interleave(2, 0)
    x.repeat_interleave(i, 0, output_size=3)    T.meshgrid(v, x[:, 0], indexing='ij')
    T.meshgrid([v, x[:, 0], s], indexing='xy')    T.cartesian_prod(v, x[0])    z.tril()    z.triu(1)    x.tril(-1)
    z.diagonal(1, 2, 0)    x.diagonal(-1)    x.diagonal(9)    v.diag(1)    x.diag()    x.diag_embed(-1, 0, 2)
    x.diagflat()    x.trace()    T.block_diag(x, v, s)    z[1]    z[-1, 1:, ::2]    z[..., None, 2]    z[:, 5:]    z[()]
    s[None]    s[...]    z[np.int64(1)]    z[0, 1, 2]    x[i]    x[[-1, 0, -1]]    x[:, j]    x[i, i]
    x[i[:, None], j]    x[-i, -i]    z[:, i, i - 3]    z[[0, 1, 0], :, i]    z[0, :, i]    z[[1], None, i]    z[..., j]
    x[np.array([1, 1])]    x[[]]    x[range(2)]    x[i.int()]    x[i[0]]    z[i[1], :, i]    z[:, i[0], 1:]    x[i, 1]
    x[(0, 1), (1, 2)]    x.gather(1, j)    x.gather(1, j[:2])    s.gather(0, i[1])    z.index_select(1, i)
    z.index_select(-1, i[0])    z.take(-j)    x.take_along_dim(j[:1], 1)    x.scatter(1, j, y[:, :2])
    x.scatter(1, j[:2], n.to(x))    x.scatter(1, j, 5.0)    x.scatter(1, j, value=2)
    x.scatter_add(1, j // 2, y[:, :2])    x.scatter_add(0, j[:, :1], y[:, :1])    x.index_add(0, i // 2, y, alpha=2)
    x.index_copy(0, i, y)    x.index_fill(1, i, s)    x.index_fill(1, -i, 2)
    x.scatter_reduce(1, j // 2, y[:, :2], 'amax')    x.scatter_reduce(1, j // 2, y[:, :2], 'amin', include_self=False)
    x.scatter_reduce(1, j // 2, y[:, :2], 'mean')    x.scatter_reduce(1, j // 2, y[:, :2], 'sum', include_self=False)
    x.index_put((i // 2, i // 2), v[:3], accumulate=True)    x[j - 3]    v[j]
    c = x.clone(); c[1] = v; c
    c = x.clone(); c[:, 1:3] = 2; c    c = x.clone(); c[0] = v[None, None]; c    c = x.clone(); c[i] = y; c
    c = x.clone(); c[i, i] = s; c    c = x.clone(); c[m] = 0; c    c = x.clone(); c[m] = s; c
    c = z.clone(); c[:, m] = -1; c    c = z.clone(); c[m[0, :2]] = s; c    c = z.clone(); c[[0, 1, 0], :, i] = sq; c
    c = z.clone(); c[1, :, i] = sq; c    c = x.clone(); c[i[:2]] += v; c    c = x.clone(); c[1:] *= y[:2]; c
    c = x.clone(); c[i[0]] = v; c    c = x.clone(); c.T[1].mul_(s); c    c = x.clone(); c.diagonal().zero_(); c
    x.clone().clamp_(0).add_(y).mul_(y).tanh_()    x.clone().scatter_(1, j, y[:, :2])    x.clone().masked_fill_(m, 3)
    x.clone().addcmul_(y, y, value=2)    x.clone().fill_diagonal_(3)    x.clone().triu_()
    x.clone().index_add_(0, i, y)    x @ v    v @ v    v @ z.mT    z @ x.T    z @ z.mT    x.mm(y.T)    z.bmm(z.mT)
    x.mv(v)    v.dot(v)    z.inner(x)    v.outer(v)    sq.addmm(x, y.T, beta=2, alpha=3)    sq.addmm(x, y.T, beta=0)
    sq.baddbmm(z, z.mT)    sq.addbmm(z, z.mT)    x.kron(v)    s.addmv(x, v)    s.addr(v, v)    x.cross(y, dim=0)
    sq.matrix_power(5)    T.cdist(x, y)    T.cdist(z, y, 1.0)    T.cdist(x, y, compute_mode='use_mm_for_euclid_dist')
    T.tensordot(z, x)    T.tensordot(z, x, ([2], [1]))    T.tensordot(v, x, 0)    T.einsum('ij,kj->ik', x, y)
    T.einsum('ij,kj', [x, y])    T.einsum('ii', sq)    T.einsum('ii->i', sq)    T.einsum('bij,bkj->bki', z, z)
    T.einsum('...j,j->...', z, v)    T.einsum('...i->i', z)    T.einsum('ij,ik,kl->l', x, sq, y)
    T.einsum('...j,...j', z, x[:1])    T.einsum('ij,ij->i', x, y[:, :1])    T.einsum(',i', s, v)    T.einsum('bA', x)
    x.i0()    T.special.i1(x)    T.special.i0e(15 * x)    T.special.i1e(15 * x)    (p + 1).mvlgamma(3)
    (p + 1).polygamma(2)    T.special.zeta(2.5, p + 1)    x.ldexp(y)    x.adjoint(), z.mH, x.H    z.dsplit(2)
    x.split_with_sizes([1, 3], 1)    T.combinations(v, 3, True)    T.fill(x, s)    z.select_scatter(x, 0, 1)
    x.slice_scatter(y[:, :2], -1, 1, None, 2)    x.diagonal_scatter(v[:3], 1)    x.put(j[:2], y[:2, :2], True)
    x.scatter_reduce(1, j // 2, y[:, :2], 'prod')    x.index_reduce(0, i // 2, y, 'prod', include_self=False)
    x.index_reduce(0, i // 2, y, 'amax'), x.index_reduce(0, i // 2, y, 'mean')    T.cumulative_trapezoid(z, v)
    T.gradient(x)    T.gradient(z, spacing=[p[0].cumsum(0), p[1, :3].cumsum(0)], dim=(2, 1), edge_order=2)
    T.einsum('i,j->ji', v, v)    T.linalg.norm(z)    T.linalg.norm(x, 1)    T.linalg.norm(z, -inf, (2, 0))
    T.linalg.norm(v, 3)    T.linalg.vector_norm(z, dim=1)    T.linalg.matrix_norm(z)    T.linalg.vecdot(x, y)
    T.linalg.multi_dot([v, x.T, sq])    T.linalg.cross(sq, sq.T)    T.linalg.diagonal(z)
    """),
]

# Ties, empty tensors, special values, integers, and results whose shapes depend on values.
ROUGH = [
    *(f"T.{name}(odd.detach())" for name in UNARY),
    *(f"T.special.{name}(odd.detach())" for name in SPECIAL),
    *(f"T.{name}(n)" for name in UNARY if name != "frac"),
    *(f"T.{name}(odd.detach().reshape(-1, 1), odd.detach().flatten())" for name in BINARY),
    *(f"T.{name}(n, j[:, 1:] + 2)" for name in BINARY if name not in ("hypot", "logaddexp", "logaddexp2")),
    *_lines("""
    n & 3    5 | n    n ^ n.T[0, 0]    ~n    ~m    m ^ True    n << 2    64 >> j    n.div(-2, rounding_mode='trunc')
    m + m    n.clamp(0, 2.5)    n.clamp(-1, 1)    ties.clamp(0, 2)    ties.clamp(min=1)    ties.clamp(max=1)
    ties.clamp(1, 1)    ties.clamp(ties.flip(0), ties.flip(1))    ties.clamp(min=ties.flip(1))    ties.clamp_min(1)
    ties.clamp_max(1)    m.sign()    m.square()    n**2    n**0.5    2**j    T.heaviside(ties.detach() - 1, s.detach())
    x == None    x != 'a'    odd.nan_to_num(1, 2, 3)    x.allclose(x + 1e-9)    x.equal(y)    x.equal(x[0])    7 in n
    len(z)    float(s.detach())    int(i[0])    [1, 2, 3][i[0]]    x[i[2] : i[0]]    n.tolist()    f'{s:.2f} {i[0]}'
    x.detach() + np.ones(4)    n.sum(dtype=T.int16)    m.sum(1)    n.prod(0)    n.mean(dtype=T.float64)    m.cumsum(1)
    n.cumprod(1)    m.diff()    n.cumsum(0, dtype=T.float32)    m.any()    m.all(0)    n.any(1, True)    n.byte().all(1)
    m.any((0, 1))    m.max(1)    n.count_nonzero(0)    odd.nansum(1)    n.logsumexp(0)    n.softmax(0, dtype=T.float32)
    n.aminmax(dim=1)    ties.max(1)    ties.min(0)    ties.max()    odd.max(1)    odd.min(1)    odd.max()
    ties.cummax(1)    odd.cummin(1)    ties.sort(stable=True, descending=True)    odd.sort(stable=True, descending=True)
    odd.sort(stable=True, dim=0)    m.sort(stable=True)    n.argsort(dim=0, stable=True)    odd.topk(2)[0].detach()
    ties.median()    n.median(1)[0]    odd.median(1)[0].detach()    odd.nanmedian(1)[0].detach()    odd.nanmedian()
    ties.mode()[0].detach()    n.mode(0)[0]    odd.detach().quantile(0.5, 0, interpolation='lower')
    odd.detach().nanquantile(0.5, 1, interpolation='higher')    ties.norm(0, 1).detach()    ties.norm(3, 0)
    ties.prod(1)    ties.cumprod(1)    ties.std(1)    T.cdist(x, x)    T.isin(n, i)    T.isin(odd, odd, invert=True)
    T.searchsorted(i.sort()[0], 1, side='right', out_int32=True)    T.bucketize(odd, v.sort()[0])
    T.searchsorted(x, y, sorter=x.argsort())    ties.xlogy(p)    e.sum(0)    e.mean(1)    e.any(0)    e.all()
    e.max(1)    e.softmax(0)    e.logsumexp(0)    e.sort(0)    e.cumsum(0)    e.norm()    e.split(2)    e.chunk(2)
    e.flip(0)    e.roll(1, 0)    e.T @ e    e.tril()    e[:, i]    e.nonzero()    e.argmax(1)    e.repeat(2, 2)
    e.diagonal()    e.detach().cummax(0)    e.detach().unique()    e.median(1)    e.T.diag_embed()
    e.detach().median()    x[m]    z[:, m]    x[m[:, 0]]    x[m[:, 0], 1:]    x[m[:, 0], j[0]]    x[[True, False, True]]
    x[True]    x[False]    x[m[0, 0]]    s[s > 0]    x[m.numpy()]    z[..., m[0]]    x.masked_select(m[0])
    n.nonzero()    T.where(m)    s.nonzero()    n.nonzero(as_tuple=True)    T.unravel_index(j, (2, 2))
    T.repeat_interleave(i)    x.repeat_interleave(i, 0)    x.repeat_interleave(i[0], 1)
    n.unique(return_inverse=True, return_counts=True)    odd.detach().unique()[:7]
    m.unique(dim=1, return_inverse=True, return_counts=True)    n.unique_consecutive(return_counts=True)    m.unique()
    j.flatten().bincount(minlength=6)    i.bincount(v[:3].detach())    i[:0].bincount()    x.detach().histc(3, -1, 1)
    c = x.clone(); c[m] = y[m]; c    c = x.clone(); c[m] *= 2; c    c = x.clone(); c[m[:, 0]] = v; c
    c = n.clone(); c[0] = 2.7; c    c = n.clone(); c[m] = True; c    c = m.clone(); c[i, i] = 1; c
    n.masked_fill(m, 2.5)    c = n.clone(); c //= 2; c %= 3; c <<= 1; c |= 1; c **= 2; c
    c = n.clone(); c.unsqueeze_(0).transpose_(0, 2); c    m.scatter_add(1, j, m)
    n.scatter_reduce(1, j // 2, n, 'mean')    n.scatter_reduce(1, j // 2, n, 'amin')
    ties.scatter_reduce(1, j // 2, ties[:, :2], 'amax')    c = n.clone(); T.max(c, -n, out=c); c
    c = T.empty(0); T.add(n.float(), 1, out=c); c    n @ n.T    T.einsum('ij,kj', n, n)    T.arange(5)
    T.arange(2, 9, 3)    T.arange(5, 0, -2)    T.arange(0, 1, 0.1)    T.arange(3.0)    T.arange(end=3)    T.arange(0)
    T.arange(i[0], dtype=T.float64)    T.linspace(-1, 1, 7)    T.linspace(2, 3, 1)    T.linspace(0, 10, 4, dtype=T.long)
    T.logspace(0, 2, 5)    T.eye(2, 3)    T.eye(2, dtype=T.bool)    T.zeros(size=(2, 3))    T.ones(())
    T.full((2,), 3)    T.full([2], True)    T.full((2,), i[0])    T.full_like(n, 2.5)    n.new_ones(2, dtype=float)
    x.new_tensor([1, 2])    T.tril_indices(3, 4, 1)    T.triu_indices(3, 2)    T.tensor([[1, 2.5], [True, 4]])
    T.tensor([])    T.tensor([[], []])    T.tensor(range(3))    T.tensor([np.float64(1), 2.0])
    T.tensor([np.float32(1), 2])    T.tensor([np.ones(2), np.ones(2)])    T.tensor([i[0], 2.5])
    T.tensor([[i[0], i[1]], [3, 4]])    T.tensor([i[:1], i[1:2]])    T.tensor(np.int16(3))    T.tensor([2**62 + 1, -1])
    T.tensor([1.9, -1.9], dtype=T.int32)    T.tensor([2**70], dtype=T.float32)    T.tensor(True)    x.conj()    x.real
    n.addmm(n[:, :3], n, beta=0.6, alpha=2.5)    i.addmv(n, n[0], beta=2.9, alpha=0.2)    x.addr(i, n[0], alpha=0.5)
    n.addbmm(n[None, :, :3], n[None], beta=1.5)    n.baddbmm(n[None, :, :3], n[None], alpha=-1.5)
    m.addr(m[:, 0], m[0]), m.addr(m[:, 1], m[0], beta=False), m.addr(m[:, 0], m[2], alpha=False)
    m.sum_to_size(3, 4), m.sum_to_size(1, 4), m[0, 0].sum_to_size(()), n.int().sum_to_size(())
    T.unravel_index(i.int(), (2, 2)), T.unravel_index(i.byte(), (2, 300))    x.div(ties, rounding_mode='trunc')
    T.tensordot(n.int(), n.int()), T.tensordot(n.short(), n[:1].short()), T.tensordot(i.int(), i.int(), 0)
    x.div(0, rounding_mode='trunc')    s.unfold(0, 1, 1), s.unfold(-1, 0, 2)    s.index_add(0, i[1:2], s, alpha=2)
    s.index_copy(0, i[1], s * 2)    s.index_fill(-1, i[1:2], 3)    v.gather(0, i[:0].byte())
    T.arange(-0.9, 2.1, 2.0, dtype=T.long), T.arange(3.1, dtype=T.long), T.arange(0.1, -7.9, -4.0, dtype=T.long)
    T.arange(-0.9, 2.1, 2.0, dtype=T.int), T.arange(3.1, dtype=T.uint8), T.arange(0.5, 7.9, 1.5, dtype=T.short)
    T.linspace(4.3, -3, 50, dtype=T.long), T.linspace(0.9, 5.9, 1, dtype=T.int), T.logspace(0, 1.2, 4, dtype=T.long)
    n.gcd(n.flip(1) * 6), n.lcm(n.flip(0)), n.char().gcd(n.byte())    odd.detach().frexp()    odd.angle()    x.frexp()
    T.tensor(7540113804746346429).gcd(T.tensor(4660046610375530309)), T.tensor(233).byte().gcd(T.tensor(144).byte())
    x.float_power(2), T.float_power(2, n)    n.ldexp(n), x.detach().ldexp(n)    odd.isreal()    T.scalar_tensor(2)
    n.nonzero_static(size=4), m.nonzero_static(size=9, fill_value=7), e.nonzero_static(size=1)    T.combinations(i, 4)
    x.detach().histogram(3), x.detach().histogram(v.detach().sort()[0], weight=p.detach(), density=True)
    ties.scatter_reduce(1, j // 2, ties[:, :2], 'prod')    n.scatter(1, j, 2, reduce='multiply')
    T.gradient(n, spacing=None)
    T.polygamma(3, 4 * x.detach())    T.special.zeta(n.view(-1, 1) / 2, v.new_tensor([-2, -1.25, 0, 0.5, 7]))
    x.cov(fweights=n[0].abs(), aweights=p[0])    x.cov(aweights=p[0], correction=0)
    z.sum_to_size(3, 1)    T.Tensor([1, 2])    T.Tensor(2, 3).shape    T.Tensor()    T.Tensor(np.arange(3))
    T.LongTensor([1.5])    T.Tensor(n)    T.FloatTensor(x.shape).shape    n.new([1, 2])    n.type()
    n.type(T.FloatTensor)    n.type('torch.DoubleTensor')    isinstance(n, T.LongTensor), isinstance(n, T.FloatTensor)
    n.type_as(x)    n.to(x, copy=True)    n.to(float)    n.char()
    T.finfo(x.dtype).eps, T.finfo(x.dtype).max, T.finfo(x.dtype).tiny, T.iinfo(T.int8).min    z.mT.stride(), z.size(-1)
    """),
]

# PyTorch refuses these too.
REFUSED = _lines("""
    T.trapezoid(s)    n.add(n, alpha=np.float32(0.5))
    n // 0    n % n    n.fmod(0)    n**-1    m - m    -m    x & x    x + 'a'    x + [1]    x.clamp()
    n.add(n, alpha=0.5)    x + sq    x.div(y, rounding_mode='up')    n.div_(2)    n.sqrt_()    v.detach().add_(x)
    n.mean()    n.var()    n.norm()    n.softmax(0)    x.sum(2)    x.sum((0, 0))    x.sum(dim=0, axis=0)    e.max()
    e.max(0)    e.argmax()    x.topk(5)    x.kthvalue(0)    x.quantile(2.0)    x.view(5)    x.view(-1, -1)
    x.permute(0)    z.t()    x.expand(4, 4)    x.squeeze(2)    x.unflatten(1, (3, -1))    s.size(0)    T.cat([])
    T.cat([s, s])    T.cat([x, sq])    T.cat(x)    T.stack([x, v])    x.split([1, 1])    x.split(0)    x.chunk(0)
    x.repeat(2)    x.roll((1, 1), 0)    v.tril()    z.diag()    x.diagonal(0, 1, 1)    x.narrow(0, 2, 2)
    x.narrow(0, 7, 0)    x[3]    x[0, 0, 0]    s[0]    x[::-1]    x[::0]    x[1.0]    x['a']    x[x]    x[j]
    x[-j - 1]    x[i, j]    x[m[0]]    x[0.5:]    e[i]    x.gather(1, -j)    x.gather(0, j)    x.gather(0, i)
    x.gather(1, x)    x.index_select(0, -i)    x.index_select(1, j)    x.scatter(1, j, n)    x.scatter(1, j + 1, y)
    x.scatter(1, j, y[:, :1])    x.index_add(0, i, v)    x.masked_fill(n, 0)    n.masked_fill(m, -inf)
    x.masked_fill(m, v)    x.masked_scatter(m, v)    x.detach().fill_(v)    n.flatten().bincount()
    c = x.clone(); c[0] = sq; c    c = x.clone(); c[m] = v; c    x @ y    x @ s    x @ n.T    z.mm(x.T)
    z.bmm(z.mT[:1])    x.dot(y)    T.einsum('ij,jk', x, y)    T.einsum('ij->k', x)    T.einsum('i', x)
    T.einsum('ii', x)    T.einsum('ij,j', x)    T.cdist(x, sq)    T.zeros(-1)    T.zeros(2.0)    T.zeros(2, dtyp=T.long)
    T.arange(0, 5, -1)    T.arange(0, 1, 0)    T.arange(inf)    T.eye(-1)    T.full((2,), 300, dtype=T.uint8)
    T.tensor([[1], [1, 2]])    T.tensor([1, [2]])    T.tensor('a')    T.tensor([None])    T.tensor([2**70])
    T.tensor([2**63])    T.tensor([300], dtype=T.uint8)    T.tensor([1], requires_grad=True)    T.Tensor(1.5)
    T.from_numpy([1])    x.numpy()    x.item()    bool(x)    len(s)    list(s)    [1, 2][s]    f'{x:.2f}'
    T.add(x, y, out=y.detach())    T.rand(2, dtype=T.long)    T.randn(2, dtype=T.long)    T.randint(3, 3, (2,))
    T.randint(0, 5, 3)    T.randperm(-1)    x.bernoulli()    x.multinomial(1)    p.multinomial(5)
    (p * 0).multinomial(1)    T.normal(0.0, -1.0, (2,))    T.ones(2).uniform_(1, 0)    x.repeat_interleave(-i, 0)
    x.repeat_interleave(i, 1)    T.randint(300, (2,), dtype=T.uint8)    x.isclose(n)    x.sum(0, 1)
    T.arange(0, 2, 0.5, dtype=T.long)    n.addr(i, n[0], alpha=0.5)    T.unravel_index(v, (2, 2))    x.logical_and(2)
    T.ones([1] * 65).amax(-1)    s.unfold(0, 2, 1)    s.index_add(0, i[:1], s)    T.ones(1).log_normal_(0, 0)
    x.gcd(x)    n.frexp()    x.polygamma(-1)    x.mvlgamma(0)    x.dsplit(2)    T.combinations(x)    x.put(i, v)
    x.select_scatter(s, 0, 0)    x.index_reduce(0, i, y, 'or')    T.gradient(z, edge_order=2)    x.cov(fweights=v)
    T.gradient(x, spacing=[1])    x.cov(aweights=-p[0])    x.histogram(0)    n.nonzero_static(size=-1)
    x.half().masked_fill(m, -1e9)    T.full((2,), 1e39)
""")
