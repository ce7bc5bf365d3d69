"""Captures a call as it runs, and does it again without its Python."""
