"""Built kernels on disk. The cache is only ever a shortcut: whatever goes wrong with it, the kernel is built."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

MOST_BYTES = 512 << 20
_DIGEST_BYTES = 32

_bytes_until_trim: dict[Path, int] = {}


def folder() -> Path | None:
    """`AUTODIFF_CACHE`, or the user's cache. None if it cannot be made, or if others could put code in it."""
    import platformdirs

    path = Path(os.environ.get("AUTODIFF_CACHE") or platformdirs.user_cache_dir("autodiff-dispatch")) / "kernels"
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = path.stat()
    except OSError:
        return None
    private = not hasattr(os, "getuid") or (status.st_uid == os.getuid() and not status.st_mode & 0o022)
    return path if private else None


def fetch(identity: Iterable[str], build: Callable[[], bytes]) -> bytes:
    """The result of `build`, cached. `identity` is all that it depends on: source, options, compiler and device."""
    if (home := folder()) is None:
        return build()
    path = _path(home, identity)
    if (binary := _read(path)) is not None:
        with contextlib.suppress(OSError):
            os.utime(path)
        return binary
    binary = build()
    with contextlib.suppress(OSError):
        _store(path, binary + _digest(path, binary))
        _trim_now_and_then(home, len(binary))
    return binary


def entry(identity: Iterable[str]) -> Path | None:
    """The file with an intact cached binary, if any. Its digest comes last, so it can be loaded as a library."""
    if (home := folder()) is None or _read(path := _path(home, identity)) is None:
        return None
    return path


def _path(home: Path, identity: Iterable[str]) -> Path:
    """An entry's path. It has a suffix, since Windows adds one to a library's name that has none."""
    return home / (hashlib.sha256("\0".join(identity).encode()).hexdigest() + ".bin")


def _read(path: Path) -> bytes | None:
    """None unless the entry is whole, since loading a damaged binary can kill the process."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    binary = stored[:-_DIGEST_BYTES]
    return binary if stored[-_DIGEST_BYTES:] == _digest(path, binary) else None


def _digest(path: Path, binary: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + binary).digest()


def _store(path: Path, entry: bytes) -> None:
    """Write an entry by renaming a temporary file, so that another process sees all of it or none."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(entry)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def _trim_now_and_then(home: Path, added: int) -> None:
    """Listing a full cache takes longer than a small build, so a process lets it grow a little between trims."""
    _bytes_until_trim[home] = _bytes_until_trim.get(home, 0) - added
    if _bytes_until_trim[home] <= 0:
        _bytes_until_trim[home] = MOST_BYTES // 256
        _trim(home)


def _trim(home: Path) -> None:
    """Remove the entries that have gone unused the longest."""
    entries = []
    for entry in os.scandir(home):
        with contextlib.suppress(FileNotFoundError):  # another process has just renamed or removed it
            entries.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    excess = sum(size for _, size, _ in entries) - MOST_BYTES
    for _, size, path in sorted(entries):
        if excess <= 0:
            break
        with contextlib.suppress(OSError):  # it is gone already, or Windows keeps it while it is loaded
            os.unlink(path)
        excess -= size
