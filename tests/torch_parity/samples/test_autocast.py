"""Under `autocast`, results have PyTorch's dtypes: by its rules for the CPU, and by those for CUDA on fake tensors."""

import contextlib
import itertools
import re
from functools import partial

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import autodiff as ad
from autodiff.functions.autocasting import RULED
from autodiff.tape.modes import Autocast, autocasting
from tests.profiles import LONG
from tests.torch_parity.samples.entries import ENTRIES
from tests.torch_parity.samples.gaps import ABSENT, REFUSED
from tests.torch_parity.samples.sides import Side, leaves

pytestmark = pytest.mark.filterwarnings("ignore")

CASES = 2
# Where PyTorch's result has 16 bits, ours may have 32: it has no such kernel, or its matmul inside loses precision.
WIDER = r"""linalg\..*|cholesky.*|lu.*|qr|triangular_solve|matrix_exp|inverse|pinverse|svd|logdet|cov|corrcoef|tensordot
    |index_(add|copy|reduce).*|put|.*interpolate.area|.*[mM]ax_?[pP]ool3d|.*local_response_norm|nn.LocalResponseNorm
    |.*multilabel_soft_margin_loss|nn.MultiLabelSoftMarginLoss"""
# And the other way round.
NARROWER = r""".*pad.(reflect|replicate).*|nn.Re(flec|plica)tionPad.*|nn.(GRU|LSTM)(Cell)?|nn.MultiheadAttention
    |.*multi_head_attention_forward|gradient|normal|.*local_response_norm|nn.LocalResponseNorm"""


def is_checked(name):
    """Outside the long profile, only layers and the functions that have a rule."""
    if name in {*ABSENT, *REFUSED, "as_strided.partial_views"} or name.startswith("optim."):
        return False
    return LONG or not RULED.isdisjoint(name.split(".")) or bool(re.match(r"nn\.[A-Z]", name))


class Dtypes(Side):
    """Sees only the results' dtypes. Its first `narrow` floating operands are bfloat16, like a layer's results."""

    def __init__(self, library, rules, narrow):
        super().__init__(library)
        self.rules, self.narrow = rules, narrow

    def observe(self, function, args, kwargs, state=()):
        library, counter = self.library, itertools.count()

        def operand(x):
            if isinstance(x, list | tuple):
                return type(x)(map(operand, x))
            if isinstance(x, library.Tensor) and x.dtype is library.float32 and next(counter) < self.narrow:
                return x.bfloat16()
            return x

        args, kwargs = operand(args), {key: operand(x) for key, x in kwargs.items()}
        with self.block(function, args, kwargs) as call:
            return [str(y.dtype).split(".")[-1] for y in leaves(call()) if isinstance(y, library.Tensor)]

    @contextlib.contextmanager
    def block(self, function, args, kwargs):
        if self.library is ad:
            with autocasting((Autocast("cpu", ad.bfloat16, self.rules),)):
                yield partial(function, *args, **kwargs)
        elif self.rules == "cpu":
            with torch.autocast("cpu"):
                yield partial(function, *args, **kwargs)
        else:
            with on_fake_cuda() as moved:
                if isinstance(function, torch.nn.Module):
                    state = moved(dict(itertools.chain(function.named_parameters(), function.named_buffers())))
                    yield partial(torch.func.functional_call, function, state, tuple(moved(args)), moved(kwargs))
                else:
                    yield partial(function, *moved(args), **moved(kwargs))


@contextlib.contextmanager
def on_fake_cuda():
    """`torch.autocast("cuda")` itself would turn off without a GPU.

    With one, cuDNN's recurrent layers would give float16 in a bfloat16 block, and the reference depend on the machine.
    """

    def fake(x):
        return torch.empty(x.shape, dtype=x.dtype, device="cuda")

    with FakeTensorMode(), torch.no_grad(), torch.backends.cudnn.flags(enabled=False):
        torch.set_autocast_dtype("cuda", torch.bfloat16)
        torch.set_autocast_enabled("cuda", True)
        try:
            yield partial(torch.utils._pytree.tree_map_only, torch.Tensor, fake)
        finally:
            torch.set_autocast_enabled("cuda", False)


def agrees(name, found, expected):
    allowed = {("float32", "bfloat16"): WIDER, ("bfloat16", "float32"): NARROWER}
    return found == expected or bool(re.fullmatch(allowed.get((found, expected), ""), name, re.VERBOSE))


@pytest.mark.parametrize("name", list(filter(is_checked, ENTRIES)))
def test_results_have_the_same_dtypes(name):
    cases = [run for label, run in ENTRIES[name].cases() if "float" in label or not re.search("int64|bool", label)]
    for run, rules, narrow in itertools.product(cases[:CASES], ("cpu", "cuda"), (0, 1, 99)):
        try:
            expected = run(Dtypes(torch, rules, narrow))
        except Exception:  # it has no 16-bit kernel, takes no mixed dtypes, or needs the values of a fake tensor
            continue
        found = run(Dtypes(ad, rules, narrow))
        assert all(agrees(name, *pair) for pair in zip(found, expected, strict=True)), (rules, narrow, found, expected)


@pytest.mark.parametrize(("rules", "expected"), [("cpu", "bfloat16"), ("cuda", "float32")])
def test_the_comparison_sees_each_set_of_rules(rules, expected):
    for library in (torch, ad):
        seen = Dtypes(library, rules, 0).observe(lambda x: (x @ x, (x @ x).exp()), [library.ones(2, 2)], {})
        assert seen == ["bfloat16", expected]


@pytest.mark.parametrize("equation", ["ij,jk->ik", "ij,jk", "ij,ij->ij", "ij,kl->ik", "...j,...j->...", "ii,jk->ijk"])
def test_on_the_cpu_einsum_converts_only_for_a_matmul(equation):
    def seen(library):
        x = library.ones(3, 3)
        return Dtypes(library, "cpu", 0).observe(lambda *x: library.einsum(equation, *x), [x, x], {})

    assert seen(ad) == seen(torch)


@pytest.mark.parametrize("rules", ["cpu", "cuda"])
def test_gumbel_softmax_is_converted_as_softmax_is(rules):
    found, expected = (
        Dtypes(x, rules, 1).observe(x.nn.functional.gumbel_softmax, [x.ones(2, 3)], {}) for x in (ad, torch)
    )
    assert found == expected
