"""Writes summaries into a run's folder."""

from __future__ import annotations

import atexit
import os
import socket
import time
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Self

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from autodiff.compat.tensorboard import images, summaries
from dispatch import execute
from dispatch.errors import DTypeError, UnsupportedError


def _unsupported(name: str) -> Callable[..., NoReturn]:
    def refuse(self: SummaryWriter, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(
            f"SummaryWriter.{name} is not supported; it logs scalars, text, images, histograms and hyperparameters"
        )

    return refuse


class SummaryWriter:
    """Logs to `log_dir`, which by default is a new folder under `runs` whose name ends with `comment`.

    With `purge_step`, TensorBoard hides what earlier writers logged there from that step on.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: float = 120,
        filename_suffix: str = "",
    ) -> None:
        default = os.path.join("runs", f"{time.strftime('%b%d_%H-%M-%S')}_{socket.gethostname()}{comment}")
        self.log_dir = os.fspath(log_dir or default)
        self.max_queue, self.flush_secs, self.filename_suffix = max_queue, flush_secs, filename_suffix
        self._files: dict[str, EventFileWriter] = {}
        self._process = os.getpid()
        file = self._file(self.log_dir)
        if purge_step is not None:
            file.add_event(Event(wall_time=time.time(), step=purge_step, session_log={"status": SessionLog.START}))

    def _own_files(self) -> dict[str, EventFileWriter]:
        """A forked process has none of the threads that write its parent's files, so it starts its own."""
        if self._process != os.getpid():
            self._process, self._files = os.getpid(), {}
        return self._files

    def _file(self, folder: str) -> EventFileWriter:
        if not (files := self._own_files()):
            atexit.register(self.close)  # many programs never do, and the last events would stay in the queue
        if folder not in files:
            files[folder] = EventFileWriter(folder, self.max_queue, self.flush_secs, self.filename_suffix)
        return files[folder]

    def _add(self, summary: Summary, step: Any, walltime: float | None, folder: str | None = None) -> None:
        execute.refuse_capture("SummaryWriter", "log between calls")
        event = Event(summary=summary, step=int(step or 0), wall_time=time.time() if walltime is None else walltime)
        self._file(folder or self.log_dir).add_event(event)

    def get_logdir(self) -> str:
        """The run's folder."""
        return self.log_dir

    def add_scalar(
        self,
        tag: str,
        scalar_value: Any,
        global_step: Any = None,
        walltime: float | None = None,
        new_style: bool = False,
        double_precision: bool = False,
    ) -> None:
        """Log a number, or a tensor or array of one element."""
        self._add(summaries.scalar(tag, scalar_value, new_style, double_precision), global_step, walltime)

    def add_scalars(
        self, main_tag: str, tag_scalar_dict: Mapping[str, Any], global_step: Any = None, walltime: float | None = None
    ) -> None:
        """Log numbers that share a chart. Each is a run of its own, in a subfolder."""
        for name, summary in [(name, summaries.scalar(main_tag, value)) for name, value in tag_scalar_dict.items()]:
            folder = os.path.join(self.log_dir, f"{main_tag.replace('/', '_')}_{name}")
            self._add(summary, global_step, walltime, folder)

    def add_text(self, tag: str, text_string: str, global_step: Any = None, walltime: float | None = None) -> None:
        """Log Markdown."""
        if not isinstance(text_string, str):
            raise DTypeError(f"add_text: {tag!r} needs a string, not a {type(text_string).__name__}")
        self._add(text_pb(f"{tag}/text_summary", [text_string]), global_step, walltime)

    def add_image(
        self,
        tag: str,
        img_tensor: Any,
        global_step: Any = None,
        walltime: float | None = None,
        dataformats: str = "CHW",
    ) -> None:
        """Log an image, whose values are from 0 to 1, or to 255 if they are `uint8`."""
        self._add(images.image(tag, img_tensor, dataformats), global_step, walltime)

    def add_images(
        self,
        tag: str,
        img_tensor: Any,
        global_step: Any = None,
        walltime: float | None = None,
        dataformats: str = "NCHW",
    ) -> None:
        """Log a batch of images, in rows of eight."""
        self.add_image(tag, img_tensor, global_step, walltime, dataformats)

    def add_figure(
        self, tag: str, figure: Any, global_step: Any = None, close: bool = True, walltime: float | None = None
    ) -> None:
        """Log a matplotlib figure, or a list of them of one size."""
        pixels = [images.drawn(each, close) for each in (figure if isinstance(figure, list) else [figure])]
        self.add_image(tag, np.stack(pixels), global_step, walltime, "NHWC")

    def add_histogram(
        self,
        tag: str,
        values: Any,
        global_step: Any = None,
        bins: Any = "tensorflow",
        walltime: float | None = None,
        max_bins: int | None = None,
    ) -> None:
        """Log how values are spread. `bins` may also be anything that `numpy.histogram` takes."""
        self._add(summaries.histogram(tag, values, bins, max_bins), global_step, walltime)

    def add_histogram_raw(
        self,
        tag: str,
        min: Any,
        max: Any,
        num: Any,
        sum: Any,
        sum_squares: Any,
        bucket_limits: Any,
        bucket_counts: Any,
        global_step: Any = None,
        walltime: float | None = None,
    ) -> None:
        """Log a histogram that has been counted already. Each limit is its bucket's right edge."""
        totals = min, max, num, sum, sum_squares
        self._add(summaries.raw_histogram(tag, totals, bucket_limits, bucket_counts), global_step, walltime)

    def add_hparams(
        self,
        hparam_dict: Mapping[str, Any],
        metric_dict: Mapping[str, Any],
        hparam_domain_discrete: Mapping[str, list[Any]] | None = None,
        run_name: str | None = None,
        global_step: Any = None,
    ) -> None:
        """Log a row of the table of hyperparameters, as a run in the subfolder `run_name`, or one named by the time."""
        if not (isinstance(hparam_dict, Mapping) and isinstance(metric_dict, Mapping)):
            raise DTypeError("add_hparams takes two dicts; for parsed arguments, pass vars(arguments)")
        row = summaries.hparams(hparam_dict, list(metric_dict), hparam_domain_discrete or {})
        row += [summaries.scalar(tag, value) for tag, value in metric_dict.items()]
        with SummaryWriter(os.path.join(self.log_dir, run_name or str(time.time()))) as run:
            for summary in row:
                run._add(summary, global_step, None)

    add_audio = _unsupported("add_audio")
    add_custom_scalars = _unsupported("add_custom_scalars")
    add_embedding = _unsupported("add_embedding")
    add_graph = _unsupported("add_graph")
    add_image_with_boxes = _unsupported("add_image_with_boxes")
    add_mesh = _unsupported("add_mesh")
    add_onnx_graph = _unsupported("add_onnx_graph")
    add_pr_curve = _unsupported("add_pr_curve")
    add_pr_curve_raw = _unsupported("add_pr_curve_raw")
    add_tensor = _unsupported("add_tensor")
    add_video = _unsupported("add_video")

    def flush(self) -> None:
        """Wait until all that has been logged is in the files."""
        for file in self._own_files().values():
            file.flush()

    def close(self) -> None:
        """Flush and close the files, as the program's exit also does. Logging again starts new ones."""
        atexit.unregister(self.close)
        while files := self._own_files():
            files.popitem()[1].close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
