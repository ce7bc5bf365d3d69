"""The classic silent bugs, each of which must be loud."""

import math

import numpy as np
import pytest

import autodiff as ad
from autodiff import kernels as kl
from dispatch.primitives import checks


def kernel_of(body, grid=1, **options):
    @ad.kernel(dtypes=[ad.float32], grid=grid, **options)
    def trial(x: kl.In, out: kl.Out):
        body(x, out, kl.program_id() * 8 + kl.arange(8))

    return trial


def copy(x, out, at):
    kl.store(out, at, kl.load(x, at))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"dtypes": ad.float32, "grid": 1}, "must be a list"),
        ({"dtypes": ["float33"], "grid": 1}, "not a dtype"),
        ({"dtypes": [ad.int32, ad.int32], "grid": 1}, "int32 twice"),
        ({"dtypes": [ad.int32], "backwards": None}, "did you mean 'backward'"),
        ({"dtypes": [ad.int32]}, "needs a grid"),
    ],
)
def test_a_bad_definition_is_named_at_its_line(options, words):
    with pytest.raises(ad.KernelDefinitionError, match=rf"test_mistakes.py:\d+: .*{words}"):
        ad.kernel(**options)


BODIES = {
    "mask must be bool": lambda x, out, at: kl.store(out, at, 0, mask=at),
    "cannot see a run-time value": lambda x, out, at: copy(x, out, at) if kl.program_id() == 0 else None,
    "does not exist on a device": lambda x, out, at: math.exp(kl.load(x, 0)),
    "not exist on a device": lambda x, out, at: np.exp(kl.load(x, at)),
    "no .softmax on a device": lambda x, out, at: kl.load(x, at).softmax(0),
    "must say what the other lanes hold": lambda x, out, at: kl.sum(kl.load(x, at, at < 5)),
    "bounds must be known": lambda x, out, at: range(kl.program_id()),
    "cannot be written": lambda x, out, at: kl.store(x, at, 0),
    "cannot be read": lambda x, out, at: kl.load(out, at),
    "use one length": lambda x, out, at: kl.arange(4),
    "with a fill value": lambda x, out, at: kl.atomic_add(out, at, 1),
    "only its two arguments": lambda x, out, at: kl.reduce(at, lambda a, b: a + at, 0),
}


@pytest.mark.parametrize("words", BODIES)
def test_a_bad_body_is_named_at_its_line(words):
    line = BODIES[words].__code__.co_firstlineno
    with pytest.raises(ad.KernelDefinitionError, match=rf"test_mistakes.py:{line}: .*{words}"):
        kernel_of(BODIES[words])(ad.zeros(8))


