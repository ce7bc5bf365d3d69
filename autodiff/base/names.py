"""The names that `autodiff` takes from the dispatcher: dtypes, devices, errors, and what a backend's author needs."""

# ruff: noqa: F403, F405, RUF022
from math import e, inf, nan, pi

from dispatch.backend import Backend, DeviceInfo
from dispatch.devices import Device as device
from dispatch.devices import Kind
from dispatch.dtypes import DType as dtype
from dispatch.dtypes import (
    bfloat16,
    bool,
    complex64,
    complex128,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
)
from dispatch.dtypes import default_float as get_default_dtype
from dispatch.errors import *
from dispatch.execute import set_default_dtype
from dispatch.layout import Size
from dispatch.registry import best_device, devices, register_backend
from dispatch.tensor import Disabled, DispatchTensor, Enabled
from dispatch.transfer import Route, register_route, transfer_matrix

half, float, double, short, int, long = float16, float32, float64, int16, int32, int64
cfloat, cdouble = complex64, complex128
newaxis = None

__all__ = [
    "ArgumentError", "AutodiffError", "Backend", "CaptureError", "DTypeError", "DeviceError", "DeviceInfo",
    "DeviceUnavailableError", "Disabled", "DispatchTensor", "DivisionByZeroError", "Enabled", "FileFormatError",
    "GradientError", "IndexingError", "KernelError", "Kind", "OutOfMemoryError", "Route", "ShapeError", "Size",
    "UnsupportedError", "best_device", "bfloat16", "bool", "device", "devices", "double", "dtype", "e", "float",
    "float16", "float32", "float64", "get_default_dtype", "half", "inf", "int", "int16", "int32", "int64", "int8",
    "long", "nan", "newaxis", "pi", "register_backend", "register_route", "set_default_dtype", "short",
    "transfer_matrix", "uint8", "KernelDefinitionError", "MemberNameError", "MissingAttributeError", "LinAlgError",
    "cdouble", "cfloat", "complex128", "complex64", "ComplexError",
]  # fmt: skip
