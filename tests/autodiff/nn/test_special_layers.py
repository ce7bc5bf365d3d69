"""The layers and losses of particular fields, in every mode, and the mistakes that people make with them."""

import contextlib

import numpy as np
import pytest

import autodiff as ad
import autodiff.nn.functional as F
from autodiff import nn
from autodiff.testing import assert_close


def ints(x, *values):
    return ad.tensor(values, device=x.device)


def ctc(x):
    logs = x.flatten(0, 1).log_softmax(2)
    return F.ctc_loss(logs, ints(x, [1, 1], [2, 3], [3, 0], [1, 2]), [4, 3, 1, 1], [2, 2, 1, 2], zero_infinity=True)


def attention(x):
    weights = (x / 8).reshape(16, 4).split(12)
    return F.multi_head_attention_forward(
        *x[0, :, None], x[1, 0, None], 4, 2, weights[0], *[None] * 3, True, 0.0, weights[1], None
    )[0]


# Each takes a tensor of shape (2, 2, 4, 4).
FUNCTIONS = {
    "ctc": ctc,
    "attention": attention,
    "gaussian": lambda x: F.gaussian_nll_loss(x, x.flip(0), x.exp()),
    "fold": lambda x: F.fold(x.flatten(0, 1), (4, 3), 2, dilation=(2, 1)),
    "unpool": lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2),
    "pools": lambda x: F.lp_pool2d(F.fractional_max_pool2d(F.rrelu(x, training=True), 2, 3), 2, 2),
    "local norm": lambda x: F.channel_shuffle(F.local_response_norm(x, 2, 0.5), 2),
    "mean bags": lambda x: F.embedding_bag(ints(x, 1, 0, 1, 3), x[0, 0], ints(x, 0, 0, 3), padding_idx=0),
    "max bags": lambda x: F.embedding_bag(ints(x, 1, 0, 1, 3), x[0, 0], ints(x, 0, 0, 3), mode="max"),
    "grid": lambda x: F.grid_sample(x, F.affine_grid(x[0, :, :2, :3], x.shape)),
    "antialias": lambda x: F.interpolate(x, 3, mode="bilinear", antialias=True),
}


