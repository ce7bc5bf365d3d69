"""Of `torch.export`, only the names for dynamic axes, which `onnx.export` takes."""

from __future__ import annotations

__all__ = ["Dim"]


class Dim:
    """The exporter finds for itself which sizes a model takes, so the bounds are only hints."""

    AUTO = DYNAMIC = ""
    STATIC = None

    def __init__(self, name: str, *, min: int | None = None, max: int | None = None) -> None:
        self.__name__ = name

    def __mul__(self, factor: int) -> Dim:
        """A multiple is just a new named axis, since the exporter finds for itself which multiples a model needs."""
        return Dim(f"{factor}*{self.__name__}")

    __rmul__ = __mul__
