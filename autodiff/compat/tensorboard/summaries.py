"""Turns numbers, histograms and hyperparameters into TensorBoard's protocol buffers."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.plugins.hparams import api_pb2, metadata
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData, SessionEndInfo, SessionStartInfo
from tensorboard.plugins.scalar.metadata import create_summary_metadata
from tensorboard.util.tensor_util import make_tensor_proto

from autodiff.tensor_class import Tensor
from dispatch.errors import ArgumentError, DTypeError, ShapeError

_HPARAM_TYPES = {bool: api_pb2.DATA_TYPE_BOOL, str: api_pb2.DATA_TYPE_STRING, float: api_pb2.DATA_TYPE_FLOAT64}
_HPARAM_FIELDS = {bool: "bool_value", str: "string_value", float: "number_value"}


def as_array(tag: str, value: Any) -> np.ndarray:
    """The values on the host, from any device and whether or not they require grad."""
    if isinstance(value, Tensor):
        value = value.detach().to(value.dtype.computed if value.is_floating_point() else value.dtype).numpy(force=True)
    if (array := np.asarray(value)).dtype.kind not in "biuf":
        raise DTypeError(f"SummaryWriter: {tag!r} needs a number, a tensor or an array, not a {type(value).__name__}")
    return array


def as_number(tag: str, value: Any) -> float:
    if (array := as_array(tag, value)).size != 1:
        raise ShapeError(f"SummaryWriter: {tag!r} needs one number, not shape {list(array.shape)}; take its mean()")
    return float(array.item())


def scalar(tag: str, value: Any, as_tensor: bool = False, is_double: bool = False) -> Summary:
    """Only the newer form, a tensor, can hold a double."""
    number = as_number(tag, value)
    if not (as_tensor or is_double):
        return Summary(value=[Summary.Value(tag=tag, simple_value=number)])
    tensor = make_tensor_proto(np.array(number, np.float64 if is_double else np.float32))
    return Summary(value=[Summary.Value(tag=tag, tensor=tensor, metadata=create_summary_metadata(None, None))])


@functools.cache
def _tensorflow_edges() -> np.ndarray:
    """Buckets that grow by a tenth, from 1e-12 to 1e20 on each side of zero."""
    positive = 1e-12 * 1.1 ** np.arange(np.ceil(np.log(1e32) / np.log(1.1)))
    return np.concatenate([-positive[::-1], [0], positive])


def histogram(tag: str, values: Any, bins: Any, max_bins: int | None) -> Summary:
    values = as_array(tag, values).astype(np.float64).reshape(-1)
    if max_bins is not None and max_bins < 1:
        raise ArgumentError(f"add_histogram: max_bins must be positive, not {max_bins}")
    counts, edges = np.histogram(
        values, _tensorflow_edges() if isinstance(bins, str) and bins == "tensorflow" else bins
    )
    if not counts.any():
        raise ArgumentError(f"add_histogram: none of the {values.size} values of {tag!r} is in a bin; are they NaN?")
    first, last = np.flatnonzero(counts)[[0, -1]]
    starts = np.arange(first, last + 1, -(-(last + 1 - first) // max_bins) if max_bins else 1)
    # A bucket has only its right edge, so an empty one in front gives the left edge of the first.
    limits, buckets = edges[[*starts, last + 1]], [0, *np.add.reduceat(counts[: last + 1], starts)]
    totals = values.min(), values.max(), values.size, values.sum(), values @ values
    return raw_histogram(tag, totals, limits, buckets)


def raw_histogram(tag: str, totals: tuple[Any, ...], limits: Any, counts: Any) -> Summary:
    if len(limits) != len(counts):
        raise ShapeError(f"add_histogram_raw: {tag!r} has {len(limits)} bucket limits for {len(counts)} counts")
    fields = {name: as_number(tag, x) for name, x in zip(("min", "max", "num", "sum", "sum_squares"), totals)}
    found = HistogramProto(**fields, bucket_limit=as_array(tag, limits).tolist(), bucket=as_array(tag, counts).tolist())
    return Summary(value=[Summary.Value(tag=tag, histo=found)])


def _hparam(name: str, value: Any) -> bool | str | float:
    value = value.item() if isinstance(value, np.generic) else value
    return str(value) if isinstance(value, str) else value if isinstance(value, bool) else as_number(name, value)


def hparams(values: Mapping[str, Any], metrics: list[str], domains: Mapping[str, list[Any]]) -> list[Summary]:
    """The table's columns, this run's row, and that the run succeeded. A value of None leaves its cell empty."""
    if unknown := domains.keys() - values.keys():
        raise ArgumentError(f"add_hparams: {min(unknown)!r} has a domain, but is not among the hyperparameters")
    experiment = api_pb2.Experiment(metric_infos=[{"name": {"tag": tag}} for tag in metrics])
    start = SessionStartInfo()
    for name, value in ((name, _hparam(name, value)) for name, value in values.items() if value is not None):
        setattr(start.hparams[name], _HPARAM_FIELDS[type(value)], value)
        column = experiment.hparam_infos.add(name=name, type=_HPARAM_TYPES[type(value)])
        if name in domains:
            column.domain_discrete.extend([_hparam(name, choice) for choice in domains[name]])
    parts = {
        metadata.EXPERIMENT_TAG: HParamsPluginData(experiment=experiment),
        metadata.SESSION_START_INFO_TAG: HParamsPluginData(session_start_info=start),
        metadata.SESSION_END_INFO_TAG: HParamsPluginData(session_end_info=SessionEndInfo(status="STATUS_SUCCESS")),
    }
    return [
        Summary(value=[Summary.Value(tag=tag, metadata=metadata.create_summary_metadata(x))])
        for tag, x in parts.items()
    ]
