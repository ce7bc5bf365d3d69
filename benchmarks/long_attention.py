"""Causal attention and its gradient at growing contexts, compiled, beside eager PyTorch's fused kernel.

python long_attention.py [DEVICE]
"""

import sys
import time

import torch

import autodiff as ad

HEADS, WIDTH = 8, 64


def step_of(T, device, context):
    operands = [T.randn(1, HEADS, context, WIDTH, device=device, requires_grad=True) for _ in range(3)]

    def step():
        attended = T.nn.functional.scaled_dot_product_attention(*operands, is_causal=True)
        return T.autograd.grad(attended.square().sum(), operands)

    return step


def seconds(step):
    start = time.perf_counter()
    step()[0].sum().item()
    return time.perf_counter() - start


def main(device="cpu"):
    for context in (512, 1024, 2048, 4096, 8192):
        ours, theirs = ad.compile(step_of(ad, device, context)), step_of(torch, device, context)
        first = seconds(ours)
        best, peers = (min(seconds(step) for _ in range(4)) * 1e3 for step in (ours, theirs))
        scratch = ours.plan().scratch_bytes / 2**20
        print(f"{context:5} {best:7.1f} ms, PyTorch {peers:7.1f}; scratch {scratch:4.0f} MiB; first call {first:.1f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
