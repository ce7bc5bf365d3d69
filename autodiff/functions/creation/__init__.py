"""New tensors."""

from autodiff.functions.creation.filled import *  # noqa: F403
from autodiff.functions.creation.from_data import *  # noqa: F403
from autodiff.functions.creation.ranges import *  # noqa: F403
