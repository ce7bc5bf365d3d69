"""Graphs of primitives: how one is captured, and simplified."""
