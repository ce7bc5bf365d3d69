"""What decides that work has recurred enough to move from single primitives to a plan, and reports on it."""
