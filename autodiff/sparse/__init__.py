"""Sparse tensors, and their products with dense ones."""

from autodiff.base.missing import explain_missing
from autodiff.sparse.creation import DoubleTensor, FloatTensor, LongTensor
from autodiff.sparse.functions import addmm, mm, sum
from autodiff.sparse.tensor import SparseTensor

__all__ = ["DoubleTensor", "FloatTensor", "LongTensor", "SparseTensor", "addmm", "mm", "sum"]

__getattr__ = explain_missing(__name__)
