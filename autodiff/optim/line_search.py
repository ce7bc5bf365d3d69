"""A step length that meets the strong Wolfe conditions: bracket it, then narrow the bracket.

These are algorithms 3.5 and 3.6 of Nocedal and Wright's Numerical Optimization.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from autodiff.tensor_class import Tensor

_DECREASE, _CURVATURE = 1e-4, 0.9


class Point(NamedTuple):
    """The function at a distance `t` along the line. `slope` is its derivative along the line."""

    t: float
    loss: float
    slope: float
    grad: Tensor


def _cubic_minimum(a: Point, b: Point, low: float, high: float) -> float:
    """Where in [low, high] the cubic through two points is least, or the middle if it has no minimum."""
    a, b = (a, b) if a.t <= b.t else (b, a)
    try:
        bend = a.slope + b.slope - 3 * (a.loss - b.loss) / (a.t - b.t)
        root = math.sqrt(bend * bend - a.slope * b.slope)
        t = b.t - (b.t - a.t) * (b.slope + root - bend) / (b.slope - a.slope + 2 * root)
    except (ValueError, ZeroDivisionError):
        t = math.nan
    return (low + high) / 2 if math.isnan(t) else min(max(t, low), high)


class LineSearch:
    """One search from `start`. It gives up after `budget` tries beyond the first, or at a width of `resolution`."""

    def __init__(self, probe: Callable[[float], Point], start: Point, budget: int, resolution: float) -> None:
        self._probe, self._start, self._budget, self._resolution = probe, start, budget, resolution

    def run(self, t: float) -> Point:
        """The point found, trying `t` first."""
        previous, point = self._start, self._probe(t)
        for tries in range(self._budget):
            if self._too_high(point) or (tries > 1 and point.loss >= previous.loss):
                return self._narrow(previous, point, tries)
            if self._flat(point):
                return point
            if point.slope >= 0:
                return self._narrow(previous, point, tries)
            t = _cubic_minimum(previous, point, point.t + 0.01 * (point.t - previous.t), 10 * point.t)
            previous, point = point, self._probe(t)
        return point if point.loss < self._start.loss else self._start

    def _too_high(self, point: Point) -> bool:
        return not point.loss <= self._start.loss + _DECREASE * point.t * self._start.slope  # NaN is too high

    def _flat(self, point: Point) -> bool:
        return abs(point.slope) <= -_CURVATURE * self._start.slope

    def _narrow(self, best: Point, other: Point, tries: int) -> Point:
        if other.loss < best.loss:
            best, other = other, best
        crept = False
        for _ in range(tries, self._budget):
            low, high = sorted((best.t, other.t))
            if high - low < self._resolution:
                break
            t, margin = _cubic_minimum(best, other, low, high), 0.1 * (high - low)
            near_end = min(t - low, high - t) < margin
            if near_end and (crept or t in (low, high)):  # twice near an end would barely shrink the bracket
                t, near_end = min(max(t, low + margin), high - margin), False
            crept, point = near_end, self._probe(t)
            if self._too_high(point) or point.loss >= best.loss:
                best, other = (point, best) if point.loss < best.loss else (best, point)
            elif self._flat(point):
                return point
            else:
                best, other = point, best if point.slope * (other.t - best.t) >= 0 else other
        return best
