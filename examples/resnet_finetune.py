"""Teaches new classes to a ResNet-18 with published weights, fetched from Hugging Face by name or read from a folder.

pip install 'autodiff-dispatch[examples]'
python examples/resnet_finetune.py                 # the handwritten digits that ship with the package
python examples/resnet_finetune.py --data photos   # a folder that has a folder of pictures for each class
"""

import argparse
from pathlib import Path

import numpy as np

import autodiff as ad
import autodiff.nn.functional as F
from autodiff import nn
from autodiff.datasets import digits
from autodiff.utils.data import DataLoader, TensorDataset, random_split

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # of ImageNet's red, green and blue


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Identity()
        if stride > 1:
            self.downsample = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))

    def forward(self, x):
        return F.relu(self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))) + self.downsample(x))


class ResNet18(nn.Module):
    def __init__(self, width, classes):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, width, 7, 2, 3, bias=False), nn.BatchNorm2d(width)
        self.layer1 = nn.Sequential(Block(width, width, 1), Block(width, width, 1))
        self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(n, 2 * n, 2), Block(2 * n, 2 * n, 1)) for n in (width, 2 * width, 4 * width)
        )
        self.fc = nn.Linear(8 * width, classes)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.bn1(self.conv1(x))), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def load(name):
    """The published model, on the CPU."""
    path = Path(name, "model.safetensors")
    if not path.parent.is_dir():
        from huggingface_hub import hf_hub_download

        path = hf_hub_download(name, path.name)
    weights = ad.load(path, map_location="cpu")
    model = ResNet18(len(weights["conv1.weight"]), len(weights["fc.weight"]))
    model.load_state_dict(weights)
    return model


def read_pictures(folder, size):
    """Square pictures as bytes of shape (count, 3, size, size), and their classes."""
    from PIL import Image, ImageOps

    if folder is None:
        images, labels = digits().train
        pictures = [Image.fromarray(image * np.uint8(255 // images.max())) for image in images]
    else:
        files = [file for file in sorted(folder.glob("*/*")) if file.suffix.lower() in Image.registered_extensions()]
        if not files:
            raise SystemExit(f"{folder} has no folders of pictures")
        pictures, labels = map(Image.open, files), np.unique([f.parent.name for f in files], return_inverse=True)[1]
    squares = np.stack([ImageOps.fit(picture.convert("RGB"), (size, size)) for picture in pictures])
    return ad.tensor(squares.transpose(0, 3, 1, 2)), ad.tensor(labels, dtype=ad.int64)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="timm/resnet18.a1_in1k", help="a name on Hugging Face, or a folder")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--size", type=int, help="pixels along a side; default: 224, or 64 for the digits")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--out", help="a folder for checkpoints")
    parser.add_argument("--compile", action="store_true", help="compile the step, which pays in a long run")
    args = parser.parse_args()

    ad.manual_seed(0)
    device = ad.best_device()
    pictures, labels = read_pictures(args.data, args.size or (224 if args.data else 64))
    train, held_out = random_split(TensorDataset(pictures, labels), [0.8, 0.2])
    model = load(args.model)
    model.fc = nn.Linear(model.fc.in_features, labels.max().item() + 1)
    model.to(device)
    for general in (model.conv1, model.bn1, model.layer1, model.layer2, model.layer3):  # edges and textures carry over
        general.requires_grad_(False).eval()
    groups = [{"params": model.layer4.parameters(), "lr": 5e-4}, {"params": model.fc.parameters(), "lr": 5e-3}]
    optimizer = ad.optim.AdamW(groups)
    mean, deviation = (ad.tensor(values, device=device).view(3, 1, 1) for values in (MEAN, DEVIATION))

    history = ad.train.fit(
        model,
        F.cross_entropy,
        optimizer,
        DataLoader(train, min(32, len(train)), shuffle=True, drop_last=True),
        DataLoader(held_out, 64),
        epochs=args.epochs,
        metrics={"accuracy": ad.train.accuracy},
        prepare=lambda batch: ((batch[0] / 255 - mean) / deviation, batch[1]),
        out=args.out,
        compile=args.compile,
    )
    for row in history.rows:
        print(f"epoch {row['epoch']}: loss {row['loss']:.3f}, held-out accuracy {row['val_accuracy']:.1%}")


if __name__ == "__main__":
    main()
