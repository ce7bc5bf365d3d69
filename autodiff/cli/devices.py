"""`autodiff devices`: what works here, why the rest does not, and how tensors move between them."""

from __future__ import annotations

import argparse
from typing import Any

from dispatch import registry
from dispatch.backend import DeviceInfo
from dispatch.devices import Device
from dispatch.errors import DeviceUnavailableError
from dispatch.transfer import transfer_matrix


def add_parser(subparsers: Any) -> None:
    """Add this subcommand."""
    summary = "list the devices, why any backend is missing, and the transfer matrix"
    subparsers.add_parser("devices", help=summary, description=summary).set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    """Print the list. The best device comes last, so that a bad `AUTODIFF_DEVICE` does not hide the others."""
    for kind in registry.kinds():
        try:
            for index, info in enumerate(registry.discover(kind)):
                print(f"{Device(kind, index)!s:10} {_described(info)}")
        except DeviceUnavailableError as error:
            print(f"{kind:10} not available: {error}")
    print(f"\n{transfer_matrix()}\n")
    print(f"best device: {registry.best_device()}")


def _described(info: DeviceInfo) -> str:
    facts = [info.name]
    if info.gpu:
        facts.append("discrete GPU" if info.discrete else "GPU")
    if info.memory:
        facts.append(f"{info.memory / 2**30:.1f} GiB")
    return ", ".join(facts)