@pytest.mark.parametrize("mode", ["eager", "lazy", "compiled"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_mode_gives_the_eager_cpu_s_numbers(name, mode, device):
    def step(x):
        y = FUNCTIONS[name](x)
        return y.detach(), *ad.autograd.grad(y.sin().sum(), x)

    def thrice(step, x):
        ad.manual_seed(1)
        return [[y.cpu() for y in step((x + n).requires_grad_())] for n in range(3)]

    x = ad.randn(2, 2, 4, 4)
    with ad.lazy() if mode == "lazy" else contextlib.nullcontext():
        got = thrice(ad.compile(step, fullgraph=True) if mode == "compiled" else step, x.to(device))
    assert_close(got, thrice(step, x), rtol=1e-4, atol=1e-4)


def test_a_target_that_cannot_be_aligned_has_an_infinite_loss_and_spoils_no_gradient():
    logs = ad.zeros(2, 2, 3).log_softmax(2).requires_grad_()
    losses = F.ctc_loss(logs, ad.tensor([[1, 1], [1, 2]]), [2, 2], [2, 2], reduction="none")
    losses.sum().backward()
    assert losses.tolist() == pytest.approx([np.inf, np.log(9)])
    assert logs.grad[:, 0].eq(0).all() and logs.grad[:, 1].isfinite().all()


def test_rrelu_draws_a_slope_for_each_element():
    x = ad.full((2000,), -1.0, requires_grad=True)
    (y := nn.RReLU(0.2, 0.6)(x)).sum().backward()
    assert x.grad.equal(-y) and 0.2 <= x.grad.min() < 0.21 and 0.59 < x.grad.max() <= 0.6


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_a_sparse_bag_has_the_dense_one_s_gradient_and_trains_only_its_rows(mode, device):
    table, ids = ad.randn(5, 2, device=device), ad.tensor([3, 1, 3, 0, 1], device=device)
    dense, sparse = (
        nn.EmbeddingBag.from_pretrained(table.clone(), False, mode=mode, sparse=kind, padding_idx=0)
        for kind in (False, True)
    )
    for bag in (dense, sparse):
        bag(ids, ints(ids, 0, 2)).square().sum().backward()
    assert_close(sparse.weight.grad.to_dense(), dense.weight.grad)
    ad.optim.SparseAdam(sparse.parameters()).step()
    assert sparse.weight[::2].equal(table[::2]) and not sparse.weight.equal(table)


def test_a_row_that_is_looked_up_twice_can_take_the_mean_of_its_gradients():
    bag = nn.EmbeddingBag(2, 1, mode="sum", scale_grad_by_freq=True)
    bag(ad.tensor([[0, 1], [1, 1]])).backward(ad.tensor([[1.0], [4.0]]))
    assert bag.weight.grad.tolist() == [[1], [3]]


def test_a_pretrained_bag_is_frozen():
    bag = nn.EmbeddingBag.from_pretrained(ad.eye(2), mode="sum")
    assert bag(ad.tensor([[1, 1, 0]])).tolist() == [[1, 2]] and not bag.weight.requires_grad


X, LOGS, IDS = ad.ones(1, 2, 3), ad.zeros(3, 2, 4), ad.tensor([0, 1, 1])
MISTAKES = [
    (lambda: F.ctc_loss(LOGS.transpose(0, 1), IDS[1:], [3, 3], [1, 1]), r"transpose\(0, 1\)"),
    (lambda: F.ctc_loss(LOGS, IDS[1:], [4, 3], [1, 1]), "input_lengths must be from 0 to the 3"),
    (lambda: F.ctc_loss(LOGS, IDS[1:, None], [3, 3], [1, 2]), "target_lengths must be from 0 to 1"),
    (lambda: F.ctc_loss(LOGS, IDS[1:], [3, 3], [1, 2]), "do not add up"),
    (lambda: F.ctc_loss(LOGS, IDS, [3, 3], [1, 2]), "other than the blank"),
    (lambda: F.ctc_loss(LOGS, IDS + 3, [3, 3], [1, 2]), "classes below 4"),
    (lambda: F.ctc_loss(LOGS, IDS + 1, [3.0, 3.0], [1, 2]), "must be integers"),
    (lambda: F.ctc_loss(LOGS, IDS + 1, [3, 3], [1, 2], blank=4), "blank=4"),
    (lambda: F.gaussian_nll_loss(X, X, -X), "cannot be negative"),
    (lambda: F.gaussian_nll_loss(X, X, -1.0), "cannot be negative"),
    (lambda: F.gaussian_nll_loss(X, X, X[0, 0]), "var must have the shape"),
    (lambda: F.embedding_bag(IDS, X[0]), "vector of offsets"),
    (lambda: F.embedding_bag(IDS, X[0], IDS[1:]), "start at 0"),
    (lambda: F.embedding_bag(IDS, X[0], ad.tensor([0, 2, 1])), "never fall"),
    (lambda: F.embedding_bag(IDS, X[0], ad.tensor([0, 4])), "within the 3"),
    (lambda: F.embedding_bag(IDS, X[0], IDS, per_sample_weights=X[0, 0]), "mode='sum'"),
    (lambda: F.hardtanh(X.byte()), "outside the range"),
    (lambda: F.fold(X, 3, 2), "2 by 2 patches of 4 pixels"),
    (lambda: F.max_unpool1d(X, X.long() * 6, 2), "out of range"),
    (lambda: F.max_unpool1d(X, X.long(), 2, output_size=[8]), r"unpools to \[6\]"),
    (lambda: F.fractional_max_pool2d(X, 2, 2), "do not fit"),
    (lambda: F.multilabel_margin_loss(X[0], X[0].long() * -2), "out of range"),
    (lambda: F.triplet_margin_with_distance_loss(X, X, X, distance_function="cosine"), "must be a function"),
    (lambda: nn.AdaptiveLogSoftmaxWithLoss(3, 5, [3, 2]), "cutoffs that rise"),
    (lambda: nn.AdaptiveLogSoftmaxWithLoss(3, 5, [2], 1.0)(X[0], ad.tensor([0, -100])), "one of the 5 classes"),
]


@pytest.mark.parametrize(("mistake", "words"), MISTAKES)
def test_a_mistake_is_named(mistake, words):
    with pytest.raises(ad.AutodiffError, match=words):
        mistake()


def test_a_compiled_ctc_loss_checks_its_lengths(device):
    loss, logs, targets = ad.compile(F.ctc_loss), LOGS.to(device), ad.tensor([[1], [2]], device=device)
    assert all(loss(logs, targets, ints(logs, 3, 3), ints(logs, 1, 1)).isfinite() for _ in range(3))
    with pytest.raises(ad.ArgumentError):
        loss(logs, targets, ints(logs, 3, 9), ints(logs, 1, 1)).item()
