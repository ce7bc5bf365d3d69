"""Functions to save, and a way to alter their files."""

import json

import autodiff as ad
from autodiff import datasets, nn
from autodiff.saving import container


def training_step(device="cpu"):
    """A compiled step with dropout, running statistics and an optimizer, and a batch for it."""
    ad.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Dropout(0.25), nn.Linear(6, 3)).to(device)
    optimizer = ad.optim.Adam(model.parameters(), lr=0.05)

    @ad.compile
    def step(x, y):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    return step, model, batch(device)


def step_of(loss_of, optimizer):
    @ad.compile
    def step(x, y):
        optimizer.zero_grad()
        loss = loss_of(x, y)
        loss.backward()
        optimizer.step()
        return loss

    return step


def digits():
    """A small CNN, its training step, the batches of two epochs, and the images and labels that are held out."""
    ad.manual_seed(0)
    layers = [nn.Conv2d(1, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.Tanh(), nn.AvgPool2d(2), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Dropout(0.1), nn.Linear(128, 10))
    optimizer = ad.optim.Adam(model.parameters(), lr=0.02)
    step = step_of(lambda x, y: nn.functional.cross_entropy(model(x), y), optimizer)
    (x, y), test = (
        (ad.tensor(part.images)[:, None] / 255, ad.tensor(part.labels).long()) for part in datasets.digits()
    )
    return model, step, list(zip(x.split(32), y.split(32)))[:-1] * 2, test


def batch(device="cpu"):
    return (ad.arange(32.0).reshape(8, 4) * 1.7).sin().to(device), (ad.arange(8) % 3).to(device)


def losses(step, arguments, count=3):
    ad.manual_seed(5)
    return [step(*arguments).item() for _ in range(count)]


def assorted():
    """A function with every kind of attribute, node and view, and its arguments."""
    total, table = ad.zeros(2, 3), ad.arange(6.0).reshape(3, 2)

    def function(x, index, scale):
        total[:, 1:] += x.flip(1)[:, :2] * scale
        picked = x.gather(1, index // ad.tensor([1, 1])).scatter_add(1, index, x[:, :2])
        padded = nn.functional.pad(ad.cat([picked, x @ table], 1), (1, 0), value=2.0).cumsum(1)
        noise = ad.where(ad.rand(2) < 2, ad.arange(2), ad.full((2,), 7))
        return {"best": padded.argmax(1) + noise, "order": (x.argsort(1), total[1])}

    return ad.compile(function), (ad.tensor([[1.0, -2, 3], [6, 5, 4]]), ad.tensor([[0, 1], [1, 1]]), 0.5)


def opened(path):
    """A file's metadata, its description of the plan, and its arrays."""
    metadata, arrays = container.read(path.read_bytes())
    return metadata, json.loads(metadata["autodiff.plan"]), arrays


def rewrite(path, metadata, description, arrays):
    with path.open("wb") as file:
        container.write(file, arrays, metadata | {"autodiff.plan": json.dumps(description)})
