"""Products of vectors and matrices."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff.functions.shapes import cat, stack
from autodiff.sparse.creation import sparse_coo_tensor
from autodiff.testing.table.drawing import Draw
from autodiff.testing.table.reductions import norm
from autodiff.testing.table.rows import FLOATS, NUMBERS, Accuracy, rows_of

row, floating = rows_of(NUMBERS, Accuracy.SUMMED), rows_of(FLOATS, Accuracy.SUMMED, special=False)


def shaped(*forms: str, extra: Any = ()) -> Callable[[Draw], Any]:
    """Tensors whose sizes are named by letters, as in one of `forms`. `m`, `k` and `n` may be long."""

    def arguments(d: Draw) -> list[Any]:
        words = d.pick(*forms).split()
        sizes = {
            c: int(c) if c.isdigit() else d.long() if c in "mkn" else d.size() for c in sorted(set("".join(words)))
        }
        return [*(d.tensor(*[sizes[c] for c in word]) for word in words), *extra]

    return arguments


def added(form: str, product: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return shaped(form, extra=[{"beta": 2, "alpha": 3}]), lambda x, a, b, beta, alpha: beta * x + alpha * product(a, b)


def contraction(d: Draw) -> list[Any]:
    equation = d.pick("mk,kn->mn", "bmk,bak->bam", "aa->a", "ab,bc,ck->ka", "k,k->", "abk->ba")
    return [equation, *shaped(equation.split("->")[0].replace(",", " "))(d)]


_MATMUL = ("mk kn", "mk kn", "bmk bka", "bak kn", "k kn", "mk k", "k k", "b1ak ckn")

row("matmul linalg.matmul Tensor.__matmul__", shaped(*_MATMUL), np.matmul)
row("Tensor.__rmatmul__", shaped("kn mk"), lambda b, a: a @ b)
row("mm", shaped("mk kn"), np.matmul)
row("bmm", shaped("bmk bka", "bak bkn"), np.matmul)
row("mv", shaped("mk k"), np.matmul)
row("dot vdot", shaped("k k"), np.dot)
row("inner", shaped("mk ak", "k bak"), np.inner)
row("outer ger", shaped("m n"), np.outer)
row("kron", shaped("ab cn", "m ab"), np.kron)
row("cross linalg.cross", shaped("m3 m3", extra=[{"dim": -1}]), lambda x, y, dim: np.cross(x, y, axis=dim))
row("addmm", *added("n mk kn", np.matmul))
row("addmv", *added("m mk k", np.matmul))
row("addr", *added("mn m n", np.outer))
row("baddbmm", *added("an bak bkn", np.matmul))
row("addbmm", *added("an bak bkn", lambda a, b: (a @ b).sum(0, a.dtype)))
row("tensordot", shaped("mab abn", extra=[2]), np.tensordot)
floating("einsum", contraction, np.einsum)
floating("linalg.vecdot", shaped("mk mk", "bak k"), lambda x, y: (x * y).sum(-1))
floating(
    "matrix_power linalg.matrix_power",
    lambda d: [*shaped("aa", "baa")(d), d.pick(2, 3, 0, 1)],
    np.linalg.matrix_power,
    dtypes=FLOATS[:2],
)
floating("linalg.multi_dot", lambda d: [shaped("ma ak kb")(d)], np.linalg.multi_dot, dtypes=FLOATS[:2])
floating(
    "cdist",
    lambda d: [*shaped("m3 a3", "ba5 bn5")(d), d.pick(2, 1)],
    lambda x, y, p: norm(x[..., None, :] - y[..., None, :, :], p, -1),
)
floating("F.linear", shaped("mk nk n", "bak nk", "k nk n"), lambda x, weight, bias=0: x @ weight.T + bias, biased=True)
floating(
    "F.bilinear", shaped("ma mb cab c"), lambda x, y, weight, bias: np.einsum("ma,cab,mb->mc", x, weight, y) + bias
)


def sparse_product(d: Draw) -> list[Any]:
    """Values, their coordinates, which may repeat, the number of rows and a dense factor."""
    rows, inner, count = d.long(1), d.long(1), d.long()
    return [d.tensor(count), d.index(rows, count), d.index(inner, count), rows, d.tensor(inner, d.size())]


def coo(values: Any, i: Any, j: Any, rows: int, dense: Any, *, make: Callable[..., Any] = sparse_coo_tensor) -> Any:
    return make(stack([i, j]), values, (rows, len(dense)))


def filled(values: Any, i: Any, j: Any, rows: int, dense: Any) -> Any:
    matrix = np.zeros((rows, len(dense)), values.dtype)
    np.add.at(matrix, (i, j), values)
    return matrix


sparse = rows_of(NUMBERS, Accuracy.SUMMED, special=False)
sparse("sparse.mm spmm", sparse_product, lambda *a: filled(*a) @ a[-1], call=lambda f, *a: f(coo(*a), a[-1]))
sparse(
    "sparse.addmm",
    sparse_product,
    lambda *a: a[-1][0] + filled(*a) @ a[-1],
    call=lambda f, *a: f(a[-1][0], coo(*a), a[-1]),
)
sparse("sparse_coo_tensor", sparse_product, filled, call=lambda f, *a: coo(*a, make=f).to_dense())
sparse(
    "sparse_csr_tensor",
    lambda d: [d.index(1, 1), d.index(4, count := d.long(1)), d.tensor(count)],
    lambda zero, j, values: filled(values, zero, j, 1, range(4)),
    call=lambda f, zero, j, values: f(cat([zero, zero + len(j)]), j, values, (1, 4)).to_dense(),
)
sparse("sparse.sum", sparse_product, lambda *a: a[0].sum(), call=lambda f, *a: f(coo(*a)), dtypes=FLOATS)
sparse(
    "Tensor.sparse_mask",
    lambda d: [d.tensor(rows := d.long(1), d.size()), d.index(rows, d.long())],
    lambda x, i: x[i],
    call=lambda f, x, i: f(x, sparse_coo_tensor(i[None], x.new_ones(len(i), x.shape[1]), x.shape)).entries,
)
sparse("Tensor.to_dense", shaped("mk"), lambda x: x)
sparse(
    "Tensor.to_sparse Tensor.to_sparse_coo Tensor.to_sparse_csr",
    shaped("ma"),
    lambda x: x,
    call=lambda f, x: f(x).to_dense(),
    compiles=False,
)
