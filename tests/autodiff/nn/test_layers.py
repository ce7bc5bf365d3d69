import copy

import numpy as np
import pytest

import autodiff as ad
import autodiff.nn.functional as F
from autodiff import nn
from autodiff.nn.utils import rnn

# Each is a layer and the shape of its input.
LAYERS = {
    "conv": (lambda: nn.Conv2d(2, 4, 3, 2, 1, groups=2, padding_mode="reflect"), (1, 2, 4, 5)),
    "transposed": (lambda: nn.ConvTranspose1d(2, 2, 2, dilation=2, output_padding=1), (2, 2, 3)),
    "max pool": (lambda: nn.MaxPool2d(3, 2, 1, ceil_mode=True), (1, 1, 4, 5)),
    "adaptive pool": (lambda: nn.Sequential(nn.AdaptiveAvgPool2d(3), nn.AdaptiveMaxPool2d(2)), (1, 1, 4, 5)),
    "batch norm": (lambda: nn.BatchNorm1d(2), (3, 2, 2)),
    "instance norm": (lambda: nn.Sequential(nn.InstanceNorm1d(2), nn.ELU(inplace=True)), (2, 2, 4)),
    "row norms": (lambda: nn.Sequential(nn.LayerNorm(4), nn.GroupNorm(1, 2), nn.RMSNorm(4)), (2, 2, 4)),
    "activations": (lambda: nn.Sequential(nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Mish(), nn.Softplus()), (6,)),
    "upsample": (lambda: nn.Upsample((3, 4), mode="bicubic"), (1, 1, 2, 3)),
    "lstm": (lambda: nn.LSTM(2, 3, bidirectional=True, proj_size=2), (3, 1, 2)),
    "gru": (lambda: nn.GRU(2, 2, 2, batch_first=True), (1, 3, 2)),
    "transformer": (lambda: nn.TransformerEncoderLayer(4, 2, 3, 0.0, "gelu"), (3, 1, 4)),
}


def first(output):
    return output[0] if isinstance(output, tuple) else output


@pytest.mark.parametrize("name", LAYERS)
def test_first_and_second_derivatives_match_differences(name):
    build, shape = LAYERS[name]
    layer, x = build().double(), ad.randn(shape, dtype=ad.float64, requires_grad=True)
    assert ad.autograd.gradcheck(lambda x: first(layer(x)), (x,))
    assert ad.autograd.gradgradcheck(lambda x: first(layer(x)), (x,))


def classifier():
    features = nn.Conv2d(1, 2, 3, padding=1), nn.BatchNorm2d(2, momentum=None), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*features, nn.Flatten(), nn.Dropout(0.25), nn.Linear(8, 3))


def step_of(model):
    def step(x, y):
        model.zero_grad()
        loss = F.cross_entropy(first(model(x)).reshape(len(y), -1), y)
        loss.backward()
        return loss, nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    return step


def two_steps(model, step, x, y):
    ad.manual_seed(1)
    results = [*step(x, y), *step(x + 1, y), *model.buffers(), *(p.grad for p in model.parameters())]
    return np.concatenate([result.detach().cpu().numpy().ravel() for result in results])


def assert_compiles(model, x, y, device="cpu"):
    twin = copy.deepcopy(model).to(device)
    got = two_steps(twin, ad.compile(step_of(twin)), x.to(device), y.to(device))
    np.testing.assert_allclose(got, two_steps(model, step_of(model), x, y), rtol=1e-4, atol=1e-5)


def test_a_compiled_classifier_gives_the_eager_cpu_s_numbers(device):
    assert_compiles(classifier(), ad.randn(3, 1, 4, 4), ad.tensor([0, -100, 2]), device)


def test_eager_dropout_and_pooling_give_the_cpu_s_numbers(device):
    def pooled(x):
        ad.manual_seed(1)
        return F.max_pool2d(F.dropout(x), 3, 2, 1).tolist()

    x = ad.randn(2, 5, 5)
    assert pooled(x.to(device)) == pooled(x)


