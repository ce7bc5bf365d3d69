"""A plan as a header and one C file, which need only the C library."""

from autodiff.export.c.files import export

__all__ = ["export"]
