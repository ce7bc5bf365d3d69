"""Fills in the header's and the source's templates.

Each public identifier is the export's name and a suffix. No suffix is the tail of another, so two exports never share
an identifier. The name never stands alone, so it may be a C keyword.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from string import Template

import numpy as np

from autodiff.export.c.literals import c_type, constant, number, quoted
from autodiff.export.c.program import CPort, CProgram, State
from dispatch import primitives as P
from dispatch.errors import DivisionByZeroError, IndexingError

MARK = "/* Written by autodiff's export_c, which replaces it at the next export."
_STATUSES: dict[type, str] = {IndexingError: "BAD_INDEX", DivisionByZeroError: "ZERO_DIVISOR"}


def texts(name: str, program: CProgram) -> tuple[str, Iterator[str]]:
    """The header, and the source in pieces, since its weights may be large."""
    ports = [f"{'const ' * (not x.written)}{c_type(x.layout.dtype)} *{x.name}" for x in program.ports]
    fields = {"mark": MARK, "name": name, "parameters": ", ".join([f"{name}_model *model", *ports])}
    header = _template("template.h").safe_substitute(fields | _header_fields(name, program))
    fields["stamp"] = f"{zlib.crc32(header.encode()) | 1:#010x}u"  # never 0, a model's stamp before its reset
    return Template(header).substitute(fields), _source(fields | _source_fields(name, program), program)


def _template(file: str) -> Template:
    return Template(Path(__file__).with_name(file).read_text(encoding="utf-8"))


def _indented(lines: Iterable[str], margin: str = "    ") -> str:
    return "\n".join(margin + line for line in lines)


def _header_fields(name: str, program: CProgram) -> dict[str, str]:
    state, settings, arrays = program.state, program.settings, program.arrays
    members = [f"const void *weights[{max(len(state), 1)}];", f"double settings[{max(len(settings), 1)}];"]
    members += [f"{c_type(dtype)} {member}[{size}];" for member, (dtype, size) in arrays.items()]
    size = sum(dtype.itemsize * size for dtype, size in arrays.values()) + 8 * (len(state) + len(settings) + 1)
    listed = [
        f"{quoted(x.name)}: {x.dtype.name}{list(x.array.shape)}, {'written' if x.written else 'constant'}"
        for x in state
    ]
    return {
        "example": ", ".join(["&model", *(port.name for port in program.ports)]),
        "ports": "\n".join(line for port in program.ports for line in _macros(name, port)),
        "bytes": f"{size:,}",
        "members": _indented(members),
        "tensor_count": str(len(state)),
        "listed_tensors": _indented(listed or ["(none)"], " *     "),
        "listed_settings": _indented(
            [f"{quoted(x)}: {value}" for x, value in settings.items()] or ["(none)"], " *     "
        ),
    }


def _macros(name: str, port: CPort) -> Iterator[str]:
    layout, changed = port.layout, port.written and port.name.startswith("input")
    yield f"\n/* {port.name} is Python's {quoted(port.origin)[1:-1]}: {layout}{', changed in place' * changed} */"
    facts = {"TYPE": c_type(layout.dtype), "DTYPE": f'"{layout.dtype.name}"', "SIZE": layout.size, "RANK": layout.ndim}
    if layout.ndim:
        facts["SHAPE"] = "{" + ", ".join(map(str, layout.shape)) + "}"
    facts |= {f"DIM{dim}": size for dim, size in enumerate(layout.shape)}
    yield from (f"#define {name}_{port.name.upper()}_{fact} {value}" for fact, value in facts.items())


def _is_stored(tensor: State) -> bool:
    """State that starts as zeros, as an optimizer's does, takes no read-only memory."""
    return not tensor.written or bool(tensor.array.reshape(-1).view(np.uint8).any())


def _source_fields(name: str, program: CProgram) -> dict[str, str]:
    tensors, homes = [], []
    for n, x in enumerate(program.state):
        tensors.append(f'{{{quoted(x.name)}, "{x.dtype.name}", {x.array.nbytes}, {x.written:d}}},')
        start = f"start{n}.values" if _is_stored(x) else "NULL"
        homes.append(f"{{{start}, {f'offsetof({name}_model, state{n})' if x.written else 0}}},")
    settings = [f"{{{quoted(setting)}, {number(value)}}}," for setting, value in program.settings.items()]
    faults = {P.fault_code(check): _STATUSES.get(error, "BAD_VALUE") for check, (error, _) in P.FAULTS.items()}
    random = program.random
    return {
        "kernels": program.kernels,
        "tensors": _indented([*tensors, "{NULL, NULL, 0, 0}"]),
        "homes": _indented([*homes, "{NULL, 0}"]),
        "settings": _indented([*settings, "{NULL, 0}"]),
        "faults": _indented(f"case {code}: return {name}_{status};" for code, status in faults.items()),
        "seeding": _indented([f"{random}[0] = (int64_t)seed;", f"{random}[1] = 0;"] if random else ["(void)seed;"]),
        "statements": _indented(program.statements),
    }


def _source(fields: dict[str, str], program: CProgram) -> Iterator[str]:
    before, after = _template("template.c").template.split("$constants")
    yield Template(before).substitute(fields)
    for n, tensor in enumerate(program.state):
        if _is_stored(tensor):
            yield from constant(f"start{n}", tensor.array, tensor.dtype)
    for name, node in program.constants.items():
        yield from constant(name, node.data, node.layout.dtype)
    yield Template(after).substitute(fields)
