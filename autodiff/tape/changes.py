"""A counter that moves whenever a tensor changes its device or dtype, so that optimizers look at their state."""

import itertools

_epochs = itertools.count(1)
epoch = 0


def bump() -> None:
    global epoch
    epoch = next(_epochs)
