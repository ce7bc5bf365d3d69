"""Optimizers, and schedules for their learning rates."""

from autodiff.base.missing import explain_missing
from autodiff.optim import lr_scheduler, swa_utils
from autodiff.optim.adam import Adam, AdamW
from autodiff.optim.adam_variants import Adamax, NAdam, RAdam, SparseAdam
from autodiff.optim.adaptive import Adadelta, Adafactor, Adagrad, RMSprop, Rprop
from autodiff.optim.lbfgs import LBFGS
from autodiff.optim.muon import Muon
from autodiff.optim.optimizer import Optimizer
from autodiff.optim.sgd import ASGD, SGD

__all__ = [
    "ASGD", "LBFGS", "SGD", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "Muon", "NAdam", "Optimizer",
    "RAdam", "RMSprop", "Rprop", "SparseAdam", "lr_scheduler", "swa_utils",
]  # fmt: skip

__getattr__ = explain_missing(__name__)
