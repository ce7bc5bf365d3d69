"""Kernels of one's own: written once in Python, for every backend.

Import it as `from autodiff import kernels as kl`. A kernel is a program that runs once for each point of a grid,
on blocks of values.
"""

from autodiff.kernels.autotuning import autotune
from autodiff.kernels.blocks import Block
from autodiff.kernels.definition import UserKernel as Kernel
from autodiff.kernels.definition import checking, kernel
from autodiff.kernels.language import *  # noqa: F403
from autodiff.kernels.language import __all__ as _language
from autodiff.kernels.raw import RawKernel
from autodiff.kernels.signature import In, Like, Out, cdiv, constexpr, next_power_of_2

__all__ = [
    "Block", "In", "Kernel", "Like", "Out", "RawKernel", "autotune", "cdiv", "checking", "constexpr", "kernel",
    "next_power_of_2",
]  # fmt: skip
__all__ += _language
