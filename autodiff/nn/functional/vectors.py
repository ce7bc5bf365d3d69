"""Linear maps, look-up tables, and lengths and angles of vectors."""

from __future__ import annotations

from autodiff.functions.creation import arange
from autodiff.functions.decorators import rounded_once
from autodiff.functions.indexing import checked
from autodiff.functions.indexing.reading import index_error
from autodiff.functions.linalg.products import distance_slopes
from autodiff.functions.pointwise import maximum, where
from autodiff.functions.shapes import pad_dim, triu_indices
from autodiff.nn.checks import checks_settings
from autodiff.nn.functional.arguments import narrowed, widened
from autodiff.sparse.gradients import tracked_sparsely
from autodiff.tape.composites import composite
from autodiff.tape.graph import Leaf
from autodiff.tape.modes import mode, no_grad
from autodiff.tensor_class import Tensor
from dispatch import execute
from dispatch.dtypes import int32, int64
from dispatch.errors import ArgumentError, DTypeError, ShapeError


@composite()
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`."""
    product = input @ (weight if weight.ndim == 1 else weight.mT)
    return product if bias is None else product + bias


@rounded_once
def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input1 @ weight[k] @ input2 + bias[k]` for each output `k`."""
    if input1.shape[:-1] != input2.shape[:-1] or weight.shape[1:] != input1.shape[-1:] + input2.shape[-1:]:
        raise ShapeError(f"bilinear: inputs {input1.layout} and {input2.layout} do not fit a weight {weight.layout}")
    return linear((input1.unsqueeze(-1) * input2.unsqueeze(-2)).flatten(-2), weight.flatten(1), bias)


def padding_row(padding_idx: int, rows: int) -> int:
    """`padding_idx`, counted from the front."""
    if not -rows <= padding_idx < rows:
        raise ArgumentError(f"padding_idx {padding_idx} is not one of the embedding's {rows} rows")
    return padding_idx % rows


@checks_settings
def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The rows of `weight` that `input` names. Row `padding_idx` gets no gradient.

    `scale_grad_by_freq` gives a row the mean of its gradients, in place of their sum.
    With `sparse`, a `weight` that is a leaf gets a sparse `.grad`, of only those rows.
    """
    if scale_grad_by_freq:
        rows = embedding(input, weight, padding_idx, max_norm, norm_type, sparse=sparse)
        ids = input.to(rows.device).flatten()
        counts = ids.new_zeros(len(weight)).index_add(0, ids, ids.new_ones(len(ids))).index_select(0, ids)
        return _shared_gradient(rows, counts.reshape(*input.shape, 1))
    if not (sparse and mode.enabled and weight.requires_grad and isinstance(weight.context.node, Leaf)):
        return _embedding(input, weight, padding_idx, max_norm, norm_type)
    rows = _embedding(input, weight.detach(), padding_idx, max_norm, norm_type)
    return tracked_sparsely(rows, weight, input, None if padding_idx is None else padding_row(padding_idx, len(weight)))


@composite()
def _embedding(
    input: Tensor, weight: Tensor, padding_idx: int | None, max_norm: float | None, norm_type: float
) -> Tensor:
    if weight.ndim != 2:
        raise ShapeError(f"embedding: the weight must be a matrix, not a {weight.layout}; the indices come first")
    if getattr(input, "dtype", None) not in (int64, int32):  # before the reshape, so the error has its shape
        raise index_error(input)
    ids = input.reshape(input.numel())
    if max_norm is not None:
        _shorten_rows(weight, ids, max_norm, norm_type)
    rows = weight.index_select(0, ids)
    if padding_idx is not None:
        is_padding = ids.to(weight.device) == padding_row(padding_idx, weight.shape[0])
        rows = where(is_padding.unsqueeze(1), rows.detach(), rows)
    return rows.reshape(*input.shape, weight.shape[1])


@composite(rows=lambda g, counts: g / counts)
def _shared_gradient(rows: Tensor, counts: Tensor) -> Tensor:
    return rows.clone()


@no_grad()
def _shorten_rows(weight: Tensor, ids: Tensor, max_norm: float, norm_type: float) -> None:
    rows = weight.index_select(0, ids)
    lengths = rows.norm(norm_type, 1, True)
    weight[ids] = where(lengths > max_norm, rows * (max_norm / (lengths + 1e-7)), rows)


@checks_settings
def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """A new last dimension with a 1 at each index. Give `num_classes` inside a compiled function."""
    if tensor.dtype is not int64:
        raise DTypeError(f"one_hot takes int64 indices, not a {tensor.layout}; convert them with .long()")
    count = num_classes
    if count == -1:
        count = execute.to_host(tensor.amax(), "one_hot without num_classes", "Pass num_classes").item() + 1
    return (checked(tensor, count).unsqueeze(-1) == arange(count, device=tensor.device)).to(int64)


@composite()
def normalize(input: Tensor, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Tensor:
    """Vectors along `dim` divided by their `p`-norm, or by `eps` if that is larger."""
    x = widened(input, "normalize")
    return narrowed(x / maximum(x.norm(p, dim, True), eps), input)


@composite()
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between vectors along `dim`."""
    both = x1 + x2  # only for its shape and dtype
    a, b = (normalize(x.expand(both.shape).to(both.dtype.computed), 2, dim, eps) for x in (x1, x2))
    return narrowed((a * b).sum(dim), both)


@checks_settings
def pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    """The `p`-norm of `x1 - x2 + eps` along the last dimension."""
    return (x1 - x2 + eps).norm(p, -1, keepdim)


@checks_settings
def pdist(input: Tensor, p: float = 2.0) -> Tensor:
    """The `p`-norm of the difference of each pair of rows, in the order (0, 1), (0, 2) and so on."""
    if input.ndim != 2 or p < 0:
        raise ShapeError(f"pdist takes a matrix and a p of at least 0, not a {input.layout} and {p}")
    return narrowed(_pair_distances(widened(input, "pdist"), execute.as_number(p, "pdist")), input)


def _pairs_gradient(g: Tensor, x: Tensor, out: Tensor, p: float) -> Tensor:
    """Each row sums over all its pairs, which needs no scatter. Its pair with itself reads an appended zero."""
    rows = arange(len(x), device=x.device)
    first, second = rows.minimum(rows.unsqueeze(1)), rows.maximum(rows.unsqueeze(1))
    pairs = where(first == second, len(out), (first * (2 * len(x) - 3 - first) >> 1) + second - 1)
    g, distances = (pad_dim(values, 0, 0, 1).take(pairs) for values in (g, out))
    return distance_slopes(g, x.unsqueeze(1) - x, distances, p).sum(1)


@composite(x=_pairs_gradient)
def _pair_distances(x: Tensor, p: float) -> Tensor:
    first, second = triu_indices(len(x), len(x), 1, device=x.device)
    return (x.index_select(0, first) - x.index_select(0, second)).norm(p, 1)
