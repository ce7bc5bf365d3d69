"""The same values in another dtype, on another device, or outside the library."""

from autodiff.functions.conversion.casts import *  # noqa: F403
from autodiff.functions.conversion.complexes import *  # noqa: F403
from autodiff.functions.conversion.facts import *  # noqa: F403
from autodiff.functions.conversion.host import *  # noqa: F403
from autodiff.functions.conversion.printing import *  # noqa: F403
