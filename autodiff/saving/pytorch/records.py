"""Unpickles into inert records, so that no name in a file is ever imported or called."""

from __future__ import annotations

import pickle
import pickletools
from collections.abc import Callable, Iterable
from typing import IO, Any, ClassVar, NamedTuple

from dispatch.devices import CPU, Device, Kind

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
    """The saved value's pickle, what its references to the outside stand for, and each storage's bytes by its key."""

    pickled: bytes
    resolve: Callable[[Any], Any]
    storage_bytes: Callable[[Any], bytes | memoryview]


def storage_key(number: int, device: Device) -> str:
    """A storage on a device that PyTorch lacks is tagged as the CPU's, and its key says where it really was."""
    return str(number) if device is CPU or device.type == Kind.CUDA else f"{number}.{device.type}.{device.index}"


def saved_device(key: Any, tag: str) -> str:
    """The device that a storage was saved from."""
    return str(key).partition(".")[2].replace(".", ":") or tag


def full_name(module: str, name: str) -> str:
    """A name in a pickle, in the one spelling that the tables use."""
    module = _MODULES.get(module, module)
    return f"{module}.{_BUILTINS.get(name, name) if module == 'builtins' else name}"


class Record:
    """A call of a name, with the items and the state that its result was then given.

    A name that is not called is a subclass, since pickle makes most objects only from a real class.
    """

    name: ClassVar[str]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    pairs: list[tuple[Any, Any]]
    appended: list[Any]
    state: Any
    is_called = False  # as opposed to made by `__new__` alone

    def __new__(cls, /, *arguments: Any, **keywords: Any) -> Record:
        self = super().__new__(cls)
        self.arguments, self.keywords = arguments, keywords
        self.pairs, self.appended, self.state = [], [], None
        return self

    def __init__(self, /, *arguments: Any, **keywords: Any) -> None:
        self.is_called = True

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
        return named(full_name(module, name))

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
