"""Attention and recurrent layers as one kernel each, beside their decompositions on the CPU."""

import contextlib
import copy
import math
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import autodiff as ad
import autodiff.nn.functional as F
from autodiff import nn
from autodiff.nn.modules.rnn.packing import Rectangles
from backends.codegen.grid import Placement
from backends.codegen.source import render_launch
from backends.cpu import CpuBackend
from dispatch.execute import active
from dispatch.registry import backend_for
from tests.conftest import KINDS, device_of
from tests.parity.plugins import DesktopBackend, registered
from tests.profiles import thorough

pytestmark = pytest.mark.filterwarnings("error:.*will run unfused")

TOLERANCES = {ad.float64: 1e-12, ad.float32: 2e-5, ad.float16: 3e-3, ad.bfloat16: 2e-2}


def differentiated(function, *operands, order=1):
    """The result, and the gradients of a sum of it with uneven weights."""
    operands = [x.detach().requires_grad_(x.is_floating_point() and x.ndim > 2) for x in operands]
    results = [function(*operands)]
    for left in reversed(range(order)):
        weights = [ad.arange(x.numel(), device=x.device).reshape(x.shape) % 7 / 4 - 0.7 for x in results]
        total = sum((x * weight).sum() for x, weight in zip(results, weights))
        results += ad.autograd.grad(total, [x for x in operands if x.requires_grad], create_graph=bool(left))
    return [x.detach() for x in results]


def assert_near(found, expected, tolerance):
    """Relative to each result's greatest element."""
    for x, y in zip(found, expected, strict=True):
        scale = y.abs().nan_to_num(0).max().item()
        ad.testing.assert_close(x.cpu().double(), y.double(), rtol=0, atol=tolerance * scale, equal_nan=True)


@contextlib.contextmanager
def decomposed():
    with (
        mock.patch.object(CpuBackend, "runs_template", return_value=False),
        ad.lazy(False),
        active.eager_plans.paused(),
    ):
        yield


def compare(function, operands, device, name, compiled=True, tolerance=None, order=1):
    """The CPU has the same operands in float64."""

    def run(*operands):
        return differentiated(function, *operands, order=order)

    ad.manual_seed(1)
    with decomposed():
        expected = run(*(x.double() if x.is_floating_point() else x for x in operands))
    ad.manual_seed(1)
    with ad.profile() as profile:
        found = (ad.compile(run) if compiled else run)(*(x.to(device) for x in operands))
    assert any(name in event.name for event in profile.events)
    assert all(x.dtype is operands[0].dtype for x in found)
    assert_near(found, expected, tolerance or TOLERANCES[operands[0].dtype])


def attention_operands(batch, queries, keys, features, channels, dtype=ad.float32):
    return [ad.randn(*batch, *shape).to(dtype) for shape in ((queries, features), (keys, features), (keys, channels))]


def with_an_empty_row(mask):
    mask[..., 2, :] = False if mask.dtype is ad.bool else -math.inf
    return mask


ATTENTION = {
    "plain": (((2,), 37, 45, 24, 24), {}),
    "causal": (((3,), 70, 70, 32, 32), {"is_causal": True}),
    "causal, more keys": (((1,), 19, 71, 7, 13), {"is_causal": True, "scale": 0.7}),
    "causal, more queries": (((1,), 71, 19, 13, 7), {"is_causal": True}),
    "bool mask": (((2, 2), 21, 35, 8, 8), {"attn_mask": lambda: with_an_empty_row(ad.rand(21, 35) > 0.7)}),
    "added mask": (((2,), 21, 67, 8, 8), {"attn_mask": lambda: with_an_empty_row(ad.randn(21, 67))}),
    "dropout": (((2,), 33, 35, 16, 16), {"dropout_p": 0.3, "is_causal": True}),
    "mask and dropout": (((2,), 5, 18, 4, 4), {"dropout_p": 0.5, "attn_mask": lambda: ad.rand(18) > 0.3}),
    "one of each": (((2,), 1, 3, 1, 1), {}),
}


def attention_case(name, dtype=ad.float32):
    sizes, options = ATTENTION[name]
    masks = [options["attn_mask"]()] if "attn_mask" in options else []
    settings = {key: value for key, value in options.items() if key != "attn_mask"}
    operands = attention_operands(*sizes, dtype) + [x.to(dtype) if x.is_floating_point() else x for x in masks]
    return lambda *operands: F.scaled_dot_product_attention(*operands, **settings), operands


