"""The layers and losses of particular fields against PyTorch's, as `test_nn_layers` compares the common ones."""

import numpy as np
import pytest
import torch

import autodiff as ad
from tests.torch_parity.nn.comparison import (
    Cases,
    Fixed,
    assert_same,
    chance,
    compare_functions,
    forbidden,
    grid,
    labels,
    normal,
    observe,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CASES = Cases()
case, loss = CASES.add, CASES.add_loss

IMAGES, A, B = normal(2, 6, 5, 4), normal(6, 4), normal(6, 4)
for x in (IMAGES, IMAGES[0], IMAGES[:0]):
    case("Softmax2d", (), x)
    case("LocalResponseNorm", (), x, grid(size=[1, 2, 5, 9], alpha=[0.3], beta=[0.6], k=[2.0]))
case("ChannelShuffle", (), IMAGES, grid(groups=[1, 2, 3]))
case("RReLU", (0.25, 0.25), IMAGES)
for options in grid(dilation=[1, (2, 1)], padding=[0, (1, 2)], stride=[1, 2, (3, 4)]):
    patches = torch.nn.functional.unfold(torch.ones(2, 2, 6, 7), (2, 3), **options).shape
    case("Fold", ((6, 7), (2, 3)), normal(*patches), [options])
case("Fold", (3, 2), normal(8, 4))
case("Fold", (3, 2), normal(0, 8, 4))

for rank, image in enumerate([(9,), (7, 8), (5, 6, 5)], 1):
    for x in (normal(2, 3, *image), normal(3, *image)):
        sliding = {"kernel_size": [2, 3], "stride": [None, 2], "ceil_mode": [False, True]}
        case(f"LPPool{rank}d", (), x.clip(0), grid(norm_type=[1, 2, 1.5], **sliding))
        case(f"LPPool{rank}d", (), x, grid(norm_type=[2, np.inf, -np.inf], kernel_size=[2], ceil_mode=[True]))
        for window in ((2, None, 0), (3, 2, 1), (3, 1, 0)):  # those that overlap give an index twice
            pool = getattr(torch.nn, f"MaxPool{rank}d")(*window, return_indices=True)
            pooled = tuple(part.numpy() for part in pool(torch.tensor(x)))
            case(f"MaxUnpool{rank}d", window, pooled, output_size=list(image))
        case(f"MaxUnpool{rank}d", (3, 1), pooled)
        if rank > 1:
            samples = [chance(len(x) if x.ndim == rank + 2 else 1, 3, rank)]
            for size in ({"output_size": [1, 3, (2, 3, 2)[:rank]]}, {"output_ratio": [0.5]}):
                case(f"FractionalMaxPool{rank}d", (2,), x, grid(**size, return_indices=[True], _random_samples=samples))

IDS, BAGS = labels(5, 12), {"mode": ["sum", "mean", "max"], "padding_idx": [None, -2]}
case("EmbeddingBag", (5, 3), IDS.reshape(6, 2), grid(**BAGS, max_norm=[None, 1.0]))
case("EmbeddingBag", (5, 3), (IDS, np.array([0, 0, 1, 5, 5, 12])), grid(**BAGS, include_last_offset=[False, True]))
case("EmbeddingBag", (5, 3), (IDS.astype(np.int32), np.array([0, 7], np.int32)), grid(**BAGS))
case("EmbeddingBag", (5, 3), (IDS[:0], np.array([0, 0])), grid(**BAGS))
case("EmbeddingBag", (5, 3), (IDS, np.array([0, 2, 9]), normal(12)), grid(mode=["sum"], padding_idx=[None, 1]))
case("EmbeddingBag", (5, 3), (IDS.reshape(3, 4), None, normal(3, 4)), grid(mode=["sum"]))

LOGS = torch.tensor(normal(8, 4, 5)).log_softmax(2).numpy()
WORDS, FRAMES, LENGTHS = np.array([[1, 1, 2], [3, 2, 3], [2, -7, 9], [0, 0, 0]]), (8, 5, 1, 3), (3, 3, 1, 0)
loss("CTCLoss", (LOGS, WORDS, np.array(FRAMES), np.array(LENGTHS)), blank=[0, 4])
loss("CTCLoss", (normal(8, 4, 5), WORDS, FRAMES, LENGTHS))
loss("CTCLoss", (LOGS, np.array([1, 1, 2, 3, 2, 3, 2]), np.array(FRAMES), np.array(LENGTHS)))
loss("CTCLoss", (LOGS, np.array([1, 1, 2, 3, 2, 3, 2], np.int32), FRAMES, LENGTHS))
loss("CTCLoss", (LOGS, WORDS, (3, 2, 0, 0), LENGTHS), zero_infinity=[True])
loss("CTCLoss", (LOGS[:, 0], WORDS[0], np.array(7), np.array(3)))
for var in (chance(6, 4), chance(6), chance(6, 1), chance(1, 4), np.eye(6, 4), 0.5):
    loss("GaussianNLLLoss", (A, B, var), full=[False, True], eps=[0.1])
LISTED = np.array([[3, 0, -1, 1], [-1, 2, 2, 2], [0, 1, 2, 3], [2, 2, -1, -1], [1, -1, 0, 0], [3, 1, 0, -1]])
loss("MultiLabelMarginLoss", (A, LISTED))
loss("MultiLabelMarginLoss", (A[0], LISTED[0]))
loss(
    "TripletMarginWithDistanceLoss",
    (A, B, normal(6, 4)),
    distance_function=[None, lambda x, y: (x - y).abs().amax(-1)],
    margin=[0.3],
    swap=[False, True],
)
SMOOTHED = grid(bias=[False, True], weight=[None, chance(3)], label_smoothing=[0.0, 0.1])
case("LinearCrossEntropyLoss", (4, 3), (A, labels(3, 6)), SMOOTHED)
case("LinearCrossEntropyLoss", (4, 3), (A, Fixed(chance(6, 3))), SMOOTHED)
case("LinearCrossEntropyLoss", (4, 3), (A, labels(3, 6, 2)), grid(out_features=[(2,)], bias=[True], ignore_index=[1]))
for inputs in ((A, np.array([0, 9, 3, 1, 8, 2])), (A, labels(2, 6)), (A[0], np.array(7))):
    case("AdaptiveLogSoftmaxWithLoss", (4, 10, [2, 5], 1.5), inputs, grid(head_bias=[False, True]))

test_layer = CASES.as_test()


def test_an_adaptive_softmax_predicts():
    ours, theirs = (T.nn.AdaptiveLogSoftmaxWithLoss(4, 9, [1, 3], 1.5).double() for T in (ad, torch))
    ours.load_state_dict({name: ad.tensor(x.numpy()) for name, x in theirs.state_dict().items()})
    assert_same(*([m.log_prob(T.tensor(A * 5)), m.predict(T.tensor(A * 5))] for T, m in ((ad, ours), (torch, theirs))))


def test_the_first_of_equal_rows_takes_a_bag_s_gradient():
    for bags in ((np.array([[2, 0, 1]]),), (np.array([2, 0, 1]), np.array([0]))):
        compare_functions(
            lambda nn, table, ids, *offsets: nn.functional.embedding_bag(ids, table, *offsets, mode="max"),
            np.ones((3, 2)),
            *bags,
        )


@pytest.mark.parametrize(
    "options",
    [
        {"in_proj_weight": normal(24, 8), "key_padding_mask": forbidden(2, 5), "attn_mask": forbidden(3, 5)},
        {"in_proj_weight": normal(24, 8), "bias_k": normal(1, 1, 8), "bias_v": normal(1, 1, 8), "add_zero_attn": True},
        {"in_proj_weight": normal(24, 8), "static_k": normal(4, 6, 4), "static_v": normal(4, 6, 4)},
        {"use_separate_proj_weight": True, "need_weights": False, **{f"{x}_proj_weight": normal(8, 8) for x in "qkv"}},
    ],
)
def test_multi_head_attention_forward(options):
    inputs = (normal(3, 2, 8), normal(5, 2, 8), normal(5, 2, 8), 8, 2)
    usual = {"in_proj_weight": None, "in_proj_bias": normal(24), "bias_k": None, "bias_v": None, "add_zero_attn": False}
    usual |= {"dropout_p": 0.5, "training": False, "out_proj_weight": normal(3, 8), "out_proj_bias": normal(3)}
    assert_same(
        *(observe(T, T.nn.functional.multi_head_attention_forward, inputs, usual | options) for T in (ad, torch))
    )


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "function",
    [
        *(lambda F, x, p=p: F.pdist(x.flatten(0, 2)[:7], p) for p in (0, 1, 2, 3, np.inf)),
        lambda F, x: (F.upsample(x, 7, mode="bicubic"), F.upsample_nearest(x, None, 2), F.upsample_bilinear(x, 3)),
        lambda F, x: (F.rrelu(x), F.rrelu_(x * 1, 0.1, 0.5), F.leaky_relu_(x * 1, 0.2), F.threshold_(x * 1, 0.5, 2)),
        lambda F, x: (F.elu_(x * 1, alpha=2), F.celu_(x * 1, 2), F.selu_(x * 1), F.hardtanh_(x * 1, -0.5)),
    ],
)
def test_function(function):
    compare_functions(lambda nn, x: function(nn.functional, x), IMAGES)


