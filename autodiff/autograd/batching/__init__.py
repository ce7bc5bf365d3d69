"""`vmap`: a function of one example, run for a batch of them in each operation.

`level` takes each primitive as it runs, `storages` hides the examples' dimension, `rules` has each primitive's batched
form, and `gradients` joins the call to the graph outside. `scanning` and `steps` do the same for `scan`, whose
examples come one after another.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from autodiff.autograd.batching.gradients import given_out, roots_of, taken_in
from autodiff.autograd.batching.level import Level
from autodiff.base import trees
from autodiff.base.variants import Paired, paired_if, unpaired
from autodiff.functions.generator import get_rng_state, set_rng_state
from autodiff.functions.shapes import cat
from autodiff.tape import mutation
from dispatch.errors import ArgumentError, DTypeError, ShapeError
from dispatch.tensor import DispatchTensor
from dispatch.wording import type_name

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor

_RANDOMNESS = ("error", "different", "same")


def vmap(
    func: Callable[..., Any],
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: str = "error",
    *,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """A function that gives what `func` gives for each slice of its arguments along `in_dims`, stacked at `out_dims`.

    Both are a dimension, None for what the examples share, or containers of those nested like the arguments or the
    results. Keywords are shared. With `chunk_size`, only so many examples run at a time, which saves memory.
    """
    if randomness not in _RANDOMNESS:
        raise ArgumentError(f"vmap: randomness must be one of {_RANDOMNESS}, not {randomness!r}")
    if chunk_size is not None and (type(chunk_size) is not int or chunk_size < 1):
        raise ArgumentError(f"vmap: chunk_size must be a positive integer or None, not {chunk_size!r}")

    @functools.wraps(func, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves = trees.leaves(args)
        dims = _dims_for(args, in_dims, "in_dims")
        batches = {n: _examples_first(leaves[n], dim) for n, dim in enumerate(dims) if dim is not None}

        def of_examples(examples: dict[int, Tensor]) -> Any:
            return func(*trees.filled(args, [examples.get(n, x) for n, x in enumerate(leaves)]), **kwargs)

        if chunk_size is None or _size_of(batches) <= chunk_size:
            return _mapped(of_examples, batches, out_dims, randomness)
        return _in_chunks(of_examples, batches, out_dims, randomness, chunk_size)

    return mapped


def _dims_for(tree: Any, dims: Any, role: str) -> list[int | None]:
    """A dimension or None for each leaf of `tree`. One that is given for a container applies to all its leaves."""
    if dims is None or type(dims) is int:
        return [dims] * len(trees.leaves(tree))
    if isinstance(tree, dict) and isinstance(dims, dict) and tree.keys() == dims.keys():
        return [dim for key, branch in tree.items() for dim in _dims_for(branch, dims[key], role)]
    if isinstance(dims, tuple | list) and len(dims) == len(
        branches := tree if isinstance(tree, tuple | list) else [tree]
    ):
        return [dim for branch, part in zip(branches, dims) for dim in _dims_for(branch, part, role)]
    nesting = trees.mapped(lambda _: ..., tree)
    raise ArgumentError(f"vmap: {role}={dims!r} must be a dimension, None, or nested like {nesting!r}")


def _examples_first(x: Any, dim: int) -> Tensor:
    if not isinstance(x, DispatchTensor):
        raise DTypeError(f"vmap: cannot map over a {type(x).__name__}; make it a tensor, or give it an in_dim of None")
    if not -x.ndim <= dim < x.ndim:
        raise ShapeError(f"vmap: a {x.layout} has no dimension {dim} to map over; give it an in_dim of None")
    return x.movedim(dim, 0) if dim else x  # type: ignore[attr-defined, return-value]


def _size_of(batches: dict[int, Tensor]) -> int:
    sizes = [x.shape[0] for x in batches.values()]
    if not sizes:
        raise ArgumentError("vmap: needs a tensor to map over, among the positional arguments")
    if len(set(sizes)) > 1:
        raise ShapeError(f"vmap: the mapped dimensions must have one size, but have {sizes}")
    return sizes[0]


def _mapped(function: Callable[[Any], Any], batches: dict[int, Tensor], out_dims: Any, randomness: str) -> Any:
    """Complex arguments and results go in and out as their pairs."""
    are_complex: list[bool] = []

    def on_reals(examples: dict[int, Tensor]) -> Any:
        answer = function({n: paired_if(isinstance(batches[n], Paired), x) for n, x in examples.items()})
        are_complex.extend(isinstance(x, Paired) for x in trees.leaves(answer))
        return trees.mapped(unpaired, answer)

    answer = _mapped_reals(on_reals, {n: unpaired(x) for n, x in batches.items()}, out_dims, randomness)
    leaves = map(paired_if, are_complex, trees.leaves(answer))
    return trees.filled(answer, map(_placed, leaves, _dims_for(answer, out_dims, "out_dims")))


def _mapped_reals(function: Callable[[Any], Any], batches: dict[int, Tensor], out_dims: Any, randomness: str) -> Any:
    level = Level(_size_of(batches), randomness)
    examples = {n: taken_in(level, x) for n, x in batches.items()}
    contexts = {n: x.context for n, x in examples.items()}
    with level.entered():
        answer = function(examples)
        leaves, dims = trees.leaves(answer), _dims_for(answer, out_dims, "out_dims")
        stacked = [n for n, (x, dim) in enumerate(zip(leaves, dims)) if _is_stacked(level, x, dim)]
        written = [n for n, x in examples.items() if x.context is not contexts[n] and x.grad_fn is not None]
        outputs = [leaves[n] for n in stacked] + [examples[n] for n in written]
        roots = roots_of(outputs)
    results = given_out(level, outputs, roots)
    for n, result in zip(written, results[len(stacked) :]):  # the values are there already, but not their history
        mutation.check_writable(batches[n], "vmap")
        mutation.record_write(batches[n], result.context, "vmap")
    for n, result in zip(stacked, _apart(results, batches)):
        leaves[n] = result
    return trees.filled(answer, leaves)


def _is_stacked(level: Level, x: Any, dim: int | None) -> bool:
    if not isinstance(x, DispatchTensor):
        if x is not None and dim is not None:
            raise DTypeError(
                f"vmap: the function returned a {type_name(x)}; return tensors, or give it an out_dim of None"
            )
        return False
    if dim is None and level.is_batched(x):
        raise ArgumentError(f"vmap: out_dims is None for a {x.layout} that depends on the examples")
    return True


def _apart(results: list[Tensor], batches: dict[int, Tensor]) -> list[Tensor]:
    """Clone each result that shares memory with an argument or another result, since autograd cannot see the alias."""
    taken, apart = {x.storage for x in batches.values()}, []
    for x in results:
        apart.append(x.clone() if x.storage in taken else x)
        taken.add(x.storage)
    return apart


def _placed(result: Any, dim: int | None) -> Any:
    if result is None or dim is None:
        return result[0] if isinstance(result, DispatchTensor) else result  # type: ignore[index]
    if not -result.ndim <= dim < result.ndim:
        raise ShapeError(f"vmap: out_dims={dim} is out of range for results that stack to a {result.layout}")
    return result.movedim(0, dim) if dim else result


def _in_chunks(function: Any, batches: dict[int, Tensor], out_dims: Any, randomness: str, size: int) -> Any:
    state, answers = get_rng_state() if randomness == "same" else None, []
    for start in range(0, _size_of(batches), size):
        if state is not None:
            set_rng_state(state)
        answers.append(
            _mapped(function, {n: x[start : start + size] for n, x in batches.items()}, out_dims, randomness)
        )
    columns = zip(_dims_for(answers[0], out_dims, "out_dims"), zip(*map(trees.leaves, answers)))
    return trees.filled(answers[0], [x[0] if dim is None or x[0] is None else cat(x, dim) for dim, x in columns])
