"""Losses that hold the last layer of their classifier."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from autodiff.functions.arguments import as_ints, require
from autodiff.functions.shapes import cat
from autodiff.nn import functional as F
from autodiff.nn.functional.arguments import require_shape
from autodiff.nn.modules.container import ModuleList, Sequential
from autodiff.nn.modules.linear import Linear
from autodiff.nn.modules.loss.criteria import _WeightedLoss
from autodiff.nn.modules.module import Module
from autodiff.tensor_class import Tensor
from dispatch.devices import DeviceLike
from dispatch.dtypes import DType
from dispatch.errors import ArgumentError, ShapeError


class LinearCrossEntropyLoss(_WeightedLoss):
    """`functional.linear_cross_entropy`, with a `Linear` of its own."""

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        out_features: Sequence[int] = (),
        bias: bool = False,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
        reduction: str = "mean",
        weight: Tensor | None = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        options: Any = None,
    ) -> None:
        require_shape("LinearCrossEntropyLoss", "weight", weight, (num_classes,))
        super().__init__(weight, reduction=reduction)
        self.num_classes, self.out_features, self.options = num_classes, tuple(out_features), options
        self.ignore_index, self.label_smoothing = ignore_index, label_smoothing
        self.linear = Linear(in_features, num_classes * math.prod(out_features), bias, device, dtype)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        shape, bias = (self.num_classes, *self.out_features), self.linear.bias
        return F.linear_cross_entropy(
            input,
            self.linear.weight.unflatten(0, shape),
            target,
            linear_bias=None if bias is None else bias.reshape(shape),
            weight=self.weight,
            reduction=self.reduction,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            options=self.options,
        )


class TargetLikelihood(NamedTuple):
    """The log probability of each target, and minus their mean."""

    output: Tensor
    loss: Tensor


class AdaptiveLogSoftmaxWithLoss(Module):
    """The adaptive softmax of Grave and others (2017), for classes sorted from common to rare.

    The head scores the classes before the first cutoff, and one cluster for each later stretch. A cluster's own classes
    are scored through a narrower projection, and only for the samples whose target is among them.
    """

    def __init__(
        self,
        in_features: int,
        n_classes: int,
        cutoffs: Sequence[int],
        div_value: float = 4.0,
        head_bias: bool = False,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        edges = [*as_ints(list(cutoffs)), n_classes]
        if len(edges) < 2 or any(low >= high for low, high in itertools.pairwise([0, *edges])) or div_value <= 0:
            raise ArgumentError(
                f"AdaptiveLogSoftmaxWithLoss needs cutoffs that rise from above 0 to below n_classes={n_classes}, "
                f"and a positive div_value; got {edges[:-1]} and {div_value}"
            )
        self.in_features, self.n_classes, self.cutoffs = in_features, n_classes, edges
        self.div_value, self.head_bias = div_value, head_bias
        self.shortlist_size, self.n_clusters, self.head_size = edges[0], len(edges) - 1, edges[0] + len(edges) - 1
        self.head, self.tail = Linear(in_features, self.head_size, head_bias, device, dtype), ModuleList()
        for depth, (low, high) in enumerate(itertools.pairwise(edges), 1):
            sizes = (in_features, int(in_features // div_value**depth), high - low)
            self.tail.append(Sequential(*(Linear(*pair, False, device, dtype) for pair in itertools.pairwise(sizes))))

    def reset_parameters(self) -> None:
        """Give the parameters new starting values."""
        for layer in (self.head, *itertools.chain(*self.tail)):
            layer.reset_parameters()

    def forward(self, input_: Tensor, target_: Tensor) -> TargetLikelihood:
        if input_.ndim not in (1, 2) or target_.shape != input_.shape[:-1]:
            raise ShapeError(
                f"AdaptiveLogSoftmaxWithLoss takes (batch, features) and (batch), not {input_.layout} and "
                f"{target_.layout}"
            )
        x, target = input_.reshape(target_.numel(), input_.shape[-1]), target_.flatten()
        require((target >= 0) & (target < self.n_classes), f"a target must be one of the {self.n_classes} classes")
        in_head, output = target, x.new_zeros(len(x))
        for n, (low, high) in enumerate(itertools.pairwise(self.cutoffs)):
            rows = ((target >= low) & (target < high)).nonzero().flatten()
            if len(rows):
                within = -F.cross_entropy(self.tail[n](x[rows]), target[rows] - low, reduction="none")
                in_head = in_head.index_fill(0, rows, self.shortlist_size + n)
                output = output.index_copy(0, rows, within)
        output = output - F.cross_entropy(self.head(x), in_head, reduction="none")
        return TargetLikelihood(output.reshape(target_.shape), -output.mean())

    def log_prob(self, input: Tensor) -> Tensor:
        """The log probability of every class."""
        common, clusters = self.head(input).log_softmax(-1).split([self.shortlist_size, self.n_clusters], -1)
        rare = [tail(input).log_softmax(-1) + cluster for tail, cluster in zip(self.tail, clusters.split(1, -1))]
        return cat([common, *rare], -1)

    def predict(self, input: Tensor) -> Tensor:
        """The likeliest class."""
        return self.log_prob(input).argmax(-1)
