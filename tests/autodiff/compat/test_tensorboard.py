"""What `SummaryWriter` logs, as TensorBoard's own reader sees it."""

import io

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

import autodiff as ad
from autodiff.compat.tensorboard import SummaryWriter
from tests.processes import finish, start


def read(folder):
    return EventAccumulator(str(folder)).Reload()


def points(folder, tag="x"):
    return [(event.step, event.value) for event in read(folder).Scalars(tag)]


def pixels(folder, tag="x"):
    return np.array(Image.open(io.BytesIO(read(folder).Images(tag)[0].encoded_image_string)))


def test_tensors_come_from_any_device_and_may_require_grad(device, tmp_path):
    x = ad.tensor([[0.5]], dtype=ad.bfloat16, device=device, requires_grad=True)
    with SummaryWriter(tmp_path) as writer, ad.lazy():
        writer.add_scalar("x", x * 3, ad.tensor(7, device=device))
        writer.add_image("x", x * 2, dataformats="HW")
        writer.add_histogram("x", x)
    assert points(tmp_path) == [(7, 1.5)] and pixels(tmp_path).tolist() == [[[255] * 3]]
    assert read(tmp_path).Histograms("x")[0].histogram_value.sum == 0.5


def test_a_compiled_function_logs_on_every_call(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        step = ad.compile(lambda x: (writer.add_scalar("x", 1), x + 1)[1])
        assert [step(ad.tensor(n)).item() for n in range(4)] == [1, 2, 3, 4]
    assert len(points(tmp_path)) == 4


def test_a_writer_flushes_reopens_and_purges(tmp_path):
    (writer := SummaryWriter(tmp_path)).add_scalar("x", 1, 1)
    writer.flush()
    assert points(tmp_path) == [(1, 1)]
    writer.close(), writer.add_scalar("x", 2, 2), writer.close()
    assert sorted(points(tmp_path)) == [(1, 1), (2, 2)]
    resumed = SummaryWriter(tmp_path, purge_step=2, filename_suffix=".log")
    resumed.close()
    (path,) = tmp_path.glob("*.log")
    path.rename(tmp_path / "events.out.tfevents.9999999999")  # files are read in the order of their names
    assert points(tmp_path) == [(1, 1)]


def test_nothing_is_lost_without_close_or_after_a_fork(tmp_path):
    code = """
import os
from autodiff.compat.tensorboard import SummaryWriter
writer = SummaryWriter(comment="-note", max_queue=1000)
writer.add_scalar("x", 0, 0)
child = os.fork() if hasattr(os, "fork") else None
for step in range(1, 100):
    writer.add_scalar("x" if child != 0 else "child", step, step)
if child:
    os.waitpid(child, 0)
"""
    finish(start(code, cwd=tmp_path))
    (folder,) = tmp_path.glob("runs/*-note")
    assert points(folder) == [(n, n) for n in range(100)]
    assert len(list(folder.iterdir())) == 1 or len(points(folder, "child")) == 99


def test_a_figure(tmp_path):
    from matplotlib.figure import Figure

    with SummaryWriter(tmp_path) as writer:
        writer.add_figure("x", [Figure((2, 1), dpi=10, facecolor=colour) for colour in ("red", "blue")])
    found = pixels(tmp_path)
    assert found.shape == (10, 40, 3) and found[5, [5, 35]].tolist() == [[255, 0, 0], [0, 0, 255]]


def test_hyperparameters_keep_their_kinds(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        writer.add_hparams({"on": np.True_, "name": np.str_("a"), "rate": ad.tensor(0.5)}, {"x": 2})
    (run,) = (path for path in tmp_path.iterdir() if path.is_dir())
    start = read(run).PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    row = metadata.parse_session_start_info_plugin_data(start).hparams
    assert (row["on"].bool_value, row["name"].string_value, row["rate"].number_value) == (True, "a", 0.5)
    assert points(run) == [(0, 2)]


def test_max_bins_merges_neighbours(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        writer.add_histogram("x", ad.arange(2, 7), bins=range(10), max_bins=2)
    found = read(tmp_path).Histograms("x")[0].histogram_value
    assert (found.bucket_limit, found.bucket) == ([2, 5, 7], [0, 3, 2])


def test_mistakes_are_named_and_log_nothing(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        for call, error, message in [
            (lambda: writer.add_scalar("x", ad.ones(2)), ad.ShapeError, "one number"),
            (lambda: writer.add_scalars("x", {"a": 1, "b": "2"}), ad.DTypeError, "not a str"),
            (lambda: writer.add_text("x", 1), ad.DTypeError, "needs a string"),
            (lambda: writer.add_image("x", ad.ones(2, 2)), ad.ShapeError, "a letter for each dimension"),
            (lambda: writer.add_image("x", ad.ones(8, 8, 3)), ad.ShapeError, "1 to 4 channels"),
            (lambda: writer.add_histogram("x", ad.tensor([np.nan])), ad.ArgumentError, "NaN"),
            (lambda: writer.add_histogram("x", [1], max_bins=0), ad.ArgumentError, "positive"),
            (lambda: writer.add_histogram_raw("x", 0, 1, 1, 1, 1, [1], []), ad.ShapeError, "1 bucket limits"),
            (lambda: writer.add_hparams({"sizes": [1, 2]}, {}), ad.ShapeError, "'sizes'"),
            (lambda: writer.add_hparams({}, {}, {"rate": [1]}), ad.ArgumentError, "'rate' has a domain"),
            (lambda: writer.add_hparams(writer, {}), ad.DTypeError, "vars"),
            (lambda: writer.add_graph(ad.nn.ReLU()), ad.UnsupportedError, "add_graph"),
        ]:
            with pytest.raises(error, match=message):
                call()
    assert len(list(tmp_path.iterdir())) == 1 and not any(read(tmp_path).Tags().values())


def test_without_the_package_the_import_names_the_extra():
    code = "import sys; sys.modules['tensorboard'] = None; import autodiff.compat.tensorboard"
    error = finish(start(code), status=1)[1].splitlines()[-1]
    assert error.startswith("ImportError") and "autodiff-dispatch[tensorboard]" in error
