"""Finds the Python values that a function depends on, and those that it changes."""
