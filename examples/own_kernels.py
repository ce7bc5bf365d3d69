"""A softmax with its own backward, a histogram and a prefix sum, each written once for every backend."""

import autodiff as ad
from autodiff import kernels as kl

FLOATS = [ad.float16, ad.float32, ad.float64]


def rows_of(x):
    return x.numel() // x.shape[-1]


def row(x):
    """This program's row of `x`: the indices of a block that covers it, and which of them exist."""
    columns = kl.arange(kl.next_power_of_2(x.shape[-1]))
    return kl.program_id() * x.shape[-1] + columns, columns < x.shape[-1]


@ad.kernel(dtypes=FLOATS, grid=lambda y: rows_of(y))
def softmax_backward(grad: kl.In, y: kl.In, out: kl.Out):
    at, exists = row(y)
    g, p = kl.load(grad, at, exists, other=0), kl.load(y, at, exists, other=0)
    kl.store(out, at, p * (g - kl.sum(g * p)), exists)


@ad.kernel(dtypes=FLOATS, grid=rows_of, backward=lambda grad, out: softmax_backward(grad, out))
def softmax(x: kl.In, out: kl.Out):
    at, exists = row(x)
    logits = kl.load(x, at, exists, other=-ad.inf)
    weights = kl.exp(logits - kl.max(logits))
    kl.store(out, at, weights * (1 / kl.sum(weights)), exists)


@ad.kernel(
    dtypes=FLOATS,
    grid=lambda x, BLOCK: kl.cdiv(x.numel(), BLOCK),
    outputs=lambda bins: kl.Like(bins, ad.int32, fill=0),
)
def histogram(x: kl.In, counts: kl.Out, bins: int, low: float, high: float, BLOCK: int = 256):
    at = kl.program_id() * BLOCK + kl.arange(BLOCK)
    value = kl.load(x, at, at < x.numel(), other=ad.nan)
    place = kl.minimum(((value - low) / (high - low) * bins).to(ad.int32), bins - 1)
    kl.atomic_add(counts, place, 1, (value >= low) & (value <= high))


@ad.kernel(dtypes=[*FLOATS, ad.int64], grid=rows_of)
def prefix_sum(x: kl.In, out: kl.Out, BLOCK: int = 128):
    length, carried = x.shape[-1], 0
    for start in range(0, length, BLOCK):
        columns = start + kl.arange(BLOCK)
        at, exists = kl.program_id() * length + columns, columns < length
        values = kl.load(x, at, exists, other=0)
        kl.store(out, at, carried + kl.associative_scan(values, lambda a, b: a + b, identity=0), exists)
        carried = carried + kl.sum(values)


if __name__ == "__main__":
    x = ad.randn(3, 5, device=ad.best_device())
    print(softmax(x), histogram(x, 4, -2.0, 2.0), prefix_sum(x), sep="\n")
