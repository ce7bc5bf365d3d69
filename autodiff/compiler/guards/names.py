"""The names that a piece of code spells, and which of them are surely attributes.

Telling `optimizer.step()` from a global `step` keeps a loop's counter out of the guards. The instructions that do so
differ between Pythons, so they are learnt by compiling a few probes. A name that any other instruction mentions counts
as everything at once: a global, an attribute and an import.
"""

from __future__ import annotations

import dis
import functools
import itertools
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple


class Names(NamedTuple):
    variables: frozenset[str]  # may be globals or builtins
    attributes: frozenset[str]  # may be read, written or deleted as attributes
    methods: frozenset[str]  # are looked up only to be called
    imports: frozenset[str]
    catches: bool  # whether it has an `except` or a `finally`


def _uses(code: CodeType) -> Iterator[tuple[str, tuple[int, int]]]:
    """Each name with its kind of instruction. The effect on the stack sets apart those that share an opcode."""
    for x in dis.get_instructions(code):
        if x.opcode in dis.hasname:
            yield x.argval, (x.opcode, dis.stack_effect(x.opcode, x.arg))


def _probe(body: str) -> list[CodeType]:
    return list(nested(compile(f"class C(B):\n def f(self):\n  {body}", "", "exec")))


def _kinds(body: str) -> set[tuple[int, int]]:
    return {kind for code in _probe(body) for name, kind in _uses(code) if name == "probe"}


def _handlers(*codes: CodeType) -> set[tuple[int, ...]]:
    """The first two instructions of each place that an exception may jump to."""
    found = set()
    for code in codes:
        bytecode: Any = dis.Bytecode(code)
        for target in {entry.target for entry in bytecode.exception_entries}:
            found.add(tuple(itertools.islice((x.opcode for x in bytecode if x.offset >= target), 2)))
    return found


def nested(code: CodeType) -> Iterator[CodeType]:
    """A piece of code, and the functions, classes and comprehensions that are defined in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


_GLOBAL = _kinds("probe; probe(); (probe or 1)()")
_ATTRIBUTE = _kinds("self.probe; self.probe = 1; del self.probe; super().probe")
_METHOD = _kinds("self.probe(); super().probe()") - _ATTRIBUTE
_OF_WITH = _handlers(*_probe("with a: b"))
_CATCHING = {first for first, _ in _handlers(*_probe("try: a\n  except: b")) - _OF_WITH}


def _strings(constants: Any) -> Iterator[str]:
    """A class pattern in a `match` statement keeps its attributes' names in a tuple."""
    for constant in constants:
        if isinstance(constant, tuple):
            yield from (x for x in constant if isinstance(x, str))


@functools.lru_cache(maxsize=1 << 12)
def names_in(code: CodeType) -> Names:
    uses = list(_uses(code))
    unknown = {name for name, kind in uses if kind not in _GLOBAL | _ATTRIBUTE | _METHOD}
    unknown |= set(code.co_names).difference(name for name, _ in uses)

    def used_as(kinds: set[tuple[int, int]]) -> frozenset[str]:
        return frozenset(name for name, kind in uses if kind in kinds)

    attributes = used_as(_ATTRIBUTE).union(unknown, _strings(code.co_consts))
    catches = any(first in _CATCHING for first, *_ in _handlers(code) - _OF_WITH)
    return Names(used_as(_GLOBAL) | unknown, attributes, used_as(_METHOD), frozenset(unknown), catches)


@functools.lru_cache(maxsize=1 << 12)
def spelled_by_own(code: CodeType) -> frozenset[str]:
    """The attributes that one of the project's functions may read. Its strings count, as `getattr` may get them."""
    constants = [*code.co_consts, *_strings(code.co_consts)]
    reflects = not {"getattr", "setattr", "vars"}.isdisjoint(code.co_names)
    return frozenset([*code.co_names, *(x for x in constants if type(x) is str and (reflects or x.startswith("_")))])
