"""`_foreach_add_` and its like: one operation on each tensor of a list, as optimizers and moving averages write it.

They are plain loops. Lazy mode and `compile` pack the independent kernels into few launches.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from autodiff.functions import conversion, indexing, pointwise, reductions
from autodiff.functions.arguments import MemoryFormat
from autodiff.functions.updates import in_place
from dispatch.dtypes import DType
from dispatch.errors import ArgumentError, DTypeError, ShapeError
from dispatch.tensor import DispatchTensor

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor

Tensors = Sequence["Tensor"]
Operands = Any  # a list of tensors or of numbers, or one number or 0-d tensor for all
Mapped = Callable[..., tuple["Tensor", ...]]
Updating = Callable[..., Tensors]

# PyTorch names an operand after its kind, so one operand has several keywords.
_OPERAND_KEYWORDS = ("tensor1", "tensor2", "tensors1", "other", "exponent", "weight", "weights", "scalar", "scalars")


def _listed(name: str, tensors: Any) -> Tensors:
    if not isinstance(tensors, list | tuple) or not all(isinstance(x, DispatchTensor) for x in tensors):
        raise DTypeError(f"{name} takes a list or a tuple of tensors, not this {type(tensors).__name__}")
    if not tensors:
        raise ArgumentError(f"{name} needs at least one tensor")
    return tensors


def _column(name: str, operand: Any, count: int) -> Sequence[Any]:
    """An operand for each tensor: the items of a list, or one number or 0-d tensor repeated."""
    if isinstance(operand, DispatchTensor) and operand.ndim:
        raise ShapeError(f"{name}: a tensor that serves the whole list must be 0-d, not a {operand.layout}")
    if not isinstance(operand, list | tuple):
        return [operand] * count
    if len(operand) != count:
        raise ArgumentError(f"{name}: the lists must have one length, not {count} and {len(operand)}")
    return operand


def _rows(name: str, tensors: Any, *operands: Any) -> list[tuple[Any, ...]]:
    """Each tensor with its operands. The lists are checked before anything is written."""
    count = len(_listed(name, tensors))
    return list(zip(tensors, *(_column(name, x, count) for x in operands)))


def _both(stem: str, function: Callable[..., Tensor]) -> tuple[Mapped, Updating]:
    """The form of a function for lists, and the form that writes over the first list."""
    name, update = f"_foreach_{stem}", in_place(function)

    def each(name: str, one: Callable[..., Tensor], self: Tensors, operands: Any, options: Any) -> tuple[Tensor, ...]:
        named = [options.pop(key) for key in _OPERAND_KEYWORDS if key in options]
        return tuple([one(*row, **options) for row in _rows(name, self, *operands, *named)])

    def mapped(self: Tensors, *operands: Operands, **options: Any) -> tuple[Tensor, ...]:
        return each(name, function, self, operands, options)

    def updating(self: Tensors, *operands: Operands, **options: Any) -> Tensors:
        each(f"{name}_", update, self, operands, options)
        return self

    mapped.__name__, mapped.__doc__ = name, f"`{stem}` of each tensor in a list."
    updating.__name__, updating.__doc__ = f"{name}_", f"`{stem}` of each tensor in a list, in place."
    return mapped, updating


def _with_factors(stem: str, function: Callable[..., Tensor]) -> tuple[Mapped, Updating]:
    """The forms of `addcmul` or `addcdiv`, whose factors may also come as a vector."""

    def scaled(input: Tensor, tensor1: Tensor, tensor2: Tensor, factor: Any) -> Tensor:
        return function(input, tensor1, tensor2, value=factor)

    def spread(form: Any) -> Any:
        def call(self: Tensors, tensor1: Tensors, tensor2: Tensors, value: Any = 1, *, scalars: Any = None) -> Any:
            factors: Any = value if scalars is None else scalars
            is_vector = getattr(factors, "ndim", 0) == 1
            return form(self, tensor1, tensor2, list(factors) if is_vector else factors)

        call.__name__, call.__doc__ = form.__name__, form.__doc__
        return call

    scaled.__name__ = stem
    mapped, updating = _both(stem, scaled)
    return spread(mapped), spread(updating)


_foreach_abs, _foreach_abs_ = _both("abs", pointwise.abs)
_foreach_acos, _foreach_acos_ = _both("acos", pointwise.acos)
_foreach_asin, _foreach_asin_ = _both("asin", pointwise.asin)
_foreach_atan, _foreach_atan_ = _both("atan", pointwise.atan)
_foreach_ceil, _foreach_ceil_ = _both("ceil", pointwise.ceil)
_foreach_cos, _foreach_cos_ = _both("cos", pointwise.cos)
_foreach_cosh, _foreach_cosh_ = _both("cosh", pointwise.cosh)
_foreach_erf, _foreach_erf_ = _both("erf", pointwise.erf)
_foreach_erfc, _foreach_erfc_ = _both("erfc", pointwise.erfc)
_foreach_exp, _foreach_exp_ = _both("exp", pointwise.exp)
_foreach_expm1, _foreach_expm1_ = _both("expm1", pointwise.expm1)
_foreach_floor, _foreach_floor_ = _both("floor", pointwise.floor)
_foreach_frac, _foreach_frac_ = _both("frac", pointwise.frac)
_foreach_lgamma, _foreach_lgamma_ = _both("lgamma", pointwise.lgamma)
_foreach_log, _foreach_log_ = _both("log", pointwise.log)
_foreach_log10, _foreach_log10_ = _both("log10", pointwise.log10)
_foreach_log1p, _foreach_log1p_ = _both("log1p", pointwise.log1p)
_foreach_log2, _foreach_log2_ = _both("log2", pointwise.log2)
_foreach_neg, _foreach_neg_ = _both("neg", pointwise.neg)
_foreach_reciprocal, _foreach_reciprocal_ = _both("reciprocal", pointwise.reciprocal)
_foreach_round, _foreach_round_ = _both("round", pointwise.round)
_foreach_rsqrt, _foreach_rsqrt_ = _both("rsqrt", pointwise.rsqrt)
_foreach_sigmoid, _foreach_sigmoid_ = _both("sigmoid", pointwise.sigmoid)
_foreach_sign, _foreach_sign_ = _both("sign", pointwise.sign)
_foreach_sin, _foreach_sin_ = _both("sin", pointwise.sin)
_foreach_sinh, _foreach_sinh_ = _both("sinh", pointwise.sinh)
_foreach_sqrt, _foreach_sqrt_ = _both("sqrt", pointwise.sqrt)
_foreach_tan, _foreach_tan_ = _both("tan", pointwise.tan)
_foreach_tanh, _foreach_tanh_ = _both("tanh", pointwise.tanh)
_foreach_trunc, _foreach_trunc_ = _both("trunc", pointwise.trunc)
_foreach_add, _foreach_add_ = _both("add", pointwise.add)
_foreach_sub, _foreach_sub_ = _both("sub", pointwise.sub)
_foreach_mul, _foreach_mul_ = _both("mul", pointwise.mul)
_foreach_div, _foreach_div_ = _both("div", pointwise.div)
_foreach_lerp, _foreach_lerp_ = _both("lerp", pointwise.lerp)
_foreach_clamp_min, _foreach_clamp_min_ = _both("clamp_min", pointwise.clamp_min)
_foreach_clamp_max, _foreach_clamp_max_ = _both("clamp_max", pointwise.clamp_max)
_foreach_maximum, _foreach_maximum_ = _both("maximum", pointwise.maximum)
_foreach_minimum, _foreach_minimum_ = _both("minimum", pointwise.minimum)
_foreach_addcmul, _foreach_addcmul_ = _with_factors("addcmul", pointwise.addcmul)
_foreach_addcdiv, _foreach_addcdiv_ = _with_factors("addcdiv", pointwise.addcdiv)
_powers, _foreach_pow_ = _both("pow", pointwise.pow)


def _foreach_pow(self: Tensors | float, exponent: Operands) -> tuple[Tensor, ...]:
    """`pow` of each tensor in a list, or of one number to each power in a list."""
    if isinstance(self, int | float):
        return tuple([pointwise.pow(self, x) for x in _listed("_foreach_pow", exponent)])
    return _powers(self, exponent)


def _foreach_norm(self: Tensors, ord: float = 2, dtype: DType | None = None) -> tuple[Tensor, ...]:
    """The norm of each tensor in a list, taken as a vector."""
    return tuple([reductions.vector_norm(x, ord, dtype=dtype) for x in _listed("_foreach_norm", self)])


def _foreach_powsum(self: Tensors, ord: float = 2, dtype: DType | None = None) -> tuple[Tensor, ...]:
    """The sum of `abs(x) ** ord` for each tensor in a list."""
    return tuple([x.to(dtype=dtype).abs().pow(ord).sum() for x in _listed("_foreach_powsum", self)])


def _foreach_max(self: Tensors) -> tuple[Tensor, ...]:
    """The greatest element of each tensor in a list."""
    return tuple([x.max() for x in _listed("_foreach_max", self)])


def _foreach_clone(self: Tensors, *, memory_format: MemoryFormat | None = None) -> tuple[Tensor, ...]:
    """A copy of each tensor in a list."""
    return tuple([conversion.clone(x, memory_format=memory_format) for x in _listed("_foreach_clone", self)])


def _foreach_copy_(self: Tensors, src: Tensors, non_blocking: bool = False) -> Tensors:
    """Overwrite each tensor in a list with the one at its position in `src`."""
    for target, source in _rows("_foreach_copy_", self, _listed("_foreach_copy_", src)):
        indexing.copy_(target, source)
    return self


def _foreach_zero_(self: Tensors) -> Tensors:
    """Fill each tensor in a list with zeros."""
    for x in _listed("_foreach_zero_", self):
        indexing.zero_(x)
    return self


__all__ = [name for name in globals() if name.startswith("_foreach_")]
