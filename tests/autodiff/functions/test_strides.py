"""`as_strided`, `set_` and `resize_` in lazy mode and in plans. `tests/torch_parity` has their values."""

import pytest

import autodiff as ad


def test_windows_and_their_gradient(device, in_mode):
    w = ad.nn.Parameter(ad.arange(6.0, device=device))

    @in_mode
    def step(x):
        windows = (w * x).as_strided((4, 3), (1, 1))
        return windows.detach().sum(1), ad.autograd.grad(windows.sum(), w)[0]

    for scale in (1, 2, 3):
        sums, gradient = step(ad.full((6,), scale, device=device))
        assert sums.tolist() == [scale * n for n in (3, 6, 9, 12)]
        assert gradient.tolist() == [scale * n for n in (1, 2, 3, 3, 2, 1)]


@pytest.mark.parametrize("size, offset, want", [(3, None, [0, 1, 2]), (5, None, [0, 1, 2, 3, 4]), (2, 1, None)])
def test_the_memory_in_and_around_an_argument(size, offset, want, in_mode):
    memory, read = ad.arange(12), in_mode(lambda x: x.as_strided((size,), (1,), offset) + 0)
    for start in (0, 2, 5, 0):
        assert read(memory[start : start + 3 : 2]).tolist() == ([start + n for n in want] if want else [1, 2])


def test_a_write_reaches_the_base(in_mode):
    x = ad.zeros(3, 3)
    bump = in_mode(lambda: x.as_strided((3,), (4,)).add_(1).sum() + x[0].as_strided((1,), (1,), 5).add_(2).sum())
    for _ in range(3):
        bump()
    assert x.tolist() == [[3, 0, 0], [0, 3, 6], [0, 0, 3]]


def test_a_write_that_would_be_lost_is_refused():
    x = ad.ones(4, requires_grad=True) * 2
    with pytest.raises(ad.ArgumentError, match="would be lost"):
        x[::2].as_strided((2,), (1,)).zero_()
    with pytest.raises(ad.GradientError, match="as_strided"):
        ad.zeros(4)[::2].as_strided((2,), (1,)).copy_(x[:2])


def test_a_saved_plan_refuses_other_strides(tmp_path):
    x = ad.arange(4.0).view(2, 2)
    ad.compile(lambda x: x.as_strided((2,), (1,)) * 2).plan(x).save(tmp_path / "plan")
    plan = ad.load_plan(tmp_path / "plan")
    assert plan(x).tolist() == [0, 2]
    with pytest.raises(ad.ArgumentError, match="contiguous"):
        plan(x.T)


def test_resizing_and_setting_state(in_mode):
    buffer, alias = ad.zeros(0), ad.zeros(0)

    @in_mode
    def load(x):
        alias.set_(buffer.resize_as_(x).copy_(x))
        return alias.sum()

    for n in (2, 2, 2, 5, 5, 3, 2):
        assert load(ad.full((n,), float(n))).item() == n * n
        assert buffer.tolist() == alias.tolist() == [n] * n
