"""Fusion: named providers say what should share a kernel, and the planner makes sure that it may."""