@pytest.mark.parametrize("name", LAYERS)
def test_a_compiled_layer_gives_eager_numbers(name):
    build, shape = LAYERS[name]
    assert_compiles(nn.Sequential(nn.Linear(shape[-1], shape[-1]), build()), ad.randn(shape), ad.tensor([1]))


def test_convolution_of_known_numbers():
    x, kernel = ad.arange(5.0).reshape(1, 5), ad.tensor([[[1.0, 10.0]]])
    assert F.conv1d(x, kernel, ad.ones(1), stride=2, padding=1).tolist() == [[1, 22, 44]]
    assert F.conv_transpose1d(x[:, 1:3], kernel, stride=3).tolist() == [[1, 10, 0, 2, 20]]


def test_the_first_tie_takes_a_max_pool_s_gradient_and_padding_never_does():
    x = ad.tensor([[-np.inf, 2.0, 2.0, np.nan, 1.0]], requires_grad=True)
    peaks, places = F.max_pool1d(x, 2, padding=1, return_indices=True)
    peaks.sum().backward()
    assert places.tolist() == [[0, 1, 3]] and x.grad.tolist() == [[1, 1, 0, 1, 0]]


def test_an_average_does_not_count_the_overhang():
    assert F.avg_pool1d(ad.tensor([[1.0, 3.0, 8.0]]), 2, ceil_mode=True).tolist() == [[2, 8]]


def test_a_norm_is_accurate_far_from_zero():
    np.testing.assert_allclose(F.layer_norm(ad.tensor([1e5 - 1, 1e5 + 1]), (2,)).numpy(), [-1, 1], rtol=1e-4)
    assert F.layer_norm(ad.full((7,), 123456.0), (7,)).tolist() == [0] * 7


def test_batch_norm_averages_all_batches_without_momentum_and_not_a_refused_one():
    norm = nn.BatchNorm1d(1, momentum=None)
    norm(ad.tensor([[0.0], [2.0]]))
    with pytest.raises(ValueError, match="more than 1 value"):
        norm(ad.ones(1, 1))
    norm(ad.tensor([[3.0], [7.0]]))
    assert [buffer.item() for buffer in norm.buffers()] == [3, 5, 2]
    assert norm.eval()(ad.tensor([[3.0]])).item() == 0


def test_a_query_with_no_keys_gives_zeros_and_finite_gradients():
    x = ad.randn(2, 3, requires_grad=True)
    mixed = F.scaled_dot_product_attention(x, x, x, ad.tensor([[True, False], [False, False]]))
    mixed.sum().backward()
    assert mixed.tolist() == [x[0].tolist(), [0, 0, 0]] and x.grad.tolist() == [[1, 1, 1], [0, 0, 0]]


def test_is_causal_alone_hides_the_future():
    layer, x = nn.TransformerEncoderLayer(4, 2, 3, 0.0), ad.randn(3, 4)
    masked = layer(x, nn.Transformer.generate_square_subsequent_mask(3))
    assert layer(x, is_causal=True).tolist() == masked.tolist()
    assert ad.allclose(layer(x[:2], is_causal=True), masked[:2], atol=1e-5)


def test_an_impossible_class_leaves_cross_entropy_finite():
    x = ad.tensor([[-np.inf, 1.0, 1.0]] * 2, requires_grad=True)
    (loss := F.cross_entropy(x, ad.tensor([2, -100]), ad.ones(3))).backward()
    assert loss.item() == pytest.approx(np.log(2))
    np.testing.assert_allclose(x.grad.numpy(), [[0, 0.5, -0.5], [0, 0, 0]], atol=1e-6)


@pytest.mark.parametrize("p", [0, 1e-12, 0.3, 1 - 1e-12, 1])
def test_dropout_drops_its_share_and_its_gradient_follows(p):
    x = ad.ones(20000, requires_grad=True)
    (y := F.dropout(x, p)).sum().backward()
    assert (y == 0).float().mean().item() == pytest.approx(p, abs=0.015)
    assert ad.equal(x.grad, y) and F.dropout(x, p, training=False) is x


