"""What kernels can say, beyond the examples."""

import ctypes

import numpy as np
import pytest

import autodiff as ad
from autodiff import kernels as kl
from autodiff.testing import assert_close


@ad.kernel(
    dtypes=[ad.float32], grid=lambda x: x.shape[0], outputs=lambda x: [x, kl.Like(x.shape[0], ad.int64), x[:, 0]]
)
def several(x: kl.In, scale: float, decayed: kl.Out, where: kl.Out, largest: kl.Out):
    lanes = kl.arange(x.shape[1])
    at = kl.program_id() * x.shape[1] + lanes
    values = kl.load(x, at) * scale
    top = kl.reduce(values, lambda a, b: kl.where(abs(a) > abs(b), a, b), identity=0)
    latest = kl.associative_scan(kl.where(values > 0, values, 0), lambda a, b: kl.where(b != 0, b, a), identity=0)
    kl.store(decayed, at, latest - top)
    kl.store(where, kl.program_id(), kl.min(kl.where(values == top, lanes, 99)))
    kl.store(largest, kl.program_id(), top)


def test_own_combiners_and_outputs_of_two_dtypes(device):
    x = ad.tensor([[1.0, -5, 2, -1, -1], [-1, 3, -2, 4, 0]], device=device)
    for run in (several, ad.compile(several)):
        for scale in (1.0, 2.0):
            latest, where, largest = run(x, scale)
            assert (latest / scale).tolist() == [[6, 6, 7, 7, 7], [-4, -1, -1, 0, 0]]
            assert (where.tolist(), (largest / scale).tolist()) == ([1, 3], [-5, 4])


def test_float_atomics_meet_in_one_element(device):
    @ad.kernel(dtypes=[ad.float32], grid=40, outputs=[kl.Like((), fill=0), kl.Like((), fill=-ad.inf)])
    def totals(x: kl.In, total: kl.Out, top: kl.Out):
        values = kl.load(x, kl.program_id() * 100 + kl.arange(100))
        kl.atomic_add(total, 0, values)
        kl.atomic_max(top, 0, kl.max(values))

    total, top = totals(ad.arange(4000.0, device=device))
    assert (total.item(), top.item()) == (3999 * 2000, 3999)


def test_an_atomic_counts_every_lane_even_if_all_lanes_are_alike(device):
    @ad.kernel(dtypes=[ad.int64], grid=2, outputs=kl.Like(4, fill=0))
    def counts(x: kl.In, out: kl.Out):
        at = kl.program_id() * 8 + kl.arange(8)
        kl.atomic_add(out, 0, 1)
        kl.atomic_add(out, 1, 1, at < x.numel())
        kl.atomic_add(out, 2, kl.sum(kl.load(x, at)))
        kl.atomic_add(out, kl.load(x, at), 1)

    def run():
        return counts(ad.full((16,), 3, device=device))

    with kl.checking():
        checked = run()
    assert checked.tolist() == run().tolist() == ad.compile(run)().tolist() == [2, 16, 48, 16]


def test_debug_print_treats_its_label_as_data(device, capfd):
    label = '"); %n \\ x'

    @ad.kernel(dtypes=[ad.float32], grid=1)
    def noisy(x: kl.In, out: kl.Out):
        at = kl.arange(3)
        kl.debug_print(label, kl.load(x, at), at > 0)
        kl.store(out, at, 0)

    noisy(ad.tensor([1.0, 2.5, 4.5], device=device))
    ad.synchronize(device)
    ctypes.CDLL(None).fflush(None)
    assert sorted(capfd.readouterr().out.splitlines()) == [f"{label}[1] = 2.5", f"{label}[2] = 4.5"]


def test_autotune_picks_a_candidate_for_each_device(device):
    @kl.autotune(BLOCK=[8, 4096])
    @ad.kernel(dtypes=[ad.float32], grid=lambda x, BLOCK: kl.cdiv(x.numel(), BLOCK))
    def double(x: kl.In, out: kl.Out, BLOCK: int):
        at = kl.program_id() * BLOCK + kl.arange(BLOCK)
        kl.store(out, at, 2 * kl.load(x, at, at < x.numel(), other=0), at < x.numel())

    x = ad.randn(5000)
    assert_close(double(x), 2 * x)
    assert_close(ad.compile(lambda x: double(x))(x.to(device)).cpu(), 2 * x)
    assert {key[0][0] for key in double.choices} == {x.device, device}
    assert all(choice in double.candidates for choice in double.choices.values())


RAW = {
    "c": "void scale(const float *x, float *y, float by) {{ for (int i = 0; i < 6; i++) y[i] = x[i] {} by; }}",
    "cuda": 'extern "C" __global__ void scale(const float *x, float *y, float by) '
    "{{ y[threadIdx.x] = x[threadIdx.x] {} by; }}",
    "opencl": "kernel void scale(global const float *x, global float *y, float by) "
    "{{ int i = get_global_id(0); y[i] = x[i] {} by; }}",
}


def raw_for(device, sign):
    language = "c" if device.type == "cpu" else device.type
    kernel = ad.RawKernel(RAW[language].format(sign), "scale", language=language, reads=[0], writes=[1])
    return kernel, {} if language == "c" else {"block": 6}


def test_raw_kernels_of_one_name_are_kept_apart(device):
    x, y = ad.arange(6.0, device=device), ad.zeros(6, 2, device=device)
    for column, sign in enumerate("*+"):
        kernel, launch = raw_for(device, sign)
        kernel(x, y[:, column], np.float32(3), **launch)
    assert y.T.tolist() == [[0, 3, 6, 9, 12, 15], [3, 4, 5, 6, 7, 8]]


def test_a_raw_kernel_does_not_write_to_a_view_that_is_a_copy(device):
    x, (kernel, launch) = ad.zeros(2, 3, device=device), raw_for(device, "+")
    with pytest.raises(ad.ArgumentError, match="a write would be lost"):
        kernel(x, x.t().view(-1), np.float32(1), **launch)


def test_a_raw_kernel_is_refused_before_a_compiler_sees_the_wrong_language(device):
    wrong = ad.RawKernel("not a program", "f", language="cuda" if device.type != "cuda" else "c", writes=[0])
    with pytest.raises(ad.DeviceError, match="is written in"):
        wrong(ad.zeros(1, device=device))


def test_a_raw_kernel_reports_its_compiler_and_its_block_size(device):
    x, (broken, launch) = ad.zeros(6, device=device), raw_for(device, "@")
    with pytest.raises(ad.KernelError, match="failed to build"):
        broken(x, x.clone(), np.float32(1), **launch)
    with pytest.raises((ad.UnsupportedError, ad.ArgumentError), match=r"at most \d+ threads|called once"):
        raw_for(device, "*")[0](x, x.clone(), np.float32(1), block=1 << 20)
    with pytest.raises(ad.DTypeError, match="NumPy scalar"):
        raw_for(device, "*")[0](x, x.clone(), 1.0, **launch)
