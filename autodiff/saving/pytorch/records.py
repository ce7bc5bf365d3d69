"""Unpickles into inert records, so that no name in a file is ever imported or called."""

from __future__ import annotations

import pickle
import pickletools
from collections.abc import Callable, Iterable
from typing import IO, Any, ClassVar, NamedTuple

# Older Pythons and NumPys, newer Pythons, and pickle's protocol 2 spell some modules in their own ways.
_MODULES = {
    "__builtin__": "builtins",
    "numpy.core.multiarray": "numpy._core.multiarray",
    "numpy.core.numeric": "numpy._core.numeric",
    "pathlib._local": "pathlib",
    "torch.cuda": "torch",
}
_BUILTINS = {"long": "int", "unicode": "str", "xrange": "range"}

STORAGE = "storage"  # the name of a record whose arguments are a storage's type, key and device, and any part taken


class Checkpoint(NamedTuple):
    """The saved value as records, and a way to the bytes of each storage, given its key."""

    root: Any
    storage_bytes: Callable[[Any], bytes | memoryview]


class Record:
    """A call of a name, with the items and the state that its result was then given.

    A name that is not called is a subclass, since pickle makes most objects only from a real class.
    """

    name: ClassVar[str]
    arguments: tuple[Any, ...]
    pairs: list[tuple[Any, Any]]
    appended: list[Any]
    state: Any

    def __new__(cls, /, *arguments: Any, **keywords: Any) -> Record:
        self = super().__new__(cls)
        # Nothing on the allow-list takes keywords, so they only need to be kept until the name is refused.
        self.arguments = (*arguments, keywords) if keywords else arguments
        self.pairs, self.appended, self.state = [], [], None
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pairs.append((key, value))

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def extend(self, items: Iterable[Any]) -> None:
        self.appended.extend(items)


def named(name: str) -> type[Record]:
    """What stands for a class or a function."""
    return type("Record", (Record,), {"name": name})


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], resolve: Callable[[Any], Any]) -> None:
        # Python 2 had one type for text and bytes, and this keeps an array's bytes recoverable.
        super().__init__(file, encoding="utf-8", errors="surrogateescape")
        self._resolve = resolve

    def find_class(self, module: str, name: str) -> type[Record]:
        module = _MODULES.get(module, module)
        return named(f"{module}.{_BUILTINS.get(name, name) if module == 'builtins' else name}")

    def persistent_load(self, pid: Any) -> Any:
        return self._resolve(pid)


def unpickled(file: IO[bytes], resolve: Callable[[Any], Any] = lambda pid: pid) -> Any:
    """The next pickle in a file. `resolve` gives what each reference to something outside the pickle stands for."""
    _check_sizes(file)
    return _Unpickler(file, resolve).load()


def _check_sizes(file: IO[bytes]) -> None:
    """The unpickler allocates whatever a damaged length or memo index asks for, so the opcodes are scanned first."""
    start = file.tell()
    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(file)):
            if opcode.name.endswith("PUT") and isinstance(argument, int) and argument > count:
                raise pickle.UnpicklingError(f"memo index {argument} is out of range")
    except ValueError as error:
        raise pickle.UnpicklingError(error) from None
    file.seek(start)
