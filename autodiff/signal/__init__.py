"""Signal processing, under the names of `torch.signal`."""

from autodiff.signal import windows

__all__ = ["windows"]
