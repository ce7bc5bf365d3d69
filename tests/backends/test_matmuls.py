"""cuBLAS and tensor cores. Operands are small whole numbers, so every order and precision gives the same sum."""

import threading

import numpy as np
import pytest

import autodiff as ad
from backends.cpu import CpuBackend
from backends.cuda import cublas
from backends.cuda.backend import machine_with
from tests.conftest import KINDS, device_of

pytestmark = pytest.mark.filterwarnings("error:.*will run unfused")

M, K, N = 1031, 523, 1027
LARGE = {
    "plain": (lambda a, b: a @ b, (M, K), (K, N)),
    "left transposed": (lambda a, b: a.mT @ b, (K, M), (K, N)),
    "right transposed": (lambda a, b: a @ b.mT, (M, K), (N, K)),
    "both transposed": (lambda a, b: a.mT @ b.mT, (K, M), (N, K)),
    "slices": (lambda a, b: a[3::2, 5:] @ b[1:, 7:].mT, (2 * M, K + 5), (N, K + 7)),
    "batches": (lambda a, b: a @ b.mT, (5, 520, 401), (5, 530, 401)),
    "one left for all": (lambda a, b: a @ b, (520, 400), (5, 400, 530)),
    "one buffer": (lambda a, b: a[9:] @ a[2:].mT, (M + 9, K), (1,)),
}
BEYOND_CUBLAS = {
    "no unit stride": (lambda a, b: a[:, ::2] @ b, (M, 2 * K), (K, N)),
    "backwards": (lambda a, b: a.flip(0) @ b, (M, K), (K, N)),
    "overlapping rows": (lambda a, b: a.unfold(0, K, 1) @ b, (M + K,), (K, N)),
    "one row for all": (lambda a, b: a.expand(M, K) @ b, (K,), (K, N)),
    "two batch strides": (lambda a, b: a.transpose(0, 1) @ b, (2, 3, 520, 400), (3, 2, 400, 530)),
    "small": (lambda a, b: a @ b, (300, 300), (300, 300)),
}


def whole_numbers(shapes, dtype=ad.float32):
    return [ad.randint(-3, 4, shape).to(dtype) for shape in shapes]


@pytest.fixture(params=["cuda"] * ("cuda" in KINDS))
def cuda(request):
    return device_of(request.param)


@pytest.fixture
def planned_for_cuda(monkeypatch):
    monkeypatch.setattr(CpuBackend, "target", lambda self: machine_with(132).target)
    monkeypatch.setattr(cublas, "library", object)
    return lambda function, *arguments: ad.compile(function).plan(*arguments)


@pytest.mark.parametrize("case", LARGE)
def test_cublas_is_told_where_the_operands_lie(planned_for_cuda, case):
    function, *shapes = LARGE[case]
    operands = whole_numbers(shapes)
    (launch,) = planned_for_cuda(function, *operands).kernels
    gemm, starts = cublas.gemm_of(launch.parts[0]), dict(launch.arguments)
    batch, m, n, k = gemm.sizes

    def read(x, rows, columns):
        (flat,) = [operand.numpy().ravel() for operand in operands if operand.numel() == x.buffer.size]
        strides = (x.batch_stride, *((1, x.pitch) if x.by_columns else (x.pitch, 1)))
        first = flat[starts[x.buffer] + x.offset :]
        return np.lib.stride_tricks.as_strided(first, (batch, rows, columns), np.multiply(strides, 4)).copy()

    assert (launch.name, gemm.out[1:4], gemm.tf32) == ("cublas", (0, False, n), False)
    assert np.array_equal((read(gemm.left, m, k) @ read(gemm.right, k, n)).ravel(), function(*operands).numpy().ravel())


@pytest.mark.parametrize("case", BEYOND_CUBLAS)
def test_other_products_are_generated(planned_for_cuda, case):
    function, *shapes = BEYOND_CUBLAS[case]
    assert [launch.name for launch in planned_for_cuda(function, *whole_numbers(shapes)).kernels] == ["matmul"]


def test_work_beside_a_large_product_is_kept_apart(planned_for_cuda):
    plan = planned_for_cuda(lambda a, b: ((a @ b).relu(), a + 1, b.sum(0)), *whole_numbers([(M, K), (K, N)]))
    assert [launch.operations for launch in plan.kernels if launch.name == "cublas"] == [["matmul"]]


def test_without_cublas_a_large_product_is_fused(planned_for_cuda, monkeypatch):
    monkeypatch.setattr(cublas, "library", lambda: None)
    plan = planned_for_cuda(lambda a, b: (a @ b).relu(), *whole_numbers([(M, K), (K, N)]))
    assert [launch.name for launch in plan.kernels] == ["matmul"]