def test_an_exception_while_tracing_is_the_users_bug_and_no_refusal():
    with pytest.raises(ad.KernelDefinitionError, match=r"test_mistakes.py:\d+: .*ZeroDivisionError") as caught:
        kernel_of(lambda x, out, at: 1 // 0)(ad.zeros(8))
    assert not isinstance(caught.value, ad.UnsupportedError)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_a_call_is_checked_against_the_signature(device):
    @ad.kernel(dtypes=[ad.float32, ad.float64], grid=1)
    def pick(x: kl.In, index: kl.In[ad.int64], out: kl.Out, n: int):
        kl.store(out, kl.arange(n), kl.load(x, kl.load(index, kl.arange(n))))

    x, index = ad.zeros(4), ad.arange(4)
    pick(x, index, 4)
    for arguments, words in [
        ((x, index), r"takes \(x, index, n\)"),
        ((x, index, 4, 4), "given 4 by position"),
        ((x.numpy(), index, 4), "x must be a tensor"),
        ((x, index, 4.0), "n must be int"),
        ((x.half(), index, 4), "x must be float32 or float64"),
        ((x, index.int(), 4), "index must be int64"),
    ]:
        with pytest.raises(ad.DTypeError, match=words):
            pick(*arguments)
    if device.type != "cpu":
        with pytest.raises(ad.DeviceError, match="index is on cpu"):
            pick(x.to(device), index, 4)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_missing_mask_touches_nothing_and_is_reported(device, compiled):
    def clear(x, out, at):
        kl.store(out, at, 0)

    run = kernel_of(clear, grid=2)
    with pytest.raises(IndexError, match="kernel trial used index 15 of out, which has 13 elements"):
        (ad.compile(lambda x: run(x)) if compiled else run)(ad.ones(13, device=device)).cpu()
    assert ad.ones(3, device=device).sum().item() == 3


def test_a_bad_index_from_data_is_reported(device):
    run = kernel_of(lambda x, out, at: kl.store(out, at, kl.load(x, kl.load(x, at).to(ad.int64))))
    assert run(ad.tensor([7.0, 6, 5, 4, 3, 2, 1, 0], device=device)).tolist() == list(range(8))
    for index in (-3, 8):
        with pytest.raises(IndexError, match=f"index {index} of x"):
            run(ad.tensor([0.0] * 7 + [index], device=device)).cpu()


def test_no_backward_is_an_error_and_not_zero_gradients():
    x = ad.ones(8, requires_grad=True)
    with pytest.raises(ad.GradientError, match="has no backward"):
        kernel_of(copy)(x)
    with ad.no_grad():
        assert kernel_of(copy)(x).tolist() == [1] * 8


def test_an_empty_grid_is_an_error():
    with pytest.raises(ad.ArgumentError, match="one program or more"):
        kernel_of(copy, grid=0)(ad.ones(8))


def test_checking_reports_gaps_clashes_and_bad_indices():
    with kl.checking():
        with pytest.raises(ad.KernelError, match=r"leaves 4 of the 12 elements of out unwritten, the first at index 8"):
            kernel_of(copy)(ad.ones(12))
        with pytest.raises(ad.KernelError, match=r"element 0 of out is written more than once, by programs 0 and 1"):
            kernel_of(lambda x, out, at: copy(x, out, at % 8), grid=2)(ad.ones(8))
        with pytest.raises(IndexError, match="index 5 of x"):
            kernel_of(copy)(ad.ones(5))


def test_float_atomics_are_refused_in_deterministic_mode():
    def add(x, out, at):
        kl.atomic_add(out, 0, kl.load(x, at))

    ad.use_deterministic_algorithms(True)
    try:
        with pytest.raises(ad.UnsupportedError, match="atomics on floats"):
            kernel_of(add, outputs=kl.Like(1, fill=0))(ad.ones(8))
        assert kernel_of(add, outputs=kl.Like(1, ad.int32, fill=0))(ad.ones(8)).item() == 8
    finally:
        ad.use_deterministic_algorithms(False)


def test_a_block_wider_than_the_devices_work_group_still_runs(device):
    @ad.kernel(dtypes=[ad.float32], grid=1, outputs=kl.Like(()))
    def total(x: kl.In, out: kl.Out):
        kl.store(out, 0, kl.sum(kl.load(x, kl.arange(x.numel()))))

    assert total(ad.ones(1 << 14, device=device)).item() == 1 << 14
    with pytest.raises(ad.KernelDefinitionError, match="1 to 65536 lanes"):
        total(ad.ones(1 << 17, device=device))


def test_a_programs_shape_cannot_depend_on_a_run_time_float():
    with pytest.raises(ad.KernelDefinitionError, match="grid cannot depend on step"):

        @ad.kernel(dtypes=[ad.float32], grid=lambda step: int(1 / step))
        def trial(x: kl.In, out: kl.Out, step: float): ...


def test_constants_are_told_apart_by_value_and_must_have_one():
    class Amount(int):
        def __repr__(self):
            return "an amount"

    @ad.kernel(dtypes=[ad.float32], grid=1)
    def filled(x: kl.In, out: kl.Out, amount: kl.constexpr):
        kl.store(out, 0, amount)

    assert [filled(ad.zeros(1), Amount(n)).item() for n in (1, 2)] == [1, 2]
    for amount in (ad.ones(1), ([],)):
        with pytest.raises(ad.ArgumentError, match="must be a hashable value"):
            filled(ad.zeros(1), amount)


def test_checking_reaches_into_a_compiled_function():
    run = ad.compile(kernel_of(copy))
    with kl.checking(), pytest.raises(ad.KernelError, match="unwritten"):
        run(ad.ones(12))


def test_accesses_whose_hashes_collide_keep_their_own_errors(monkeypatch):
    monkeypatch.setattr(checks, "_accesses", {})
    sites = [checks.access_site(f"access {n}", lambda code, n=n: IndexError(n)) for n in range(500)]
    assert [checks.reported_fault(site, "").args[0] for site in sites] == list(range(500))
