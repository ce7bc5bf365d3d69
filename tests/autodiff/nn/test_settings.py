"""Every layer and function refuses settings that would otherwise be misread."""

import inspect

import numpy as np
import pytest

import autodiff as ad
import autodiff.nn.functional as F
from autodiff import nn
from autodiff.nn.utils import rnn
from autodiff.testing import properties
from autodiff.testing.table import ROWS
from autodiff.testing.table.rows import function_named

# What each kind of setting must refuse.
BAD = {
    "bool": ["False", [], ad.float32],
    "Legacy": ["False"],
    "int": ["2", 2.0, (2,)],
    "float": ["1e-5", 1j, float("nan")],
    "Sizes": ["2", 2.0, (2, 2.0)],
}
GOOD = {"cutoffs": [1], "mode": "GRU"}  # any other required setting is 2
LAYERS = [
    name for name in nn.modules.__all__ if name not in ("RNNCellBase", "TransformerEncoder", "TransformerDecoder")
]


def settings_of(function):
    return {p.name: p for p in inspect.signature(function).parameters.values() if p.name != "self"}


def layer_settings(layer):
    """Those that pass on `*args` take their parent's too."""
    found = {}
    for kind in layer.__mro__:
        own = settings_of(kind.__init__) if "__init__" in vars(kind) else {"args": None}
        found = {name: p for name, p in own.items() if p and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)} | found
        if "args" not in own or layer is nn.Identity:
            break
    inferred = {"in_channels"} if "Lazy" in layer.__name__ else {"mode"} if layer in (nn.RNN, nn.GRU, nn.LSTM) else ()
    return {name: p for name, p in found.items() if name not in inferred}


def test_every_layer_checks_each_setting():
    tried = set()
    for layer in (getattr(nn, name) for name in LAYERS):
        settings = layer_settings(layer)
        required = {name: GOOD.get(name, 2) for name, p in settings.items() if p.default is p.empty}
        for name, parameter in settings.items():
            for value in BAD.get(str(parameter.annotation).removesuffix(" | None"), ()):
                if name != "value" or value == value:
                    with pytest.raises(ad.AutodiffError, match=f"^{layer.__name__}: (each of )?{name} must be|each of"):
                        layer(**required | {name: value})
                    tried.add((layer, name))
    assert {(nn.GRU, "batch_first"), (nn.LazyConv2d, "bias"), (nn.ReLU, "inplace"), (nn.BatchNorm1d, "eps")} <= tried


@pytest.mark.parametrize("name", [name for name, row in ROWS.items() if name.startswith("F.") and not row.call])
def test_a_function_refuses_a_string_as_a_flag_or_a_number(name):
    function, (args, keywords) = function_named(name), properties.examples_of(ROWS[name], 1)[0].arguments
    settings = settings_of(function)
    given = dict(zip(settings, args)) | keywords
    for setting, parameter in settings.items():
        if str(parameter.annotation).removesuffix(" | None") in ("bool", "Legacy", "int", "float", "Sizes"):
            with pytest.raises(ad.AutodiffError):
                function(**given | {setting: "False"})


X = ad.ones(2, 3, 4)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: nn.BatchNorm1d(3, eps=-1), "BatchNorm1d: eps must be at least 0, not -1"),
        (lambda: nn.LayerNorm(3, -1e-5), "eps must be at least 0"),
        (lambda: nn.TransformerEncoderLayer(4, 2, layer_norm_eps=-1), "layer_norm_eps must be at least 0"),
        (lambda: nn.InstanceNorm1d(3, momentum=2), "momentum must be between 0 and 1"),
        (lambda: nn.MultiheadAttention(4, 2, 10), "dropout must be between 0 and 1"),
        (lambda: nn.CrossEntropyLoss(label_smoothing=10), "label_smoothing must be between 0 and 1"),
        (lambda: nn.Embedding(3, 2, max_norm=-1), "max_norm must be at least 0"),
        (lambda: nn.TransformerEncoder(nn.Identity(), -1), "num_layers must be at least 0"),
        (lambda: nn.TransformerEncoderLayer(4, 2, activation=None), "activation"),
        (lambda: nn.LSTM(3, 2, 2, 0.5), "LSTM: bias must be one of False, True, not 0.5"),
        (lambda: nn.Linear(3, 4 / 2), "divide with //"),
        (lambda: nn.Linear(3, 4, "cuda"), "bias must be True or False, not 'cuda'"),
        (lambda: nn.Conv2d(1, 1, 3, padding=1.5), "padding must be one integer or 2"),
        (lambda: nn.MSELoss("sum"), "size_average must be True or False, not 'sum'"),
        (lambda: F.mse_loss(X, X, "sum"), "write reduction='sum'"),
        (lambda: F.batch_norm(X, None, None, training=True, eps=-1), "eps must be at least 0"),
        (lambda: F.softplus(X, 0), "beta cannot be 0"),
        (lambda: F.gumbel_softmax(X, 0), "tau must be positive"),
        (lambda: F.interpolate(X, scale_factor=float("nan")), "positive number"),
        (lambda: F.ctc_loss(X, X[0].long(), [2] * 3, [1] * 3, zero_infinity="False"), "zero_infinity"),
        (lambda: nn.MultiheadAttention(4, 2)(X, X, X, need_weights="False"), "need_weights"),
        (lambda: nn.Transformer(4, 2, 1, 1, 2)(X, X, src_is_causal="False"), "is_causal"),
        (lambda: rnn.pad_sequence([X], "False"), "batch_first"),
        (lambda: nn.ReLU().load_state_dict({}, "False"), "strict"),
        (lambda: nn.ReLU().requires_grad_("False"), "requires_grad"),
    ],
)
def test_a_bad_setting_is_named(mistake, words):
    with pytest.raises(ad.AutodiffError, match=words):
        mistake()


def test_what_programs_for_pytorch_pass_is_taken():
    assert nn.Linear(np.int64(3), ad.tensor(2), bias=None).bias is None
    assert nn.GRU(4, 2, batch_first=np.True_, bidirectional=2, dropout=0)(X)[1].shape == (2, 2, 2)
    assert nn.BatchNorm1d(3, np.float32(0.8), None, 1)(X).shape == X.shape
    assert nn.ConstantPad1d(range(2), float("nan"))(X)[0, 0, -1].isnan()


def test_a_step_that_makes_its_own_layers_is_replayed():
    step = ad.compile(lambda x: nn.MSELoss()(nn.LeakyReLU(0.5)(-x), nn.Softmax(2)(x)), fullgraph=True)
    assert [step(X).item() for _ in range(3)] == [0.75**2] * 3
