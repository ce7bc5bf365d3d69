"""Complex tensors and Fourier transforms give PyTorch's values, dtypes and derivatives, in every mode."""

import contextlib
import io

import numpy as np
import pytest
import torch

import autodiff as ad

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
rng = np.random.default_rng(0)
ARRAYS = {
    **{
        name: rng.normal(size=(*shape, 2)) @ [1, 1j] for name, shape in {"z": (3, 4), "w": (4,), "A": (2, 4, 4)}.items()
    },
    **{name: rng.normal(size=shape) for name, shape in {"x": (3, 4), "R": (2, 5, 5), "s": (2, 40)}.items()},
}

CASES = """
    z + w | x - z | 2j - x | z * w | z * x | x * (1 + 2j) | z / w | x / z | z / x | 1j / z | -z | z.add(w, alpha=2j)
    z ** 2 | z ** -3 | z ** 0 | z ** 0.5 | z ** 1.7 | z ** w | 2 ** z | x ** 1j | z.square() | z.reciprocal()
    z.exp() | z.expm1() | z.log() | z.log1p() | z.log2() | z.sqrt() | z.rsqrt() | z.sigmoid()
    z.sin() | z.cos() | z.tan() | z.sinh() | z.cosh() | z.tanh()
    z.asin() | z.acos() | z.atan() | z.asinh() | z.acosh() | z.atanh()
    z.abs() | z.angle() | z.sgn() | z.conj() | z.real | z.imag | T.polar(x.abs(), x[0]) | T.complex(x, x[0] * 2)
    T.view_as_real(z) | T.view_as_complex(x.view(3, 2, 2)) | x.cdouble() | z.lerp(w, 0.3j) | T.addcdiv(z, z, w)
    z == z[0] | z != 1j | z.isfinite() | z.isreal() | T.isclose(z, z[0]) | T.where(x > 0, z, 1j) | z.bool()
    z @ A | A @ w | z.mH @ z | T.vdot(w, z[0]) | T.outer(w, w) | T.einsum('bij,kj,j->bk', A, z, w) | T.kron(z, z)
    T.addmm(w, z, A[0], beta=1j, alpha=0.5) | L.vecdot(z, w) | F.linear(z, A[0], w) | F.conv1d(A, z[..., None], z[:, 0])
    z.sum() | z.mean(0) | A.prod() | z.prod(0) | z.cumsum(1) | z.cumprod(0) | z.var(1) | T.std_mean(z) | z.norm()
    L.vector_norm(z, 3, 1) | A[0].trace() | z.diff()
    z.T.reshape(2, 6) | z.view(-1) | A.permute(2, 0, 1).contiguous() | w.expand(2, 4) | z.flip(1) | z.roll(1, 0)
    z.unfold(1, 2, 1) | A.diagonal(1, 1, 2) | A.tril() | w.diag() | z.repeat(2, 1) | z.chunk(2, 1) | z.H
    T.cat([z, x]) | T.stack([w, w * 2], -1) | F.pad(z, (1, 2)) | F.pad(A, (1, 2), 'reflect')
    z[1] | z[..., 1:] | z[:, None, ::2] | z[[2, 0, 2]] | z[[0, 1], [3, 1]] | z[x > 0] | z.masked_fill(x > 0, 2j)
    z.index_add(0, T.tensor([0, 0]), A[0, :2]) | z.gather(1, T.tensor([[3, 0]]))
    written(z, 1, w) | written(z, (..., 0), 2j) | written(z, [2, 0], w) | written(z, x > 0, 1.5) | written(z, 0, x[1])
    z.clone().mul_(w).add_(1j) | with_parts(z, x)
    T.zeros_like(z) | z.new_full((2,), 1j) | T.eye(2, dtype=T.cdouble) | T.tensor([[1j, 2]]) | T.full((2,), 1 + 1j)
    L.solve(A, w) | L.solve(A, z.T) | L.solve(A, z, left=False) | L.inv(A) | L.matrix_exp(A)
    L.eigvals(R).exp().sum(-1) | L.eigvals(A).exp().sum(-1) | weighted(*L.eig(R)) | weighted(*L.eig(A))
    X.fft(z) | X.fft(x, 7, 0) | X.ifft(z, 3, norm='ortho') | X.fft2(A) | X.ifftn(A, norm='forward') | X.fftn(A, (3, -1))
    X.rfft(x) | X.rfft(R) | X.rfft2(R, (4, 6)) | X.rfftn(R, dim=(2, 0)) | X.ihfft(R) | X.ihfft2(x)
    X.irfft(z) | X.irfft(z, 7) | X.irfft(z, 2, 0) | X.irfft2(A, (5, 9)) | X.irfftn(A) | X.hfft(z) | X.hfft2(A, (3, 5))
    X.fftshift(z) | X.ifftshift(R, 1) | X.fftfreq(5, 0.5, dtype=T.double) | X.rfftfreq(6, dtype=T.double)
    s.stft(8, return_complex=True) | T.stft(s, 8, 3, 4, x[0], normalized=True, onesided=False, return_complex=True)
    T.stft(s[0], 7, center=False, return_complex=False) | T.stft(A.flatten(), 4, window=w, pad_mode='constant')
    T.stft(s, 8, 2, 4, x[0], False, return_complex=True, align_to_window=True)
    T.istft(A, 6, 2) | T.istft(A, 7, 2, 4, x[0], length=5) | z.istft(4, 3, center=False, normalized=True, length=20)
    T.istft(A, 4, 1, window=w, return_complex=True)
    T.hann_window(7, dtype=T.double) | T.hamming_window(6, False, 0.6, 0.3, dtype=T.double) | T.hann_window(1)
    T.blackman_window(6, dtype=T.double) | T.bartlett_window(5, dtype=T.double) | T.kaiser_window(8, dtype=T.double)
"""
CASES = [case.strip() for line in CASES.strip().splitlines() for case in line.split("|")]