@pytest.mark.parametrize("case", ATTENTION)
def test_attention(gpu, case):
    compare(*attention_case(case), gpu, "attention")


@pytest.mark.parametrize("case", ["causal, more keys", "mask and dropout"])
def test_attention_eagerly(gpu, case):
    compare(*attention_case(case), gpu, "attention", compiled=False)


@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        ("causal", ad.bfloat16),
        ("causal, more queries", ad.float16),
        ("added mask", ad.bfloat16),
        ("dropout", ad.float16),
    ],
    ids=str,
)
def test_attention_in_16_bits(gpu, case, dtype):
    compare(*attention_case(case, dtype), gpu, "attention")


@pytest.mark.parametrize(
    ("features", "dtype", "precision"),
    [
        (128, ad.float32, "highest"),
        (128, ad.bfloat16, "highest"),
        (100, ad.float64, "highest"),
        (64, ad.float32, "high"),
        (72, ad.float16, "highest"),
    ],
    ids=str,
)
def test_attention_with_wide_heads(nvidia, features, dtype, precision):
    ad.set_float32_matmul_precision(precision)
    sizes = ((3, 50), 131, 140) if thorough(nvidia) else ((1,), 131, 70)
    operands = attention_operands(*sizes, features, features, dtype)
    compare(F.scaled_dot_product_attention, operands, nvidia, "attention", tolerance=3e-3 * (precision == "high"))


@pytest.mark.parametrize(("features", "channels"), [(4, 128), (128, 4), (64, 64)])
def test_the_tiles_of_keys_and_values_fit_in_shared_memory(features, channels):
    """Under OpenCL a block cannot ask for more. With enough heads to fill the device, the largest tile is taken."""
    device_of("opencl")
    with registered("desktop", DesktopBackend) as desktop:
        operands = [x.to(desktop) for x in attention_operands((24,), 128, 128, features, channels)]
        plan = ad.compile(lambda *qkv: differentiated(F.scaled_dot_product_attention, *qkv)).plan(*operands)
        sources = [render_launch(step, backend_for(desktop).machine) for step in plan.steps]
    assert "attention" in str(plan) and not any(source.launch_shared_bytes for source in sources)


def test_grouped_queries_and_heads_that_are_views(gpu):
    def attend(x):
        q, k, v = (part.unflatten(2, (-1, 8)).transpose(1, 2) for part in x.split([32, 16, 16], 2))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    compare(attend, [ad.randn(2, 19, 64)], gpu, "attention")


def test_a_mask_of_huge_numbers_leaves_the_weights_summing_to_one(gpu):
    operands, mask = attention_operands((1,), 4, 9, 4, 4), ad.full((4, 9), -1e30)
    compare(F.scaled_dot_product_attention, [*operands, mask], gpu, "attention")


def test_a_nan_reaches_only_its_query(gpu):
    q, k, v = attention_operands((1,), 5, 9, 4, 4)
    q[0, 3, 1] = math.nan
    found = F.scaled_dot_product_attention(q.to(gpu), k.to(gpu), v.to(gpu))
    assert found.isnan().all(-1).tolist() == found.isnan().any(-1).tolist() == [[False, False, False, True, False]]


def test_float16_gradients_keep_their_range(gpu):
    def of_query(q, k, v):
        output = F.scaled_dot_product_attention(q := q.requires_grad_(), k, v)
        return ad.autograd.grad(output, q, ad.full_like(output, 2**-13))

    operands = attention_operands((1,), 8, 1024, 16, 16, ad.float16)
    assert_near(of_query(*(x.to(gpu) for x in operands)), of_query(*(x.double() for x in operands)), 1e-2)


def test_two_attentions_that_share_operands(gpu):
    def attend(x, weight):
        v = x @ weight[0]
        return ad.cat([F.scaled_dot_product_attention(x, x, v), F.scaled_dot_product_attention(x, x, x) + v])

    operands = ad.randn(2, 5, 8), ad.randn(1, 8, 8)
    assert_near([ad.compile(attend)(*(x.to(gpu) for x in operands))], [attend(*operands)], 2e-5)


def test_a_mask_may_be_one_number_on_the_cpu(gpu):
    operands = [*attention_operands((1,), 5, 9, 4, 4), ad.tensor(0.5)]
    found = F.scaled_dot_product_attention(*(x.to(gpu) if x.ndim else x for x in operands))
    assert_near([found], [F.scaled_dot_product_attention(*operands)], 2e-5)


