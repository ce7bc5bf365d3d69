"""Each layer and loss against PyTorch's: outputs, gradients, buffers and state-dict keys, in float64."""

import inspect

import numpy as np
import pytest
import torch

import autodiff as ad
from tests.torch_parity.nn import test_special_layers as special
from tests.torch_parity.nn.comparison import (
    Cases,
    Fixed,
    assert_same,
    chance,
    compare_functions,
    compare_modules,
    forbidden,
    grid,
    labels,
    normal,
    observe,
    signs,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


CASES = Cases()
case, loss = CASES.add, CASES.add_loss

KINKS = np.concatenate([normal(12) * 3, [0, 1, -1, 0.5, -0.5, 3, -3, 6, 30, -30, 800, -800]]).reshape(2, 4, 3)
for name in ("ReLU", "ReLU6", "SELU", "SiLU", "Mish", "Hardswish", "Sigmoid", "Tanh", "LogSigmoid"):
    case(name, (), KINKS)
for name in ("Softsign", "Tanhshrink", "Identity", "Flatten", "Softmax", "Hardtanh", "LeakyReLU", "Softplus", "PReLU"):
    case(name, (), KINKS)
for name in ("LeakyReLU", "ELU", "CELU", "Hardshrink", "Softshrink", "Softplus"):
    case(name, (0.5,), KINKS)
for name in ("Softmax", "Softmin", "LogSoftmax"):
    case(name, (), KINKS, grid(dim=[0, -1]))
case("GELU", (), KINKS, grid(approximate=["none", "tanh"]))
case("Threshold", (0.5, -2.0), KINKS)
case("Hardtanh", (-3, 0.5), KINKS)
case("GLU", (1,), KINKS)
case("PReLU", (4,), KINKS)
case("PReLU", (), normal(5))
case("Unflatten", (1, (2, -1)), KINKS)

for x in (normal(3), normal(5, 3), normal(2, 5, 3), normal(0, 3)):
    case("Linear", (3, 4), x, grid(bias=[True, False]))
case("Bilinear", (3, 2, 4), (normal(2, 5, 3), normal(2, 5, 2)), grid(bias=[True, False]))
for ids in (labels(5, 4, 6), labels(5), labels(5, 0)):
    case("Embedding", (5, 3), ids, grid(padding_idx=[None, 0, -2], scale_grad_by_freq=[False, True]))
case("Embedding", (5, 3), labels(4, 9), grid(max_norm=[1.0], norm_type=[1.0, 2.0]))
case("CosineSimilarity", (), (normal(4, 3), normal(1, 3)), grid(dim=[0, 1]))
case("PairwiseDistance", (), (normal(4, 3), normal(4, 3)), grid(p=[1, 2, 3], keepdim=[False, True]))

for rank, image in enumerate([(9,), (7, 8), (5, 6, 5)], 1):
    x, single = normal(2, 4, *image), normal(4, *image)
    geometry = grid(stride=[1, 2], padding=[0, 1, 3], dilation=[1, 2], groups=[1, 2])
    case(f"Conv{rank}d", (4, 6, 3), x, geometry)
    case(f"Conv{rank}d", (4, 4, 2), single, grid(padding=["same", "valid"], bias=[False], groups=[4], dilation=[1, 3]))
    case(f"Conv{rank}d", (4, 2, 2), x, grid(padding=[1, "same"], padding_mode=["reflect", "replicate", "circular"]))
    case(f"Conv{rank}d", (4, 2, 2), x[:0])
    case(f"ConvTranspose{rank}d", (4, 6, 3), x, geometry)
    case(f"ConvTranspose{rank}d", (4, 2, 2), single, grid(stride=[3], output_padding=[0, 2], padding=[0, 1]))
    case(f"ConvTranspose{rank}d", (4, 2, 2), x, grid(dilation=[2], output_padding=[1]))
    case(f"ConvTranspose{rank}d", (4, 2, 3, 2), x, output_size=[2 * n + 2 for n in image])
    sliding = {"kernel_size": [2, 3], "stride": [None, 1, 2], "padding": [0, 1], "ceil_mode": [False, True]}
    case(f"MaxPool{rank}d", (), x.round(), grid(**sliding, dilation=[1, 2], return_indices=[True]))
    case(f"MaxPool{rank}d", (3, 2, 1), np.full((1, *image), -np.inf))
    case(f"AvgPool{rank}d", (), x, grid(**sliding, count_include_pad=[True, False]))
    for data in (x, single):
        case(f"MaxPool{rank}d", (2,), data)
        case(f"AdaptiveAvgPool{rank}d", (), data, grid(output_size=[1, 3, 4, 11]))
        case(f"AdaptiveMaxPool{rank}d", (), data, grid(output_size=[1, 3, 4, 11], return_indices=[True]))
        case(f"InstanceNorm{rank}d", (4,), data, grid(affine=[False, True], track_running_stats=[False, True]))
    case(
        f"BatchNorm{rank}d",
        (4,),
        x,
        grid(affine=[True, False], track_running_stats=[True, False], momentum=[0.3, None]),
    )
    case("GroupNorm", (), x, grid(num_groups=[1, 2, 4], num_channels=[4], affine=[True, False]))
    for kind in ("Zero", "Reflection", "Replication", "Circular"):
        case(f"{kind}Pad{rank}d", (), x, grid(padding=[2, (1, 3, 0, 2, 2, 1)[: 2 * rank], (-1, 2) * rank]))
    case(f"ConstantPad{rank}d", ((1, -1) * rank, 2.5), single)
    smooth = [["linear"], ["bilinear", "bicubic"], ["trilinear"]][rank - 1]
    for resize in ({"size": [1, 3, 13]}, {"scale_factor": [2, 0.5, 1.7], "recompute_scale_factor": [None, True]}):
        case("Upsample", (), x, grid(**resize, mode=["nearest", "nearest-exact", "area"]))
        case("Upsample", (), x, grid(**resize, mode=smooth, align_corners=[False, True]))
IMAGES = normal(2, 8, 6, 4)
case("Conv2d", (8, 2, (3, 2), (2, 1), (0, 1), (1, 2)), IMAGES)
case("AvgPool2d", ((3, 2), (2, 1), (1, 0)), IMAGES, grid(divisor_override=[None, 5]))
case("AdaptiveAvgPool2d", ((None, 3),), IMAGES)
for name, *args in [
    ("LayerNorm", 4), ("RMSNorm", 4), ("GroupNorm", 2, 8), ("BatchNorm2d", 8), ("MaxPool2d", 2), ("AvgPool2d", 2),
    ("AdaptiveAvgPool2d", 5), ("AdaptiveMaxPool2d", 5), ("ConvTranspose2d", 8, 2, 2),
    ("UpsamplingBilinear2d", 5), ("UpsamplingNearest2d", 12), ("ReflectionPad2d", 1), ("Softmax", 1), ("PReLU", 8),
]:  # fmt: skip
    case(name, args, IMAGES[:0])
case("SyncBatchNorm", (8,), IMAGES, grid(momentum=[0.3, None], track_running_stats=[True, False]))
case("LSTM", (3, 4), normal(5, 0, 3))
case("BatchNorm1d", (3,), normal(5, 3), grid(bias=[True, False], eps=[0.1]))
case("LayerNorm", (), IMAGES, grid(normalized_shape=[4, (6, 4)], elementwise_affine=[True, False], bias=[True, False]))
case("RMSNorm", (), IMAGES, grid(normalized_shape=[4, (6, 4)], elementwise_affine=[True, False], eps=[None, 0.1]))
case("Unfold", ((2, 3),), IMAGES, grid(dilation=[1, (2, 1)], padding=[0, 1], stride=[1, 2]))
for name in ("PixelShuffle", "PixelUnshuffle"):
    case(name, (2,), IMAGES)
    case(name, (2,), IMAGES[0])
for name in ("UpsamplingNearest2d", "UpsamplingBilinear2d"):
    case(name, (None, 2), IMAGES)

for name in ("RNN", "GRU", "LSTM"):
    pair = (lambda *s: (normal(*s), normal(*s))) if name == "LSTM" else normal
    stacking = grid(num_layers=[1, 2], bias=[True, False], batch_first=[False, True], bidirectional=[False, True])
    case(name, (3, 4), normal(5, 2, 3), stacking)
    case(name, (3, 4, 2), (normal(5, 2, 3), pair(4, 2, 4)), grid(bidirectional=[True]))
    case(name, (3, 4, 2), (normal(5, 3), pair(2, 4)), grid(batch_first=[False, True], dropout=[0, 1]))
    case(f"{name}Cell", (3, 4), normal(2, 3), grid(bias=[True, False]))
    case(f"{name}Cell", (3, 4), (normal(2, 3), pair(2, 4)))
    case(f"{name}Cell", (3, 4), (normal(3), pair(4)))
case("RNN", (3, 4, 2, "relu", False, True), normal(5, 2, 3))
case("RNNCell", (3, 4, True, "relu"), normal(2, 3))
case("LSTM", (3, 4, 2), normal(5, 2, 3), grid(proj_size=[2], bidirectional=[False, True], bias=[True, False]))

Q, K, V = normal(3, 2, 8), normal(5, 2, 8), normal(5, 2, 8)
FUTURE = np.triu(np.ones((3, 3), bool), 1)
EXTRAS = grid(bias=[True, False], add_bias_kv=[False, True], add_zero_attn=[False, True])
case("MultiheadAttention", (8, 2), (Q, Q, Q), grid(batch_first=[False, True], bias=[True, False]))
case("MultiheadAttention", (8, 2), (Q, K, V), EXTRAS, attn_mask=forbidden(3, 5), key_padding_mask=forbidden(2, 5))
case("MultiheadAttention", (8, 2), (Q, K, K), attn_mask=normal(4, 3, 5), average_attn_weights=False)
case("MultiheadAttention", (8, 2), (Q, Q, Q), attn_mask=FUTURE, is_causal=True, need_weights=False)
case("MultiheadAttention", (8, 4), (Q, K[..., :3], V[..., :5]), grid(kdim=[3], vdim=[5]))
case(
    "MultiheadAttention",
    (8, 2),
    (Q[:, 0], K[:, 0], V[:, 0]),
    key_padding_mask=forbidden(5),
    attn_mask=forbidden(2, 3, 5),
)
BLOCKS = grid(norm_first=[False, True], activation=["relu", "gelu"], bias=[True, False])
case("TransformerEncoderLayer", (8, 2, 6, 0.0), Q, BLOCKS, src_mask=FUTURE, src_key_padding_mask=forbidden(2, 3))
case("TransformerDecoderLayer", (8, 2, 6, 0.0), (Q, K), BLOCKS, tgt_mask=FUTURE, memory_mask=forbidden(3, 5))
case("Transformer", (8, 2, 2, 2, 6, 0.0), (Q, Q + 1), grid(batch_first=[False, True]))
case(
    "Transformer", (8, 2, 1, 2, 6, 0.0), (K, Q), src_mask=forbidden(5, 5), tgt_mask=FUTURE, memory_mask=forbidden(3, 5),
    src_key_padding_mask=forbidden(2, 5), tgt_key_padding_mask=forbidden(2, 3), memory_key_padding_mask=forbidden(2, 5),
)  # fmt: skip


A, B, C, WEIGHTS = normal(6, 4), normal(6, 4), normal(6, 4), [None, chance(4)]
B[0] = A[0]
loss("MSELoss", (A, B))
loss("MSELoss", (A, B[0]))
case("MSELoss", (), (A, B), grid(size_average=[None, False], reduce=[None, False]))
loss("L1Loss", (A, B))
loss("SmoothL1Loss", (A, B), beta=[0, 0.5, 1.0])
loss("HuberLoss", (A, B), delta=[0.5, 1.0])
loss("PoissonNLLLoss", (chance(6, 4), Fixed(labels(5, 6, 4) * 1.0)), log_input=[True, False], full=[False, True])
for scores, target in ((A, labels(4, 6)), (normal(2, 4, 3, 2), labels(4, 2, 3, 2)), (A[0], np.array(2))):
    loss("NLLLoss", (scores, target), weight=WEIGHTS, ignore_index=[-100, 1])
    loss("CrossEntropyLoss", (scores, target), weight=WEIGHTS, ignore_index=[-100, 1], label_smoothing=[0, 0.2])
    loss("CrossEntropyLoss", (scores, chance(*scores.shape)), weight=WEIGHTS, label_smoothing=[0, 0.2])
loss("CrossEntropyLoss", (A, np.array([-100, 1, 2, -100, 0, 3])))
loss("CrossEntropyLoss", (A, np.full(6, -100)))
loss("CrossEntropyLoss", (A[:0], labels(4, 0)))
loss("BCELoss", (chance(6, 4), chance(6, 4)), weight=WEIGHTS)
loss("BCELoss", (np.array([0.0, 0, 1, 1]), Fixed(np.array([0.0, 1, 0, 1]))))
loss("BCEWithLogitsLoss", (KINKS.reshape(6, 4), chance(6, 4)), weight=WEIGHTS, pos_weight=WEIGHTS)
case("KLDivLoss", (), (A, chance(6, 4)), grid(reduction=["mean", "batchmean", "sum", "none"], log_target=[False, True]))
loss("KLDivLoss", (A, Fixed(np.eye(6, 4))))
loss("SoftMarginLoss", (A, signs(6, 4)))
loss("MultiLabelSoftMarginLoss", (A, Fixed(np.eye(6, 4))), weight=WEIGHTS)
loss("MultiMarginLoss", (A, labels(4, 6)), p=[1, 2], margin=[1.0, 0.3], weight=WEIGHTS)
loss("MultiMarginLoss", (np.array(0.5), np.array(0)))
loss("HingeEmbeddingLoss", (A, signs(6, 4)), margin=[1.0, 0.3])
loss("MarginRankingLoss", (A, B, signs(6, 4)), margin=[0.0, 0.3])
loss("CosineEmbeddingLoss", (A, C, signs(6)), margin=[0.0, -0.3])
loss("TripletMarginLoss", (A, normal(6, 4), C), margin=[1.0, 0.3], p=[1, 2], swap=[False, True])


test_layer = CASES.as_test()


def test_hardsigmoid():
    # PyTorch's own gradient multiplies by a float32 sixth even in float64, so its definition is the reference.
    ours = observe(ad, ad.nn.Hardsigmoid(), (KINKS,), {})
    assert_same(ours, observe(torch, lambda x: torch.nn.functional.relu6(x + 3) / 6, (KINKS,), {}))


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("name", ["Conv2d", "ConvTranspose2d"])
def test_a_fused_batch_norm(name, bias, affine):
    def fused(T):
        conv, norm = getattr(T.nn, name)(8, 3, 1, bias=bias), T.nn.BatchNorm2d(3, affine=affine)
        for x in (*conv.double().eval().parameters(), *norm.double().eval().parameters(), *[*norm.buffers()][:2]):
            x.data.copy_(T.tensor(np.cos(np.arange(x.numel()) + x.ndim) + 2).reshape(x.shape))
        layer = T.nn.utils.fusion.fuse_conv_bn_eval(conv, norm, name != "Conv2d")
        return [layer.weight, layer.bias, layer(T.tensor(IMAGES)) - norm(conv(T.tensor(IMAGES)))]

    assert_same(fused(ad), fused(torch))


def test_every_layer_has_a_case():
    tested = {param.values[0] for param in CASES + special.CASES}
    tested |= {"Hardsigmoid", "TransformerEncoder", "TransformerDecoder"}
    elsewhere = ("Dropout", "Module", "Parameter", "Sequential", "Base", "Lazy")
    assert {name for name in ad.nn.modules.__all__ if not any(word in name for word in elsewhere)} == tested


@pytest.mark.parametrize("name", ["ReLU", "LeakyReLU", "ELU", "SiLU", "Hardswish", "ReLU6"])
@pytest.mark.parametrize(
    "before", [("InstanceNorm2d", 8), ("BatchNorm2d", 8), ("MaxPool2d", 2), ("Linear", 4, 4, False)]
)
def test_in_place_activation_after_a_layer(name, before):
    def build(T):
        return T.nn.Sequential(getattr(T.nn, before[0])(*before[1:]), getattr(T.nn, name)(inplace=True))

    compare_modules(build, (IMAGES,))


@pytest.mark.parametrize(
    "options",
    [
        *grid(is_causal=[False, True], scale=[None, 0.3]),
        *grid(attn_mask=[~forbidden(3, 5), ~forbidden(2, 1, 3, 5), normal(3, 5), np.tri(3, 5, -1, bool)]),
    ],
)
@pytest.mark.parametrize("heads", [4, 2])
def test_attention(options, heads):
    inputs, options = (
        (normal(2, 4, 3, 6), normal(2, heads, 5, 6), normal(2, heads, 5, 7)),
        {**options, "enable_gqa": heads == 2},
    )
    assert_same(*(observe(T, T.nn.functional.scaled_dot_product_attention, inputs, options) for T in (ad, torch)))


@pytest.mark.parametrize(
    "function",
    [
        lambda F, x: F.layer_norm(x, (4,)),
        lambda F, x: F.batch_norm(x, None, None, training=True),
        lambda F, x: F.group_norm(x, 2),
        lambda F, x: F.rms_norm(x, (4,)),
        lambda F, x: F.gelu(x),
        lambda F, x: F.gelu(x, approximate="tanh"),
        lambda F, x: F.silu(x) + F.elu(x) + F.softplus(x) + F.mish(x),
        lambda F, x: F.max_pool2d(x, 3, 2, 1) * F.avg_pool2d(x, 2),
        lambda F, x: F.conv2d(x, x[:, :, :2, :2], stride=2),
        lambda F, x: F.cross_entropy(x, (x[:, 0] > 0).long()),
        lambda F, x: F.binary_cross_entropy(x.sigmoid(), x.detach().flip(0).sigmoid()),
    ],
)
def test_second_derivative(function):
    def slope(T):
        return lambda x: T.autograd.grad(function(T.nn.functional, x).sin().sum(), x, create_graph=True)

    assert_same(*(observe(T, slope(T), (IMAGES,), {}) for T in (ad, torch)))


@pytest.mark.parametrize(
    "function, inputs",
    [
        (lambda nn, x: nn.functional.normalize(x), (A * (np.arange(6) > 0)[:, None],)),
        (lambda nn, x: nn.functional.normalize(x, 1, 0), (A,)),
        (lambda nn, x: (nn.functional.one_hot(x), nn.functional.one_hot(x, 7)), (labels(4, 2, 3),)),
        (lambda nn, x, w: nn.functional.linear(x, w), (A, B[1])),
        (lambda nn, x, y, w: nn.functional.mse_loss(x, y, weight=w), (A, B, Fixed(chance(6, 4)))),
        (lambda nn, x, y, w: nn.functional.l1_loss(x, y, weight=w), (A, B, Fixed(chance(6, 4)))),
        (lambda nn, x, y, w: nn.functional.huber_loss(x, y, weight=w), (A, B, Fixed(chance(6, 4)))),
        (lambda nn, *x: nn.utils.rnn.pad_sequence(x), (A[:2], B, C[:1])),
        (lambda nn, *x: nn.utils.rnn.pad_sequence(x, True, -1, "left"), (A[:2], B, C[:1])),
        (lambda nn, *x: nn.utils.rnn.pack_sequence(x), (B, A[:2], C[:1])),
        (lambda nn, *x: nn.utils.rnn.unpack_sequence(nn.utils.rnn.pack_sequence(x, False)), (A[:2], B, C[:1])),
        (lambda nn, *x: nn.utils.parameters_to_vector(x), (A, B[0])),
    ],
)
def test_function(function, inputs):
    compare_functions(function, *inputs)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "function",
    [
        lambda F, x: F.layer_norm(x * 300, (4,)),
        lambda F, x: F.rms_norm(x / 100, (4,)),
        lambda F, x: F.group_norm(x * 300, 2),
        lambda F, x: F.gelu(x),
        lambda F, x: F.avg_pool2d(x, 2),
        lambda F, x: F.cross_entropy(x, (x[:, 0] > 0).long()),
        lambda F, x: F.mse_loss(x, x.flip(0)),
        lambda F, x: F.scaled_dot_product_attention(x * 200, x * 200, x),
    ],
)
def test_narrow_floats(function, dtype):
    ours, theirs = (function(T.nn.functional, T.tensor(IMAGES).to(getattr(T, dtype))) for T in (ad, torch))
    assert ours.dtype.name == dtype
    step = torch.finfo(theirs.dtype).eps
    np.testing.assert_allclose(ours.float().numpy(), theirs.float().numpy(), 2 * step, 2 * step)


