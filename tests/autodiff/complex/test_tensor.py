"""A complex tensor is a tensor to modules, files and the compiler, and real code never mistakes it for a real one."""

import copy
import io
import pickle

import numpy as np
import pytest

import autodiff as ad
from autodiff import nn
from autodiff.nn import functional as F
from autodiff.testing import assert_close
from autodiff.utils.checkpoint import checkpoint


def numbers(*shape, **options):
    return ad.randn(*shape, dtype=ad.cfloat, **options)


@pytest.mark.parametrize("name", ["storage", "offset", "context", "layout.strides", "layout.dense"])
def test_its_memory_is_out_of_reach(name):
    with pytest.raises(ad.UnsupportedError, match="complex"):
        eval(f"z.{name}", {"z": numbers(2)})


REFUSED = {
    "floor": ad.floor,
    "relu": ad.relu,
    "sort": ad.sort,
    "hypot": lambda z: ad.hypot(z, z),
    "softmax": lambda z: z.softmax(0),
    "cov": ad.cov,
    "mse_loss": lambda z: F.mse_loss(z, z),
    "cosine_similarity": lambda z: F.cosine_similarity(z, z),
    "layer_norm": lambda z: F.layer_norm(z, (2,)),
    "cholesky": ad.linalg.cholesky,
    "float32": lambda z: z.float(),
    "copy_": lambda z: ad.zeros(2, 2).copy_(z),
    "full": lambda z: ad.full((2,), 1j, dtype=ad.float32),
    "tensor": lambda z: ad.tensor([1j], dtype=ad.float32),
    "scan": lambda z: ad.func.scan(lambda carry, x: (carry * x, x), z[0], z),
    "jacrev": lambda z: ad.func.jacrev(ad.exp)(z),
    "Adafactor": lambda z: ad.optim.Adafactor([z.detach()]),
}


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("name", REFUSED)
def test_a_function_of_real_numbers_refuses_by_name(name, requires_grad, lazy):
    with ad.lazy(lazy), pytest.raises(ad.UnsupportedError, match=f"{name}.* does not take complex"):
        REFUSED[name](numbers(2, 2, requires_grad=requires_grad))


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda z: z + numbers(4), ad.ShapeError, r"\[2, 3\].*\[4\]"),
        (lambda z: z.reshape(4), ad.ShapeError, r"complex64\[2, 3\]"),
        (lambda z: z[5], ad.IndexingError, r"complex64\[2, 3\]"),
        (lambda z: z.sum(2), ad.IndexingError, "2 dimensions"),
        (lambda z: z @ z.real.T, ad.DTypeError, "one dtype"),
        (lambda z: z.real.mul_(1j), ad.DTypeError, "cannot be stored"),
        (lambda z: z.requires_grad_().sum().backward(), ad.GradientError, "real loss"),
        (lambda z: setattr(z, "grad", z.real), ad.ArgumentError, "complex64"),
        (lambda z: float(z[0, 0]), ad.DTypeError, "not a real number"),
        (lambda z: z.real.imag, AttributeError, "is real"),
        (lambda z: ad.view_as_complex(z.real), ad.ShapeError, "size 2"),
        (lambda z: ad.fft.rfft(z), ad.DTypeError, "use fft"),
        (lambda z: ad.fft.fft(z, 0), ad.ShapeError, "at least one point"),
        (lambda z: ad.fft.fft(z, norm="none"), ad.ArgumentError, "norm"),
        (lambda z: ad.fft.fft2(z, dim=(0, -2)), ad.ArgumentError, "once"),
        (lambda z: ad.istft(z, 2, 1, window=ad.hann_window(2), center=False), ad.ArgumentError, "gap"),
    ],
)
def test_a_mistake_is_told_in_the_users_terms(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(numbers(2, 3))


def test_parts_and_arrays_are_views():
    array = np.zeros((2, 3), np.complex64)
    z = ad.from_numpy(array.T)
    z.real[0] = 1
    z.imag[1] += 2
    ad.view_as_real(z)[2, :, 0] = 3
    ad.view_as_complex(ad.view_as_real(z))[0, 0] = 4j
    z.numpy()[2, 1] = 5j
    assert array.tolist() == z.T.tolist() == [[4j, 2j, 3], [1, 2j, 5j]]


def test_a_view_has_its_own_context():
    x = ad.ones(2)
    ad.view_as_complex(x).requires_grad_()
    assert not x.requires_grad


def test_it_prints_and_converts():
    z = ad.tensor([1 - 2j, 0.5j])
    assert repr(z) == "tensor([1.-2.0000j, 0.+0.5000j])"
    assert repr(z.cdouble()[0].requires_grad_()) == "tensor(1.-2.j, dtype=autodiff.complex128, requires_grad=True)"
    assert z[0].item() == complex(z[0]) == 1 - 2j and f"{z[1]:.1f}" == "0.0+0.5j"
    assert (z.dtype, z.shape, z.stride(), z.nbytes, z.is_floating_point()) == (ad.complex64, (2,), (1,), 16, False)


def test_draws_have_unit_variance():
    for z in (numbers(20_000), ad.empty(20_000, dtype=ad.cdouble).normal_()):
        assert abs(z.var().item() - 1) < 0.03 and abs((z * z).mean().item()) < 0.03


def test_hooks_and_retained_gradients_are_complex():
    z = ad.tensor([3 + 4j], requires_grad=True)
    (w := z * 1).retain_grad()
    z.register_hook(lambda g: g * 1j)
    w.abs().backward()
    assert_close([w.grad, z.grad], [ad.tensor([0.6 + 0.8j]), ad.tensor([-0.8 + 0.6j])])


def saved_and_loaded(value):
    ad.save(value, file := io.BytesIO())
    return ad.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("twin_of", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), saved_and_loaded])