def test_attentions_memory_grows_linearly(gpu):
    def scratch(length):
        step = ad.compile(lambda *qkv: differentiated(F.scaled_dot_product_attention, *qkv))
        return step.plan(*(x.to(gpu) for x in attention_operands((2,), length, length, 16, 16))).scratch_bytes

    assert scratch(4096) <= 8.1 * scratch(512) < 2**23


@pytest.fixture(params=[*KINDS, *["emulated"] * ("cuda" in KINDS)])
def anywhere(request):
    """Each device, and the emulated GPU."""
    return request.getfixturevalue("emulated") if request.param == "emulated" else device_of(request.param)


def recurrent_case(kind, units, dtype=ad.float32, steps=5, batch=3, lengths=None, **options):
    layer, batch = kind(6, units, **options).to(dtype), len(lengths) if lengths else batch
    names = [name for name, _ in layer.named_parameters()]
    widths = [layer.proj_size or units] + [units] * (kind is nn.LSTM)
    states = [ad.randn(len(layer.all_weights), batch, width).to(dtype) for width in widths]

    def run(x, *others):
        weights, first = others[: len(names)], others[len(names) :]
        weights = {name: weight.reshape(layer.get_parameter(name).shape) for name, weight in zip(names, weights)}
        x = nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False) if lengths else x
        output, last = ad.func.functional_call(layer, weights, (x, first if kind is nn.LSTM else first[0]))
        return ad.cat([part.flatten() for part in (output.data if lengths else output, *last)])

    steps = max(lengths) if lengths else steps
    shape = (batch, steps, 6) if layer.batch_first else (steps, batch, 6)
    return run, [ad.randn(shape).to(dtype), *(x.detach()[None, None] for x in layer.parameters()), *states]


RECURRENT = {
    "lstm": (nn.LSTM, 21, {"num_layers": 2, "bidirectional": True, "batch_first": True}),
    "gru": (nn.GRU, 37, {"bidirectional": True}),
    "gru without bias": (nn.GRU, 1, {"bias": False}),
    "tanh": (nn.RNN, 64, {"steps": 1}),
    "relu": (nn.RNN, 10, {"nonlinearity": "relu"}),
    "projected": (nn.LSTM, 12, {"proj_size": 5, "bidirectional": True}),
}


@pytest.mark.parametrize("case", RECURRENT)
def test_recurrent_layers(anywhere, case):
    kind, units, options = RECURRENT[case]
    compare(*recurrent_case(kind, units, **options), anywhere, "recurrence")


@pytest.mark.parametrize("case", RECURRENT)
def test_recurrent_layers_in_numpy(case):
    kind, units, options = RECURRENT[case]
    compare(*recurrent_case(kind, units, **options), "cpu", "recurrence", compiled=False)


@pytest.mark.parametrize(
    ("kind", "units", "batch", "dtype"),
    [
        (nn.LSTM, 70, 29, ad.float32),
        (nn.GRU, 33, 17, ad.float64),
        (nn.RNN, 130, 19, ad.bfloat16),
        (nn.LSTM, 190, 11, ad.float32),
        (nn.RNN, 400, 13, ad.float64),
    ],
    ids=str,
)
def test_a_cpus_threads_share_samples_or_units_unevenly(kind, units, batch, dtype):
    compare(*recurrent_case(kind, units, dtype, batch=batch), "cpu", "recurrence")


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"proj_size": 3, "bidirectional": True}),
        (nn.GRU, {"bidirectional": True}),
        (nn.RNN, {}),
        (nn.RNN, {"nonlinearity": "relu", "bidirectional": True}),
    ],
    ids=["lstm", "gru", "tanh", "relu"],
)
def test_packed_sequences(anywhere, kind, options):
    case = recurrent_case(kind, 6, lengths=[2, 9, 1, 4, 3, 4, 2], **options)
    compare(*case, anywhere, "recurrence", compiled=False)


def test_a_long_sequence_through_a_large_projected_layer():
    compare(*recurrent_case(nn.LSTM, 190, steps=70, proj_size=80), "cpu", "recurrence_by_steps")


