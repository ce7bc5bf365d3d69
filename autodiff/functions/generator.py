"""The one source of random numbers: Philox, so a seed gives the same bits on every backend."""

from __future__ import annotations

import math
import os
import threading
from typing import TYPE_CHECKING

import numpy as np

from dispatch import execute
from dispatch import primitives as P
from dispatch.devices import CPU, META, Device, DeviceLike
from dispatch.dtypes import int32, int64, uint8
from dispatch.errors import ArgumentError
from dispatch.layout import Shape
from dispatch.tensor import DispatchTensor

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor

_WORDS_PER_BLOCK = 8


class Generator:
    """A seed and a counter, both on the host. It serves every device, so `device` is only remembered."""

    _guarded = ()  # nothing to guard: a replay advances the counter as the call would; see `compiler.guards.discovery`

    def __init__(self, device: DeviceLike = "cpu") -> None:
        self.device = Device(device)
        self.key, self.counter = 0, 0
        self._lock = threading.Lock()

    def manual_seed(self, seed: int) -> Generator:
        """Start the sequence that belongs to `seed`."""
        execute.refuse_capture("manual_seed", "seed before calling it")
        self.key, self.counter = int(seed) % 2**64, 0
        return self

    def seed(self) -> int:
        """Take a seed from the operating system, and return it."""
        return self.manual_seed(int.from_bytes(os.urandom(8)) >> 1).key

    def initial_seed(self) -> int:
        """The last seed."""
        execute.refuse_capture("initial_seed", "read it outside")
        return self.key

    def get_state(self) -> Tensor:
        """The seed and the counter, as 16 bytes on the CPU."""
        execute.refuse_capture("reading a generator's state", "read it before or after the call")
        return execute.from_host(np.array([self.key, self.counter], "<u8").view(np.uint8), CPU)

    def set_state(self, new_state: Tensor) -> Generator:
        """Go back to a state from `get_state`."""
        if not isinstance(new_state, DispatchTensor) or (new_state.dtype, new_state.shape) != (uint8, (16,)):
            given = getattr(new_state, "layout", type(new_state).__name__)
            raise ArgumentError(f"a generator's state is the uint8[16] that get_state gives, not a {given}")
        execute.refuse_capture("setting a generator's state", "set it before calling it")
        self.key, self.counter = execute.to_host(new_state).view("<u8").tolist()
        return self

    def advance(self, blocks: int) -> tuple[int, int]:
        """Reserve `blocks` counters. Gives the seed as an int64, and the counter before them."""
        with self._lock:
            start, self.counter = self.counter, self.counter + blocks
        return self.key - (self.key >> 63 << 64), start

    def __reduce__(self) -> tuple[object, ...]:
        return Generator, (self.device,), {"key": self.key, "counter": self.counter}


default_generator = Generator()
default_generator.seed()
manual_seed, seed, initial_seed = default_generator.manual_seed, default_generator.seed, default_generator.initial_seed
get_rng_state, set_rng_state = default_generator.get_state, default_generator.set_state


def random_bits(shape: Shape, device: Device, generator: Generator | None = None) -> Tensor:
    """Uniform int32 values. Every other draw is made from these."""
    generator, size = generator or default_generator, math.prod(shape)
    blocks = -(-size // _WORDS_PER_BLOCK)
    if device is META:  # building a model there leaves the sequence as it was
        return execute.run(P.full, (0,), (tuple(shape), int32, device))
    capture = execute.active.capture
    key = generator.advance(blocks) if capture is None else capture.draw(generator.advance, blocks, int64, device)
    words: Tensor = execute.run(P.random_bits, key, (blocks, device))
    return words.flatten().narrow(0, 0, size).reshape(shape).detach()
