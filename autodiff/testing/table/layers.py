"""Activations, normalisations, attention, and other operations on sequences."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff.testing.table.drawing import Draw
from autodiff.testing.table.pointwise import erfc, sigmoid
from autodiff.testing.table.reductions import log_softmax, norm, softmax
from autodiff.testing.table.rows import FLOATS, Accuracy, rows_of

row = rows_of(FLOATS, Accuracy.SUMMED, "F.", special=False)
clipped = rows_of(FLOATS, Accuracy.ROUNDED, "F.")


def wide(*extra: Any) -> Callable[[Draw], Any]:
    return lambda d: [d.x(low=-8, high=8), *extra]


def elu(x: Any, alpha: float) -> Any:
    return np.where(x > 0, x, alpha * np.expm1(x))


def gelu(x: Any, approximate: str) -> Any:
    if approximate == "tanh":
        return x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2
    return x * erfc(-x / 2**0.5) / 2


def by_channel(values: Any, x: Any) -> Any:
    return values.reshape(-1, *[1] * (x.ndim - 2))


def standard(x: Any, axes: Any) -> Any:
    return (x - x.mean(tuple(axes), keepdims=True)) / np.sqrt(x.var(tuple(axes), keepdims=True) + 1e-5)


def affine(d: Draw, x: Any) -> list[Any]:
    return [d.tensor(x.shape[1]), d.tensor(x.shape[1])]


def batch(d: Draw) -> list[Any]:
    x, training = d.x(2, 4, 2), d.flag()
    running = [None if training else d.tensor(x.shape[1], low=0.5, constant=True) for _ in range(2)]
    return [x, *running, *affine(d, x), training]


def batch_norm(x: Any, mean: Any, var: Any, weight: Any, bias: Any, training: bool) -> Any:
    y = (
        standard(x, {*range(x.ndim)} - {1})
        if training
        else (x - by_channel(mean, x)) / by_channel(var + 1e-5, x) ** 0.5
    )
    return y * by_channel(weight, x) + by_channel(bias, x)


def group_norm(x: Any, groups: int, weight: Any, bias: Any) -> Any:
    return standard(x.reshape(len(x), groups, -1), [2]).reshape(x.shape) * by_channel(weight, x) + by_channel(bias, x)


def local_response_norm(x: Any, size: int, alpha: float) -> Any:
    squares = [(x[:, max(c - size // 2, 0) : c + (size + 1) // 2] ** 2).sum(1) for c in range(x.shape[1])]
    return x / (1 + alpha / size * np.stack(squares, 1)) ** 0.75


def last_dims(d: Draw) -> list[Any]:
    x = d.x(1, 4, 2)
    return [x, shape := tuple(x.shape[-d.pick(1, 2) :]), d.tensor(*shape)]


def heads(d: Draw) -> list[Any]:
    lead, queries, keys, width = (d.size(1), d.pick(1, 2)), d.size(1), d.long(1), d.pick(4, 3, 8)
    shapes = ((queries, width), (keys, width), (keys, d.size(1)))
    options = d.pick({}, {"is_causal": True}, {"attn_mask": d.tensor(queries, keys)})
    return [*(d.tensor(*lead, *shape, low=-1, high=1) for shape in shapes), options]


def attention(query: Any, key: Any, value: Any, is_causal: bool = False, attn_mask: Any = 0) -> Any:
    scores = query @ key.mT / np.sqrt(query.shape[-1]) + attn_mask
    return softmax(np.where(np.tri(*scores.shape[-2:]), scores, -np.inf) if is_causal else scores, -1) @ value


def unit(x: Any, p: float = 2, dim: int = 1, eps: float = 1e-12) -> Any:
    return x / np.maximum(norm(x, p, dim, True), eps)


def two_batches(d: Draw) -> list[Any]:
    return [x := d.x(2, 2, 1), d.like(x)]


clipped("relu6", wide(), lambda x: x.clip(0, 6))
clipped("hardtanh hardtanh_", wide(-2, 1.5), np.clip)
clipped("leaky_relu leaky_relu_", wide(0.25), lambda x, slope: np.where(x > 0, x, slope * x))
clipped("threshold threshold_", wide(0.5, -2), lambda x, limit, value: np.where(x <= limit, value, x))
clipped("hardshrink", wide(1.5), lambda x, limit: np.where(abs(x) <= limit, 0, x))
clipped("softshrink", wide(1.5), lambda x, limit: x - x.clip(-limit, limit))
clipped("rrelu rrelu_", wide(0.125, 0.375), lambda x, low, high: np.where(x > 0, x, x * (low + high) / 2))
row("prelu", lambda d: [x := d.x(2, 4, 1), d.tensor(x.shape[1])], lambda x, w: np.where(x > 0, x, by_channel(w, x) * x))
row("elu elu_", wide(0.5), elu, special=True)
row("celu celu_", wide(2.0), lambda x, alpha: alpha * elu(x / alpha, 1), special=True)
row("selu selu_", wide(), lambda x: 1.0507009873554805 * elu(x, 1.6732632423543772), special=True)
row("gelu", lambda d: wide({"approximate": d.pick("none", "tanh")})(d), gelu)
row("silu", wide(), lambda x: x * sigmoid(x))
row("mish", wide(), lambda x: x * np.tanh(np.logaddexp(0, x)))
row("glu", lambda d: [d.tensor(d.long(), 6)], lambda x: x[:, :3] * sigmoid(x[:, 3:]))
row("hardsigmoid", wide(), lambda x: (x / 6 + 0.5).clip(0, 1), special=True)
row("hardswish", wide(), lambda x: x * (x / 6 + 0.5).clip(0, 1))
row("logsigmoid", wide(), lambda x: -np.logaddexp(0, -x), special=True)
row("softplus", wide(2.0), lambda x, beta: np.logaddexp(0, beta * x) / beta, special=True)
row("softsign", wide(), lambda x: x / (1 + abs(x)))
row("tanhshrink", wide(), lambda x: x - np.tanh(x), special=True)

row("batch_norm", batch, batch_norm)
row("group_norm", lambda d: [x := d.tensor(d.size(1), 6, d.long(2)), d.pick(2, 3, 1), *affine(d, x)], group_norm)
row(
    "instance_norm",
    lambda d: [x := d.x(3, 4, 2), None, None, *affine(d, x)],
    lambda x, _, __, w, b: group_norm(x, x.shape[1], w, b),
)
row(
    "layer_norm",
    lambda d: [*(a := last_dims(d)), d.like(a[2])],
    lambda x, s, w, b: standard(x, range(-len(s), 0)) * w + b,
)
row(
    "rms_norm",
    lambda d: [*last_dims(d), 1e-3],
    lambda x, s, w, eps: x * w / np.sqrt((x * x).mean((-1, -2)[: len(s)], keepdims=True) + eps),
)
row("local_response_norm", lambda d: [d.x(3, 4, 1), d.pick(3, 2, 5), 0.5], local_response_norm)
row("normalize", lambda d: [x := d.x(1, 4, 1), d.pick(2, 1), d.dim(x), 1e-3], unit)
row("cosine_similarity", two_batches, lambda x, y: (unit(x) * unit(y)).sum(1))
row("pairwise_distance", two_batches, lambda x, y: norm(x - y + 1e-6, 2, -1))
row(
    "pdist",
    lambda d: [d.tensor(d.size(2), d.long(1))],
    lambda x: norm(x[:, None] - x, 2, -1)[np.triu_indices(len(x), 1)],
)
row("scaled_dot_product_attention", heads, attention)


# Sequences


def transcribed(d: Draw) -> list[Any]:
    frames, lengths = [d.pick(4, 3) for _ in range(2)], [d.pick(2, 1, 0) for _ in range(2)]
    return [d.tensor(4, 2, 3), d.index(3, 2, 2, low=1), frames, lengths, 0, "none"]


def ctc(scores: Any, targets: Any, frames: Any, lengths: Any, blank: int, reduction: str) -> Any:
    """Tries every path."""
    logs, totals = log_softmax(scores, 2), np.zeros(len(targets))
    for n, (count, length) in enumerate(zip(frames, lengths)):
        for path in itertools.product(range(logs.shape[2]), repeat=count):
            if [label for label, _ in itertools.groupby(path) if label != blank] == targets[n, :length].tolist():
                totals[n] += np.exp(logs[range(count), n, path].sum())
    return -np.log(totals)


def bagged(d: Draw) -> list[Any]:
    table, options = d.tensor(d.size(1), d.size(1)), {"mode": d.pick("sum", "mean", "max")}
    if d.flag():
        return [d.index(len(table), d.size(1), d.size(1)), table, None, options]
    ids = d.index(len(table), d.long(1))
    return [ids, table, d.laid_out(np.sort([0, *d.numbers.integers(0, len(ids) + 1, 3)])), options]


def embedding_bag(ids: Any, table: Any, offsets: Any, mode: str) -> Any:
    bags = ids if offsets is None else np.split(ids, offsets[1:])
    return np.array([getattr(table[bag], mode)(0) if len(bag) else np.zeros(table.shape[1]) for bag in bags])


def projected(d: Draw) -> list[Any]:
    queries, keys, batch = d.size(1), d.size(1), d.pick(2, 1)
    query, key, value, inner, outer = (
        d.tensor(*shape, low=-1, high=1)
        for shape in ((queries, batch, 4), (keys, batch, 4), (keys, batch, 4), (12, 4), (4, 4))
    )
    return [query, key, value, 4, 2, inner, None, None, None, False, 0.0, outer, None]


def multi_head(query: Any, key: Any, value: Any, size: int, heads: int, inner: Any, *rest: Any) -> Any:
    parts = [x @ weight.T for x, weight in zip((query, key, value), np.split(inner, 3))]
    mixed = attention(*(x.reshape(*x.shape[:2], heads, -1).transpose(1, 2, 0, 3) for x in parts))
    return mixed.transpose(2, 0, 1, 3).reshape(query.shape) @ rest[-2].T


# The last two round what they hand from one operation to the next, so they are compared in the wide floats.
row("embedding_bag", bagged, embedding_bag)
row("ctc_loss", transcribed, ctc, call=lambda f, x, *rest: f(x.log_softmax(2), *rest), dtypes=FLOATS[:2])
row("multi_head_attention_forward", projected, multi_head, call=lambda f, *args: f(*args)[0], dtypes=FLOATS[:2])
