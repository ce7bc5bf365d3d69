"""Functions of each element."""

from autodiff.functions.pointwise.arithmetic import *  # noqa: F403
from autodiff.functions.pointwise.bessel import *  # noqa: F403
from autodiff.functions.pointwise.comparison import *  # noqa: F403
from autodiff.functions.pointwise.elementary import *  # noqa: F403
from autodiff.functions.pointwise.floats import *  # noqa: F403
from autodiff.functions.pointwise.higher import *  # noqa: F403
