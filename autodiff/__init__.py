"""Tensors with gradients on CPU, CUDA and OpenCL, spelled as PyTorch spells them."""

import gc
import importlib
import importlib.util
import os
from typing import TYPE_CHECKING, Any

# `dispatch` and `backends` are common names, and Python looks beside the user's script first.
for _package, _known_file in (("dispatch", "execute.py"), ("backends", "arrays.py")):
    _spec = importlib.util.find_spec(_package)
    if _spec and _spec.origin and not os.path.exists(os.path.join(os.path.dirname(_spec.origin), _known_file)):
        raise ImportError(f"{_spec.origin} hides autodiff's own package {_package!r}; rename it, or move it away")

# After a matmul, OpenBLAS's threads spin for 2^28 cycles, on the cores that a plan's threads need next. It reads this
# exponent when NumPy is first imported.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "22")

# Nearly all that the imports make is there to stay, so a search for garbage in it would only slow them.
_was_collecting = gc.isenabled()
gc.disable()
try:
    from autodiff import autograd
    from autodiff import complex as _complex  # now, or a later import would hide the function of this name
    from autodiff.autograd import (
        enable_grad,
        inference_mode,
        is_grad_enabled,
        is_inference_mode_enabled,
        no_grad,
        set_grad_enabled,
    )
    from autodiff.base import names as _names
    from autodiff.base.missing import explain_missing as _explain_missing
    from autodiff.compat.imports import install as _install_import_hooks
    from autodiff.functions import generator as random
    from autodiff.functions import public as _public
    from autodiff.lazy_mode import is_lazy, lazy, lazy_report, set_lazy
    from autodiff.lazy_mode import obey_environment as _obey_environment
    from autodiff.tensor_class import Tensor

    # isort: split
    from autodiff.base.names import *  # noqa: F403
    from autodiff.functions.public import *  # noqa: F403
finally:
    if not gc.get_freeze_count():  # or this would thaw what the user has frozen
        gc.freeze()
        gc.unfreeze()  # into the oldest generation, which is seldom searched
    if _was_collecting:
        gc.enable()

__version__ = "0.1.0"

_obey_environment()
_install_import_hooks()

# Imported on first use, which keeps `import autodiff` quick.
_SUBMODULES = {
    "accelerator", "amp", "backends", "compiler", "cuda", "datasets", "distributed", "distributions", "fft", "func",
    "fusion", "hub", "jit", "kernels", "linalg", "nn", "onnx", "optim", "serialization", "signal", "sparse",
    "special", "testing", "train", "utils",
}  # fmt: skip
_LAZY_NAMES = {
    "ArrayBackend": "backends.arrays",
    "as_torch": "autodiff.compat.alias",
    "compile": "autodiff.compiler",
    "vmap": "autodiff.func",
    "capture": "autodiff.compiler",
    "kernel": "autodiff.kernels",
    "RawKernel": "autodiff.kernels",
    "save": "autodiff.saving",
    "load": "autodiff.saving",
    "load_plan": "autodiff.plans",
    "sparse_coo": "autodiff.sparse.tensor",
    "sparse_csr": "autodiff.sparse.tensor",
    "sparse_coo_tensor": "autodiff.sparse.creation",
    "sparse_csr_tensor": "autodiff.sparse.creation",
    "spmm": "autodiff.sparse.functions",
    "stft": "autodiff.fft.short_time",
    "istft": "autodiff.fft.short_time",
    "bartlett_window": "autodiff.fft.windows",
    "blackman_window": "autodiff.fft.windows",
    "hamming_window": "autodiff.fft.windows",
    "hann_window": "autodiff.fft.windows",
    "kaiser_window": "autodiff.fft.windows",
    "autocast": "autodiff.amp",
    "GradScaler": "autodiff.amp",
    "is_autocast_enabled": "autodiff.amp",
    "get_autocast_dtype": "autodiff.amp",
    "synchronize": "autodiff.base.runtime",
    "memory_stats": "autodiff.base.runtime",
    "empty_cache": "autodiff.base.runtime",
    "profile": "autodiff.base.runtime",
    "set_num_threads": "autodiff.base.runtime",
    "get_num_threads": "autodiff.base.runtime",
    "set_float32_matmul_precision": "autodiff.base.runtime",
    "get_float32_matmul_precision": "autodiff.base.runtime",
    "use_deterministic_algorithms": "autodiff.base.runtime",
    "are_deterministic_algorithms_enabled": "autodiff.base.runtime",
}

