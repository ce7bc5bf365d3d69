"""Every error the project raises. Each also derives from the built-in that PyTorch users catch."""


class AutodiffError(Exception):
    """The base of all the project's errors."""


class ArgumentError(AutodiffError, ValueError, RuntimeError):
    """An argument has a value that the operation cannot take."""


class ShapeError(AutodiffError, ValueError, RuntimeError):
    """Shapes do not fit the operation or each other."""


class DTypeError(AutodiffError, TypeError, RuntimeError):
    """A dtype, or the type of an argument, does not fit the operation."""


class IndexingError(AutodiffError, IndexError, RuntimeError):
    """An index or a dimension is out of range."""


class DivisionByZeroError(AutodiffError, ZeroDivisionError, RuntimeError):
    """An integer was divided by zero."""


class LinAlgError(AutodiffError, ValueError, RuntimeError):
    """A matrix is singular, not positive definite or not finite."""


class DeviceError(AutodiffError, RuntimeError):
    """Operands are on different devices, or a device's name is malformed."""


class DeviceUnavailableError(DeviceError):
    """The device is absent: no package, no driver or no such index."""


class UnsupportedError(AutodiffError, NotImplementedError):
    """A refusal: the device or the project lacks this dtype, operation or option."""


class UnsupportedDTypeError(DTypeError, UnsupportedError):
    """A value names none of the project's dtypes."""


class ComplexError(UnsupportedDTypeError):
    """Code for real numbers has met a complex tensor, dtype or number."""


class OutOfMemoryError(AutodiffError, RuntimeError, MemoryError):
    """A device cannot hold a tensor."""


class GradientError(AutodiffError, RuntimeError):
    """A gradient cannot be computed as asked."""


class CaptureError(AutodiffError, RuntimeError):
    """A compiled function does something that cannot be replayed."""


class KernelError(AutodiffError, RuntimeError):
    """A generated kernel failed to build or launch."""


class KernelDefinitionError(AutodiffError, TypeError, RuntimeError):
    """A user's kernel is written in a way that no device can run."""


class MissingAttributeError(AutodiffError, AttributeError):
    """A module, a tensor or a layer has nothing by this name."""


class UnsupportedAttributeError(MissingAttributeError, UnsupportedError):
    """PyTorch has this name, and this project does not."""


class MemberNameError(AutodiffError, KeyError):
    """A parameter, buffer or submodule cannot take this name."""


class FileFormatError(AutodiffError, ValueError, RuntimeError):
    """A file is damaged, or is not what it should be."""
