"""Functions that rearrange elements, as views where they can."""

from autodiff.functions.shapes.joining import *  # noqa: F403
from autodiff.functions.shapes.matrices import *  # noqa: F403
from autodiff.functions.shapes.repeating import *  # noqa: F403
from autodiff.functions.shapes.strides import *  # noqa: F403
from autodiff.functions.shapes.views import *  # noqa: F403