def written(z, key, value):
    (z := z.clone())[key] = value
    return z


def with_parts(z, x):
    z = z.clone()
    z.real.mul_(2)
    z.imag = x
    return z


def weighted(values, vectors):
    return (values[..., None, :] * vectors.abs() ** 2).sum(-1)


def measure(T, cases, device="cpu", order=2, wrap=lambda function: function):
    names = {"T": T, "L": T.linalg, "F": T.nn.functional, "X": T.fft}
    functions = [eval(f"lambda {', '.join(ARRAYS)}: {case}", globals() | names) for case in cases]

    def run(*tensors):
        results = [function(*tensors) for function in functions]
        found = results = [x for result in results for x in (result if isinstance(result, tuple) else [result])]
        for _ in range(order):
            if not (results := [x for x in results if x.requires_grad]):
                break
            weights = [(1 + T.arange(x.numel(), device=x.device)).double().reshape(x.shape).sin() for x in results]
            total = sum((x * (weight + 1j * weight.cos())).real.sum() for x, weight in zip(results, weights))
            results = T.autograd.grad(total, tensors, create_graph=True, materialize_grads=True)
            found = [*found, *results]
        return [x.detach().clone() for x in found]

    tensors, run = [T.tensor(array, requires_grad=True, device=device) for array in ARRAYS.values()], wrap(run)
    return [x.numpy(force=True) for x in run(*tensors)]


def compare(found, expected):
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-8, atol=1e-9, strict=True)


@pytest.mark.parametrize("lazy", [False, True], ids=["eager", "lazy"])
@pytest.mark.parametrize("case", CASES)
def test_values_and_derivatives_match(case, lazy):
    with ad.lazy(lazy):
        compare(measure(ad, [case]), measure(torch, [case]))


def replayed(function):
    compiled = ad.compile(function)

    def run(*tensors):
        compiled(*(x.detach().mul(0.9).requires_grad_() for x in tensors))
        results = compiled(*tensors)
        assert "1 replayed" in compiled.explain(), compiled.explain()
        return results

    return run


# A mask's result has a shape that depends on values, and the others make tensors on the CPU.
REPLAYED = [case for case in CASES if "[x > 0]" not in case and "T.tensor" not in case]


@pytest.mark.parametrize("start", range(8))
def test_a_replay_matches(start):
    cases = REPLAYED[start::8]
    compare(measure(ad, cases, order=1, wrap=replayed), measure(torch, cases, order=1))


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_every_device_matches(device, compiled):
    cases = ["(z * w + 1j).exp() / z", "z @ A", "z[[2, 0]].abs()", "X.irfft(X.rfft(x) * z[:, :3])", "z * w[0].cpu()"]
    found = measure(ad, cases, device, 1, replayed if compiled else lambda function: function)
    compare(found, measure(torch, cases, order=1))


EDGES = [0j, 1, -1, 1j, -4, complex(-4, -0.0), 2, complex(2, -0.0), 1e-30 + 1e-30j, 1e-6j, 1e30 - 1e30j, -100 + 1j, 100]


