"""Replaces a file so that, whenever the process or the machine stops, it is whole: the old one or the new."""

from __future__ import annotations

import contextlib
import glob
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO

_SUFFIX = ".partial"


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """A file to write, which takes `path`'s place only once it is complete and on the disk."""
    if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device must not be renamed over
        with open(path, "wb") as file:
            yield file
        return
    target = Path(os.path.realpath(path))
    partial = target.with_name(f"{_prefix(target)}{secrets.token_hex(4)}{_SUFFIX}")
    try:
        with partial.open("xb") as file:
            with contextlib.suppress(OSError):
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    with contextlib.suppress(OSError):  # not every system can flush a folder
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def remove_leftovers(path: Path) -> None:
    """Delete what killed writers of `path` left. Nobody may be writing it now."""
    for partial in path.parent.glob(f"{glob.escape(_prefix(path))}*{_SUFFIX}"):
        partial.unlink(missing_ok=True)


def _prefix(path: Path) -> str:
    return f".{path.name[:50]}."
