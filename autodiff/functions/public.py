"""The functions that `autodiff` exports."""

from autodiff.functions.conversion import clone, detach
from autodiff.functions.creation import arange, full, full_like, ones, ones_like, tensor, zeros, zeros_like
from autodiff.functions.generator import Generator, default_generator
from autodiff.functions.linalg import matmul
from autodiff.functions.pointwise import exp, maximum, minimum, relu, sigmoid, tanh, where
from autodiff.functions.shapes import cat, stack
