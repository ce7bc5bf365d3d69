"""Users' block programs, as primitives and in an interpreter."""
