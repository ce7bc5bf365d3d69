"""A small run with shuffling, dropout, batch norm, a schedule and a noisy dataset. As a script, it resumes."""

import random
import sys
import time

import numpy as np

import autodiff as ad
from autodiff import nn
from autodiff.utils.data import DataLoader, Dataset, DistributedSampler, TensorDataset


class Noisy(Dataset):
    def __init__(self, x, y, on_read):
        self.x, self.y, self.on_read = x, y, on_read

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        self.on_read()
        return self.x[index] + 0.01 * (random.random() + np.random.rand()), self.y[index]


def train(out=None, device="cpu", seed=0, on_read=lambda: None, **options):
    """Gives the model and the history. `seed` decides everything but the data."""
    x = ad.randn(40, 4, generator=ad.Generator().manual_seed(0))
    y = (x[:, 0] > 0).long()
    for seeder in (ad.manual_seed, random.seed, np.random.seed):
        seeder(seed)
    model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 2)).to(device)
    optimizer = ad.optim.Adam(model.parameters(), lr=0.05)
    noisy, plain = Noisy(x, y, on_read), TensorDataset(x, y)
    order = {"sampler": DistributedSampler(noisy)} if ad.distributed.get_world_size() > 1 else {"shuffle": True}
    loaders = DataLoader(noisy, 10, **order), DataLoader(plain, 20, sampler=DistributedSampler(plain, shuffle=False))
    settings = {
        "epochs": 4,
        "scheduler": ad.optim.lr_scheduler.ExponentialLR(optimizer, 0.95),
        "schedule_every": "step",
        "metrics": {"accuracy": ad.train.accuracy},
    }
    return model, ad.train.fit(model, nn.functional.cross_entropy, optimizer, *loaders, out=out, **settings | options)


def tempered(out=None, seed=0, shape=(), epochs=4, **options):
    """The weights, and a learned temperature that only the loss and the optimizer know."""
    ad.manual_seed(seed)
    model, temperature = nn.Linear(2, 2), nn.Parameter(ad.rand(shape) + 1)
    optimizer = ad.optim.Adam([*model.parameters(), temperature], lr=0.1)

    def loss(output, target):
        return nn.functional.cross_entropy(output / temperature, target)

    history = ad.train.fit(model, loss, optimizer, [(ad.eye(2), ad.arange(2))], epochs=epochs, out=out, **options)
    return model.weight.tolist(), temperature.tolist(), history["loss"]


def bits(model, history):
    columns = {name: history[name] for name in history.keys() if name != "seconds"}  # noqa: SIM118
    return {name: x.numpy(force=True).tobytes() for name, x in model.state_dict().items()}, columns


class Crash(Exception):
    pass


def crash_after(reads):
    left = iter(range(reads))

    def on_read():
        if next(left, None) is None:
            raise Crash

    return on_read


if __name__ == "__main__":
    train(sys.argv[1], resume=True, checkpoint_every=1, on_read=lambda: (print(flush=True), time.sleep(0.001)))
