"""How an error names a value of the wrong type, and what it suggests."""

from typing import Any


def type_name(value: Any) -> str:
    """A value's type for a message, with its package, since another library's `Tensor` is not ours."""
    kind = type(value)
    package = kind.__module__.partition(".")[0]
    return kind.__name__ if package in ("builtins", "autodiff", "__main__") else f"{package}.{kind.__name__}"


def is_from_torch(value: Any) -> bool:
    """Whether a value is one of PyTorch's classes, or an instance of one."""
    kind = value if isinstance(value, type) else type(value)
    return any(base.__module__.partition(".")[0] == "torch" for base in kind.__mro__)


def conversion_hint(value: Any) -> str:
    """What to do with something that was given in place of a tensor."""
    if hasattr(type(value), "sparse_dim") and not is_from_torch(value):
        return "convert it with .to_dense()"
    return "use autodiff.tensor()" + (", or replace a leftover import of torch" if is_from_torch(value) else "")
