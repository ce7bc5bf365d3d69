"""The loops that a CPU gets only for particular dtypes and strides. Small whole numbers keep all sums exact."""

import numpy as np
import pytest

import autodiff as ad
from autodiff.nn import functional as F
from backends.cpu import toolchain

pytestmark = pytest.mark.filterwarnings("error:A compiled function will run unfused")


def compiled_source(function, *operands):
    """It must give what the function gives in float64."""
    compiled = ad.compile(function)
    expected = function(*(x.double() if x.is_floating_point() else x for x in operands))
    found = compiled(*operands)
    assert ad.equal(found, expected.to(found.dtype))
    return "".join(kernel.source.rpartition("noinline")[2] for kernel in compiled.plan(*operands).kernels)


def whole_numbers(*shapes, dtype=ad.float32):
    return [ad.randint(-2, 3, shape).to(dtype) for shape in shapes]


PAIRED = {
    "plain": (lambda a, b: a @ b, (37, 70), (70, 45)),
    "transposed": (lambda a, b: a.T @ b.T, (72, 37), (45, 72)),
    "odd offsets and rows": (lambda a, b: a[1:, 1:41] @ b[:, 3:43].T, (20, 43), (33, 44)),
    "a long sum": (lambda a, b: a @ b.T, (7, 5000), (19, 5000)),
    "a convolution": (lambda x, w: F.conv2d(x, w, padding=1), (3, 6, 9, 11), (5, 6, 3, 3)),
}


@pytest.mark.parametrize("case", PAIRED)
def test_bfloat16_is_multiplied_in_pairs_where_the_processor_can(case):
    function, *shapes = PAIRED[case]
    source = compiled_source(function, *whole_numbers(*shapes, dtype=ad.bfloat16))
    assert ("pairs_mad" in source) == ("__AVX512BF16__" in toolchain.current().macros)


@pytest.mark.parametrize(("dtype", "depth"), [(ad.bfloat16, 71), (ad.float16, 70)], ids=str)
def test_an_odd_depth_or_another_dtype_is_not(dtype, depth):
    assert "pairs_mad" not in compiled_source(ad.matmul, *whole_numbers((37, depth), (depth, 45), dtype=dtype))


def temporaries(plan):
    dedicated = {plan.buffers[node] for node in plan.dedicated()}
    return {buffer.dtype for kernel in plan.kernels for buffer in kernel.writes if buffer not in dedicated}


@pytest.mark.parametrize("dtype", [ad.bfloat16, ad.float16], ids=str)
def test_small_images_are_held_in_float32_and_still_rounded(dtype):
    def layers(x, first, second):
        return F.conv2d(F.max_pool2d(F.conv2d(x, first, padding=1), 2), second, padding=1)

    x, first, second = whole_numbers((2, 3, 14, 14), (4, 3, 3, 3), (5, 4, 3, 3), dtype=dtype)
    operands, compiled = (x * 63, first * 3, second), ad.compile(layers)
    assert ad.equal(compiled(*operands), layers(*operands))
    assert not ad.equal(layers(*operands), layers(*(x.float() for x in operands)).to(dtype))
    assert ad.float32 in temporaries(compiled.plan(*operands))


def test_long_rows_stay_in_16_bits():
    operands = whole_numbers((64, 96), (96, 128), (128, 80), dtype=ad.bfloat16)
    assert temporaries(ad.compile(lambda x, a, b: (x @ a).relu() @ b).plan(*operands)) == {ad.bfloat16}


@pytest.mark.parametrize("dtype", [ad.bfloat16, ad.float16], ids=str)
def test_copies_of_small_images_keep_every_bit(dtype):
    def rearranged(x):
        return F.pad(ad.cat([x, x.flip(2)], 1), (1, 1)).roll(3, 1).transpose(1, 2).contiguous()

    bits = ad.arange(-(2**15), 2**15, dtype=ad.int16).view(-1, 8, 8)
    compiled = ad.compile(rearranged)
    assert ad.equal(compiled(bits.view(dtype)).view(ad.int16), rearranged(bits))
    assert temporaries(compiled.plan(bits.view(dtype))) == {dtype}


def test_a_transposition_goes_by_squares():
    source = compiled_source(lambda x, y: x.permute(2, 1, 0).flip(0) + y, *whole_numbers((96, 5, 160), (160, 5, 96)))
    assert source.count("for (") == 5


def test_scans_and_scatters_along_rows():
    (x,), index = whole_numbers((11, 70)), ad.randint(70, (11, 70))
    assert "group * 4 " in compiled_source(lambda x, index: x.cumsum(1).scatter_add(1, index, x), x, index)


def test_what_is_mostly_padding_is_filled_and_then_copied():
    (x,) = whole_numbers((2, 150))
    assert "?" not in compiled_source(ad.diag_embed, x)
    assert "?" not in compiled_source(lambda x: F.pad(x, (3, 40, 70, 9), value=5), x)


def test_eager_copies_and_casts_of_large_operands():
    x = ad.randn(3, 300, 270) * 200
    x[0, 0, :3] = ad.tensor([float("nan"), float("inf"), -float("inf")])
    expected = x.numpy().swapaxes(1, 2)[:, 1:]
    assert x.mT[:, 1:].contiguous().numpy().tobytes() == expected.tobytes()
    assert ad.equal(x.byte(), x.long().clamp(0, 255).byte()) and x.char()[0, 0, :3].tolist() == [0, 127, -128]


@pytest.mark.parametrize("count", [8, 9, 40])
def test_joining_many_parts_of_any_dtype_and_layout(count):
    whole = np.arange(count * 6).reshape(count, 2, 3)
    kinds = [ad.float32, ad.int64, ad.bfloat16, ad.float32, ad.uint8]
    parts = [ad.tensor(whole).to(kinds[n % 5])[n, :, : n % 4].T for n in range(count)]
    joined = ad.cat(parts)
    assert joined.dtype is ad.float32 and joined.is_contiguous()
    np.testing.assert_array_equal(joined.numpy(), np.concatenate([whole[n, :, : n % 4].T for n in range(count)]))