@pytest.mark.parametrize("name", ["GRU", "LSTM"])
@pytest.mark.parametrize("lengths", [[5, 3, 1], [2, 4, 3]])
def test_packed_sequences(name, lengths):
    def build(T):
        class Packed(T.nn.Module):
            def __init__(self):
                super().__init__()
                self.rnn = getattr(T.nn, name)(2, 4, 2, bidirectional=True)

            def forward(self, x, h):
                packed = T.nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=lengths[0] == 5)
                output, state = self.rnn(packed, (h, -h) if name == "LSTM" else h)
                return packed, T.nn.utils.rnn.pad_packed_sequence(output, True, -1, 6), state

        return Packed()

    compare_modules(build, (normal(3, 5, 2), normal(4, 3, 4)))


@pytest.mark.parametrize(
    "name, args",
    [("clip_grad_norm_", (limit, p)) for limit in (1, 99) for p in (1, 2, 3, "inf")] + [("clip_grad_value_", (0.5,))],
)
def test_clipping(name, args):
    def clipped(T):
        parameters = [T.tensor(x, requires_grad=True) for x in (A, B[0], C)]
        ((parameters[0] ** 2).sum() + (parameters[1] ** 3).sum()).backward()
        return [getattr(T.nn.utils, name)(iter(parameters), *args), *(p.grad for p in parameters)]

    assert_same(clipped(ad), clipped(torch))


