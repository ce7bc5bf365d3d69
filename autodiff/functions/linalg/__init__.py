"""Products and distances."""

from autodiff.functions.linalg.contraction import *  # noqa: F403
from autodiff.functions.linalg.products import *  # noqa: F403
