"""Checks an export's name, and writes its two files: both, or neither."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from autodiff.export.c.program import CProgram
from autodiff.export.c.texts import MARK, texts
from autodiff.plans.contents import Contents
from autodiff.saving.atomic import replacing
from dispatch.errors import ArgumentError
from dispatch.fusion.providers import Provider

# ISO C's headers, and the headers that they include in common C libraries. With the folder on the include path, an
# exported header of one of these names would be found in place of the library's.
_LIBRARY_HEADERS = re.compile(
    "assert|complex|ctype|errno|fenv|float|inttypes|iso646|limits|locale|math|setjmp|signal|stdalign|stdarg|stdatomic|"
    "stdbit|stdbool|stdckdint|stddef|stdint|stdio|stdlib|stdnoreturn|string|tgmath|threads|time|uchar|wchar|wctype|"
    "alloca|availability|corecrt|endian|features|newlib|picolibc|pthread|sal|sched|strings|syslimits|unistd|vcruntime",
    re.IGNORECASE,
)


def export(folder: str | os.PathLike[str], name: str, contents: Contents, providers: Sequence[Provider]) -> None:
    _check_name(name)
    header, source = (Path(folder, name + suffix) for suffix in (".h", ".c"))
    for path in (header, source):
        if path.exists() and not _is_export(path):
            raise ArgumentError(f"export_c: {path} is there, and is not an export; move it, or choose another name")
    header_text, source_text = texts(name, CProgram(contents, providers))
    with _created(Path(folder)):
        _write_both(header, header_text, source, source_text)


@contextlib.contextmanager
def _created(folder: Path) -> Iterator[None]:
    """Folders that this makes are removed again after a failure."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except BaseException:
        for path in missing:
            with contextlib.suppress(OSError):
                path.rmdir()
        raise


def _check_name(name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch("[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise ArgumentError(
            "export_c: the name starts C identifiers, so it must be at most 64 ASCII letters, digits and underscores, "
            f"with a letter first, not {name!r}"
        )
    if _LIBRARY_HEADERS.fullmatch(name):
        raise ArgumentError(f"export_c: {name}.h would hide the C library's header; use a name such as {name}_net")


def _is_export(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(MARK)) in (MARK.encode(), b"")


def _write_both(header: Path, header_text: str, source: Path, source_text: Iterable[str]) -> None:
    """Both files are on disk before either is renamed. After a crash between the renames, their stamps differ."""
    old, is_half_done = header.read_bytes() if header.exists() else None, False
    try:
        with replacing(source) as source_file:
            source_file.writelines(piece.encode() for piece in source_text)
            source_file.flush()
            os.fsync(source_file.fileno())
            with replacing(header) as header_file:
                header_file.write(header_text.encode())
            is_half_done = True
    except BaseException:
        if is_half_done and old is None:
            header.unlink()
        elif is_half_done and old is not None:
            with replacing(header) as header_file:
                header_file.write(old)
        raise
