"""Resampling, padding and adaptive pooling become ONNX's operators where those agree, and take any image."""

import pytest

import autodiff as ad
from autodiff.nn import functional as F
from autodiff.testing import make_tensor
from tests.autodiff.onnx.running import assert_agrees, exported, operators

IMAGE, ANY_SIZE = make_tensor((2, 3, 12, 10)), {"x": {2: "height", 3: "width"}}


def assert_takes_any_height(function, **options):
    proto = exported(function, IMAGE, dynamic_axes={"x": {2: "height"}}, **options)
    for height in (3, 10, 82):
        assert_agrees(proto, function, make_tensor((2, 3, height, 10), seed=1))
    return operators(proto)


@pytest.mark.parametrize(
    "options",
    [
        {"scale_factor": 3},
        {"scale_factor": 2, "mode": "nearest-exact"},
        {"scale_factor": (0.5, 1.5), "mode": "bilinear"},
        {"scale_factor": 0.7, "mode": "bilinear", "align_corners": True},
        {"scale_factor": 0.7, "mode": "bicubic", "recompute_scale_factor": True},
        {"size": (1, 17), "mode": "bilinear"},
        {"size": (5, 4), "mode": "bicubic", "antialias": True},
    ],
    ids=str,
)
def test_resize(options):
    assert "Resize" in assert_takes_any_height(lambda x: F.interpolate(x, **options))


@pytest.mark.parametrize("options", [{"size": 14}, {"scale_factor": 0.7}, {"size": 7, "mode": "area"}], ids=str)
def test_places_on_a_boundary_go_to_the_same_side(options):
    assert "Resize" not in assert_takes_any_height(lambda x: F.interpolate(x, **options))


def test_the_oldest_opset():
    assert assert_takes_any_height(lambda x: F.interpolate(x, scale_factor=2), opset_version=11) == ["Resize"]


@pytest.mark.parametrize("factor", [0.7, 1.05])
def test_a_factor_that_resize_would_take_otherwise(factor):
    def function(x):
        return F.interpolate(x, scale_factor=factor, mode="bilinear")

    assert_agrees(exported(function, IMAGE), function, IMAGE)
    with pytest.raises(ad.UnsupportedError, match="'height' cannot be dynamic"):
        exported(function, IMAGE, dynamic_axes=ANY_SIZE)


@pytest.mark.parametrize(
    ("mode", "pad"), [("reflect", (1, 2, 0, 2)), ("replicate", (3, 0)), ("constant", (-1, 2, 1, -2))]
)
def test_pad(mode, pad):
    assert assert_takes_any_height(lambda x: F.pad(x, pad, mode)) == ["Pad"]


def test_complex_numbers_are_padded_as_their_parts():
    assert_takes_any_height(lambda x: F.pad(ad.complex(x, x * 2), (1, 1)).abs())


def test_what_changes_nothing_is_left_out():
    assert operators(exported(lambda x: F.pad(x[:, :5], (0, 0)).exp(), IMAGE)) == ["Exp"]


def u_net(x, depth=3):
    if not depth:
        return x
    up = F.interpolate(u_net(F.max_pool2d(x, 2), depth - 1), scale_factor=2, mode="bilinear", align_corners=True)
    rows, columns = x.shape[2] - up.shape[2], x.shape[3] - up.shape[3]
    return x + F.pad(up, [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2])


def test_a_u_net_pads_each_level_by_its_own_remainder():
    proto = exported(u_net, make_tensor((1, 1, 64, 64)), dynamic_axes=ANY_SIZE)
    for height in range(8, 24):
        assert_agrees(proto, u_net, make_tensor((1, 1, height, 50 - height), seed=1))
