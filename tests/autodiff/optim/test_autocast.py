import copy
import pickle
import threading

import pytest

import autodiff as ad
import autodiff.nn.functional as F
from autodiff import nn
from autodiff.testing import assert_close, make_tensor
from autodiff.utils.checkpoint import checkpoint

LOW = pytest.mark.parametrize("low", [ad.bfloat16, ad.float16], ids=str)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(3, 8, 3), nn.BatchNorm1d(8)
        self.block, self.head = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), nn.Linear(8, 4)

    def forward(self, x):
        return self.head(self.block(self.norm(self.conv(x)).mT).mean(1))


def gradients(model, x, block):
    model.zero_grad()
    with block:
        output = model(x)
        loss = F.mse_loss(output, ad.ones_like(output, dtype=ad.float32))
    loss.backward()
    return output.detach(), model.head.weight.grad, model.conv.weight.grad


@LOW
def test_a_model_gives_the_float32_answers_to_rounding(device, low):
    ad.manual_seed(0)
    model, x = Mixed().to(device), make_tensor((5, 3, 9), device=device)
    found = gradients(model, x, ad.autocast(device.type, low))
    expected = gradients(model, x, ad.autocast(device.type, enabled=False))
    assert [y.dtype for y in found] == [low, ad.float32, ad.float32]
    for y, wanted in zip(found, expected):
        assert 0 < (y - wanted).norm() / wanted.norm() < 8 * ad.finfo(low).eps


def test_a_compiled_step_is_replayed_and_agrees_with_the_eager_one():
    ad.manual_seed(0)
    model, x, block = Mixed(), make_tensor((5, 3, 9)), ad.autocast("cpu")
    step = ad.compile(lambda x: gradients(model, x, block)[0])
    results = [step(x) for _ in range(4)]
    assert "replayed" in str(step.explain())
    assert_close(results[-1], gradients(model, x, block)[0], atol=0.02, rtol=0)


@pytest.mark.parametrize("wrap", [ad.compile, ad.lazy(), lambda f: lambda x: ad.vmap(f)(x[None])[0]])
def test_one_function_follows_the_block_that_it_is_called_in(wrap):
    function, x = wrap(nn.Linear(4, 4).requires_grad_(False).forward), ad.ones(2, 4)
    for dtype in [ad.float32] * 3 + [ad.bfloat16, ad.float16, ad.float32] * 3:
        with ad.autocast("cpu", dtype, enabled=dtype is not ad.float32):
            assert function(x).dtype is dtype


def test_a_library_function_that_is_handed_to_another_is_converted():
    x = ad.ones(2, 3, 3)
    with ad.autocast("cpu"):
        assert {ad.vmap(ad.matmul)(x, x).dtype, ad.compile(ad.bmm)(x, x).dtype} == {ad.bfloat16}


@pytest.mark.parametrize("function", [ad.linalg.matrix_exp, ad.linalg.pinv, ad.cov, lambda x: ad.matrix_power(x, 3)])
def test_a_matmul_inside_another_function_keeps_its_precision(function):
    def with_gradient():
        x = make_tensor((4, 4), requires_grad=True)
        function(x).square().sum().backward()
        return function(x).tolist(), x.grad.tolist()

    assert ad.autocast("cpu")(with_gradient)() == with_gradient()


def test_what_is_left_alone():
    x = ad.ones(2, 2)
    with ad.autocast("cpu"):
        assert (x.double() @ x.double()).dtype is ad.float64 and (x.long() @ x.long()).dtype is ad.int64
        assert ad.mm(x, x, out=ad.empty(2, 2)).dtype is x.clone().addmm_(x, x).dtype is ad.float32
        assert ad.mm(x.to_sparse(), x @ x).tolist() == (x.to_sparse() @ (x @ x)).tolist() == [[4, 4], [4, 4]]


def test_blocks_nest_and_belong_to_their_thread():
    x, seen = ad.ones(2, 2), []
    with ad.autocast("cpu", ad.float16):
        with ad.autocast("cpu", enabled=False):
            assert not ad.is_autocast_enabled("cpu") and (x @ x).dtype is ad.float32
        with ad.autocast("cpu"), ad.autocast("opencl", enabled=False):
            assert (x @ x).dtype is ad.get_autocast_dtype("cpu") is ad.float16
        thread = threading.Thread(target=lambda: seen.append((x @ x).dtype))
        thread.start()
        thread.join()
    assert seen == [(x @ x).dtype] == [ad.float32]


def test_a_checkpoint_runs_again_as_it_first_did():
    layers, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)), make_tensor((3, 4), requires_grad=True)
    with ad.autocast("cpu"):
        plain, recomputed = layers(x).sum(), checkpoint(layers, x).sum()
    assert ad.autograd.grad(plain, x)[0].equal(ad.autograd.grad(recomputed, x)[0])


@pytest.mark.parametrize(("cast_inputs", "expected"), [(None, ad.bfloat16), (ad.float32, ad.float32)])
def test_a_function_of_the_user_s_has_one_precision_both_ways(cast_inputs, expected):
    seen = []

    class Square(ad.autograd.Function):
        @staticmethod
        @ad.amp.custom_fwd(device_type="cpu", cast_inputs=cast_inputs)
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x @ x

        @staticmethod
        @ad.amp.custom_bwd(device_type="cpu")
        def backward(ctx, g):
            (x,) = ctx.saved_tensors
            seen.append((g @ x).dtype)
            return g @ x.T + x.T @ g

    x = ad.ones(2, 2, requires_grad=True)
    with ad.autocast("cpu"):
        y = Square.apply(x if cast_inputs is None else x.bfloat16())
    y.sum().backward()
    assert seen == [y.dtype] == [expected] and x.grad.tolist() == [[4, 4], [4, 4]]


def test_wrapped_functions_can_be_pickled_and_copied():
    for function in (F.linear, ad.matmul, ad.Tensor.sum, ad.linalg.solve):
        assert pickle.loads(pickle.dumps(function)) is copy.deepcopy(function) is function


def test_a_bad_dtype():
    with pytest.raises(ad.AutodiffError, match="dtype must be"):
        ad.autocast("cpu", "bfloat16")
    with pytest.warns(UserWarning, match="stays off"), ad.autocast("cpu", ad.float64):
        assert not ad.is_autocast_enabled("cpu")


@pytest.mark.parametrize("dtype", [ad.float32, ad.bfloat16])
def test_cast_inputs_copies_a_list_whether_or_not_it_casts(dtype):
    class Appending(ad.autograd.Function):
        @staticmethod
        @ad.amp.custom_fwd(device_type="cpu", cast_inputs=ad.float32)
        def forward(ctx, x, items):
            items.append(1)
            return x * 2

    with ad.autocast("cpu"):
        Appending.apply(ad.ones(2, dtype=dtype), items := [])
    assert items == []
