"""Time a compiled matmul beside NumPy's on the CPU: `python matmuls.py 2048 517x300x1000`."""

import sys
import time

import numpy as np

import autodiff as ad


def seconds(work):
    work()
    time.sleep(0.2)  # lets the other library's threads stop spinning
    times = []
    for _ in range(7):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def compare(m, k, n):
    a, b = ad.randn(m, k), ad.randn(k, n)
    matmul = ad.compile(ad.matmul)
    ours, theirs = seconds(lambda: matmul(a, b)), seconds(lambda: a.numpy() @ b.numpy())
    print(f"{m}x{k}x{n}: ours {ours * 1e3:.2f} ms, NumPy {theirs * 1e3:.2f} ms, ratio {ours / theirs:.2f}")


if __name__ == "__main__":
    for shape in sys.argv[1:] or ["2048"]:
        compare(*(list(map(int, shape.split("x"))) * 3)[:3])
