"""Functions that combine or order elements along dimensions."""

from autodiff.functions.reductions.calculus import *  # noqa: F403
from autodiff.functions.reductions.extremes import *  # noqa: F403
from autodiff.functions.reductions.ordering import *  # noqa: F403
from autodiff.functions.reductions.scans import *  # noqa: F403
from autodiff.functions.reductions.statistics import *  # noqa: F403
from autodiff.functions.reductions.totals import *  # noqa: F403
