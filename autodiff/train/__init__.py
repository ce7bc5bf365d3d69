"""A training loop, for those who want one."""

from autodiff.train.history import History
from autodiff.train.loop import fit
from autodiff.train.steps import accuracy

__all__ = ["History", "accuracy", "fit"]
