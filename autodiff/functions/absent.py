"""Well-known methods of PyTorch's tensors that these lack, so that asking for one explains itself."""

from dispatch.errors import MissingAttributeError

NAMES = """
    H adjoint align_to angle apply_ cdouble cfloat coalesce
    data_ptr float_power gcd histogram i0 imag index_reduce istft lcm ldexp lu map_
    mvlgamma names polygamma put_ refine_names rename
    share_memory_ stft storage_type untyped_storage
""".split()  # noqa: SIM905


class Absent:
    """Stands for one of them. A `__getattr__` on the tensor would do the same, but slow every attribute."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, tensor: object, owner: type) -> "Absent":
        if tensor is None:  # tools that walk a class expect every name in it to answer
            return self
        raise MissingAttributeError(
            f"PyTorch's Tensor.{self.name} is not supported; docs/pytorch.md lists the parts of PyTorch that are"
        )
