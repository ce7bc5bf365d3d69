"""Optimizers, and schedules for their learning rates."""

from autodiff.missing import explain_missing
from autodiff.optim import lr_scheduler
from autodiff.optim.adam import Adam, AdamW
from autodiff.optim.adaptive import Adadelta, Adagrad, RMSprop
from autodiff.optim.lbfgs import LBFGS
from autodiff.optim.optimizer import Optimizer
from autodiff.optim.sgd import SGD

__all__ = ["LBFGS", "SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Optimizer", "RMSprop", "lr_scheduler"]

__getattr__ = explain_missing(__name__)
