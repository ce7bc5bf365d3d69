"""One counter that moves whenever a module or a parameter changes in a way a compiled step could depend on.

While it stands still, a compiled step need not look at its modules. When it moves, the step checks them again.
"""

import itertools

_epochs = itertools.count(1)
epoch = 0


def bump() -> None:
    global epoch
    epoch = next(_epochs)
