"""cuSOLVER and cuFFT against the host. Without a GPU, NumPy and SciPy stand in for CuPy."""

import sys
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import autodiff as ad
from autodiff import fft, linalg
from autodiff.testing import assert_close
from backends.cpu import CpuBackend
from backends.cuda import routines
from tests.conftest import device_of
from tests.parity.plugins import HostBackend, registered


class StandIn(HostBackend):
    vendor_routine, export, adopt = routines.routine_for, HostBackend.array, CpuBackend.adopt

    def ordered_cupy(self):
        return nullcontext(np)


@pytest.fixture(params=["cuda", "stand-in"])
def gpu(request, monkeypatch):
    if request.param == "cuda":
        yield device_of("cuda")
        return
    monkeypatch.setattr(routines, "_is_installed", lambda library: True)
    monkeypatch.setattr(routines, "_scipy", lambda: pytest.importorskip("scipy.linalg"))
    monkeypatch.setattr(routines, "_transformed", lambda function, attrs, a: function(a, *attrs))
    monkeypatch.setitem(sys.modules, "cupyx", SimpleNamespace(errstate=lambda linalg: np.errstate(all="ignore")))
    with registered("standin", StandIn) as device:
        yield device


def matrices(*shape):
    """Well conditioned, with determinants near 1."""
    ad.manual_seed(0)
    return ad.randn(shape, dtype=ad.float64) * (0.2 / max(shape[-2:]) ** 0.5) + ad.eye(*shape[-2:])


def definite(A):
    return A @ A.mT


def root(values, vectors):
    return vectors * values.sqrt().unsqueeze(-2) @ vectors.mT


def polar(U, S, Vh):
    return U * S.sqrt().unsqueeze(-2) @ Vh


SQUARE = {
    "solve": lambda A: linalg.solve(A.mT, A[..., :3].cos()),
    "solve_triangular": lambda A: linalg.solve_triangular(A, A.cos(), upper=False),
    "unit solve_triangular": lambda A: linalg.solve_triangular(A.mT, A[..., :1], upper=True, unitriangular=True),
    "inv": linalg.inv,
    "det": linalg.det,
    "slogdet": lambda A: ad.stack(linalg.slogdet(A.flip(-1))),
    "cholesky": lambda A: linalg.cholesky(definite(A).tril()),
    "partial_cholesky": lambda A: linalg.cholesky_ex(definite(A), upper=True).L,
    "eigh": lambda A: root(*linalg.eigh(definite(A).tril())),
    "eigvalsh": lambda A: linalg.eigvalsh(definite(A).triu(), "U"),
    "svd": lambda A: polar(*linalg.svd(A[..., 1:], False)),
    "full svd": lambda A: linalg.svd(A[..., 1:, :]).S,
    "svdvals": lambda A: linalg.svdvals(A[..., 1:, :]),
}
UNBATCHED = {
    "lu": lambda A: linalg.lu(A.flip(-1)[..., 1:]).U,
    "qr": lambda A: linalg.qr(A[..., 1:]).Q.abs(),
    "matrix_exp": linalg.matrix_exp,
}
CASES = [(name, shape) for name in SQUARE | UNBATCHED for shape in [(201, 201), (2, 1, 270, 270)]]
CASES += [(name, (3, 900, 5, 5)) for name in SQUARE]


def with_gradient(function, *operands):
    operands = [x.detach().requires_grad_() for x in operands]
    result = function(*operands)
    result = ad.view_as_real(result) if result.is_complex() else result
    return result.detach(), *ad.autograd.grad(result.sin().sum(), operands)


def on_the_host(tensors):
    return [x.cpu() for x in tensors]


@pytest.mark.parametrize(("name", "shape"), CASES, ids=str)
def test_a_large_factorisation_stays_on_the_device(name, shape, gpu, monkeypatch):
    run, A = partial(with_gradient, (SQUARE | UNBATCHED)[name]), matrices(*shape)
    expected, results, solved = run(A), [], routines._solved
    monkeypatch.setattr(routines, "_solved", lambda *given: results.append(solved(*given)) or results[-1])
    with ad.profile() as profile:
        assert_close(on_the_host(run(A.to(gpu))), list(expected), rtol=1e-7, atol=1e-7)
    assert any(f" {name.split()[-1]} " in f" {line}" and "by cuSOLVER" in line for line in str(profile).splitlines())
    assert all(result is not None for result in results)


