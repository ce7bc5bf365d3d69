"""The random state that decides a run: its shuffles, its dropout, and its dataset's own draws."""

from __future__ import annotations

import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from autodiff.functions.generator import Generator, default_generator

_BLOCKS_PER_RANK = 1 << 44


def parts_of(loader: Any) -> Iterator[Any]:
    """A loader and the samplers inside it, each once."""
    parts = [loader]
    for part in parts:  # the list grows during the loop
        for name in ("batch_sampler", "sampler"):
            inner = getattr(part, name, None)
            if inner is not None and not any(inner is known for known in parts):
                parts.append(inner)
    return iter(parts)


def separate(rank: int) -> None:
    """Ranks that were seeded alike must still draw different dropout masks."""
    default_generator.advance(rank * _BLOCKS_PER_RANK)


class Randomness:
    def __init__(self, loaders: Iterable[Any]) -> None:
        own = [getattr(part, "generator", None) for loader in loaders for part in parts_of(loader)]
        self._generators = [default_generator, *(each for each in own if isinstance(each, Generator))]

    def get(self) -> dict[str, Any]:
        version, words, spare = random.getstate()
        return {
            "autodiff": [(generator.key, generator.counter) for generator in self._generators],
            "python": (version, np.array(words, np.uint32), spare),
            "numpy": np.random.get_state(legacy=False),
        }

    def set(self, state: dict[str, Any]) -> None:
        for generator, (key, counter) in zip(self._generators, state["autodiff"]):
            generator.key, generator.counter = key, counter
        version, words, spare = state["python"]
        random.setstate((version, tuple(words.tolist()), spare))
        np.random.set_state(state["numpy"])
