"""Large matmuls go to cuBLAS. It is loaded when the first one is planned, so a small model never waits for it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from ctypes import byref, c_char_p, c_double, c_float, c_int, c_longlong, c_size_t, c_void_p
from functools import cache
from typing import Any, NamedTuple

from backends.cuda import driver, toolkit
from dispatch import dtypes
from dispatch.errors import KernelError, OutOfMemoryError
from dispatch.ir import index as ix
from dispatch.ir.expr import Buffer, Expr
from dispatch.ir.kernel import Form, Kernel
from dispatch.ir.values import TRUE

# An estimate of where cuBLAS's faster arithmetic starts to outweigh what a generated kernel saves by fusing.
_LEAST_WORK, _LEAST_SIDE = 1 << 29, 128

WORKSPACE_BYTES = 32 << 20  # what NVIDIA advises for Hopper
_DATA_TYPES = {dtypes.float32: 0, dtypes.float64: 1, dtypes.float16: 2, dtypes.bfloat16: 14}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_TF32 = 68, 70, 77
_DEFAULT_ALGORITHM, _NO_NARROW_PARTIAL_SUMS, _ALLOC_FAILED, _MAJOR_VERSION = -1, 16, 3, 0


class Matrices(NamedTuple):
    """A batch of matrices, each stored by rows or else by columns. All figures count elements."""

    buffer: Buffer
    offset: int
    by_columns: bool
    pitch: int
    batch_stride: int


class Gemm(NamedTuple):
    """`out = left @ right`, where `out` is stored by rows."""

    left: Matrices
    right: Matrices
    out: Matrices
    sizes: tuple[int, ...]  # batch, rows, columns and depth
    tf32: bool


def gemm_of(kernel: Kernel) -> Gemm:
    """The `Gemm` of a kernel that `routine_for` has claimed for cuBLAS."""
    gemm = _as_gemm(kernel)
    assert gemm is not None
    return gemm


def _as_gemm(kernel: Kernel) -> Gemm | None:
    """The kernel in cuBLAS's terms, if it is a large matmul of strided operands and does nothing else."""
    if kernel.form is not Form.MATMUL or len(kernel.axes) != 3 or len(kernel.stores) > 1 or kernel.guarded:
        return None
    (batch, m, n), (k, left, right), (store,) = kernel.axes, kernel.dot.args, kernel.stores
    sizes = tuple(map(ix.extent, (batch, m, n, k)))
    if kernel.rows * kernel.columns < _LEAST_WORK or min(sizes[1:]) < _LEAST_SIDE or kernel.limit is not None:
        return None
    loads = [_uncast(left), _uncast(right)]
    if _uncast(store.value) is not kernel.dot or store.mask is not TRUE:
        return None
    if not all(x.op == "load" and x.args[1] is TRUE and x.dtype is store.buffer.dtype for x in loads):
        return None
    a = _matrices(loads[0].data, loads[0].args[0], batch, m, k)
    b = _matrices(loads[1].data, loads[1].args[0], batch, k, n)
    out = _matrices(store.buffer, store.address, batch, m, n)
    if a is None or b is None or out is None or out.by_columns or out.buffer.dtype.computed is not kernel.dot.dtype:
        return None
    return Gemm(a, b, out, sizes, kernel.tf32 and out.buffer.dtype is dtypes.float32)


def _uncast(value: Expr) -> Expr:
    return value.args[0] if value.op == "cast" else value


def _matrices(buffer: Buffer, address: Expr, batch: Expr, row: Expr, column: Expr) -> Matrices | None:
    strides, offset = ix.terms(address)
    if not strides.keys() <= {batch, row, column} or any(not 0 < stride < 2**31 for stride in strides.values()):
        return None
    for slow, fast in ((row, column), (column, row)):
        if strides.get(fast) == 1 and ix.extent(fast) <= strides.get(slow, 0):
            return Matrices(buffer, offset, fast is row, strides[slow], strides.get(batch, 0))
    return None


@cache
def library() -> Any:
    for found in toolkit.libraries("cublas"):
        if hasattr(found, "cublasGetStatusString"):
            found.cublasGetStatusString.restype, major = c_char_p, c_int()
            found.cublasGetProperty(_MAJOR_VERSION, byref(major))
            if driver.supports(major.value):
                return found
    return None


def routine_for(kernel: Kernel, splits_float32: bool = False) -> str | None:
    """See `Target.routine_for`. A generated kernel that splits float32 beats cuBLAS, if it can load vectors."""
    if (gemm := _as_gemm(kernel)) is None:
        return None
    has_vectors = not any((x.pitch | x.batch_stride) % 4 for x in (gemm.left, gemm.right))
    is_beaten = splits_float32 and has_vectors and gemm.out.buffer.dtype is dtypes.float32 and not gemm.tf32
    return None if is_beaten or library() is None else "cublas"


def _check(status: int, action: str) -> None:
    if status:
        error = OutOfMemoryError if status == _ALLOC_FAILED else KernelError
        raise error(f"cuBLAS failed to {action}: {library().cublasGetStatusString(status).decode()}")


class Handle:
    """cuBLAS on the current device's default stream. Recording it in a CUDA graph needs a `workspace` of its own."""

    def __init__(self, workspace: Any) -> None:
        self._handle, self._workspace = c_void_p(), workspace
        _check(library().cublasCreate_v2(byref(self._handle)), "start")
        _check(library().cublasSetMathMode(self._handle, _NO_NARROW_PARTIAL_SUMS), "start")
        self._lock = threading.Lock()  # a matmul may be several kernels, which share the workspace
        self._use(None)

    def _use(self, stream: c_void_p | None) -> None:
        """Set the stream, and then the workspace, which cuBLAS forgets at a change of stream."""
        _check(library().cublasSetStream_v2(self._handle, stream), "start")
        _check(
            library().cublasSetWorkspace_v2(self._handle, c_void_p(self._workspace.ptr), c_size_t(WORKSPACE_BYTES)),
            "start",
        )

    def multiplier(self, gemm: Gemm) -> Callable[..., None]:
        """A function that queues the matmul, given where the buffers of `left`, `right` and `out` start."""
        dtype, (batch, m, n, k) = gemm.out.buffer.dtype, gemm.sizes
        number: Any = c_double if dtype is dtypes.float64 else c_float
        compute = _COMPUTE_64F if dtype is dtypes.float64 else _COMPUTE_TF32 if gemm.tf32 else _COMPUTE_32F
        one, zero, start = byref(number(1)), byref(number(0)), library().cublasGemmStridedBatchedEx
        # cuBLAS stores by columns, so it is asked for the transpose: right.T @ left.T.
        shape = gemm.right.by_columns, gemm.left.by_columns, n, m, k
        action = f"multiply {m}x{k} by {k}x{n} in {dtype.name}"

        def described(x: Matrices, address: int) -> tuple[Any, ...]:
            first = c_void_p(address + x.offset * dtype.itemsize)
            return first, _DATA_TYPES[dtype], x.pitch, c_longlong(x.batch_stride)

        def multiply(left: int, right: int, out: int, stream: c_void_p | None = None) -> None:
            factors = *described(gemm.right, right), *described(gemm.left, left)
            result = *described(gemm.out, out), batch, compute, _DEFAULT_ALGORITHM
            with self._lock:
                if stream:
                    self._use(stream)
                try:
                    status = start(self._handle, *shape, one, *factors, zero, *result)
                finally:
                    if stream:
                        self._use(None)
            _check(status, action)

        return multiply
