"""Well-known methods of PyTorch's tensors that these lack, so that asking for one explains itself."""

from dispatch.errors import UnsupportedAttributeError

NAMES = """
    align_to apply_ coalesce data_ptr map_ names refine_names rename share_memory_
    storage_type untyped_storage
""".split()  # noqa: SIM905


class Absent:
    """Stands for one missing method. A `__getattr__` on the tensor would do the same, but slow every attribute."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, tensor: object, owner: type) -> "Absent":
        if tensor is None:  # tools that walk a class expect every name in it to answer
            return self
        raise UnsupportedAttributeError(
            f"PyTorch's Tensor.{self.name} is not supported; docs/pytorch.md lists the parts of PyTorch that are"
        )


class AbsentSetting(Absent):
    """A missing attribute that programs assign to. The assignment raises, or it would silently have no effect."""

    def __set__(self, tensor: object, value: object) -> None:
        self.__get__(tensor, type(tensor))
