"""Writes `autodiff/base/missing/pytorch.txt`, the names that the installed PyTorch has and this project lacks."""

import importlib
import pkgutil
import warnings
from pathlib import Path
from types import ModuleType

import torch

import autodiff
from autodiff.base.missing.pytorch import INHERITED, PATH, SUBMODULE
from autodiff.compat.facade import sources_of

# Programs import from deep inside these, as in `from torch.nn.modules.dropout import Dropout`.
WALKED = ("nn.modules", "nn.parallel", "optim", "utils.data", "distributions", "amp", "cuda", "autograd")
ALSO_LISTED = ("functional", "serialization", "_tensor", "nn.utils.convert_parameters")


def submodules(module):
    found = {x.name for x in pkgutil.iter_modules(getattr(module, "__path__", ()))}
    prefix = f"{module.__name__}."
    return found | {n for n, x in vars(module).items() if isinstance(x, ModuleType) and x.__name__ == prefix + n}


def is_listed(name):
    path = name.removeprefix("torch.")
    is_walked = path.rpartition(".")[0] in WALKED and not path.rpartition(".")[2].startswith("_")
    return is_walked or path in ALSO_LISTED or any(not isinstance(x, dict) for x in sources_of(name))


def is_pytorchs(value):
    """Not something that the module only imported from another library."""
    home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return (
        not isinstance(home, str)
        or home.startswith("torch")
        or (not callable(value) and not isinstance(value, ModuleType))
    )


def has(sources, name):
    return any(name in x if isinstance(x, dict) else name in dir(x) for x in sources)


def lines(name, parent=None):
    module, sources = importlib.import_module(name), sources_of(name)
    children = sorted(x for x in submodules(module) if not x.startswith("__") or x in ("__config__", "__future__"))
    words = [SUBMODULE + child for child in children]
    for member, value in sorted(vars(module).items()):
        if not (member.startswith("__") or member in children or has(sources, member)) and is_pytorchs(value):
            words.append(INHERITED * (getattr(parent, member, parent) is value and parent is not None) + member)
    yield f"{name}: {' '.join(words)}".strip()
    if name != "torch._C":
        for child in children:
            if is_listed(f"{name}.{child}"):
                yield from lines(f"{name}.{child}", module)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    methods = [name for name in dir(torch.Tensor) if not name.startswith("_") and name not in dir(autodiff.Tensor)]
    Path(PATH).write_text("\n".join([*lines("torch"), f"torch.Tensor: {' '.join(methods)}", ""]), encoding="ascii")
