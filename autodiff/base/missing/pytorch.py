"""The names that PyTorch has and this project lacks, which `tools/pytorch_names.py` writes to `pytorch.txt`.

Each line is a module, then its names. Only the modules that have a counterpart here, or that lie in one, are listed.
"""

import functools
import os

SUBMODULE = "/"  # marks a name that can be imported
INHERITED = "^"  # marks an object that the parent package has under the same name
PATH = os.path.join(os.path.dirname(__file__), "pytorch.txt")


@functools.cache
def _lines() -> dict[str, str]:
    with open(PATH, encoding="ascii") as file:
        return {module: names for module, _, names in (line.partition(":") for line in file)}


@functools.cache
def names_in(module: str) -> dict[str, str] | None:
    """Each name with its mark, which may be empty. None if the module is not listed."""
    if module not in _lines():
        return None
    words = _lines()[module].split()
    return {word.lstrip(SUBMODULE + INHERITED): word[0] * (word[0] in (SUBMODULE, INHERITED)) for word in words}