@pytest.mark.parametrize("name", ["abs", "angle", "sgn", "sqrt", "log", "log1p", "tanh", "sigmoid", "asin", "acosh"])
def test_zeros_cuts_and_extremes_match_in_complex64(name):
    values = np.array(EDGES, np.complex64)
    expected = getattr(torch.tensor(values).cdouble(), name)().numpy()
    np.testing.assert_allclose(getattr(ad.tensor(values), name)().numpy(), expected, rtol=2e-6, atol=1e-37)


def test_a_quotient_neither_overflows_nor_vanishes():
    z = ad.tensor([1e30 + 2e30j, 1e-30 - 2e-30j])
    np.testing.assert_allclose((z / z).numpy(), 1, rtol=1e-6)


@pytest.mark.parametrize("name", ["abs", "angle", "sgn", "square", "norm"])
def test_the_gradient_at_zero_matches(name):
    for T in (ad, torch):
        getattr(z := T.zeros(2, dtype=T.cfloat, requires_grad=True), name)().real.sum().backward()
        assert z.grad.tolist() == [0j, 0j]


def test_dtypes_promote_alike():
    def promoted(T):
        kinds = (T.bool, T.int64, T.float32, T.float64, T.cfloat, T.cdouble)
        tensors = [T.ones(shape, dtype=dtype) for shape in ((), (1,)) for dtype in kinds]
        return [str((a * b).dtype).split(".")[1] for a in tensors for b in (*tensors, 2, 2.0, 2j)]

    assert promoted(ad) == promoted(torch)


OPTIMIZERS = ["SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adadelta", "Rprop", "ASGD"]
SETTINGS = {"SGD": {"momentum": 0.9}, "Adam": {"amsgrad": True}, "Adagrad": {"initial_accumulator_value": 0.3}}


def trained(T, name, mode="eager"):
    z, x = (T.nn.Parameter(T.tensor(ARRAYS[key])) for key in "zx")
    optimizer = getattr(T.optim, name)([z, x], lr=0.02, **SETTINGS.get(name, {}))

    def closure():
        optimizer.zero_grad()
        (loss := (z * x - 1j).abs().square().sum()).backward()
        if name != "LBFGS":
            T.nn.utils.clip_grad_norm_([z, x], 5.0)
        return loss

    step = ad.compile(lambda: optimizer.step(closure)) if mode == "compiled" else lambda: optimizer.step(closure)
    with ad.lazy(True) if mode == "lazy" else contextlib.nullcontext():
        for n in range(1 if name == "LBFGS" else 6):
            step()
            if n == 1:
                optimizer.load_state_dict(optimizer.state_dict())
    assert mode != "compiled" or "is replayed" in step.explain()
    kept = {} if name == "LBFGS" else optimizer.state_dict()["state"][0]
    return [x.detach().numpy() for x in (z, x, *(kept[key] for key in sorted(kept) if kept[key].ndim))]


@pytest.mark.parametrize(
    ("name", "mode"), [*((name, "eager") for name in (*OPTIMIZERS, "LBFGS")), ("Adam", "lazy"), ("Adam", "compiled")]
)
def test_optimizers_step_complex_parameters_alike(name, mode):
    for found, expected in zip(trained(ad, name, mode), trained(torch, name), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-6, strict=True)


@pytest.mark.parametrize(("giver", "taker"), [(ad, torch), (torch, ad)])
def test_dlpack_shares_memory(giver, taker):
    z = giver.tensor(ARRAYS["z"])
    shared = taker.from_dlpack(z.T[1:])
    shared *= 1j
    np.testing.assert_array_equal(z.numpy(), ARRAYS["z"] * [1, 1j, 1j, 1j])


@pytest.mark.parametrize(("writer", "reader"), [(ad, torch), (torch, ad)])
def test_checkpoints_go_both_ways(writer, reader):
    z = writer.tensor(ARRAYS["z"])
    saved = {"z": z, "view": z.T[1:], "conjugate": z.conj(), "weight": writer.nn.Parameter(z.cfloat())}
    writer.save(saved, file := io.BytesIO(), **({"format": "torch"} if writer is ad else {}))
    loaded = reader.load(io.BytesIO(file.getvalue()))
    assert isinstance(loaded["weight"], reader.nn.Parameter) and loaded["weight"].requires_grad
    for name, x in saved.items():
        np.testing.assert_array_equal(loaded[name].numpy(force=True), x.numpy(force=True), strict=True)
    loaded["z"].zero_()
    assert not loaded["view"].any()
