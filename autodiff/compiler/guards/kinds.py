"""The short lists of what is known to be harmless. Whatever is not on them makes a call lazy."""

from __future__ import annotations

import builtins
import functools
import itertools
import math
import operator
import os
import sys
import sysconfig
import types
import typing
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from dispatch import registry
from dispatch.devices import Device
from dispatch.dtypes import DType
from dispatch.layout import Layout, Size
from dispatch.primitives import Primitive, View
from dispatch.wording import OWN_CODE

IMMUTABLE = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented), Size, Device, Layout}
)
_IMMUTABLE_BASES = (DType, np.number, np.bool_, np.dtype, Primitive, View)

CONTAINERS = (tuple, frozenset, list, dict, set, deque, OrderedDict, defaultdict, types.SimpleNamespace)
"""The only classes written in C whose instances can be guarded. All of their state can be read from outside."""

PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
}
"""The classes whose instances are fixed bundles of other objects."""

FIELDS = (types.MemberDescriptorType, types.GetSetDescriptorType, type(vars(functools._CacheInfo)["hits"]))
"""The descriptors of slots and of a named tuple's items. What they give is guarded on the instance."""


def _members(module: Any, names: str) -> list[Any]:
    return [getattr(module, name) for name in names.split()]


# Callables whose results depend only on their arguments, and that change only containers. None reads an attribute by a
# computed name, as `getattr` and `attrgetter` do.
_PURE = {
    id(x): x
    for x in (
        *_members(builtins, "abs all any bool bytes callable chr complex divmod enumerate filter float int isinstance"),
        *_members(builtins, "issubclass iter len map max min next object ord pow range repr reversed round slice"),
        *_members(builtins, "sorted str sum super type zip property staticmethod classmethod"),
        *(x for x in vars(builtins).values() if isinstance(x, type) and issubclass(x, BaseException)),
        *(x for name, x in (*vars(math).items(), *vars(itertools).items()) if not name.startswith("_")),
        *_members(operator, "add sub mul truediv floordiv mod pow neg matmul and_ or_ getitem itemgetter index"),
        *(x for x in vars(np).values() if type(x) is np.ufunc),
        *_members(np, "bool_ uint8 int8 int16 int32 int64 float16 float32 float64"),
        *CONTAINERS, *IMMUTABLE, functools.reduce, functools.partial, tuple.__new__, typing.Generic,
        # Classes borrow these as special methods: containers' base classes, attribute dicts, `IntEnum` and `StrEnum`.
        types.GenericAlias, object.__hash__, dict.get, dict.__getitem__, dict.__setitem__, dict.__delitem__,
        int.__format__, int.__repr__, str.__format__, str.__str__,
    )
}  # fmt: skip

_HARMLESS_SPECIAL_NAMES = frozenset({
    "__init__", "__post_init__", "__new__", "__class__", "__name__", "__qualname__", "__module__", "__doc__",
    "__call__", "__enter__", "__exit__", "__getitem__", "__len__", "__iter__", "__contains__",
})  # fmt: skip
_REFLECTIVE_NAMES = frozenset({"format", "format_map", "tb_frame", "gi_frame", "cr_frame", "ag_frame", "mro"})

UNSEEN_HOOKS = frozenset({"__getattribute__", "__del__", "__array_interface__", "__array_struct__"})
"""An object with one of these can be read, or can act, in a way that guards do not follow."""

# The project's code that acts only through captured operations, or else gives the capture up.
_REPLAYABLE = (
    *OWN_CODE[1:],
    *(
        os.path.join(OWN_CODE[0], *path.split("/"))
        for path in (
            "autograd/", "compiler/", "distributions/", "functions/", "kernels/", "nn/", "optim/", "testing/", "cli/",
            "__init__.py", "amp/", "func.py", "linalg/", "base/missing/", "base/trees.py", "base/variants.py",
            "special.py", "tape/", "tensor_class.py", "train/steps.py", "distributed/gradients.py", "sparse/",
            "compat/devices.py", "compat/einops_backend.py", "compat/facade.py", "compat/overlays/inert.py",
            "compat/overlays/jit.py", "compat/overlays/top.py", "compat/members.py", "complex/", "fft/",
            "utils/checkpoint.py",
        )
    ),
)  # fmt: skip
_ENGINE = (
    *OWN_CODE[1:],
    *(os.path.join(OWN_CODE[0], name, "") for name in ("autograd", "compiler", "functions", "tape")),
)
_TRANSFORMS = os.path.join(OWN_CODE[0], "autograd", "")
_CUSTOM_FUNCTIONS = os.path.join(_TRANSFORMS, "function.py")  # which reads `forward` and `backward` of a user's class
_COMPILER = tuple(os.path.join(OWN_CODE[0], "compiler", name) for name in ("replay", "dry_run.py"))
_IMPORTLIB = "<frozen importlib."
_SERVICES = (OWN_CODE[1], registry.__file__, _IMPORTLIB)
_STANDARD = os.path.join(sysconfig.get_path("stdlib"), "")
_DEPENDENCIES = ("numpy", "ml_dtypes", "cupy", "cuda", "pyopencl", "pytools")


def is_constant(value: Any) -> bool:
    """Whether an object has no state, so that to know its identity is to know all about it."""
    kind = type(value)
    if issubclass(kind, _IMMUTABLE_BASES):  # a user's subclass may add state
        return is_own_module(kind.__module__) or kind.__module__.partition(".")[0] in _DEPENDENCIES
    return kind in IMMUTABLE or id(value) in _PURE


def is_plain_leaf(tensor: Any) -> bool:
    return tensor.is_leaf and not (tensor.autodiff.enabled and tensor.autodiff.node.hooks)


