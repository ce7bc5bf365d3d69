"""Pruning: a parameter `name` becomes `name_orig`, which is multiplied by the buffer `name_mask` before each call."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from autodiff.base.missing import explain_missing as _explain_missing
from autodiff.functions.arguments import as_dim
from autodiff.functions.creation import ones_like
from autodiff.functions.creation.sampling import rand_like
from autodiff.functions.shapes import cat
from autodiff.nn.modules.module import Module
from autodiff.nn.utils.parametrize import own_tensor
from autodiff.nn.utils.recomputed import RecomputedWeight
from autodiff.tape.modes import no_grad
from autodiff.tensor_class import Tensor
from dispatch.errors import ArgumentError, ShapeError, UnsupportedError

__all__ = [
    "BasePruningMethod", "CustomFromMask", "Identity", "L1Unstructured", "LnStructured", "RandomStructured",
    "RandomUnstructured", "custom_from_mask", "global_unstructured", "identity", "is_pruned", "l1_unstructured",
    "ln_structured", "random_structured", "random_unstructured", "remove",
]  # fmt: skip
__getattr__ = _explain_missing(__name__)


class _Masked(RecomputedWeight):
    def __init__(self, name: str) -> None:
        self.name = name

    def for_call(self, module: Module) -> Tensor:
        weight: Tensor = getattr(module, f"{self.name}_orig")
        return weight * getattr(module, f"{self.name}_mask").to(weight.dtype)


def _mask_of(module: Module, name: str) -> Tensor:
    is_masked = _Masked._registered(module, name)
    return getattr(module, f"{name}_mask") if is_masked else ones_like(own_tensor(module, name))


def _require_shape(what: str, given: Tensor, shape: tuple[int, ...]) -> None:
    if given.shape != shape:
        raise ShapeError(f"prune: {what} must have the parameter's shape {tuple(shape)}, not {tuple(given.shape)}")


class BasePruningMethod:
    """A way to choose what to prune. A subclass writes `compute_mask`, and says what it is shown in `PRUNING_TYPE`.

    It sees only what is left: a vector of entries if "unstructured", the slices along `self.dim` if "structured".
    """

    PRUNING_TYPE = "global"
    dim: int

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        """`default_mask`, with zeros where `t` is to be pruned."""
        raise UnsupportedError(f"{type(self).__name__} must define compute_mask")

    @no_grad()
    def _narrowed(self, scores: Tensor, mask: Tensor) -> Tensor:
        _require_shape("importance_scores", scores, mask.shape)
        left: Any = ...
        if self.PRUNING_TYPE != "global" and not mask.all():
            left = mask != 0
            if self.PRUNING_TYPE == "structured":
                dim = as_dim(self.dim, mask.ndim)
                left = (*[slice(None)] * dim, left.movedim(dim, 0).flatten(1).any(1))
        mask = mask.clone()
        mask[left] = self.compute_mask(scores[left], mask[left]).to(mask.dtype)
        return mask

    def prune(self, t: Tensor, default_mask: Tensor | None = None, importance_scores: Tensor | None = None) -> Tensor:
        """A pruned copy of a tensor."""
        scores = t if importance_scores is None else importance_scores
        _require_shape("importance_scores", scores, t.shape)
        return t * self.compute_mask(scores, ones_like(t) if default_mask is None else default_mask)

    @classmethod
    def apply(
        cls, module: Module, name: str, *args: Any, importance_scores: Tensor | None = None, **kwargs: Any
    ) -> BasePruningMethod:
        """Prune a module's parameter further, by the method that the other arguments make."""
        method, mask, hook = cls(*args, **kwargs), _mask_of(module, name), _Masked(name)
        mask = method._narrowed(getattr(module, name) if importance_scores is None else importance_scores, mask)
        if not _Masked._registered(module, name):
            module.register_parameter(f"{name}_orig", getattr(module, name))
            delattr(module, name)
            module.register_forward_pre_hook(hook)
        module.register_buffer(f"{name}_mask", mask)
        hook(module, ())
        return method


def _without_least(scores: Tensor, amount: float) -> Tensor:
    """Ones, with zeros at the least scores. A float `amount` is a fraction of them."""
    size = scores.numel()
    if not 0 <= amount <= (size if isinstance(amount, Integral) else 1):
        raise ArgumentError(f"prune: amount must be a fraction from 0 to 1, or a count up to {size}, not {amount}")
    count = int(amount) if isinstance(amount, Integral) else round(amount * size)
    least = scores.flatten().topk(count, largest=False)[1]
    return scores.new_ones(size).index_fill(0, least, 0).view(scores.shape)


class Identity(BasePruningMethod):
    """Prunes nothing."""

    PRUNING_TYPE = "unstructured"

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        """`default_mask`."""
        return default_mask


