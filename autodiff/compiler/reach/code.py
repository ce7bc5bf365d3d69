"""Which Python code ran during a capture, and how it uses names."""

from __future__ import annotations

import copy
import dataclasses
import dis
import gc
import itertools
import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from dispatch.graph.capture import OWN_CODE

_STANDARD = os.path.join(sysconfig.get_path("stdlib"), "")
_LAYERS = os.path.join(OWN_CODE[0], "nn", "modules", "")
_NUMERIC_LIBRARIES = ("numpy", "ml_dtypes", "tqdm", "pyopencl", "cupy", "pytools")
_CLOCKS = {
    *(f"{name}{unit}" for name in ("time", "monotonic", "perf_counter", "process_time") for unit in ("", "_ns")),
    *("datetime.now", "datetime.utcnow", "datetime.today", "date.today"),
}
_PLAIN_LOADS = {"LOAD_CONST", "LOAD_SMALL_INT", "LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_GLOBAL", "LOAD_DEREF"}
_COUNTABLE_LOADS = {"LOAD_CONST", "LOAD_SMALL_INT", "LOAD_NAME", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR"}
_SETTERS = {"setattr", "delattr", "__setattr__", "__delattr__"}
_COPIERS = {id(function.__code__) for function in (copy.copy, copy.deepcopy, dataclasses.replace)}
_REFLECTION = {"vars", "__dict__", "asdict", "astuple", "attrgetter", "__getattribute__", "globals", "eval"}


def package_of(filename: str) -> str:
    """The installed package that a file belongs to, if any."""
    return filename.partition("-packages" + os.sep)[2].partition(os.sep)[0]


@lru_cache(maxsize=1 << 12)
def is_users(filename: str) -> bool:
    """Whether a file may hold a model or its settings. An installed package may."""
    if filename.startswith((*OWN_CODE, "<frozen")):
        return False
    for name in _NUMERIC_LIBRARIES:  # wherever they are installed
        if filename.startswith(
            tuple(os.path.join(path, "") for path in getattr(sys.modules.get(name), "__path__", ()))
        ):
            return False
    return bool(package_of(filename)) or not filename.startswith(_STANDARD)


def _is_written_by_user(code: CodeType, variables: dict[str, Any]) -> bool:
    """The generated methods of dataclasses and named tuples have no file, so their globals must tell."""
    if code.co_filename != "<string>":
        return is_users(code.co_filename)
    return "_tuple_new" not in variables and is_users(variables.get("__file__") or "<string>")


def file_of(cls: type) -> str:
    module = sys.modules.get(cls.__module__)
    if module is None or cls.__module__ == "__main__" or module.__spec__ is None:
        return "<script>"
    return getattr(module, "__file__", None) or _STANDARD


@dataclass
class Names:
    """How some code uses names. One that is only ever counted up, as in `calls += 1`, is not read."""

    globals: set[str] = field(default_factory=set)  # whether read or written
    variables: set[str] = field(default_factory=set)  # the globals and closure variables that are read
    attributes: set[str] = field(default_factory=set)  # that are read
    whole: set[str] = field(default_factory=set)  # the variables that are read in any way but `name["key"]`
    methods: set[str] = field(default_factory=set)  # the attributes that are called
    probed: set[str] = field(default_factory=set)  # the attributes given to `hasattr` or `getattr`
    doubted: set[str] = field(default_factory=set)  # those whose absence it may notice in another way
    items: set[tuple[str, Any]] = field(default_factory=set)  # each `name[key]` that is read
    stored: set[str] = field(default_factory=set)
    assigned: set[str] = field(default_factory=set)  # those that are stored in any way but `+=`
    counted: set[Any] = field(default_factory=set)
    constants: set[Any] = field(default_factory=set)
    imported: set[str] = field(default_factory=set)
    setters: set[CodeType] = field(default_factory=set)  # the code that gives `setattr` a computed name
    copied: set[int] = field(default_factory=set)  # the ids of objects that were copied, and so read whole
    reflects: set[str] = field(default_factory=set)  # the packages that compute attributes' names; "" is the user's

    def reflects_on(self, owner: Any) -> bool:
        """Whether any attribute of an object may be meant. A package is taken to look only at its own objects."""
        if id(owner) in self.copied:
            return True
        if not self.reflects or "" in self.reflects:
            return bool(self.reflects)
        return any(package_of(file_of(cls)) in self.reflects for cls in type(owner).__mro__)

    def include(self, other: Names) -> None:
        for kind, names in vars(other).items():
            vars(self)[kind] |= names
        if self.setters:
            self.assigned |= self.constants


@lru_cache(maxsize=1 << 12)
def names_in(code: CodeType) -> Names:
    names, package = Names(), package_of(code.co_filename)
    if _REFLECTION.intersection(code.co_names):
        names.reflects.add(package)
    instructions = [i for i in dis.get_instructions(code) if i.opname not in ("EXTENDED_ARG", "PUSH_NULL")]
    for n, instruction in enumerate(instructions):
        kind, name, following = instruction.opname, instruction.argval, instructions[n + 1 : n + 9]
        if kind in ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL"):
            names.globals.add(name)
        if kind in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR", "DELETE_GLOBAL", "DELETE_DEREF", "DELETE_ATTR"):
            names.stored.add(name)
            if "+=" not in [i.argrepr for i in instructions[max(n - 2, 0) : n]]:
                names.assigned.add(name)
            if kind == "DELETE_ATTR":
                names.doubted.add(name)
        elif kind in ("LOAD_GLOBAL", "LOAD_METHOD", "LOAD_ATTR") and name in _SETTERS:
            if (spelled := _spelled_name(following)) is not None:
                names.stored.add(spelled)
                names.assigned.add(spelled)
            elif kind == "LOAD_GLOBAL" or "__setattr__" not in code.co_name:  # which passes on a store that was seen
                names.setters.add(code)
        elif kind == "IMPORT_NAME":
            names.imported.add(name)
        elif kind in _COUNTABLE_LOADS and isinstance(name, str | int) and _counts_up(instruction, following):
            names.counted.add(name)
        elif kind == "LOAD_GLOBAL" and name in ("getattr", "hasattr"):
            probed = _second_argument(following)
            names.probed.add(probed) if probed else names.reflects.add(package)
        elif kind in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"):
            names.variables.add(name)
            if [i.opname for i in following[:2]] != ["LOAD_CONST", "BINARY_SUBSCR"]:
                names.whole.add(name)
            else:
                names.items.add((name, following[0].argval))
        elif kind == "LOAD_METHOD" or (kind == "LOAD_ATTR" and "NULL" in instruction.argrepr):
            names.methods.add(name)
        elif kind in ("LOAD_ATTR", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
            names.attributes.add(name)
        elif kind in ("LOAD_CONST", "LOAD_SMALL_INT"):
            names.constants.update([name, *name] if type(name) is tuple else [name])
    if "AttributeError" in code.co_names and not package:
        names.doubted |= names.attributes | names.methods
    return names


def _counts_up(load: dis.Instruction, following: list[dis.Instruction]) -> bool:
    """Whether a load is the `x` of `x += 1`, or the `x` or the constant `"key"` of `x["key"] += 1`."""
    own, *steps = [
        "1" if i.opname in ("LOAD_CONST", "LOAD_SMALL_INT") else i.opname if i.opname == "COPY" else i.argrepr or "[]"
        for i in (load, *following)
    ]
    in_item = ["1", "COPY", "COPY", "[]", "1", "+="]
    return steps[:2] == ["1", "+="] or in_item in (steps[:6], [own, *steps[:5]])


def _second_argument(following: list[dis.Instruction]) -> str | None:
    """The `"name"` of `getattr(a.b, "name")` or `getattr(a.b, "name", plain)`. None for any other form."""
    rest = [i for i in itertools.dropwhile(lambda i: i.opname == "LOAD_ATTR", following[1:]) if i.opname != "PRECALL"]
    if len(rest) < 2 or rest[0].opname != "LOAD_CONST" or not isinstance(rest[0].argval, str):
        return None
    has_default = rest[1].opname in _PLAIN_LOADS
    calls = [(i.opname, i.argval) for i in rest[1 + has_default :]][:1]
    return rest[0].argval if calls == [("CALL", 2 + has_default)] else None


def _spelled_name(following: list[dis.Instruction]) -> str | None:
    """The `"name"` of `setattr(a.b, "name", plain)` or of `a.__setattr__("name", plain)`. None for any other form."""
    loads = list(itertools.takewhile(lambda i: i.opname.startswith("LOAD_"), following))
    values = [i for i in loads if i.opname != "LOAD_ATTR"]
    if not following[len(loads) :] or following[len(loads)].opname not in ("PRECALL", "CALL") or len(values) < 2:
        return None
    return values[-2].argval if values[-2].opname == "LOAD_CONST" and isinstance(values[-2].argval, str) else None


class Ran:
    """The user's code that has run on this thread, with its globals and its names."""

    def __init__(self) -> None:
        self.globals: dict[CodeType, dict[str, Any]] = {}
        self.names = Names()
        self.layer_names: set[str] = set()  # all that the built-in layers spell
        self.clock: str | None = None  # a line that asked for the time
        self.complete = sys.getprofile() is None  # under a profiler, what runs cannot be seen

    def line_with(self, name: Any) -> str | None:
        """A line of the user's that spells a name."""
        for code in self.globals:
            for i in dis.get_instructions(code):
                if type(i.argval) is type(name) and i.argval == name and i.positions and i.positions.lineno:
                    return f"{code.co_filename}:{i.positions.lineno}"
        return None

    def line_reading(self, name: str) -> str | None:
        """A line of the user's that loads a container for anything but to add to it."""
        for code in self.globals:
            for i, following in itertools.pairwise(dis.get_instructions(code)):
                loads = i.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR") and i.argval == name
                if loads and following.argval not in ("append", "extend") and i.positions:
                    return f"{code.co_filename}:{i.positions.lineno}"
        return None

    @contextmanager
    def watching(self) -> Iterator[None]:
        seen: dict[int, CodeType] = {}  # by id, since equal code may have different globals

        def note(frame: FrameType, event: str, function: Any) -> None:
            if event == "call" and id(frame.f_code) in _COPIERS:
                self.names.copied.add(id(frame.f_locals[frame.f_code.co_varnames[0]]))
            elif event == "call" and id(code := frame.f_code) not in seen:
                seen[id(code)] = code
                if _is_written_by_user(code, frame.f_globals):
                    self.globals[code] = frame.f_globals
                    self.names.include(names_in(code))
                elif code.co_filename.startswith(_LAYERS):
                    self.layer_names.update(code.co_names)
            elif event == "c_call" and function.__qualname__ in _CLOCKS:
                filename = frame.f_code.co_filename
                if is_users(filename) and not package_of(filename):  # a package's logger may ask too
                    self.clock = f"{filename}:{frame.f_lineno}"

        if not self.complete:
            yield
            return
        collects = gc.isenabled()
        gc.disable()  # or unrelated finalizers and callbacks would pass for the function's own code
        sys.setprofile(note)
        try:
            yield
        finally:
            sys.setprofile(None)
            if collects:
                gc.enable()