def assert_same_distribution(ours, theirs):
    got, want = (np.sort(x.detach().numpy().ravel()) for x in (ours, theirs))
    gap = np.abs(np.searchsorted(got, want, "right") - np.searchsorted(want, want, "right")).max() / len(want)
    assert gap < 3.5 / np.sqrt(len(want))  # Kolmogorov and Smirnov's test, at about one in 100,000


@pytest.mark.parametrize(
    "build",
    [
        lambda nn: nn.Linear(50, 900),
        lambda nn: nn.Bilinear(10, 3, 900),
        lambda nn: nn.Embedding(90, 90, padding_idx=1),
        lambda nn: nn.Conv2d(8, 900, 3, groups=2),
        lambda nn: nn.ConvTranspose2d(8, 900, 3),
        lambda nn: nn.LSTM(9, 100, proj_size=20),
        lambda nn: nn.GRUCell(9, 100),
        lambda nn: nn.MultiheadAttention(256, 2, add_bias_kv=True, kdim=20),
        lambda nn: nn.TransformerEncoderLayer(128, 2, 300),
        lambda nn: nn.Transformer(64, 2, 1, 1, 100),
        lambda nn: nn.Sequential(nn.BatchNorm1d(99), nn.GroupNorm(3, 99), nn.RMSNorm(99), nn.PReLU(99)),
    ],
)
def test_initial_distribution(build):
    torch.manual_seed(0)
    for ours, theirs in zip(*(build(T.nn).state_dict().values() for T in (ad, torch)), strict=True):
        assert_same_distribution(ours, theirs)


