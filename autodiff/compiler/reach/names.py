"""How a function uses names, read from its bytecode."""

from __future__ import annotations

import dis
import itertools
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Any

from autodiff.compiler.reach.files import file_of, package_of

_PLAIN_LOADS = {"LOAD_CONST", "LOAD_SMALL_INT", "LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_GLOBAL", "LOAD_DEREF"}
_COUNTABLE_LOADS = {"LOAD_CONST", "LOAD_SMALL_INT", "LOAD_NAME", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR"}
_STORES = {"STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR", "DELETE_GLOBAL", "DELETE_DEREF", "DELETE_ATTR"}
_SETTERS = {"setattr", "delattr", "__setattr__", "__delattr__"}
_REFLECTION = {"vars", "__dict__", "asdict", "astuple", "attrgetter", "__getattribute__", "globals", "eval"}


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
    sets_by_name: bool = False  # whether it gives `setattr` a computed name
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
        if self.sets_by_name:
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
        if kind in _STORES:
            _note_store(names, instruction, instructions[max(n - 2, 0) : n])
        elif kind in ("LOAD_GLOBAL", "LOAD_METHOD", "LOAD_ATTR") and name in _SETTERS:
            _note_setter(names, code, kind == "LOAD_GLOBAL", following)
        elif kind in _COUNTABLE_LOADS and isinstance(name, str | int) and _counts_up(instruction, following):
            names.counted.add(name)
        elif kind == "LOAD_GLOBAL" and name in ("getattr", "hasattr"):
            probed = _second_argument(following)
            names.probed.add(probed) if probed else names.reflects.add(package)
        else:
            _note_load(names, instruction, following)
    if "AttributeError" in code.co_names and not package:
        names.doubted |= names.attributes | names.methods
    return names


def _note_store(names: Names, store: dis.Instruction, before: list[dis.Instruction]) -> None:
    names.stored.add(store.argval)
    if "+=" not in [i.argrepr for i in before]:
        names.assigned.add(store.argval)
    if store.opname == "DELETE_ATTR":
        names.doubted.add(store.argval)


def _note_setter(names: Names, code: CodeType, is_builtin: bool, following: list[dis.Instruction]) -> None:
    if (spelled := _spelled_name(following)) is not None:
        names.stored.add(spelled)
        names.assigned.add(spelled)
    elif code.co_name not in _SETTERS or is_builtin:  # `super().__setattr__` passes on a store that was seen already
        names.sets_by_name = True


def _note_load(names: Names, load: dis.Instruction, following: list[dis.Instruction]) -> None:
    kind, name = load.opname, load.argval
    if kind == "IMPORT_NAME":
        names.imported.add(name)
    elif kind in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"):
        names.variables.add(name)
        if [i.opname for i in following[:2]] == ["LOAD_CONST", "BINARY_SUBSCR"]:
            names.items.add((name, following[0].argval))
        else:
            names.whole.add(name)
    elif kind == "LOAD_METHOD" or (kind == "LOAD_ATTR" and "NULL" in load.argrepr):
        names.methods.add(name)
    elif kind in ("LOAD_ATTR", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
        names.attributes.add(name)
    elif kind in ("LOAD_CONST", "LOAD_SMALL_INT"):
        names.constants.update([name, *name] if type(name) is tuple else [name])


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
    if (
        not following[len(loads) :]
        or following[len(loads)].opname not in ("PRECALL", "CALL")
        or len(values) not in (2, 3)
    ):
        return None
    return values[-2].argval if values[-2].opname == "LOAD_CONST" and isinstance(values[-2].argval, str) else None
