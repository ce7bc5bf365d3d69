"""A switch for tests: fill new buffers with junk, so that an element left unwritten shows."""

import os

ENABLED = os.environ.get("AUTODIFF_JUNK") == "1"
BYTE = 0x7B  # a huge number in every dtype, and neither false nor true
