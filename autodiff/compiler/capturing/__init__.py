"""Runs a function once under capture, and describes all that it does."""
