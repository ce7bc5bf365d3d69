"""`SummaryWriter`, which logs a run in TensorBoard's event files."""

import importlib.util

# As in PyTorch it is the import that fails, since programs catch that to go on without logging.
if importlib.util.find_spec("tensorboard") is None:
    raise ImportError(
        "SummaryWriter needs the tensorboard package; pip install 'autodiff-dispatch[tensorboard]'", name="tensorboard"
    )

from autodiff.compat.tensorboard.writer import SummaryWriter

__all__ = ["SummaryWriter"]
