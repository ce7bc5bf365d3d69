"""`autodiff train`: fit an image classifier with a compiled step, and report its held-out accuracy."""

from __future__ import annotations

import argparse
import hashlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import autodiff as ad
from autodiff import datasets, nn
from autodiff.cli.models import MODELS
from autodiff.train.checkpoints import LAST, located
from autodiff.train.history import History, can_plot
from dispatch.errors import ArgumentError
from dispatch.registry import backend_for

BATCH, TEST_BATCH, LEARNING_RATE = 64, 500, 3e-3
WEIGHTS, CURVE = "model.safetensors", "loss.png"
EXPORTS = {"onnx": ["model.onnx"], "c": ["model.c", "model.h"]}
NAMED = {"digits": datasets.digits, "fashion-mnist": datasets.fashion_mnist}


def add_parser(subparsers: Any) -> None:
    """Add this subcommand."""
    summary = "train an image classifier and report its held-out accuracy"
    parser = subparsers.add_parser("train", help=summary, description=summary)
    add = parser.add_argument
    add("data", nargs="?", default="digits", help="digits (the default), fashion-mnist, or a folder of IDX files")
    add("--model", choices=MODELS, default="cnn", help="default: cnn")
    add("--device", metavar="D", help="such as cpu, cuda or opencl:1, or cpu,cuda for two ranks; default: the best")
    add("--epochs", type=_positive, metavar="N", help="default: 10 for digits, otherwise 3")
    add("--seed", type=int, default=0, metavar="N", help="default: 0")
    add("--batch-size", type=_positive, default=BATCH, metavar="N", help=f"for each rank; default: {BATCH}")
    add("--precision", choices=("float32", "bfloat16", "float16"), default="float32", help="default: float32")
    add("--out", metavar="DIR", help="a folder for the weights, metrics, loss curve and checkpoint")
    add("--resume", action="store_true", help="go on from the checkpoint in --out, if there is one")
    add("--export", type=_formats, default=(), metavar="F", help="onnx, c or onnx,c: also write the model so in --out")
    add("--json", action="store_true", help="end with the result as one line of JSON")
    parser.set_defaults(run=run)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def _formats(text: str) -> list[str]:
    if not set(formats := [name.strip().lower() for name in text.split(",")]) <= EXPORTS.keys():
        raise argparse.ArgumentTypeError(f"expected onnx, c or onnx,c, got {text!r}")
    return formats


def run(arguments: argparse.Namespace) -> None:
    """Train and report. The time counts compiling, training and testing, but not reading the data."""
    if arguments.resume and arguments.out is None:
        raise ArgumentError("--resume needs --out, the folder of the run to go on with")
    if arguments.export and arguments.out is None:
        raise ArgumentError("--export needs --out, the folder to write to")
    if "onnx" in arguments.export:
        ad.onnx._exporter()  # a missing package is better found before training than after
    rank, ranks = ad.distributed.get_rank(), ad.distributed.get_world_size()
    device, data = _device(arguments.device), _load(arguments.data)
    count, height, width = data.train.images.shape
    if count < ranks:
        raise ArgumentError(f"{count} training images are too few for {ranks} ranks")
    start = time.perf_counter()
    ad.manual_seed(arguments.seed)
    model = MODELS[arguments.model](height, width, data.classes).to(device)
    if rank == 0:
        where = f"{device}" + f" and {ranks - 1} more rank{'s' * (ranks > 2)}" * (ranks > 1)
        print(f"Training the {arguments.model} on {count:,} images from {arguments.data}, on {where}", flush=True)
    if arguments.out is not None:
        arguments.out = located(arguments.out, arguments.resume)
        if rank == 0 and not arguments.resume:
            _remove_earlier_results(arguments.out)
    history = _fit(model, data, device, arguments)
    seconds, accuracy = time.perf_counter() - start, history["val_accuracy"][-1]
    if rank != 0:
        return
    if arguments.out is not None:
        ad.save({name: x.cpu() for name, x in model.state_dict().items()}, arguments.out / WEIGHTS)
        if can_plot():
            history.plot(arguments.out / CURVE)
        _export(model, data, arguments.out, arguments.export)
    print(f"Accuracy {accuracy:.2%} on {len(data.test.labels):,} held-out images, in {seconds:.1f} s")
    if arguments.json:
        print(json.dumps({"device": str(device), "test_accuracy": accuracy, "seconds": round(seconds, 3)}))


def _remove_earlier_results(out: Path) -> None:
    """Old results would pass for this run's if it were cut short. The old checkpoint has their weights until a save."""
    if (out / LAST).is_file():
        for name in (WEIGHTS, CURVE, *(name for names in EXPORTS.values() for name in names)):
            (out / name).unlink(missing_ok=True)


