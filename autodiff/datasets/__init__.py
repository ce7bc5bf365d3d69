"""Small sets of labelled grey images, as NumPy arrays. `CREDITS.md` says whose they are."""

from autodiff.datasets.idx import from_folder, read_idx
from autodiff.datasets.images import ImageSet, LabelledImages
from autodiff.datasets.named import DownloadError, digits, fashion_mnist

__all__ = ["DownloadError", "ImageSet", "LabelledImages", "digits", "fashion_mnist", "from_folder", "read_idx"]
