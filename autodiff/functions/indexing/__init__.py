"""Reading and writing by index."""

from autodiff.functions.indexing.counting import *  # noqa: F403
from autodiff.functions.indexing.reading import *  # noqa: F403
from autodiff.functions.indexing.replacing import *  # noqa: F403
from autodiff.functions.indexing.scattering_in_place import *  # noqa: F403
from autodiff.functions.indexing.subscripts import *  # noqa: F403
from autodiff.functions.indexing.writing import *  # noqa: F403