def test_ctc_of_a_long_sequence_is_accurate_in_float32():
    logs, words = torch.tensor(normal(400, 1, 9)).log_softmax(2).numpy(), labels(8, 1, 60) + 1
    ours, theirs = (
        observe(T, T.nn.CTCLoss(reduction="sum"), (logs.astype(dtype), words, (400,), (60,)), {})
        for T, dtype in ((ad, np.float32), (torch, np.float64))
    )
    for got, want in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(got.detach().numpy(), want.detach().numpy(), 1e-6, 1e-4)


@pytest.mark.parametrize(
    "function",
    [
        lambda F, x: (F.relu6(x), F.hardtanh(x, -2.5, 1.5), F.threshold(x, 1, -7), F.threshold(x, -1.5, 2.5)),
        lambda F, x: (F.poisson_nll_loss(x, x.abs()), F.margin_ranking_loss(x, x.flip(0), x.sign(), 0.5)),
        lambda F, x: (F.cosine_embedding_loss(x, x.flip(0), x[:, 0].sign()), F.triplet_margin_loss(x, -x, x.flip(0))),
    ],
)
def test_integer_inputs(function):
    for got, want in zip(*(function(T.nn.functional, T.arange(-8, 8).reshape(4, 4)) for T in (ad, torch)), strict=True):
        np.testing.assert_allclose(got.numpy(), want.numpy(), 1e-6, strict=True)
