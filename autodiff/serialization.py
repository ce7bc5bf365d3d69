"""Lets `load` make chosen classes from a PyTorch checkpoint, without trusting the file with any other code."""

from autodiff.base.missing import explain_missing
from autodiff.saving.pytorch.vouched import add_safe_globals, clear_safe_globals, get_safe_globals, safe_globals

__all__ = ["add_safe_globals", "clear_safe_globals", "get_safe_globals", "safe_globals"]

__getattr__ = explain_missing(__name__)