def test_a_state_that_would_overflow_after_its_sequence_has_ended():
    layer = nn.RNN(1, 1, nonlinearity="relu", bias=False)
    nn.init.ones_(layer.weight_ih_l0), nn.init.constant_(layer.weight_hh_l0, 1e10)
    output, _ = layer(nn.utils.rnn.pack_sequence([-ad.ones(9, 1), -ad.ones(9, 1), ad.ones(2, 1)]))
    output.data.sum().backward()
    assert layer.weight_hh_l0.grad.item() == 1


@pytest.mark.parametrize("name", ["weight_hh_l0", "bias_hh_l0"])
def test_a_weight_of_the_wrong_shape_reaches_no_kernel(anywhere, name):
    layer = nn.GRU(2, 4).to(anywhere)
    setattr(layer, name, nn.Parameter(getattr(layer, name).detach()[:6]))
    with pytest.raises(ad.ShapeError):
        ad.compile(layer)(ad.zeros(3, 2, 2, device=anywhere))


@pytest.mark.parametrize(("rows", "batch_sizes"), [(7, [2, 2, 1]), (4, [2, 2, 1]), (5, [2, 1, 2])])
def test_packed_data_that_disagrees_with_its_batch_sizes(rows, batch_sizes):
    with pytest.raises(ad.ShapeError, match="batch_sizes"):
        nn.GRU(2, 3)(nn.utils.rnn.PackedSequence(ad.zeros(rows, 2), ad.tensor(batch_sizes)))


def test_a_projection_whose_product_with_the_weight_overflows_float16():
    layer, x = nn.LSTM(1, 2, proj_size=1).half(), ad.ones(2, 1, dtype=ad.float16)
    nn.init.constant_(layer.weight_hh_l0, 256), nn.init.constant_(layer.weight_hr_l0, 256)
    with decomposed():
        expected = layer(x)[0].detach()
    assert_near([layer(x)[0].detach()], [expected], TOLERANCES[ad.float16])


@given(st.lists(st.integers(1, 40), min_size=1, max_size=40), st.booleans())
@settings(derandomize=True, max_examples=30, deadline=None)
def test_a_packed_batch_takes_few_rectangles_with_little_padding(lengths, backwards):
    sizes = [sum(length > step for length in lengths) for step in range(max(lengths))]
    at = Rectangles.of(sizes, backwards)
    assert len(at.shapes) <= len(lengths).bit_length()
    assert sum(steps * batch for steps, batch in at.shapes) == len(at.rows) < 2 * sum(lengths)
    assert at.rows[at.places].tolist() == list(range(sum(lengths)))


@pytest.fixture
def by_steps(monkeypatch):
    monkeypatch.setattr(Placement, "fits", False)


@pytest.mark.parametrize("case", [case for case in RECURRENT if case != "projected"])
def test_recurrent_layers_by_steps(gpu, case, by_steps):
    kind, units, options = RECURRENT[case]
    compare(*recurrent_case(kind, units, **options), gpu, "recurrence_by_steps")


@pytest.mark.parametrize(("kind", "dtype", "compiled"), [(nn.LSTM, ad.bfloat16, True), (nn.GRU, ad.float32, False)])
def test_a_weight_that_fits_no_multiprocessor(gpu, kind, dtype, compiled):
    compare(*recurrent_case(kind, 200, dtype, steps=3), gpu, "recurrence_by_steps", compiled)


def test_steps_in_opencl(modest, by_steps):
    compare(*recurrent_case(nn.GRU, 5, steps=3), modest, "recurrence_by_steps")


def test_a_recurrent_layer_eagerly(gpu):
    compare(*recurrent_case(nn.GRU, 9, bidirectional=True), gpu, "recurrence", compiled=False)


@pytest.mark.parametrize(
    ("kind", "units", "dtype"),
    [(nn.LSTM, 128, ad.float32), (nn.RNN, 255, ad.float32), (nn.GRU, 140, ad.bfloat16), (nn.LSTM, 90, ad.float64)],
    ids=str,
)
def test_weights_that_overflow_the_registers(nvidia, kind, units, dtype):
    compare(*recurrent_case(kind, units, dtype, steps=3), nvidia, "recurrence")


def test_attention_in_opencl(modest):
    compare(*attention_case("mask and dropout"), modest, "attention")


def test_weights_that_overflow_shared_memory_too(modest):
    compare(*recurrent_case(nn.LSTM, 64, steps=2), modest, "recurrence")


