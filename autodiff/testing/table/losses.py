"""Losses. A reference gives each element's loss, and `loss` adds the reduction."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff.testing.table.drawing import Draw
from autodiff.testing.table.layers import row, two_batches
from autodiff.testing.table.pointwise import sigmoid
from autodiff.testing.table.reductions import log_softmax, norm
from autodiff.testing.table.rows import FLOATS


def reduced(losses: Any, reduction: str, count: Any = None) -> Any:
    if reduction == "none":
        return losses
    return losses.sum() / (1 if reduction == "sum" else losses.size if count is None else count)


def loss(name: str, arguments: Callable[[Draw], Any], each: Callable[..., Any], **keywords: Any) -> None:
    row(
        name,
        lambda d: [*arguments(d), keywords | {"reduction": d.pick("mean", "sum", "none")}],
        lambda *args, reduction, **given: reduced(each(*args, **given), reduction),
    )


def against(low: float = -3, high: float = 3, **options: Any) -> Callable[[Draw], Any]:
    """Predictions, and targets between `low` and `high`."""
    return lambda d: [x := d.x(least=1, **options), d.like(x, low=low, high=high)]


def signs(d: Draw, *shape: int) -> Any:
    return d.laid_out(np.array(d.numbers.choice([-1.0, 1.0], shape)).astype(d.dtype.numpy))


def signed(d: Draw) -> list[Any]:
    return [x := d.x(1, 2, 1), signs(d, *x.shape)]


def labelled(d: Draw, most: int = 3) -> list[Any]:
    return [x := d.x(2, most, 1), d.index(x.shape[1], len(x), *x.shape[2:])]


def classes(d: Draw) -> list[Any]:
    x, target = labelled(d)
    options = {"ignore_index": d.pick(-100, 1), "reduction": d.pick("mean", "sum", "none")}
    return [x, target, d.pick(None, d.tensor(x.shape[1], low=0.5, constant=True)), options]


def nll(x: Any, target: Any, weight: Any, ignore_index: int, reduction: str, label_smoothing: float = 0) -> Any:
    weight, kept = np.ones(x.shape[1]) if weight is None else weight, target != ignore_index
    wanted = np.eye(x.shape[1])[target] * (1 - label_smoothing) + label_smoothing / x.shape[1]
    return reduced(-(np.moveaxis(x, 1, -1) * wanted * weight).sum(-1) * kept, reduction, (weight[target] * kept).sum())


def bce(p: Any, target: Any) -> Any:
    return -target * np.log(p) - (1 - target) * np.log1p(-p)


def huber(x: Any, y: Any, delta: float) -> Any:
    return np.where(abs(x - y) < delta, (x - y) ** 2 / 2, delta * (abs(x - y) - delta / 2))


def cosine(x: Any, y: Any, target: Any) -> Any:
    cos = (x * y).sum(1) / np.sqrt(((x * x).sum(1) + 1e-12) * ((y * y).sum(1) + 1e-12))
    return np.where(target > 0, 1 - cos, np.maximum(cos, 0))


def multi_margin(x: Any, target: Any) -> Any:
    chosen = np.eye(x.shape[1])[target]
    return (np.maximum(1 - (x * chosen).sum(1, keepdims=True) + x, 0) * (1 - chosen)).mean(1)


def triplet(anchor: Any, near: Any, far: Any) -> Any:
    return np.maximum(norm(anchor - near + 1e-6, 2, -1) - norm(anchor - far + 1e-6, 2, -1) + 1, 0)


def listed(d: Draw) -> list[Any]:
    return [x := d.tensor(d.size(1), d.size(1)), d.index(x.shape[1], *x.shape, low=-1)]


def multilabel_margin(x: Any, target: Any) -> Any:
    def each(scores: Any, labels: list[int]) -> Any:
        labels = labels[: [*labels, -1].index(-1)]
        return np.maximum(1 - scores[labels, None] + np.delete(scores, labels), 0).sum() / len(scores)

    return np.array([*map(each, x, target.tolist())])


row("nll_loss", classes, nll)
row(
    "cross_entropy",
    lambda d: [*(a := classes(d))[:3], a[3] | {"label_smoothing": d.pick(0.0, 0.25)}],
    lambda x, *a, **k: nll(log_softmax(x, 1), *a, **k),
)
loss("mse_loss", against(), lambda x, y: (x - y) ** 2)
loss("l1_loss", against(), lambda x, y: abs(x - y))
loss("huber_loss", against(), huber, delta=1.5)
loss("smooth_l1_loss", against(), lambda x, y, beta: huber(x, y, beta) / beta, beta=0.5)
loss("binary_cross_entropy", lambda d: [x := d.x(least=1, low=0.05, high=0.95), d.like(x, low=0, high=1)], bce)
loss("binary_cross_entropy_with_logits", against(0, 1), lambda x, y: bce(sigmoid(x), y))
loss("multilabel_soft_margin_loss", against(0, 1, fewest=2, most=2), lambda x, y: bce(sigmoid(x), y).mean(1))
loss("kl_div", against(0.1, 1), lambda x, y: y * (np.log(y) - x))
loss("poisson_nll_loss", against(0, 3), lambda x, y: np.exp(x) - x * y)
loss("soft_margin_loss", signed, lambda x, y: np.logaddexp(0, -x * y))
loss("hinge_embedding_loss", signed, lambda x, y: np.where(y > 0, x, np.maximum(1 - x, 0)))
loss("margin_ranking_loss", lambda d: [d.like((a := signed(d))[0]), *a], lambda a, b, y: np.maximum(y * (b - a), 0))
loss("cosine_embedding_loss", lambda d: [x := d.tensor(d.size(1), 17), d.like(x), signs(d, len(x))], cosine)
loss("multi_margin_loss", lambda d: labelled(d, 2), multi_margin)
loss("triplet_margin_loss", lambda d: [*(a := two_batches(d)), d.like(a[0])], triplet)
loss("triplet_margin_with_distance_loss", lambda d: [*(a := two_batches(d)), d.like(a[0])], triplet)
loss("multilabel_margin_loss", listed, multilabel_margin)
loss(
    "gaussian_nll_loss",
    lambda d: [*(a := against()(d)), d.like(a[0], low=1)],
    lambda x, y, var: (np.log(var) + (x - y) ** 2 / var) / 2,
)
row(
    "linear_cross_entropy",
    lambda d: [d.tensor(n := d.size(1), 3), d.tensor(4, 3), d.index(4, n)],
    lambda x, weight, target: nll(log_softmax(x @ weight.T, 1), target, None, -100, "mean"),
    dtypes=FLOATS[:2],  # the logits are rounded to 16 bits, as they are when the two steps are separate
)
