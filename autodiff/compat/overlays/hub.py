"""Downloads published weights, into the folder where PyTorch keeps them, so that neither fetches a file twice."""

from __future__ import annotations

import hashlib
import os
import re
import sys
import urllib.request
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from tqdm.auto import tqdm

from autodiff import saving
from autodiff.saving.atomic import replacing
from dispatch.errors import FileFormatError

__all__ = [
    "HASH_REGEX", "_get_torch_home", "download_url_to_file", "get_dir", "load_state_dict_from_url", "load_url",
    "set_dir", "tqdm", "urlparse",
]  # fmt: skip

HASH_REGEX = re.compile(r"-([a-f0-9]*)\.")  # a file's name may end in the start of its SHA-256: `name-1a2b3c.pth`
_CHUNK = 1 << 20
_folder: str | None = None


def _get_torch_home() -> str:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "torch")
    return os.path.expanduser(os.environ.get("TORCH_HOME", default))


def get_dir() -> str:
    """The folder whose `checkpoints` holds downloaded weights."""
    return _folder or os.path.join(_get_torch_home(), "hub")


def set_dir(d: str | os.PathLike[str]) -> None:
    """Choose that folder."""
    global _folder
    _folder = os.path.expanduser(d)


def download_url_to_file(url: str, dst: str, hash_prefix: str | None = None, progress: bool = True) -> None:
    """`dst` appears only once the download is whole, and its SHA-256 starts with `hash_prefix`."""
    digest, received = hashlib.sha256(), 0
    request = urllib.request.Request(url, headers={"User-Agent": "autodiff"})
    with urllib.request.urlopen(request) as response, replacing(os.path.expanduser(dst)) as file:
        size = int(response.headers.get("Content-Length", 0))
        with tqdm(total=size or None, unit="B", unit_scale=True, disable=not progress) as bar:
            while chunk := response.read(_CHUNK):
                file.write(chunk)
                digest.update(chunk)
                bar.update(len(chunk))
                received += len(chunk)
        if received < size:
            raise FileFormatError(f"the download of {url} stopped after {received:,} of {size:,} bytes; try again")
        if not digest.hexdigest().startswith(hash_prefix or ""):
            raise FileFormatError(f"{url} has the SHA-256 {digest.hexdigest()}, which should start with {hash_prefix}")


def load_state_dict_from_url(
    url: str,
    model_dir: str | None = None,
    map_location: Any = None,
    progress: bool = True,
    check_hash: bool = False,
    file_name: str | None = None,
    weights_only: bool = False,
) -> Any:
    """Download a file unless it is there already, and load it. It runs no code, whatever `weights_only` says."""
    path = Path(model_dir or Path(get_dir(), "checkpoints"), file_name or os.path.basename(urlparse(url).path))
    if not path.exists():
        print(f"Downloading {url} to {path}", file=sys.stderr)
        path.parent.mkdir(parents=True, exist_ok=True)
        named = HASH_REGEX.search(path.name) if check_hash else None
        download_url_to_file(url, str(path), named[1] if named else None, progress)
    return saving.load(path, map_location)


load_url = load_state_dict_from_url