@pytest.mark.parametrize(
    "name, args",
    [
        ("uniform_", (-1, 3)), ("normal_", (1, 3)), ("constant_", (2,)),
        ("xavier_uniform_", (2,)), ("xavier_normal_", ()),
        ("kaiming_uniform_", (0.5,)), ("kaiming_normal_", (0, "fan_out", "tanh")), ("orthogonal_", (2,)), ("eye_", ()),
        ("sparse_", (0.3,)), ("trunc_normal_", ()), ("trunc_normal_", (0, 0.02)), ("trunc_normal_", (1, 2, 0, 1.5)),
        ("trunc_normal_", (0, 1, -9, -1)),
    ],
)  # fmt: skip
def test_init(name, args):
    torch.manual_seed(0)
    assert_same_distribution(*(getattr(T.nn.init, name)(T.zeros(100, 300), *args) for T in (ad, torch)))


def test_dirac():
    assert_same(*([T.nn.init.dirac_(T.ones(6, 2, 3, 4), groups) for groups in (1, 2, 6)] for T in (ad, torch)))


@pytest.mark.parametrize("name", [name for name in ad.nn.modules.__all__ if "Dropout" in name])
def test_dropout(name):
    torch.manual_seed(0)
    shape = {"Dropout1d": (99, 99, 2), "Dropout3d": (99, 99, 2, 1, 1)}.get(name, (99, 99, 2, 1))
    ours, theirs = (getattr(T.nn, name)(0.3)(T.ones(shape)).flatten(2).numpy() for T in (ad, torch))
    np.testing.assert_allclose(np.unique(ours), np.unique(theirs), 1e-5)
    for statistic in (lambda x: x == x.min(), lambda x: x[..., 0] == x[..., 1]):
        assert statistic(ours).mean() == pytest.approx(statistic(theirs).mean(), abs=0.025)