def test_a_product_that_is_state_waits_for_the_checks(planned_for_cuda):
    state = ad.zeros(M, N)
    plan = planned_for_cuda(lambda a, b: state.copy_(a @ b), *whole_numbers([(M, K), (K, N)]))
    assert [(launch.name, bool(launch.parts[0].guarded)) for launch in plan.kernels] == [
        ("cublas", False),
        ("elementwise", True),
    ]


@pytest.mark.parametrize("dtype", [ad.float32, ad.float64, ad.float16, ad.bfloat16], ids=str)
@pytest.mark.parametrize("case", LARGE | BEYOND_CUBLAS)
def test_large_products(cuda, case, dtype):
    function, *shapes = (LARGE | BEYOND_CUBLAS)[case]
    compiled = ad.compile(function)
    for _ in range(2):  # the second time, from other addresses
        operands = whole_numbers(shapes, dtype)
        expected, moved = function(*operands), [x.to(cuda) for x in operands]
        assert ad.equal(function(*moved).cpu(), expected) and ad.equal(compiled(*moved).cpu(), expected)
    assert (compiled.plan(*moved).kernels[0].name == "cublas") == (case in LARGE)


def test_float32_that_can_be_split_is_generated(planned_for_cuda):
    def names(dtype):
        return [x.name for x in planned_for_cuda(lambda a: a @ a, ad.ones(1024, 1024, dtype=dtype)).kernels]

    assert (names(ad.float32), names(ad.bfloat16)) == (["matmul"], ["cublas"])


@pytest.mark.parametrize("dtype", [ad.float32, ad.bfloat16], ids=str)
def test_products_of_temporaries_are_recorded_in_the_graph(cuda, dtype):
    def function(a, b):
        first = ((a + 1) @ (b - 1)).clamp(-2, 2)
        return (first @ (b + 1).mT).clamp(-2, 2) @ b

    compiled = ad.compile(function)
    for _ in range(3):
        operands = whole_numbers([(M, K), (K, N)], dtype)
        assert ad.equal(compiled(*(x.to(cuda) for x in operands)).cpu(), function(*operands))
    assert [x.name for x in compiled.plan(*(x.to(cuda) for x in operands)).kernels].count("cublas") == 3


def test_threads_share_cublas(cuda):
    operands = [whole_numbers([(256, 16384), (16384, 256)]) for _ in range(4)]  # so deep that cuBLAS splits the sums
    moved, found = [[x.to(cuda) for x in pair] for pair in operands], {}

    def work(n):
        found[n] = [moved[n][0] @ moved[n][1] for _ in range(50)]

    threads = [threading.Thread(target=work, args=(n,)) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for n, (a, b) in enumerate(operands):
        assert ad.equal(ad.stack(found[n]).cpu(), (a @ b).expand(50, 256, 256))


@pytest.mark.parametrize("shape", [(512, 256, 384), (M, K, N)], ids=["generated", "cublas"])
@pytest.mark.parametrize("compile", [lambda f: f, ad.compile], ids=["eager", "compiled"])
def test_tf32_is_used_only_while_it_is_allowed(cuda, shape, compile):
    m, k, n = shape
    fine, multiply = 1 + 2**-13, compile(lambda a, b: a @ b)
    a, b = ad.full((m, k), fine, device=cuda), ad.ones(k, n, device=cuda)
    for precision, element in [("high", 1), ("highest", fine), ("medium", 1), ("highest", fine)]:
        ad.set_float32_matmul_precision(precision)
        for _ in range(5):
            assert (multiply(a, b) == k * element).all()
    ad.set_float32_matmul_precision("high")
    assert (multiply(a.double(), b.double()) == k * fine).all()


def test_a_change_of_precision_plans_again(planned_for_cuda):
    multiply, operands = ad.compile(lambda a, b: a @ b), whole_numbers([(M, K), (K, N)])
    for precision in ("high", "highest", "medium"):
        ad.set_float32_matmul_precision(precision)
        assert cublas.gemm_of(multiply.plan(*operands).kernels[0].parts[0]).tf32 == (precision != "highest")


@pytest.mark.parametrize("shape", [(512, 256, 384), (M, K, N)], ids=["generated", "cublas"])
def test_a_compiled_backward_takes_the_precision_of_its_own_time(cuda, shape):
    m, k, n = shape
    fine, multiply = 1 + 2**-13, ad.compile(lambda a, b: a @ b)
    a, b = ad.ones(m, k, device=cuda, requires_grad=True), ad.full((k, n), fine, device=cuda)
    for precision, element in [("high", 1), ("highest", fine)] * 3:
        ad.set_float32_matmul_precision("highest")
        total = multiply(a, b).sum()
        ad.set_float32_matmul_precision(precision)
        assert (ad.autograd.grad(total, a)[0] == n * element).all()


def test_the_precision_cannot_change_within_one_graph():
    with pytest.raises(ad.CaptureError, match="set that before the call"):
        ad.capture(lambda x: ad.set_float32_matmul_precision("high") or x @ x, ad.ones(2, 2))
    assert ad.get_float32_matmul_precision() == "highest"
