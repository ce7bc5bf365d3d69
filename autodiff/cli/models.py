"""The classifiers that `autodiff train` offers, for grey images of shape (1, height, width)."""

from __future__ import annotations

from autodiff import nn
from dispatch.errors import ShapeError


def cnn(height: int, width: int, classes: int) -> nn.Module:
    """Two rounds of convolution, batch norm and pooling, then a linear layer."""
    if min(height, width) < 4:
        raise ShapeError(f"the cnn needs images of at least 4 by 4 pixels, not {height} by {width}; use --model mlp")

    def stage(inputs: int, outputs: int) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))

    head = nn.Linear(32 * (height // 4) * (width // 4), classes)
    return nn.Sequential(stage(1, 16), stage(16, 32), nn.Flatten(), head)


def mlp(height: int, width: int, classes: int) -> nn.Module:
    """Two hidden layers."""
    hidden = nn.Linear(height * width, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(128, classes))


MODELS = {"cnn": cnn, "mlp": mlp}
