"""`autodiff run`: starts Python on a program written for PyTorch, where `import torch` gives this project."""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys
from typing import Any

from autodiff.compat import devices
from dispatch.errors import ArgumentError


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "run",
        help="run a PyTorch program, unedited",
        description="Run a PyTorch program in lazy mode. All that follows the script or the module is its own.",
        usage="%(prog)s [--device DEVICE] [--eager] (SCRIPT | -m MODULE) [ARGS ...]",
        allow_abbrev=False,
    )
    parser.add_argument("--device", help='what "cuda" means, such as cpu or opencl:1 (default: the best device)')
    parser.add_argument("--eager", action="store_true", help="turn lazy mode off, so that each operation runs at once")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    parser.add_argument("script", nargs=argparse.REMAINDER, metavar="SCRIPT", help="the program, and its arguments")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    """Python itself takes over this process, so arguments, tracebacks, signals and the exit status are its own."""
    if not (arguments.module or arguments.script):
        raise ArgumentError("run needs a script, or -m and a module, as in `autodiff run train.py`")
    program = arguments.script if arguments.module is None else ["-m", *arguments.module, *arguments.script]
    command, environment = [sys.executable, *program], _environment(arguments.device, not arguments.eager)
    if sys.platform != "win32":
        os.execve(sys.executable, command, environment)
    signal.signal(signal.SIGINT, lambda *_: None)  # Windows has no real exec, and sends Ctrl-C to both processes
    return subprocess.call(command, env=environment)


def _environment(device: str | None, lazy: bool) -> dict[str, str]:
    from autodiff.distributed.launchers import torchrun_variables

    name, ranks = devices.chosen(device), torchrun_variables()
    if ranks.get("RANK", "0") == "0":
        devices.announce(name)
    search_path = os.pathsep.join(filter(None, [devices.SEARCH_PATH, os.environ.get("PYTHONPATH")]))
    return {**os.environ, **ranks, **devices.environment(name, lazy), "PYTHONPATH": search_path}
