import gc
import tracemalloc
from contextlib import contextmanager

import numpy as np

import autodiff as ad


def leaf(values, device="cpu", checkpointing=None):
    return ad.tensor(np.asarray(values, np.float32), device=device).requires_grad_(checkpointing=checkpointing)


def doubles(*shape, seed=0):
    return ad.tensor(np.random.default_rng(seed).uniform(0.2, 1, shape), requires_grad=True)


def host(x):
    return x.detach().to("cpu").numpy() if isinstance(x, ad.Tensor) else np.asarray(x)


def close(found, expected, rtol=1e-5):
    assert host(found).shape == host(expected).shape
    np.testing.assert_allclose(host(found), host(expected), rtol, rtol / 100)


@contextmanager
def traced_memory():
    """Gives a function for (current, peak) bytes. The cycle collector is off, so that a cycle shows as a leak."""
    gc.collect()
    gc.disable()
    tracemalloc.start()
    try:
        yield tracemalloc.get_traced_memory
    finally:
        tracemalloc.stop()
        gc.enable()
