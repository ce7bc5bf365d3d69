"""Buckets a `PackedSequence` into a few padded batches, since a fused kernel runs every sequence for every step."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np


class Rectangles(NamedTuple):
    """Padded batches for consecutive steps. A new one starts when half of the sequences in the last have ended.

    So under half of each is padding. A *place* is one sequence at one step, numbered through all the batches in turn.
    For the backward direction each sequence is reversed, so that all still start at the first step.
    """

    shapes: list[tuple[int, int]]  # each batch's number of steps and of sequences
    rows: np.ndarray  # for each place, its row of the packed data, or the row after the last for padding
    places: np.ndarray  # the place of each row of the packed data
    last_places: np.ndarray  # the place of each sequence's last step

    @classmethod
    def of(cls, batch_sizes: list[int], backwards: bool) -> Rectangles:
        sizes, widths = np.array(batch_sizes), batch_sizes.copy()
        for step in range(1, len(widths)):
            widths[step] = widths[step - 1] if 2 * batch_sizes[step] > widths[step - 1] else batch_sizes[step]
        lengths = (sizes > np.arange(sizes[0])[:, None]).sum(1)
        steps, sequences = np.nonzero(np.arange(sizes[0]) < sizes[:, None])  # each packed row's step and sequence
        first_places = np.cumsum(widths) - widths  # the first place of each step
        places = first_places[lengths[sequences] - 1 - steps if backwards else steps] + sequences
        rows = np.full(sum(widths), len(places))
        rows[places] = np.arange(len(places))
        shapes = [(widths.count(width), width) for width in dict.fromkeys(widths)]
        return cls(shapes, rows, places, first_places[lengths - 1] + np.arange(sizes[0]))