def test_they_are_steps_of_a_plan_in_float32(gpu):
    def loss(A):
        return fft.rfft(linalg.cholesky(definite(A))).abs().mean() + linalg.inv(A[:3, :3]).sum()

    step, A = ad.compile(partial(with_gradient, loss)), matrices(200, 200).float()
    for _ in range(3):
        assert_close(on_the_host(step(A.to(gpu))), list(with_gradient(loss, A)), rtol=1e-4, atol=1e-5)
    with ad.profile() as profile:
        step(A.to(gpu))
    assert "is replayed" in step.explain()
    assert all(venue in str(profile) for venue in ("by cuSOLVER", "by cuFFT", "through the host"))


BAD = {
    "solve": (lambda A: linalg.solve(A, A), 0.0),
    "solve_triangular": (lambda A: linalg.solve_triangular(A, A, upper=True), 0.0),
    "inv": (linalg.inv, 0.0),
    "cholesky": (linalg.cholesky, -1.0),
    "lu_factor": (linalg.lu_factor, 0.0),
    "svd": (linalg.svd, float("inf")),
    "eigh": (linalg.eigh, float("nan")),
}


def spoiled(count, side, value):
    A = ad.eye(side).repeat(count, 1, 1)
    A[1, 2, 2] = value
    return A


@pytest.mark.parametrize("size", [(2, 600), (3000, 4)], ids=str)
@pytest.mark.parametrize("name", BAD)
def test_a_bad_matrix_is_named_as_on_the_host(name, size, gpu):
    function, value = BAD[name]
    with pytest.raises(linalg.LinAlgError, match=f"{name}: batch element 1 "):
        function(spoiled(*size, value).to(gpu))


@pytest.mark.parametrize("value", [0.0, -1.0, float("nan")])
def test_what_does_not_raise_is_as_on_the_host(value, gpu):
    def run(A):
        return [*linalg.slogdet(A), *linalg.cholesky_ex(A), *with_gradient(linalg.det, A)]

    A = spoiled(3000, 4, value)
    assert_close(on_the_host(run(A.to(gpu))), run(A), equal_nan=True)


TRANSFORMS = {
    "fft": lambda x: fft.fft(ad.view_as_complex(x), dim=0),
    "ifftn": lambda x: fft.ifftn(ad.view_as_complex(x), dim=(2, 0)),
    "rfft": lambda x: fft.rfft(x.flatten()[1:]),  # which is not aligned
    "rfft of columns": lambda x: fft.rfft(x[..., 0], dim=1),
    "rfftn": lambda x: fft.rfftn(x, dim=(2, 1, 0)),
    "irfft of an odd length": lambda x: fft.irfft(ad.view_as_complex(x), 2 * x.shape[-2] - 1),
    "irfft of an even length": lambda x: fft.irfft(ad.view_as_complex(x), 2 * x.shape[-2]),
    "irfftn": lambda x: fft.irfftn(ad.view_as_complex(x), (4, 6), dim=(2, 0)),
}


@pytest.mark.parametrize("dtype", [ad.float32, ad.float64], ids=str)
@pytest.mark.parametrize("shape", [(1, 1, 1, 2), (5, 3, 7, 2), (4, 2, 64, 2)], ids=str)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_and_their_gradients(name, shape, dtype, gpu):
    ad.manual_seed(0)
    run, x = partial(with_gradient, TRANSFORMS[name]), ad.randn(shape, dtype=dtype) / 30
    given, tolerance = x.to(gpu), 1e-10 if dtype is ad.float64 else 1e-3
    with ad.profile() as profile:
        assert_close(on_the_host(run(given)), list(run(x)), rtol=tolerance, atol=tolerance)
    assert "by cuFFT" in str(profile) and "through the host" not in str(profile) and given.cpu().equal(x)