class CustomFromMask(BasePruningMethod):
    """Prunes where `mask` is zero."""

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        """The product of the two masks."""
        _require_shape("the mask", self.mask, default_mask.shape)
        return default_mask * self.mask.to(default_mask.dtype)


class _Ranking(BasePruningMethod):
    PRUNING_TYPE = "unstructured"

    def __init__(self, amount: float) -> None:
        self.amount = amount

    def _scores(self, t: Tensor) -> Tensor:
        return t.abs()

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        """`default_mask`, with `amount` more pruned."""
        return default_mask * _without_least(self._scores(t.detach()), self.amount)


class L1Unstructured(_Ranking):
    """Prunes the smallest entries."""


class RandomUnstructured(_Ranking):
    """Prunes entries at random."""

    def _scores(self, t: Tensor) -> Tensor:
        return rand_like(t)


class LnStructured(_Ranking):
    """Prunes the slices along `dim` whose `n`-norm is least."""

    PRUNING_TYPE = "structured"

    def __init__(self, amount: float, n: Any, dim: int = -1) -> None:
        self.amount, self.n, self.dim = amount, n, dim

    def _scores(self, t: Tensor) -> Tensor:
        if t.ndim < 2:
            raise ShapeError("prune: structured pruning needs two or more dimensions; use an unstructured method")
        return t.norm(self.n, [other for other in range(t.ndim) if other != as_dim(self.dim, t.ndim)], True)


class RandomStructured(LnStructured):
    """Prunes slices along `dim` at random."""

    def __init__(self, amount: float, dim: int = -1) -> None:
        super().__init__(amount, 1, dim)

    def _scores(self, t: Tensor) -> Tensor:
        return rand_like(super()._scores(t))


def identity(module: Module, name: str) -> Module:
    """Add a mask of ones, so that a pruned model's state dict can be loaded."""
    Identity.apply(module, name)
    return module


def custom_from_mask(module: Module, name: str, mask: Tensor) -> Module:
    """Prune where `mask` is zero."""
    CustomFromMask.apply(module, name, mask)
    return module


def l1_unstructured(module: Module, name: str, amount: float, importance_scores: Tensor | None = None) -> Module:
    """Prune a count, or a fraction, of the entries that are left, smallest first."""
    L1Unstructured.apply(module, name, amount, importance_scores=importance_scores)
    return module


def random_unstructured(module: Module, name: str, amount: float) -> Module:
    """Prune a count, or a fraction, of the entries that are left, at random."""
    RandomUnstructured.apply(module, name, amount)
    return module


def ln_structured(
    module: Module, name: str, amount: float, n: Any, dim: int, importance_scores: Tensor | None = None
) -> Module:
    """Prune a count, or a fraction, of the slices along `dim` that are left, least `n`-norm first."""
    LnStructured.apply(module, name, amount, n, dim, importance_scores=importance_scores)
    return module


def random_structured(module: Module, name: str, amount: float, dim: int) -> Module:
    """Prune a count, or a fraction, of the slices along `dim` that are left, at random."""
    RandomStructured.apply(module, name, amount, dim)
    return module


def global_unstructured(
    parameters: Iterable[tuple[Module, str]],
    pruning_method: type[BasePruningMethod],
    importance_scores: Mapping[tuple[Module, str], Tensor] | None = None,
    **kwargs: Any,
) -> None:
    """Prune several parameters as if they were one vector."""
    method, pairs = pruning_method(**kwargs), [(module, name) for module, name in parameters]
    if method.PRUNING_TYPE != "unstructured":
        raise ArgumentError(f"global_unstructured needs an unstructured method, not {pruning_method.__name__}")
    masks = [_mask_of(*pair) for pair in pairs]
    scores = [(importance_scores or {}).get(pair, getattr(*pair)) for pair in pairs]
    joined = method._narrowed(cat([x.flatten() for x in scores]), cat([x.flatten() for x in masks]))
    for pair, mask, part in zip(pairs, masks, joined.split([x.numel() for x in masks])):
        custom_from_mask(*pair, part.view_as(mask))


def remove(module: Module, name: str) -> Module:
    """Make the zeros permanent: `name` is a plain parameter again."""
    pruned, parameter = _Masked.unregister(module, name).for_call(module), getattr(module, f"{name}_orig")
    parameter.data = pruned.detach()
    for attribute in (name, f"{name}_orig", f"{name}_mask"):
        delattr(module, attribute)
    module.register_parameter(name, parameter)
    return module


def is_pruned(module: Module) -> bool:
    """Whether this module, or one below it, has a mask."""
    return any(isinstance(hook.function, _Masked) for x in module.modules() for hook in x._forward_pre_hooks.values())
