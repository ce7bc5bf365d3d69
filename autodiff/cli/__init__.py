"""The `autodiff` command. Each subcommand is a module whose `add_parser` sets `run`, a function of the arguments."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import autodiff
from autodiff.cli import devices, parity, run, train
from dispatch.errors import AutodiffError

SUBCOMMANDS = [run, train, devices, parity]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """A subcommand refuses what it does not know, so that the error points to its own help."""
        arguments, unknown = super().parse_known_args(args, namespace)
        if unknown:
            self.error(f"unrecognized arguments: {' '.join(unknown)}")
        return arguments, unknown


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and give its exit status. An expected error is one line, with no traceback."""
    parser = _Parser(prog="autodiff", description="Train small models on CPU, CUDA and OpenCL.")
    parser.add_argument("--version", action="version", version=f"autodiff {autodiff.__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for subcommand in SUBCOMMANDS:
        subcommand.add_parser(subparsers)
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments) or 0
    except (AutodiffError, OSError, ImportError) as error:
        print(f"autodiff: error: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("autodiff: interrupted", file=sys.stderr)
        return 130
