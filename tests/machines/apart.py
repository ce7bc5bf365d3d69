"""Finds what was installed apart from the other packages."""

import os
import sys
from pathlib import Path

import pytest


def installed(name):
    """Its folder. Its absence is a skip, unless CI must have it."""
    if not (folder := Path(sys.prefix, "apart", name)).is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed; run make test-machines")
    return folder
