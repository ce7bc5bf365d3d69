"""`einsum` and `tensordot`, as matrix products."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from autodiff.functions.arguments import as_dim, as_int, as_ints, require_tensors
from autodiff.functions.decorators import rounded_once
from autodiff.functions.linalg.products import matmul
from dispatch.dtypes import promote
from dispatch.errors import ArgumentError, ShapeError, UnsupportedError

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor

Label = str | int
"""A letter, or a dimension under `...`, counted from the last as -1."""

_SUBSCRIPT = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


class _Term(NamedTuple):
    tensor: Tensor
    labels: list[Label]

    @property
    def sizes(self) -> dict[Label, int]:
        return dict(zip(self.labels, self.tensor.shape))

    def arranged(self, *groups: Sequence[Label]) -> Tensor:
        """The tensor with one dimension for each group of labels."""
        order = [self.labels.index(label) for group in groups for label in group]
        return self.tensor.permute(order).reshape([math.prod(self.sizes[label] for label in group) for group in groups])

    def summed(self, keep: set[Label]) -> _Term:
        """Summed over every label but these."""
        dims = [dim for dim, label in enumerate(self.labels) if label not in keep]
        return _Term(self.tensor.sum(dims), [label for label in self.labels if label in keep]) if dims else self


def _labels(subscript: str, under_dots: Callable[[int], int]) -> list[Label]:
    """`under_dots` says how many dimensions `...` stands for, given the number of letters."""
    match = _SUBSCRIPT.fullmatch(subscript)
    if match is None:
        raise ArgumentError(f"einsum: the subscript {subscript!r} may hold only letters and one ...")
    before, dots, after = match.groups()
    return [*before, *range(-under_dots(len(before + after)) if dots else 0, 0), *after]


def _term(subscript: str, tensor: Tensor) -> _Term:
    """An operand, with a diagonal taken for each repeated label."""
    labels = _labels(subscript, lambda letters: tensor.ndim - letters)
    if len(labels) != tensor.ndim:
        raise ShapeError(f"einsum: the subscript {subscript!r} does not fit a {tensor.layout}")
    while len(set(labels)) < len(labels):
        first, second = next(
            pair for pair in itertools.combinations(range(len(labels)), 2) if labels[pair[0]] == labels[pair[1]]
        )
        if tensor.shape[first] != tensor.shape[second]:
            raise ShapeError(
                f"einsum: {labels[first]!r} is repeated in {subscript!r} for dimensions of different sizes"
            )
        tensor = tensor.diagonal(0, first, second)
        labels = [label for dim, label in enumerate(labels) if dim not in (first, second)] + [labels[first]]
    return _Term(tensor, labels)


def _broadcast(terms: list[_Term]) -> list[_Term]:
    """Drop each dimension of size 1 whose label is longer elsewhere."""
    sizes: dict[Label, int] = {}
    for label, n in (pair for term in terms for pair in term.sizes.items() if pair[1] != 1):
        if sizes.setdefault(label, n) != n:
            name = repr(label) if isinstance(label, str) else "a dimension under ..."
            raise ShapeError(f"einsum: {name} has the sizes {sizes[label]} and {n}; they must be equal or 1")
    kept = [{label: n for label, n in term.sizes.items() if n == sizes.get(label, 1)} for term in terms]
    return [_Term(term.tensor.reshape(list(own.values())), list(own)) for term, own in zip(terms, kept)]


def _contracted(a: _Term, b: _Term, keep: set[Label]) -> _Term:
    is_alike = a.tensor.dtype is b.tensor.dtype
    a, b = a.summed(keep | set(b.labels)), b.summed(keep | set(a.labels))
    if is_alike and a.tensor.dtype is not b.tensor.dtype:  # a sum has widened one side's integers
        a, b = (_Term(term.tensor.long(), term.labels) for term in (a, b))
    shared = [label for label in a.labels if label in b.labels]
    batch, inner = [label for label in shared if label in keep], [label for label in shared if label not in keep]
    rows, columns = ([label for label in term.labels if label not in shared] for term in (a, b))
    first = [batch] if batch else []
    left, right = a.arranged(*first, rows, inner), b.arranged(*first, inner, columns)
    product, labels, sizes = matmul(left, right) if inner else left * right, batch + rows + columns, a.sizes | b.sizes
    return _Term(product.reshape([sizes[label] for label in labels]), labels)


def einsum(equation: str, *operands: Any) -> Tensor:
    """Multiply the operands and sum over the labels that the output lacks. Pairs are taken from the left."""
    if not isinstance(equation, str):
        raise UnsupportedError("einsum takes its subscripts as a string, such as 'ij,jk->ik'")
    tensors = operands[0] if len(operands) == 1 and isinstance(operands[0], tuple | list) else operands
    return _einsum(equation, *tensors)


@rounded_once
def _einsum(equation: str, *tensors: Tensor) -> Tensor:
    require_tensors("einsum", *tensors)
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if inputs.count(",") + 1 != len(tensors):
        raise ArgumentError(f"einsum: {equation!r} does not describe {len(tensors)} operands")
    terms = _broadcast([_term(subscript, x) for subscript, x in zip(inputs.split(","), tensors)])
    known = {label for term in terms for label in term.labels}
    if not arrow:
        output = "..." + "".join(sorted(letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1))
    wanted = _labels(output, lambda _: sum(isinstance(label, int) for label in known))
    if len(set(wanted)) < len(wanted) or not known.issuperset(wanted):
        raise ArgumentError(f"einsum: each label in the output of {equation!r} must be an operand's, and appear once")
    result, *rest = terms
    while rest:
        term, *rest = rest
        result = _contracted(result, term, set(wanted).union(*(later.labels for later in rest)))
    return result.summed(set(wanted)).arranged(*([label] for label in wanted))


def tensordot(a: Tensor, b: Tensor, dims: Any = 2) -> Tensor:
    """Sum products over the last `dims` dimensions of `a` and the first of `b`, or over two lists of dimensions."""
    require_tensors("tensordot", a, b)
    if not isinstance(dims, tuple | list):
        if as_int(dims) < 0:
            raise ArgumentError(f"tensordot: dims cannot be negative, got {dims}")
        dims = (range(-dims, 0), range(dims))
    left, right = ([as_dim(dim, x.ndim) for dim in as_ints((chosen,))] for x, chosen in zip((a, b), dims))
    if not len(left) == len(right) == len(set(left)) == len(set(right)):
        raise ArgumentError(f"tensordot: {dims} must name equally many dimensions of each operand, each once")
    labels: list[Label] = [left[right.index(dim)] if dim in right else a.ndim + dim for dim in range(b.ndim)]
    if any(a.shape[i] != b.shape[j] and 1 not in (a.shape[i], b.shape[j]) for i, j in zip(left, right)):
        raise ShapeError(f"tensordot: dimensions {left} of a {a.layout} do not match {right} of a {b.layout}")
    first, second = _broadcast([_Term(a, list(range(a.ndim))), _Term(b, labels)])
    return _contracted(first, second, {*first.labels, *second.labels} - set(left)).tensor.to(promote(a.dtype, b.dtype))
