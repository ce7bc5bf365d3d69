"""A counter that moves whenever a tensor is given other `.data`, so that optimizers know to look at their state."""

import itertools

_epochs = itertools.count(1)
epoch = 0


def bump() -> None:
    global epoch
    epoch = next(_epochs)