@pytest.mark.parametrize(("units", "proj_size"), [(8, 0), (200, 0), (8, 4)])
def test_a_plan_does_not_grow_with_the_sequence(anywhere, units, proj_size):
    def nodes(steps):
        function, operands = recurrent_case(nn.LSTM, units, steps=steps, proj_size=proj_size)
        step = ad.compile(lambda *x: differentiated(function, *x))
        return len(step.plan(*(x.to(anywhere) for x in operands)).graph.nodes)

    assert nodes(1000) == nodes(10)


def small_cases():
    return {"attention": attention_case("mask and dropout"), "recurrence": recurrent_case(nn.LSTM, 3, steps=2)}


@pytest.mark.parametrize("name", ["attention", "recurrence"])
def test_second_derivatives(gpu, name):
    compare(*small_cases()[name], gpu, name, order=2)


class Both(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(4, 4)

    def forward(self, x):
        x = self.gru(x)[0]
        return F.scaled_dot_product_attention(x, x, x)


def gradient_of(model, x):
    return ad.autograd.grad(model(x := x.detach().requires_grad_()).square().sum(), x)[0]


def lazily(model, x):
    with ad.lazy():
        return [gradient_of(model, x).cpu() for _ in range(3)][-1]


def balanced(model, x):
    x = x.detach().requires_grad_(True, checkpointing="balanced")
    return ad.autograd.grad(model(x.sin()).square().sum(), x)[0]


def with_changed_operands(model, x):
    def forward(x):
        state, keys = ad.ones_like(x[:1]), x.half()
        outputs = (
            copy.deepcopy(model.gru).requires_grad_(False)(x, state)[0],
            F.scaled_dot_product_attention(*[keys] * 3),
        )
        state.zero_(), keys.detach().zero_()
        return outputs[0] + outputs[1] / 1000

    return gradient_of(forward, x)


def saved_and_loaded(model, x, path):
    ad.compile(lambda x: gradient_of(model, x)).plan(x).save(path)
    return ad.load_plan(path, device="cpu")(x.cpu())


def rows_of_the_jacobian(model, x):
    output = model(x := x.detach().requires_grad_())
    return ad.autograd.grad(output, x, ad.stack([output, output + 1]).detach(), is_grads_batched=True)[0]


USES = {
    "lazy": lazily,
    "vmap": lambda model, x: ad.vmap(model)(ad.stack([x, 2 * x])),
    "jacobian": rows_of_the_jacobian,
    "jacobian of a compiled module": lambda model, x: rows_of_the_jacobian(ad.compile(model), x),
    "jvp": lambda model, x: ad.func.jvp(model, (x,), (x + 1,))[1],
    "scan": lambda model, x: gradient_of(lambda x: ad.func.scan(lambda h, s: (model(h + s), h), x, x)[0], x),
    "checkpoint": lambda model, x: gradient_of(lambda x: ad.utils.checkpoint.checkpoint(model, x), x),
    "balanced": balanced,
    "changed result": lambda model, x: gradient_of(lambda x: model(x).mul_(2), x),
    "changed operands": with_changed_operands,
    "saved": saved_and_loaded,
}


@pytest.mark.parametrize("use", USES)
def test_what_needs_the_decomposition_gets_it(anywhere, use, tmp_path, monkeypatch):
    monkeypatch.setattr("dispatch.settings.compiles_always", True)
    model, x, path = Both(), ad.randn(2, 3, 4), [tmp_path / "plan"] * (use == "saved")
    found = USES[use](copy.deepcopy(model).to(anywhere), x.to(anywhere), *path)
    with decomposed():
        assert_near([found.detach()], [USES[use](model, x, *path).detach()], 2e-5)


def test_a_lazy_trace_takes_a_template_that_no_composite_holds(anywhere, monkeypatch):
    """A hook makes the backward pass run node by node."""
    monkeypatch.setattr("dispatch.settings.compiles_always", True)

    def gradient(model, x):
        (output := model(x.requires_grad_())).register_hook(lambda g: 2 * g)
        output.square().sum().backward()
        return x.grad.cpu()

    model, x = Both(), ad.randn(2, 3, 4)
    on_device = copy.deepcopy(model).to(anywhere), x.to(anywhere, copy=True)
    with ad.profile() as profile, ad.lazy():
        found = gradient(*on_device)
    assert not any(event.name.startswith("recurrence_gradient") for event in profile.events)
    assert any("recurrence_gradient" in event.name for event in profile.events)
    with decomposed():
        assert_near([found], [gradient(model, x)], 2e-5)