# `from autodiff import *` leaves out the lazy names, which it would have to import.
__all__ = [
    "Tensor",
    "autograd",
    "enable_grad",
    "inference_mode",
    "is_grad_enabled",
    "is_inference_mode_enabled",
    "is_lazy",
    "lazy",
    "lazy_report",
    "no_grad",
    "set_grad_enabled",
    "set_lazy",
]  # fmt: skip
__all__ += _names.__all__
__all__ += _public.__all__

if TYPE_CHECKING:  # for editors, which take `x as x` to mean that x is exported
    import autodiff.utils.checkpoint
    import autodiff.utils.data
    from autodiff import accelerator as accelerator
    from autodiff import amp as amp
    from autodiff import backends as backends
    from autodiff import compiler as compiler
    from autodiff import cuda as cuda
    from autodiff import datasets as datasets
    from autodiff import distributed as distributed
    from autodiff import distributions as distributions
    from autodiff import fft as fft
    from autodiff import func as func
    from autodiff import fusion as fusion
    from autodiff import kernels as kernels
    from autodiff import linalg as linalg
    from autodiff import nn as nn
    from autodiff import onnx as onnx
    from autodiff import optim as optim
    from autodiff import serialization as serialization
    from autodiff import signal as signal
    from autodiff import sparse as sparse
    from autodiff import special as special
    from autodiff import testing as testing
    from autodiff import train as train
    from autodiff import utils as utils
    from autodiff.amp import GradScaler as GradScaler
    from autodiff.amp import autocast as autocast
    from autodiff.amp import get_autocast_dtype as get_autocast_dtype
    from autodiff.amp import is_autocast_enabled as is_autocast_enabled
    from autodiff.base.runtime import are_deterministic_algorithms_enabled as are_deterministic_algorithms_enabled
    from autodiff.base.runtime import empty_cache as empty_cache
    from autodiff.base.runtime import get_float32_matmul_precision as get_float32_matmul_precision
    from autodiff.base.runtime import get_num_threads as get_num_threads
    from autodiff.base.runtime import memory_stats as memory_stats
    from autodiff.base.runtime import profile as profile
    from autodiff.base.runtime import set_float32_matmul_precision as set_float32_matmul_precision
    from autodiff.base.runtime import set_num_threads as set_num_threads
    from autodiff.base.runtime import synchronize as synchronize
    from autodiff.base.runtime import use_deterministic_algorithms as use_deterministic_algorithms
    from autodiff.compat.alias import as_torch as as_torch
    from autodiff.compat.overlays import hub as hub
    from autodiff.compat.overlays import jit as jit
    from autodiff.compiler import capture as capture
    from autodiff.compiler import compile as compile
    from autodiff.fft.short_time import istft as istft
    from autodiff.fft.short_time import stft as stft
    from autodiff.fft.windows import bartlett_window as bartlett_window
    from autodiff.fft.windows import blackman_window as blackman_window
    from autodiff.fft.windows import hamming_window as hamming_window
    from autodiff.fft.windows import hann_window as hann_window
    from autodiff.fft.windows import kaiser_window as kaiser_window
    from autodiff.func import vmap as vmap
    from autodiff.kernels import RawKernel as RawKernel
    from autodiff.kernels import kernel as kernel
    from autodiff.plans import load_plan as load_plan
    from autodiff.saving import load as load
    from autodiff.saving import save as save
    from autodiff.sparse.creation import sparse_coo_tensor as sparse_coo_tensor
    from autodiff.sparse.creation import sparse_csr_tensor as sparse_csr_tensor
    from autodiff.sparse.functions import spmm as spmm
    from autodiff.sparse.tensor import sparse_coo as sparse_coo
    from autodiff.sparse.tensor import sparse_csr as sparse_csr


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"autodiff.{name}")
    if name in _LAZY_NAMES:
        return getattr(importlib.import_module(_LAZY_NAMES[name]), name)
    return _explain_missing(__name__)(name)


def __dir__() -> list[str]:
    return [*__all__, *_SUBMODULES, *_LAZY_NAMES, "__version__"]