def _export(model: nn.Module, data: datasets.ImageSet, out: Path, formats: list[str]) -> None:
    """Both formats take pixels as floats on the data's own scale, such as 0 to 255, so no caller needs the divisor."""
    model, brightest = model.cpu().eval(), _brightest(data)
    model.register_forward_pre_hook(lambda _, images: images[0] / brightest)
    image = ad.tensor(data.test.images[:1, None], ad.float32)
    if "onnx" in formats:
        names: Any = {"input_names": ["images"], "output_names": ["scores"], "dynamic_axes": {"images": {0: "batch"}}}
        ad.onnx.export(model, image, out / "model.onnx", **names)
    if "c" in formats:
        with ad.no_grad():
            ad.compile(model).plan(image).export_c(out, "model")


def _brightest(data: datasets.ImageSet) -> int:
    return int(data.train.images.max()) or 1


def _device(names: str | None) -> ad.device:
    """The ranks on a host take the listed devices in turn."""
    if names is None:
        return ad.distributed.local_device()
    listed = [ad.device(name) for name in names.split(",")]
    if len(listed) > ad.distributed.get_world_size():
        raise ArgumentError(f"--device {names} needs a rank for each device; start it with mpiexec -n {len(listed)}")
    return backend_for(listed[ad.distributed.get_local_rank() % len(listed)]).device


def _load(name: str) -> datasets.ImageSet:
    if name in NAMED:
        return NAMED[name]()
    if not os.path.isdir(folder := os.path.expanduser(name)):
        raise ArgumentError(f"{name!r} is not {', '.join(NAMED)} or a folder of IDX files")
    return datasets.from_folder(folder)


def _checksum(data: datasets.ImageSet) -> str:
    """A hash of the data's contents, not its path, so that a folder may move between a run and its resumption."""
    digest = hashlib.sha256()
    for part in data:
        digest.update(np.ascontiguousarray(part.images).data)
        digest.update(np.ascontiguousarray(part.labels).data)
    return digest.hexdigest()[:16]


class _Shuffled:
    """Batches of row numbers. Together the ranks take the rows that one process would with their total batch size."""

    def __init__(self, count: int, size: int, device: ad.device) -> None:
        self.count, self.ranks, self.device = count, ad.distributed.get_world_size(), device
        self.size = min(size, count // self.ranks)
        self.generator = ad.Generator().manual_seed(ad.initial_seed() + 1)  # the same on every rank

    def __len__(self) -> int:
        return self.count // (self.size * self.ranks)  # a short last batch would need a plan of its own

    def __iter__(self) -> Iterator[ad.Tensor]:
        return iter(self.stacked())

    def stacked(self) -> ad.Tensor:
        order = ad.randperm(self.count, generator=self.generator)[: len(self) * self.ranks * self.size]
        return order.view(len(self), self.ranks, self.size)[:, ad.distributed.get_rank()].to(self.device)


def _fit(model: nn.Module, data: datasets.ImageSet, device: ad.device, arguments: argparse.Namespace) -> History:
    """All images stay on the device as bytes, the held-out ones last. A compiled step gathers and scales its batch."""
    images = ad.tensor(np.concatenate([part.images for part in data])[:, None], device=device)
    labels = ad.tensor(np.concatenate([part.labels for part in data]), ad.int64, device)
    count, brightest = len(data.train.labels), _brightest(data)
    batches = _Shuffled(count, arguments.batch_size, device)
    held_out = ad.arange(count, len(labels))[ad.distributed.get_rank() :: batches.ranks].to(device)
    epochs = arguments.epochs or (10 if arguments.data == "digits" else 3)
    optimizer = ad.optim.Adam(model.parameters(), lr=LEARNING_RATE)
    return ad.train.fit(
        model,
        nn.functional.cross_entropy,
        optimizer,
        batches,
        held_out.split(TEST_BATCH) if len(held_out) else (),
        epochs=epochs,
        metrics={"accuracy": ad.train.accuracy},
        scheduler=ad.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(batches)),
        schedule_every="step",
        prepare=lambda rows: (images.index_select(0, rows) / brightest, labels.index_select(0, rows)),
        out=arguments.out,
        resume=arguments.resume,
        precision=getattr(ad, arguments.precision),
        config={
            "data's shape": data.train.images.shape,
            "data's checksum": _checksum(data) if arguments.out else None,
            "--model": arguments.model,
            "--epochs": epochs,
            "--seed": arguments.seed,
            "--batch-size times ranks": batches.size * batches.ranks,
        },
        progress=True,
    )
