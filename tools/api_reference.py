"""Writes docs/api.md from the public names, their signatures and their docstrings."""

import enum
import inspect
import operator
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import autodiff as ad
from autodiff.functions.absent import Absent

PAGE = Path(__file__).parent.parent / "docs" / "api.md"
PACKAGES = ("autodiff", "backends", "dispatch")
SUBMODULES = """
    accelerator amp autograd autograd.functional cuda datasets distributed distributions distributions.constraints
    fft func fusion kernels linalg
    nn nn.attention nn.functional nn.init nn.utils nn.utils.parametrizations nn.utils.parametrize nn.utils.rnn
    onnx optim optim.lr_scheduler optim.swa_utils serialization signal.windows sparse special testing train
    utils.checkpoint utils.data
"""
LAZY_NAMES = {"autodiff.testing": ["devices", "dtypes", "shapes", "tensors"]}
INTRODUCTION = """# API reference

Every public name, with its signature and the first sentence of its docstring. `help(name)` gives the rest, and the
types. A class lists the members that it does not inherit from another listed class, except a layer's `forward`.

`python tools/api_reference.py` writes this page. A test fails when it is out of date, so a change to a public name or
signature always shows here.
"""


class Spelled(str):
    """A default that prints without quotes."""

    __repr__ = str.__str__


def is_ours(value: Any) -> bool:
    return (getattr(value, "__module__", None) or "").partition(".")[0] in PACKAGES


def public_names(module: ModuleType) -> list[str]:
    """A package exports what it imports. A plain module without `__all__` exports what it defines."""
    if module is ad:
        names = dir(ad)
    elif hasattr(module, "__all__"):
        names = [*module.__all__, *LAZY_NAMES.get(module.__name__, ())]
    else:
        names = [name for name, value in vars(module).items() if belongs(value, module)]
    return sorted(name for name in names if name[0] != "_" and not inspect.ismodule(getattr(module, name)))


def belongs(value: Any, module: ModuleType) -> bool:
    home = getattr(value, "__module__", None) or ""
    shared = hasattr(module, "__path__") or home == "autodiff.base.runtime"
    return home == module.__name__ or (shared and home.startswith("autodiff.") and home != "autodiff.base.missing")


def spelled(default: Any) -> Any:
    """The same text in every process and version of Python."""
    if isinstance(default, enum.Enum):
        return Spelled(f"{type(default).__name__}.{default.name}")
    if inspect.isroutine(default) or inspect.isclass(default):
        return Spelled(default.__name__)
    return Spelled("...") if " at 0x" in repr(default) else default


def signature(value: Any, method: bool) -> str:
    if inspect.isclass(value):
        makers = [getattr(value, name) for name in ("__init__", "__new__")]
        makers = [maker for maker in makers if inspect.isfunction(maker)]
        if not makers or issubclass(value, enum.Enum):
            return ""
        value, method = max(makers, key=lambda maker: inspect.unwrap(maker).__code__.co_argcount), True
    elif not inspect.isroutine(value):
        return ""
    parameters = list(inspect.signature(value).parameters.values())
    if method and parameters and parameters[0].kind is not inspect.Parameter.VAR_POSITIONAL:
        del parameters[0]
    plain = [
        x.replace(annotation=x.empty, default=x.empty if x.default is x.empty else spelled(x.default))
        for x in parameters
    ]
    return str(inspect.Signature(plain))


def docstring(value: Any) -> str:
    """A constant has none: its `__doc__` is its type's."""
    if inspect.isclass(value):
        return value.__doc__ or ""
    return (inspect.getdoc(value) or "") if inspect.isroutine(value) or isinstance(value, property) else ""


def row(name: str, value: Any, text: str, method: bool = False) -> str:
    paragraph = " ".join(text.strip().partition("\n\n")[0].split())
    sentence = re.split(r"(?<=\.) (?=[A-Z`])", paragraph)[0]
    return f"- `{name}{signature(value, method)}`" + f": {sentence}" * bool(sentence)


def member_rows(name: str, cls: type, listed: set[type]) -> Iterator[str]:
    inherited = {base for parent in cls.__mro__[1:] if parent in listed for base in parent.__mro__}
    owners = [base for base in cls.__mro__ if is_ours(base) and (base not in inherited or cls is ad.Tensor)]
    if issubclass(cls, ad.optim.Optimizer) and cls is not ad.optim.Optimizer:
        return  # what a built-in optimizer adds is its own machinery
    for member in sorted({member for owner in owners for member in vars(owner) if member[0] != "_"}):
        static = inspect.getattr_static(cls, member)
        overrides = cls is not ad.Tensor and any(member in vars(base) for base in inherited)
        if isinstance(static, Absent) or overrides or (member == "forward" and cls is not ad.nn.Module):
            continue
        if isinstance(static, property | staticmethod | classmethod) or inspect.isfunction(static):
            value = getattr(cls, member)
            yield "  " + row(f"{name}.{member}", value, docstring(value), inspect.isfunction(static))


def page() -> str:
    modules = {"autodiff": ad} | {f"autodiff.{name}": operator.attrgetter(name)(ad) for name in SUBMODULES.split()}
    contents = {title: {name: getattr(x, name) for name in public_names(x)} for title, x in modules.items()}
    listed = {value for names in contents.values() for value in names.values() if inspect.isclass(value)}
    lines = [INTRODUCTION, ", ".join(f"[`{title}`](#{title.replace('.', '')})" for title in modules)]
    described = {ad.DispatchTensor}  # its members are listed as Tensor's
    for title, names in contents.items():
        lines += ["", f"## {title}", ""]
        for name, value in names.items():
            lines.append(row(name, value, docstring(value)))
            if inspect.isclass(value) and value not in described:
                described.add(value)
                lines += member_rows(name, value, listed)
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
