"""Puts a saved value together again from a file's tensors and its JSON tree."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from autodiff.functions.conversion import view_as_complex
from autodiff.nn.parameter import Buffer, Parameter
from autodiff.saving.placing import Placer
from autodiff.saving.plain import CONTAINERS, FORMS
from autodiff.tensor_class import Tensor
from dispatch.errors import FileFormatError

FORMAT = 3
VERSION, TREE, TREE_TENSOR = "autodiff.format", "autodiff.tree", "autodiff.tree_tensor"


def rebuilt(metadata: dict[str, str], arrays: dict[str, np.ndarray], place: Placer) -> Any:
    """The saved value. Another library's file gives a dict of its tensors."""
    if VERSION not in metadata:
        return with_tied_names(_tensors(arrays, place), metadata)
    if int(metadata[VERSION]) > FORMAT:
        raise FileFormatError(
            f"it is in format {metadata[VERSION]}, which is newer than this version's {FORMAT}; "
            "upgrade autodiff-dispatch"
        )
    tree = arrays[metadata[TREE_TENSOR]].tobytes() if TREE_TENSOR in metadata else metadata[TREE]
    return json.loads(tree, object_hook=_Reader(arrays, place).value)


def _tensors(arrays: dict[str, np.ndarray], place: Placer) -> dict[str, Tensor]:
    for name, array in arrays.items():
        if array.dtype.kind == "u" and array.itemsize > 1:
            raise FileFormatError(
                f"{name!r} has the dtype {array.dtype}, which no tensor has; read it with safetensors.numpy.load_file"
            )
    return {name: place(array, "cpu") for name, array in arrays.items()}


def with_tied_names(tensors: dict[str, Tensor], metadata: dict[str, Any]) -> dict[str, Tensor]:
    """Hugging Face's libraries store tied weights once, and note in the metadata the names that they left out."""
    return tensors | {
        name: tensors[kept]
        for name, kept in metadata.items()
        if isinstance(kept, str) and kept in tensors and name not in tensors and name != "format"
    }


class _Reader:
    def __init__(self, arrays: dict[str, np.ndarray], place: Placer) -> None:
        self._arrays, self._place = arrays, place
        self._placed: dict[str, Tensor] = {}

    def value(self, node: dict[str, Any]) -> Any:
        """What an object of the tree stands for. The objects inside it are values already."""
        if "tensor" in node:
            return self._tensor(node)
        ((tag, content),) = node.items()
        if tag in ("array", "scalar"):
            array = np.require(self._arrays[content], requirements="W")
            return array if tag == "array" else array[()]
        return CONTAINERS[tag](content) if tag in CONTAINERS else FORMS[tag].made(content)

    def _tensor(self, node: dict[str, Any]) -> Tensor:
        name = node.get("tied", node["tensor"])
        if name not in self._placed:
            self._placed[name] = self._place(self._arrays[name], node["device"])
        tensor = self._placed[name].detach()
        tensor = view_as_complex(tensor) if node.get("complex") else tensor
        if node.get("parameter"):
            tensor = Parameter(tensor, requires_grad=False)
        elif "buffer" in node:
            tensor = Buffer(tensor, persistent=node["buffer"] == "persistent")
        return tensor.requires_grad_(checkpointing=node["checkpointing"]) if "checkpointing" in node else tensor
