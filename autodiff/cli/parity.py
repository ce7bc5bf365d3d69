"""`autodiff parity`: check every operation on this machine's devices against its reference."""

from __future__ import annotations

import argparse
import difflib
import json
from collections import Counter
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from autodiff.cli.train import _positive
from dispatch import registry
from dispatch.devices import Device
from dispatch.errors import ArgumentError

if TYPE_CHECKING:
    from autodiff.testing.survey import Outcome

_FAILURES = ("wrong", "crashed")


def add_parser(subparsers: Any) -> None:
    """Add this subcommand."""
    summary = "check each operation's values and gradients, eager and compiled, on this machine's devices"
    parser = subparsers.add_parser("parity", help=summary, description=summary)
    add = parser.add_argument
    add("--device", action="append", metavar="D", help="such as cuda or opencl:1, and may be repeated; default: all")
    add("--ops", metavar="a,b", help="such as add,matmul,conv2d; default: all")
    add("--examples", type=_positive, default=6, metavar="N", help="for each operation; default: 6")
    add("--seed", type=int, default=0, metavar="N", help="default: 0")
    add("--json", action="store_true", help="print one JSON object instead of the table")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    """Gives 1 if any answer was wrong or any check crashed."""
    from autodiff.testing.survey import survey  # the other subcommands need not wait for the table

    operations = _operations(arguments.ops)
    named = [registry.backend_for(Device(name)).device for name in arguments.device or ()]
    devices = list(dict.fromkeys(named or registry.devices()))
    running = survey(operations, devices, arguments.examples, arguments.seed)
    found = {(x.operation, x.device): x for x in tqdm(running, total=len(operations) * len(devices), leave=False)}
    table = [[found[operation, str(device)] for device in devices] for operation in operations]
    passed = not any(outcome.status in _FAILURES for outcome in found.values())
    if arguments.json:
        results = [outcome._asdict() for row in table for outcome in row]
        print(
            json.dumps({"passed": passed, "examples": arguments.examples, "seed": arguments.seed, "results": results})
        )
    else:
        _report(table)
    return int(not passed)


def _operations(listed: str | None) -> list[str]:
    """A row answers to any of its spellings, with or without the module."""
    from autodiff.testing.table import ROWS

    if listed is None:
        return list(ROWS)
    known = {name: row.name for row in ROWS.values() for name in row.spellings()}
    known = {name.rpartition(".")[2]: row for name, row in known.items()} | known
    names = [name.strip() for name in listed.split(",")]
    for name in names:
        if name not in known:
            near = difflib.get_close_matches(name, known)
            raise ArgumentError(f"--ops: no operation is named {name!r}" + f"; try {', '.join(near)}" * bool(near))
    return list(dict.fromkeys(known[name] for name in names))


def _cell(outcome: Outcome) -> str:
    if outcome.status == "ok":
        return f"{outcome.error:.2f}" + "*" * bool(outcome.refused)
    return outcome.status.upper() if outcome.status in _FAILURES else outcome.status


def _report(table: list[list[Outcome]]) -> None:
    lines = [["operation", *(outcome.device for outcome in table[0])]]
    lines += [[row[0].operation, *map(_cell, row)] for row in table]
    widths = [max(map(len, column)) for column in zip(*lines)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths)).rstrip())
    print("\nA number is the worst error as a share of the tolerance. With *, the device refused some examples.")
    outcomes = [outcome for row in table for outcome in row]
    for reason in dict.fromkeys(outcome.detail for outcome in outcomes if outcome.refused):
        print(f"refused: {reason}")
    for outcome in outcomes:
        if outcome.status in _FAILURES:
            print(f"{outcome.status.upper()}: {outcome.operation} on {outcome.device}: {outcome.detail}")
    for column in zip(*table):
        counts = Counter(outcome.status for outcome in column)
        print(
            f"{column[0].device}: "
            + ", ".join(f"{counts[status]} {status}" for status in ("ok", "refused", *_FAILURES))
        )
