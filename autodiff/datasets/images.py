"""What every dataset here is loaded as."""

from typing import NamedTuple

import numpy as np


class LabelledImages(NamedTuple):
    """Unsigned bytes: `images` of shape (count, height, width), and one label for each."""

    images: np.ndarray
    labels: np.ndarray


class ImageSet(NamedTuple):
    """Images to train on, and others held out."""

    train: LabelledImages
    test: LabelledImages

    @property
    def classes(self) -> int:
        """One more than the largest label."""
        return 1 + max(int(part.labels.max()) for part in self)
