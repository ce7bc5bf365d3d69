"""The one source of random numbers: Philox, so a seed gives the same bits on every backend."""

from __future__ import annotations

import math
import secrets
import threading
from typing import TYPE_CHECKING

from dispatch import execute
from dispatch import primitives as P
from dispatch.devices import Device, DeviceLike
from dispatch.dtypes import int64
from dispatch.layout import Shape

if TYPE_CHECKING:
    from autodiff.tensor_class import Tensor

_WORDS_PER_BLOCK = 8


class Generator:
    """A seed and a counter, both on the host. It serves every device, so `device` is only remembered."""

    def __init__(self, device: DeviceLike = "cpu") -> None:
        self.device = Device(device)
        self.key, self.counter = 0, 0
        self._lock = threading.Lock()

    def manual_seed(self, seed: int) -> Generator:
        execute.refuse_capture("manual_seed", "seed before calling it")
        self.key, self.counter = int(seed) % 2**64, 0
        return self

    def seed(self) -> int:
        return self.manual_seed(secrets.randbits(63)).key

    def initial_seed(self) -> int:
        return self.key

    def advance(self, blocks: int) -> tuple[int, int]:
        """Reserve `blocks` counters. Gives the seed as an int64, and the counter before them."""
        with self._lock:
            start, self.counter = self.counter, self.counter + blocks
        return self.key - (self.key >> 63 << 64), start

    def __reduce__(self) -> tuple[object, ...]:
        return Generator, (self.device,), {"key": self.key, "counter": self.counter}


default_generator = Generator()
default_generator.seed()


def random_bits(shape: Shape, device: Device, generator: Generator | None = None) -> Tensor:
    """Uniform int32 values. Every other draw is made from these."""
    generator, size = generator or default_generator, math.prod(shape)
    blocks = -(-size // _WORDS_PER_BLOCK)
    capture = execute.active.capture
    key = generator.advance(blocks) if capture is None else capture.draw(generator.advance, blocks, int64, device)
    words: Tensor = execute.run(P.random_bits, key, (blocks, device))
    return words.flatten().narrow(0, 0, size).reshape(shape).detach()
