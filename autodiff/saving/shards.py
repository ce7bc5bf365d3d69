"""Weights that are split over several files, with an `index.json` that says which file has each."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from autodiff.saving.rebuilding import with_tied_names
from dispatch.errors import FileFormatError


def recognises(data: bytes) -> bool:
    """Whether a file is a JSON object. A safetensors file may start with a brace too, but zeros soon follow."""
    return b"\0" not in data[:8] and re.match(rb"(\xef\xbb\xbf)?\s*\{", data) is not None


def read(data: bytes, name: str, load: Callable[[Path], Any]) -> dict[str, Any]:
    """Every shard's tensors in one dict, in the order of the index. `load` reads one shard."""
    homes, metadata = _index(data, name)
    paths = {file: _shard_path(file, name) for file in homes.values()}  # all are found before any is read
    shards = {file: load(path) for file, path in paths.items()}
    for key, file in homes.items():
        if not isinstance(shards[file], dict) or key not in shards[file]:
            raise _refusal(name, f"it puts {key!r} in {file}, which lacks it; are the files of different models?")
    listed = {key: shards[file][key] for key, file in homes.items()}
    unlisted = {key: value for shard in shards.values() for key, value in shard.items() if key not in listed}
    return with_tied_names(listed | unlisted, metadata)


def _index(data: bytes, name: str) -> tuple[dict[str, str], dict[str, Any]]:
    try:
        index = json.loads(data)
    except (RecursionError, ValueError) as error:
        raise _refusal(name, f"it is truncated or damaged JSON ({error})") from None
    homes, metadata = index.get("weight_map"), index.get("metadata")
    if not (isinstance(homes, dict) and all(isinstance(file, str) for file in homes.values())):
        raise _refusal(name, "it is JSON, but has no weight_map from names to files; load the weights beside it")
    return homes, metadata if isinstance(metadata, dict) else {}


def _shard_path(file: str, name: str) -> Path:
    """Links are not resolved, since in Hugging Face's cache each file links into another folder."""
    if not Path(name).is_file():
        raise _refusal(name, "it is an index of shards; give its path, so that they can be found beside it")
    if Path(file).anchor or ".." in Path(file).parts:
        raise _refusal(name, f"its shard {file} is outside its folder")
    if not (path := Path(name).parent / file).is_file():
        raise _refusal(name, f"its shard {file} is missing; put every shard beside the index")
    return path


def _refusal(name: str, cause: str) -> FileFormatError:
    return FileFormatError(f"cannot load {name}: {cause}")