def is_reflective(attribute: str) -> bool:
    """Whether an attribute leads to others whose names the code does not spell."""
    is_special = attribute.startswith("__") and attribute.endswith("__")
    return attribute not in _HARMLESS_SPECIAL_NAMES if is_special else attribute in _REFLECTIVE_NAMES


def is_written_in_python(cls: type) -> bool:
    in_c = (types.WrapperDescriptorType, types.MethodDescriptorType, types.BuiltinFunctionType)
    return bool(cls.__flags__ & (1 << 9)) and not any(  # the flag of a class that was made at run time
        isinstance(x, in_c) and getattr(x, "__objclass__", getattr(x, "__self__", None)) is cls
        for x in vars(cls).values()
    )


def _parts(member: Any) -> list[Any]:
    return [getattr(member, part) for part in PARTS[type(member)]] if type(member) in PARTS else [member]


def functions_in(member: Any) -> list[types.FunctionType]:
    return [part for part in _parts(member) if type(part) is types.FunctionType]


def is_implicit(name: str, member: Any) -> bool:
    """Whether Python uses a class member with no frame to show it, as with `__call__ = table.get`."""
    others = [x for x in _parts(member) if type(x) not in (types.FunctionType, *FIELDS) and name.startswith("__")]
    return name == "__match_args__" or any(callable(x) or hasattr(type(x), "__get__") for x in others)


def is_class_data(name: str, member: Any) -> bool:
    is_pythons = name[0] == name[-1] == "_" or name == "_abc_impl"  # bookkeeping, as of `Enum` and `ABC`
    is_method = functions_in(member) or (hasattr(type(member), "__get__") and is_own_module(type(member).__module__))
    return not (is_pythons or is_method or type(member) in FIELDS)


def is_own_module(name: Any) -> bool:
    return isinstance(name, str) and name.partition(".")[0] in ("autodiff", "backends", "dispatch")


def is_own_definition(function: Any) -> bool:
    """Whether one of the project's modules defines it. A transform's result borrows the name of what it wraps."""
    if type(function) is not types.FunctionType or "<locals>" in function.__qualname__:
        return False
    wrapped, file = vars(function).get("__wrapped__"), function.__code__.co_filename
    is_plain = wrapped is None or (is_own_definition(wrapped) and not file.startswith(_TRANSFORMS))
    return is_own_module(function.__module__) and is_own(file) and is_plain


@functools.lru_cache(maxsize=1 << 10)
def is_exported(cls: type) -> bool:
    """Whether one of the project's packages exports a class."""
    parents = itertools.accumulate(cls.__module__.split("."), "{}.{}".format) if is_own_module(cls.__module__) else ()
    return any(cls.__name__ in vars(sys.modules[parent]).get("__all__", ()) for parent in parents)


def public_names(frame: types.FrameType) -> Iterator[tuple[dict[str, Any], str]]:
    """The public functions and classes that the project's code names, each with the namespace that it is read from."""
    names, variables = frame.f_code.co_names, frame.f_globals
    modules = [x for x in map(variables.get, names) if type(x) is types.ModuleType and is_own_module(x.__name__)]
    for namespace in (variables, *map(vars, modules)):
        if "__file__" in namespace and reads_layers(namespace["__file__"]):
            yield from ((namespace, name) for name in names if _is_public(namespace, name))


def _is_public(namespace: dict[str, Any], name: str) -> bool:
    """A module without `__all__` exports the functions that it defines, and whatever stands in for one."""
    if "__all__" in namespace:
        return name in namespace["__all__"] and name in namespace
    value = namespace.get(name)
    is_defined = type(value) is types.FunctionType and value.__module__ == namespace["__name__"]
    return not name.startswith("_") and (is_defined or type(value) is functools.partial)


def is_own(filename: str) -> bool:
    return filename.startswith(OWN_CODE)


def is_replayable(own_filename: str) -> bool:
    return own_filename.startswith(_REPLAYABLE)


def reads_layers(own_filename: str) -> bool:
    """Whether the project's code may read the settings of a module, or of another object or class of a user's."""
    return not own_filename.startswith(_ENGINE) or own_filename == _CUSTOM_FUNCTIONS


def is_infrastructure(frame: types.FrameType) -> bool:
    """Whether a frame runs the standard library or a dependency, which the project's own code calls."""
    if (filename := frame.f_code.co_filename).startswith("<"):  # generated, or else typed in at a prompt
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        is_library = package in sys.stdlib_module_names or package in _DEPENDENCIES or is_own_module(package)
        return is_library or filename.startswith("<frozen ") or package.startswith("namedtuple_")
    paths = [path for name in _DEPENDENCIES for path in getattr(sys.modules.get(name), "__path__", ())]
    is_standard = filename.startswith(_STANDARD) and "-packages" not in filename
    return is_standard or filename.startswith(tuple(os.path.join(path, "") for path in paths))


def importer(frame: Any) -> types.CodeType | None:
    """The user's code that called this frame of `importlib`, unless the frame only finds a module that is loaded."""
    if not frame.f_code.co_filename.startswith(_IMPORTLIB) or frame.f_code.co_name in ("_handle_fromlist", "parent"):
        return None
    while frame.f_code.co_filename.startswith(_IMPORTLIB):
        frame = frame.f_back
    return None if is_own(frame.f_code.co_filename) else frame.f_code


def serves_the_engine(frame: Any) -> bool:
    """Whether an import or a backend is under way. They hold locks, so ending the capture there could deadlock."""
    while frame is not None and not frame.f_code.co_filename.startswith(_COMPILER):
        if frame.f_code.co_filename.startswith(_SERVICES):
            return True
        frame = frame.f_back
    return False