def test_a_hard_gumbel_draw_is_one_hot_with_the_right_odds():
    logits = ad.tensor([[0.2], [0.8]]).log().expand(2, 5000).clone().requires_grad_()
    draws = F.gumbel_softmax(logits, hard=True, dim=0)
    assert set(draws.flatten().tolist()) == {0, 1} and draws.requires_grad
    assert draws.mean(1).tolist() == pytest.approx([0.2, 0.8], abs=0.025)


def test_a_packed_batch_gives_what_each_sequence_gives_alone():
    layer, sequences = nn.GRU(2, 3, bidirectional=True), [ad.randn(n, 2) for n in (2, 4, 1)]
    packed, states = layer(rnn.pack_sequence(sequences, enforce_sorted=False))
    for sequence, output, state in zip(sequences, rnn.unpack_sequence(packed), states.unbind(1)):
        assert all(ad.allclose(got, want, atol=1e-6) for got, want in zip((output, state), layer(sequence)))


def test_pretrained_embeddings_are_frozen_and_the_padding_row_is_never_trained():
    assert not nn.Embedding.from_pretrained(ad.ones(3, 1)).weight.requires_grad
    table = nn.Embedding.from_pretrained(ad.ones(3, 1), False, -1)
    table(ad.tensor([0, 0, 2])).sum().backward()
    assert table.weight.grad.tolist() == [[2], [0], [0]]


def test_parameters_go_to_a_vector_and_back():
    layer = nn.Linear(2, 1)
    nn.utils.vector_to_parameters(ad.arange(3.0), layer.parameters())
    assert layer.bias.item() == 2 and nn.utils.parameters_to_vector(layer.parameters()).tolist() == [0, 1, 2]


def test_clipping_can_refuse_a_gradient_that_is_not_finite():
    p = nn.Parameter(ad.ones(2))
    p.grad = ad.tensor([np.inf, -3.0])
    with pytest.raises(RuntimeError, match="inf"):
        nn.utils.clip_grad_norm_(p, 1, error_if_nonfinite=True)
    nn.utils.clip_grad_value_(p, 2)
    assert p.grad.tolist() == [2, -2]


@pytest.mark.parametrize("shape", [(3, 5), (5, 3), (2, 2, 3)])
def test_orthogonal_init(shape):
    matrix = nn.init.orthogonal_(nn.Parameter(ad.zeros(shape)), 2).detach().flatten(1).numpy()
    np.testing.assert_allclose(np.linalg.svd(matrix)[1], 2, rtol=1e-5)


@pytest.mark.parametrize("low, high", [(-2, 2), (0, 1e-3), (-np.inf, -30)])
def test_truncated_init_stays_in_any_range(low, high):
    values = nn.init.trunc_normal_(ad.zeros(500, dtype=ad.float64), a=low, b=high).numpy()
    assert low <= values.min() and values.max() <= high and len(set(values)) == 500


