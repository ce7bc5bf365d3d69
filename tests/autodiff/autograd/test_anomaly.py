import pytest

import autodiff as ad
from autodiff.autograd import detect_anomaly, is_anomaly_enabled, set_detect_anomaly
from autodiff.tape import anomaly
from tests.autodiff.autograd.helpers import close, leaf
from tests.autodiff.autograd.test_function import function


def length(x):
    squares = (x * x).sum()
    return squares.sqrt()


def test_a_nan_born_in_backward_names_its_forward_line(device):
    with detect_anomaly(), pytest.raises(ad.GradientError, match="backward through mul gave nan") as caught:
        length(leaf([0, 0], device)).backward()
    assert str(caught.value).endswith("in length\n    squares = (x * x).sum()")
    assert "record.py" not in str(caught.value)


def test_a_nan_born_in_forward_is_traced_to_its_source():
    x = leaf([-1, 4])
    with detect_anomaly(), pytest.raises(ad.GradientError, match="log gave the first") as caught:
        logs = x.log()
        (ad.cat([logs + 1, x])[:2].tanh() * x).sum().backward()
    assert str(caught.value).endswith("logs = x.log()")


def test_a_custom_function_and_its_errors_are_placed():
    poisoned = function(lambda ctx, x: x * 1, lambda ctx, g: g * float("nan"))
    with detect_anomaly():
        with pytest.raises(ad.GradientError, match=r"(?s)through Mine gave nan.*poisoned\(leaf"):
            poisoned(leaf(1.0)).backward()
        changed = leaf(1.0).exp()
        with pytest.raises(ad.GradientError, match=r"(?s)changed in place.*changed = leaf"):
            changed.add_(1).backward()


def test_a_forward_pass_from_before_says_so():
    y = length(leaf([0, 0]))
    with detect_anomaly(), pytest.raises(ad.GradientError, match="before anomaly detection was on"):
        y.backward()


def test_good_gradients_and_unchecked_nan_pass():
    x = leaf([3, 4])
    with detect_anomaly():
        length(x[:2]).backward()
    close(x.grad, [0.6, 0.8])
    with detect_anomaly(check_nan=False):
        length(x * 0).backward()
    close(x.grad, [float("nan")] * 2)


def test_switches():
    assert detect_anomaly()(is_anomaly_enabled)()
    set_detect_anomaly(True)
    try:
        with set_detect_anomaly(False):
            assert not is_anomaly_enabled()
        assert is_anomaly_enabled()
    finally:
        set_detect_anomaly(False)


def test_nothing_is_noted_or_read_when_it_is_off(monkeypatch):
    monkeypatch.delattr(anomaly, "note")
    monkeypatch.delattr(anomaly, "checked_backward")
    x = leaf([3, 4])
    length(x).backward()
    close(x.grad, [0.6, 0.8])
