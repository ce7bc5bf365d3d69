"""Connectionist temporal classification (Graves and others, 2006).

A target of L labels has 2L + 1 states: its labels, with a blank before, between and after them. The forward algorithm
sums, in log space and one frame at a time, the probabilities of all paths that end in each state. From one frame to the
next a path stays, moves on by one, or skips the blank between two different labels. Every sequence of the batch takes
every step, and one that has ended keeps its sums, so no length is read on the host.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from autodiff.functions.arguments import require
from autodiff.functions.creation import arange, as_tensor
from autodiff.functions.pointwise import maximum, where
from autodiff.functions.shapes import pad_dims, stack
from autodiff.nn.checks import checks_settings
from autodiff.nn.functional.arguments import widened
from autodiff.nn.functional.loss import reduced
from autodiff.nn.mistakes import takes_tensors
from autodiff.tape.composites import composite
from autodiff.tensor_class import Tensor
from dispatch import execute
from dispatch.errors import ArgumentError, DTypeError, ShapeError

Lengths = Tensor | Sequence[int] | int


@takes_tensors
@checks_settings
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """Minus the log probability of all alignments of each target with log probabilities (time, batch, classes).

    `targets` is padded, (batch, longest), or all of them end to end. `"mean"` first divides each loss by its target's
    length. A target that cannot be aligned has an infinite loss, or with `zero_infinity` none.
    """
    if log_probs.ndim not in (2, 3) or 0 in log_probs.shape:
        raise ShapeError(f"ctc_loss takes log probabilities (time, batch, classes), not a {log_probs.layout}")
    if not 0 <= blank < log_probs.shape[-1]:
        raise ArgumentError(f"ctc_loss: blank={blank} is not one of the {log_probs.shape[-1]} classes")
    logs = widened(log_probs if log_probs.ndim == 3 else log_probs.unsqueeze(1), "ctc_loss")
    frames, lengths = _lengths("input_lengths", input_lengths, logs), _lengths("target_lengths", target_lengths, logs)
    losses = _losses(logs, _padded(targets.to(logs.device), lengths, target_lengths), frames, lengths, blank)
    if zero_infinity:
        losses = where(losses == math.inf, 0, losses)
    if reduction == "mean":
        losses = losses / lengths.clamp_min(1)
    return reduced(losses if log_probs.ndim == 3 else losses.select(0, 0), reduction, log_probs.dtype)


def _lengths(name: str, given: Lengths, logs: Tensor) -> Tensor:
    lengths = as_tensor(given, device=logs.device)
    if lengths.numel() != logs.shape[1]:
        raise ShapeError(
            f"ctc_loss: {name} has {lengths.numel()} elements, but the log probabilities (time, batch, classes) are a "
            f"{logs.layout}; if their batch comes first, use .transpose(0, 1)"
        )
    if lengths.is_floating_point():
        raise DTypeError(f"ctc_loss: {name} must be integers, not a {lengths.layout}; convert them with .long()")
    return lengths.long().flatten()


def _padded(targets: Tensor, lengths: Tensor, given: Lengths) -> Tensor:
    """The targets as (batch, longest)."""
    if targets.ndim == 2 and len(targets) == len(lengths):
        return targets
    if targets.ndim != 1:
        raise ShapeError(f"ctc_loss: targets must be ({len(lengths)}, longest) or a vector, not a {targets.layout}")
    if len(lengths) == 1:
        return targets.unsqueeze(0)
    if isinstance(given, Tensor):
        given = execute.to_host(given, "ctc_loss of joined targets", "Pad them to (batch, longest)").ravel().tolist()
    counts: Sequence[int] = given  # type: ignore[assignment]
    if min(counts) < 0 or sum(counts) != len(targets):
        raise ShapeError(f"ctc_loss: target_lengths {list(counts)} do not add up to a {targets.layout}")
    places = (lengths.cumsum(0) - lengths).unsqueeze(1) + arange(max(counts), device=targets.device)
    return targets[places.clamp_max(len(targets) - 1)]


def _share(g: Tensor, term: Tensor, total: Tensor) -> Tensor:
    return g * (term - where(total == -math.inf, 0, total)).exp()


@composite(
    a=lambda g, a, out: _share(g, a, out), b=lambda g, b, out: _share(g, b, out), c=lambda g, c, out: _share(g, c, out)
)
def _log_sum(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """`logsumexp` of three. Where all are -inf, as in a state that no path has reached, the gradient is zero."""
    peak = maximum(maximum(a, b), c)
    peak = where(peak == -math.inf, 0, peak)
    return ((a - peak).exp() + (b - peak).exp() + (c - peak).exp()).log() + peak


def _behind(x: Tensor, steps: int, fill: float = -math.inf) -> Tensor:
    """For each state, the value of the one `steps` before it."""
    return pad_dims(x, ((0, 0, 0), (steps, 0, 0)), fill).narrow(1, 0, x.shape[1])


def _states(targets: Tensor, lengths: Tensor, blank: int, classes: int) -> Tensor:
    """The class of each state. Past a target's end they are all blank."""
    longest = targets.shape[1]
    require((lengths >= 0) & (lengths <= longest), f"ctc_loss: target_lengths must be from 0 to {longest}")
    labels, counts = targets.long(), arange(longest, device=targets.device) < lengths.unsqueeze(1)
    is_label = (labels == targets) & (labels >= 0) & (labels < classes) & (labels != blank)
    require(is_label | ~counts, f"ctc_loss: a target must hold classes below {classes}, other than the blank, {blank}")
    labels = where(counts & is_label, labels, blank)
    pairs = stack([labels.new_full(labels.shape, blank), labels], 2).flatten(1)
    return pad_dims(pairs, ((0, 0, 0), (0, 1, 0)), blank)