X, IMAGE = ad.ones(2, 3), ad.ones(1, 2, 3, 3)
MISTAKES = [
    (lambda: nn.Linear(4, 2)(X), RuntimeError, "input size"),
    (lambda: nn.Conv2d(3, 1, 1)(IMAGE), RuntimeError, "takes 3 channels"),
    (lambda: nn.Conv2d(2, 1, 4)(IMAGE), RuntimeError, "larger than the input"),
    (lambda: nn.Conv2d(2, 1, 1)(IMAGE.double()), RuntimeError, "one dtype"),
    (lambda: nn.Conv2d(2, 1, 3, 2, "same"), ValueError, "stride of 1"),
    (lambda: nn.Conv2d(2, 3, 1, groups=2), ValueError, "groups"),
    (lambda: nn.ConvTranspose2d(2, 1, 1, output_padding=1)(IMAGE), RuntimeError, "output_padding"),
    (lambda: F.max_pool2d(IMAGE, 4), RuntimeError, "does not fit"),
    (lambda: F.avg_pool2d(IMAGE, 2, padding=2), RuntimeError, "half"),
    (lambda: nn.BatchNorm2d(1)(IMAGE), RuntimeError, r"shape \[2\]"),
    (lambda: nn.BatchNorm2d(3)(X), ValueError, "4 dimensions"),
    (lambda: nn.LayerNorm(2)(X), RuntimeError, "end with"),
    (lambda: nn.Embedding(3, 2)(ad.tensor([3])), IndexError, "out of range"),
    (lambda: nn.Embedding(3, 2)(ad.tensor([-1])), IndexError, "out of range"),
    (lambda: nn.Embedding(3, 2)(X), RuntimeError, "long"),
    (lambda: F.cross_entropy(X, ad.tensor([0, 3])), IndexError, "out of range"),
    (lambda: F.cross_entropy(X, ad.tensor([0, -1])), IndexError, "out of range"),
    (lambda: F.cross_entropy(X, ad.tensor([0])), ValueError, r"shape \[2\]"),
    (lambda: F.cross_entropy(X, ad.ones(2)), RuntimeError, "long"),
    (lambda: F.binary_cross_entropy(X * 2, X), RuntimeError, "with_logits"),
    (lambda: F.binary_cross_entropy_with_logits(X, X[0]), ValueError, "one shape"),
    (lambda: F.mse_loss(X, X, reduction="average"), ValueError, "reduction"),
    (lambda: nn.Dropout(2), ValueError, "between 0 and 1"),
    (lambda: F.gelu(X, "fast"), RuntimeError, "approximate"),
    (lambda: F.pad(X, (3, 0), "reflect"), RuntimeError, "too short"),
    (lambda: F.interpolate(IMAGE, 2, mode="linear"), ValueError, "1 more"),
    (lambda: F.interpolate(IMAGE, 2, antialias=True), ValueError, "antialias"),
    (lambda: nn.LSTM(3, 2)(X, ad.ones(1, 2)), RuntimeError, "pair"),
    (lambda: nn.GRU(3, 2)(X[None], ad.ones(1, 1, 2)), RuntimeError, "state"),
    (lambda: nn.MultiheadAttention(3, 1)(X, X, X, attn_mask=X), RuntimeError, "attn_mask"),
    (lambda: F.scaled_dot_product_attention(X, X, X, ad.ones(2, 2).long()), RuntimeError, "bool"),
    (lambda: rnn.pack_padded_sequence(X, [1, 2, 2]), RuntimeError, "enforce_sorted"),
    (lambda: nn.CrossMapLRN2d, AttributeError, "docs/pytorch.md"),
]


@pytest.mark.parametrize("mistake, error, words", MISTAKES)
def test_a_mistake_is_named(mistake, error, words):
    with pytest.raises(error, match=words):
        mistake()


def test_a_broadcast_target_warns():
    with pytest.warns(UserWarning, match="broadcast"):
        F.mse_loss(ad.ones(3, 1), ad.ones(3))


def test_a_packed_sequence_works_out_the_way_back():
    sequences = [ad.randn(length, 2) for length in (1, 3, 2)]
    whole = rnn.pack_sequence(sequences, enforce_sorted=False)
    packed, layer = rnn.PackedSequence(*whole[:3]), nn.GRU(2, 2)
    assert packed.unsorted_indices.tolist() == [2, 0, 1]
    assert [x.tolist() for x in rnn.unpack_sequence(packed)] == [x.tolist() for x in sequences]
    output, state = layer(packed)
    assert type(output) is rnn.PackedSequence and state.equal(layer(whole)[1])


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize(
    ("kind", "block", "last"),
    [
        (nn.TransformerEncoderLayer, "_sa_block", "self_attn.out_proj"),
        (nn.TransformerEncoderLayer, "_ff_block", "linear2"),
        (nn.TransformerDecoderLayer, "_sa_block", "self_attn.out_proj"),
        (nn.TransformerDecoderLayer, "_mha_block", "multihead_attn.out_proj"),
        (nn.TransformerDecoderLayer, "_ff_block", "linear2"),
    ],
)
def test_a_transformer_layer_uses_an_overridden_block(kind, block, last, norm_first):
    def doubled(self, *args, **options):
        return 2 * getattr(kind, block)(self, *args, **options)

    plain, changed = (k(4, 2, 3, 0.0, norm_first=norm_first) for k in (kind, type("Own", (kind,), {block: doubled})))
    changed.load_state_dict(plain.state_dict())
    for parameter in plain.get_submodule(last).parameters():
        parameter.data.mul_(2)
    inputs = ad.randn(2 if kind is nn.TransformerDecoderLayer else 1, 3, 1, 4).unbind()
    assert changed(*inputs).allclose(plain(*inputs), atol=1e-6)


