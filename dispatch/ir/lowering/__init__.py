"""From primitives to kernels. Plans and eager kernels both come from here."""

from dispatch.ir.lowering.indexing import in_order
from dispatch.ir.lowering.rules import element, has_work, is_pointwise, kernels, write
from dispatch.ir.lowering.site import Fetch, Site, Sizes

__all__ = ["Fetch", "Site", "Sizes", "element", "has_work", "in_order", "is_pointwise", "kernels", "write"]