def test_copies_keep_their_kind(twin_of):
    for z in (numbers(2, 3).T, nn.Parameter(numbers(2)), nn.Buffer(numbers(()), persistent=False)):
        twin = twin_of(z)
        assert type(twin) is type(z) and twin.requires_grad == z.requires_grad and ad.equal(twin, z)
        assert getattr(twin, "persistent", None) == getattr(z, "persistent", None)
        twin.data.zero_()
        assert z.all()


def test_a_module_moves_loads_and_converts(device):
    layer, other, z = nn.Linear(3, 2, dtype=ad.cfloat), nn.Linear(3, 2, dtype=ad.cfloat), numbers(4, 3)
    weight = other.weight
    other.to(device).float().load_state_dict(saved_and_loaded(layer.state_dict()))
    assert other.weight is weight and isinstance(weight, nn.Parameter) and weight.imag.any()
    assert_close(other(z.to(device)).cpu(), layer(z))


def test_a_replay_follows_new_data_and_writes_to_arguments():
    weight = nn.Parameter(numbers(3), requires_grad=False)
    scale = ad.compile(lambda z: z.mul_(weight))
    for n in range(6):
        weight.data = numbers(3) if n == 3 else weight.data
        expected = (z := numbers(3)) * weight
        assert_close([scale(z), z], [expected, expected])


def test_elementwise_work_is_one_kernel():
    plan = ad.compile(lambda z, w: ((z * w + 1j).exp() * z.conj()).abs()).plan(numbers(64), numbers(64))
    assert len(plan.kernels) == 1, plan


@pytest.mark.parametrize("view", ["[..., 1]", "[1:, ::2, 0]", "[..., 2].T.flip(0)", "[2, 1, 2]", "[..., :2]", "[0, 1]"])
def test_a_plan_reads_any_view_of_a_stack_rightly(view):
    def function(x):
        return eval(f"whole{view}", {"whole": ad.stack([x.exp(), x.T, x[0].expand(3, 3)], -1)}) * 2

    assert_close(ad.compile(function)(x := ad.randn(3, 3)), function(x))