def test_what_a_pool_shows_does_not_change_what_it_computes():
    class Terse(nn.MaxPool1d):
        _shown = ("kernel_size",)

    assert Terse(2, stride=1)(ad.arange(4.0).view(1, 4)).tolist() == [[1, 2, 3]]


def test_the_tuple_helpers_that_ported_layers_import():
    from autodiff.nn.modules.utils import _pair, _quadruple, _single, _triple

    assert [spread(3) for spread in (_single, _pair, _triple, _quadruple)] == [(3,) * n for n in (1, 2, 3, 4)]
    assert _pair([1, 2]) == (1, 2)


@pytest.mark.parametrize("package", [nn, F])
def test_all_lists_each_public_name(package):
    public = {name for name, value in vars(package).items() if name[0] != "_" and callable(value)}
    assert public == {name for name in package.__all__ if callable(getattr(package, name))}
    assert "explain_missing" not in public


def test_two_close_values_are_normalised_to_opposites():
    low, high = F.layer_norm(ad.tensor([2.0, 2.0 + 3 * 2**-22]), [2], eps=1e-30).tolist()
    assert (low, high) == pytest.approx((-1, 1), abs=1e-6)


@pytest.mark.parametrize(
    ("taps", "expected"),
    [(3, [1, 1, np.inf, np.inf, np.inf, 1, 1]), (1, [1, 0, np.inf, 0, 1]), (2, [1, 1, np.inf, np.inf, 1, 1])],
)
def test_a_strided_transposed_convolution_keeps_an_infinity_where_it_lands(taps, expected):
    assert F.conv_transpose1d(ad.tensor([[1, np.inf, 1]]), ad.ones(1, 1, taps), stride=2).tolist() == [expected]


def test_skip_init_leaves_the_random_numbers_for_later():
    state = ad.get_rng_state()
    layer = nn.utils.skip_init(nn.Linear, 3, 2, bias=False)
    assert layer.weight.shape == (2, 3) and layer.bias is None and ad.get_rng_state().equal(state)


def test_a_batch_norm_fuses_into_a_linear_layer_only_in_evaluation():
    net, x = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)), ad.randn(4, 3)
    net(x)
    with pytest.raises(ValueError, match="eval"):
        nn.utils.fuse_linear_bn_eval(*net)
    assert nn.utils.fuse_linear_bn_eval(*net.eval())(x).allclose(net(x), atol=1e-6)


def test_converted_batch_norms_keep_their_tensors_and_their_mode():
    net = classifier().eval()
    before = list(net.parameters())
    assert nn.SyncBatchNorm.convert_sync_batchnorm(net) is net and type(net[1]) is nn.SyncBatchNorm
    assert not net[1].training and all(a is b for a, b in zip(before, net.parameters(), strict=True))


def test_all_weights_lists_each_layer_and_direction():
    layer = nn.LSTM(2, 3, 2, bidirectional=True, proj_size=1)
    assert [len(group) for group in layer.all_weights] == [5] * 4
    assert [id(x) for group in layer.all_weights for x in group] == [id(x) for x in layer.parameters()]
