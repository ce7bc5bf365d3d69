"""Products, distances, and the older names of solvers and factorisations."""

from autodiff.functions.linalg.aliases import *  # noqa: F403
from autodiff.functions.linalg.contraction import *  # noqa: F403
from autodiff.functions.linalg.products import *  # noqa: F403