@composite()
def _losses(logs: Tensor, targets: Tensor, frames: Tensor, lengths: Tensor, blank: int) -> Tensor:
    (time, batch, classes), device = logs.shape, logs.device
    require((frames >= 0) & (frames <= time), f"ctc_loss: input_lengths must be from 0 to the {time} time steps")
    states = _states(targets, lengths, blank, classes)
    may_skip = states != _behind(states, 2, blank)
    is_running = (arange(time, device=device).unsqueeze(1) < frames).unsqueeze(2)
    place = arange(states.shape[1], device=device)
    sums = where(place == 0, logs.new_zeros(batch, 1), -math.inf)
    last, levels = 2 * lengths.clamp(0, targets.shape[1]).unsqueeze(1), []
    emissions = where(place <= last, logs.gather(2, states.expand(time, *states.shape)), -math.inf)
    for emitted, runs in zip(emissions.unbind(0), is_running.unbind(0)):
        arriving = _log_sum(sums, _behind(sums, 1), where(may_skip, _behind(sums, 2), -math.inf))
        sums = where(runs, arriving + emitted, sums)
        # The sums are kept near zero, or on a long sequence their rounding would show in the gradient.
        peak = sums.detach().amax(1, True)
        levels.append(where(peak == -math.inf, 0, peak))
        sums = sums - levels[-1]
    on_blank, on_label = sums.gather(1, last), _behind(sums, 1).gather(1, last)
    ending = _log_sum(on_blank, on_label, on_blank.new_full(on_blank.shape, -math.inf))
    losses = -(ending + stack(levels).sum(0)).select(1, 0)
    # PyTorch's gradient includes the gradient of each frame's total probability; a preceding `log_softmax` cancels it.
    mass = where(is_running, logs, -math.inf).exp().sum((0, 2))
    return where(losses == math.inf, math.inf, _with_gradient_of(losses, mass))


@composite(value=lambda g: g, other=lambda g: g)
def _with_gradient_of(value: Tensor, other: Tensor) -> Tensor:
    return value.clone()