def signatures():
    for name in ad.nn.modules.__all__:
        ours, theirs = getattr(ad.nn, name), getattr(torch.nn, name)
        yield name, ours.__init__, theirs.__init__
        yield f"{name}.forward", ours.forward, theirs.forward
    for ours, theirs in ((ad.nn.functional, torch.nn.functional), (ad.nn.init, torch.nn.init)):
        for name, function in inspect.getmembers(ours, inspect.isfunction):
            if not name.startswith("_") and hasattr(theirs, name):
                yield name, function, getattr(theirs, name)


def test_argument_names_and_defaults():
    def described(function):
        parameters = inspect.signature(function).parameters.values()
        if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
            return None
        return [(p.name, getattr(p.default, "__name__", p.default)) for p in parameters]

    pairs = {
        name: (described(ours), described(theirs)) for name, ours, theirs in signatures() if inspect.isfunction(theirs)
    }
    differing = {name for name, (ours, theirs) in pairs.items() if ours and theirs and ours != theirs}
    takes_more = {"AvgPool1d", "sigmoid", "tanh"}
    lacks_a_private_or_dead_argument = {
        "Hardtanh",
        "RNNCellBase",
        "gumbel_softmax",
        "log_softmax",
        "softmax",
        "softmin",
    }
    lacks_out = {"normalize"}
    assert (
        differing - {"RNNBase.forward", "RNNCellBase.forward"}
        == takes_more | lacks_a_private_or_dead_argument | lacks_out
    )
