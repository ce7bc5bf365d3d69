"""`autodiff train`: fit an image classifier with a compiled step, and report its held-out accuracy."""

from __future__ import annotations

import argparse
import json
import time
from pathlib import Path
from typing import Any

from tqdm import tqdm

import autodiff as ad
from autodiff import datasets, nn
from autodiff.cli.models import MODELS
from dispatch.errors import ArgumentError
from dispatch.registry import backend_for

BATCH, TEST_BATCH, LEARNING_RATE = 64, 500, 3e-3
NAMED = {"digits": datasets.digits, "fashion-mnist": datasets.fashion_mnist}


def add_parser(subparsers: Any) -> None:
    """Add this subcommand."""
    summary = "train an image classifier and report its held-out accuracy"
    parser = subparsers.add_parser("train", help=summary, description=summary)
    add = parser.add_argument
    add("data", nargs="?", default="digits", help="digits (the default), fashion-mnist, or a folder of IDX files")
    add("--model", choices=MODELS, default="cnn", help="default: cnn")
    add("--device", metavar="D", help="such as cpu, cuda or opencl:1; default: the best one")
    add("--epochs", type=_positive, metavar="N", help="default: 10 for digits, otherwise 3")
    add("--seed", type=int, default=0, metavar="N", help="default: 0")
    add("--json", action="store_true", help="end with the result as one line of JSON")
    parser.set_defaults(run=run)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def run(arguments: argparse.Namespace) -> None:
    """Train and report. The time counts compiling, training and testing, but not reading the data."""
    device = ad.best_device() if arguments.device is None else backend_for(ad.device(arguments.device)).device
    data = _load(arguments.data)
    epochs = arguments.epochs or (10 if arguments.data == "digits" else 3)
    start = time.perf_counter()
    ad.manual_seed(arguments.seed)
    count, height, width = data.train.images.shape
    model = MODELS[arguments.model](height, width, data.classes).to(device)
    print(f"Training the {arguments.model} on {count:,} images from {arguments.data}, on {device}", flush=True)
    brightest = int(data.train.images.max()) or 1
    _fit(model, _OnDevice(data.train, brightest, device), epochs)
    accuracy = _accuracy(model, _OnDevice(data.test, brightest, device))
    seconds = time.perf_counter() - start
    print(f"Accuracy {accuracy:.2%} on {len(data.test.labels):,} held-out images, in {seconds:.1f} s")
    if arguments.json:
        print(json.dumps({"device": str(device), "test_accuracy": accuracy, "seconds": round(seconds, 3)}))


def _load(name: str) -> datasets.ImageSet:
    if name in NAMED:
        return NAMED[name]()
    if not Path(name).is_dir():
        raise ArgumentError(f"{name!r} is not {', '.join(NAMED)} or a folder of IDX files")
    return datasets.from_folder(name)


class _OnDevice:
    """Labelled images that stay on the device as bytes. A compiled function gathers and scales its own batch."""

    def __init__(self, data: datasets.LabelledImages, brightest: int, device: ad.device) -> None:
        self.images = ad.tensor(data.images[:, None], device=device)
        self.labels = ad.tensor(data.labels.astype("int64"), device=device)
        self.count, self.brightest, self.device = len(data.labels), brightest, device

    def batch(self, rows: ad.Tensor) -> tuple[ad.Tensor, ad.Tensor]:
        return self.images.index_select(0, rows) / self.brightest, self.labels.index_select(0, rows)


def _fit(model: nn.Module, data: _OnDevice, epochs: int) -> None:
    size = min(BATCH, data.count)
    steps = data.count // size  # a short last batch would need a plan of its own
    optimizer = ad.optim.Adam(model.parameters(), lr=LEARNING_RATE)
    schedule = ad.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * steps)

    @ad.compile
    def step(rows: ad.Tensor) -> ad.Tensor:
        images, labels = data.batch(rows)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss

    with tqdm(total=epochs * steps, unit="step", desc=f"epoch 1/{epochs}") as bar:
        for epoch in range(1, epochs + 1):
            bar.set_description(f"epoch {epoch}/{epochs}", refresh=False)
            order = ad.randperm(data.count)[: steps * size].view(steps, size).to(data.device)
            for rows in order:
                loss = step(rows)
                schedule.step()
                if bar.update():  # reading the loss waits for the device, so only when the bar is redrawn
                    bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)


def _accuracy(model: nn.Module, data: _OnDevice) -> float:
    model.eval()

    @ad.compile
    def correct(rows: ad.Tensor) -> ad.Tensor:
        images, labels = data.batch(rows)
        return (model(images).argmax(1) == labels).sum()

    with ad.no_grad():
        batches = ad.arange(data.count).to(data.device).split(TEST_BATCH)
        return sum(correct(rows).item() for rows in batches) / data.count