def test_eigenvectors_have_the_gradient_of_the_phase_that_they_are_given():
    def vectors(pairs):
        return ad.view_as_real(ad.linalg.eig(ad.view_as_complex(pairs)).eigenvectors)

    assert ad.autograd.gradcheck(vectors, ad.randn(3, 3, 2, dtype=ad.float64, requires_grad=True))


def test_equal_eigenvalues_have_a_gradient():
    ad.linalg.eigvals(A := ad.eye(3, requires_grad=True)).real.sum().backward()
    assert_close(A.grad, ad.eye(3))


class Square(ad.autograd.Function):
    @staticmethod
    def forward(ctx, z, factor):
        ctx.save_for_backward(z, factor)
        return z * z * factor

    @staticmethod
    def backward(ctx, g):
        z, factor = ctx.saved_tensors
        return g * 2 * z.conj() * factor, (g * (z * z).conj()).real


@pytest.mark.parametrize("function", [Square.apply, lambda z, x: checkpoint(lambda z: (z * x).exp(), z)])
def test_functions_and_checkpoints_carry_complex_gradients(function):
    inputs = [ad.randn(2, dtype=dtype, requires_grad=True) for dtype in (ad.cdouble, ad.double)]
    assert ad.autograd.gradcheck(function, inputs) and ad.autograd.gradgradcheck(function, inputs)


def test_gradcheck_looks_at_imaginary_parts():
    x = ad.randn(2, dtype=ad.double, requires_grad=True)
    assert not ad.autograd.gradcheck(lambda x: x + 1j * x.detach(), x, raise_exception=False)


def test_a_scaler_and_an_average_take_complex_parameters():
    layer = nn.Linear(1, 1, bias=False, dtype=ad.cfloat)
    start, scaler = layer.weight.detach().clone(), ad.GradScaler("cpu")
    average = ad.optim.swa_utils.AveragedModel(layer)
    average.update_parameters(layer)
    scaler.scale(layer.weight.imag.sum()).backward()
    scaler.step(ad.optim.SGD(layer.parameters(), lr=1))
    average.update_parameters(layer)
    assert_close([layer.weight, average.module.weight], [start - 1j, start - 0.5j])


def test_a_saved_plan_has_complex_numbers_only_inside(tmp_path):
    weight, x = nn.Parameter(numbers(3), requires_grad=False), ad.randn(3)
    ad.compile(function := lambda x: (x * weight).exp().imag * 2).plan(x).save(path := tmp_path / "plan")
    assert_close(ad.load_plan(path)(x), function(x))
    with pytest.raises(ad.UnsupportedError, match="view_as_real"):
        ad.compile(lambda x: x * weight).plan(x).save(path)


def test_vmap_maps_over_complex_tensors_and_transforms():
    def function(z):
        return ad.fft.rfft(ad.fft.irfft(z, 5) ** 2) * ad.fft.fft(z)

    z = numbers(3, 4, requires_grad=True)
    results = ad.vmap(function, 1, -1)(z), function(z.T).T
    assert_close(*([y, *ad.autograd.grad(y.abs().sum(), z)] for y in results))


def test_functional_call_takes_complex_weights():
    layer, weights, z = nn.Linear(3, 1, bias=False, dtype=ad.cfloat), {"weight": numbers(1, 3)}, numbers(3)
    assert_close(ad.func.functional_call(layer, weights, z), weights["weight"] @ z)


def test_collectives_keep_imaginary_parts():
    z = nn.Parameter(ad.tensor([0.5 + 2j]))
    ad.distributed.all_reduce(z, ad.distributed.ReduceOp.AVG)
    z.imag.sum().backward()
    ad.distributed.average_gradients([z], 4)
    assert (z.item(), z.grad.item()) == (0.5 + 2j, 1j)
