"""Decides when work has recurred enough to move from single primitives to a plan, and reports what was fused."""
