"""Which source files are the user's, and which package the others belong to."""

from __future__ import annotations

import os
import sys
import sysconfig
from functools import lru_cache

from dispatch.graph.capture import OWN_CODE

_STANDARD = os.path.join(sysconfig.get_path("stdlib"), "")
_NUMERIC_LIBRARIES = ("numpy", "ml_dtypes", "tqdm", "pyopencl", "cupy", "pytools")


def package_of(filename: str) -> str:
    """The installed package that a file belongs to, if any."""
    return filename.partition("-packages" + os.sep)[2].partition(os.sep)[0]


@lru_cache(maxsize=1 << 12)
def is_users(filename: str) -> bool:
    """Whether a file may hold a model or its settings. An installed package may."""
    if filename.startswith((*OWN_CODE, "<frozen")):
        return False
    for name in _NUMERIC_LIBRARIES:  # wherever they are installed
        if filename.startswith(
            tuple(os.path.join(path, "") for path in getattr(sys.modules.get(name), "__path__", ()))
        ):
            return False
    return bool(package_of(filename)) or not filename.startswith(_STANDARD)


def file_of(cls: type) -> str:
    module = sys.modules.get(cls.__module__)
    if module is None or cls.__module__ == "__main__" or getattr(module, "__spec__", None) is None:
        return "<script>"
    return getattr(module, "__file__", None) or _STANDARD
