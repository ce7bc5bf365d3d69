"""`SummaryWriter` logs what PyTorch's does."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from tensorboard.util.tensor_util import make_ndarray
from torch.utils import tensorboard as theirs

import autodiff as ad
from autodiff.compat import tensorboard as ours

CALLS = [
    "add_scalar('a/b', x(1), 3, 5.0)",
    "add_scalar('a', 2)",
    "add_scalar('a', np.float64(0.1), new_style=True)",
    "add_scalar('a', 0.1, new_style=True, double_precision=True)",
    "add_scalars('a/b', {'train': x(), 'test': True}, np.int64(2))",
    "add_text('a', '|naïve|b|', 1)",
    "add_image('a', x(3, 4, 5))",
    "add_image('a', x(4, 4, 5).numpy())",
    "add_image('a', x(1, 4, 5) > 0)",
    "add_image('a', x(4, 5), dataformats='WH')",
    "add_image('a', (x(4, 5, 3).abs() * 50).byte(), dataformats='HWC')",
    "add_images('a', x(11, 1, 2, 3))",
    "add_images('a', x(2, 2, 3, 3), dataformats='NHWC')",
    "add_histogram('a', x(50, 3), 4)",
    "add_histogram('a', x(3) * 0)",
    "add_histogram('a', x(50), bins='auto')",
    "add_histogram('a', (x(50) * 3).long(), bins=np.arange(-20, 20))",
    "add_histogram_raw('a', 0, 2, 3, 4, 5, [1, 2], [1, 2], 6)",
    "add_hparams({'a': 1, 'b': 'sgd', 'd': None, 'e': 0.5}, {'loss': x()}, {'b': ['sgd', 'adam']}, 'run', 2)",
]


def content(value):
    kind, plugin = value.WhichOneof("value"), value.metadata.plugin_data
    if plugin.plugin_name == "hparams":
        return HParamsPluginData.FromString(plugin.content)
    if kind == "image":
        pixels = np.array(Image.open(io.BytesIO(value.image.encoded_image_string)))
        return value.image.height, value.image.width, value.image.colorspace, pixels.tolist()
    if kind == "histo":
        found = value.histo
        return np.float32(
            [found.min, found.max, found.num, found.sum, found.sum_squares, *found.bucket_limit, *found.bucket]
        ).tolist()
    return (plugin.plugin_name, make_ndarray(value.tensor).tolist()) if kind == "tensor" else value.simple_value


def logged(lib, module, call, folder):
    random = np.random.default_rng(0)
    with module.SummaryWriter(folder) as writer:
        eval(f"writer.{call}", {"writer": writer, "np": np, "x": lambda *shape: lib.tensor(random.normal(size=shape))})
    return [
        (path.parent.relative_to(folder), event.step, event.wall_time == 5, value.tag, content(value))
        for path in sorted(folder.rglob("events.*"))
        for event in LegacyEventFileLoader(str(path)).Load()
        for value in event.summary.value
    ]


@pytest.mark.parametrize("call", CALLS)
def test_the_same_events(call, tmp_path):
    expected = logged(torch, theirs, call, tmp_path / "theirs")
    assert expected and logged(ad, ours, call, tmp_path / "ours") == expected
