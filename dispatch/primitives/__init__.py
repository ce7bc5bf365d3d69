"""The table of primitives: the few operations that backends implement, and the views."""

from dispatch.primitives.base import TABLE, Call, Primitive
from dispatch.primitives.checks import *  # noqa: F403
from dispatch.primitives.elementwise import *  # noqa: F403
from dispatch.primitives.movement import *  # noqa: F403
from dispatch.primitives.reductions import *  # noqa: F403
from dispatch.primitives.views import *  # noqa: F403

__all__ = ["TABLE", "Call", "Primitive"]
