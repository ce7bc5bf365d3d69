"""Inputs on which other tensor libraries have gone wrong."""

import json
from pathlib import Path

import numpy as np
import pytest

import autodiff as ad
from tests.autodiff.functions import cases

EXPECTED = json.loads(Path(cases.__file__).with_suffix(".json").read_text())


def test_every_case_has_its_answer():
    assert EXPECTED.keys() == cases.CASES.keys()


@pytest.mark.parametrize("name", cases.CASES)
def test_case(name, device):
    for tensor, answer in zip(cases.CASES[name](ad, device), EXPECTED[name], strict=True):
        got, want = tensor.numpy(force=True), np.array(answer["values"], answer["dtype"]).reshape(answer["shape"])
        if want.dtype.kind == "f":
            np.testing.assert_allclose(
                got, want, rtol=2e-3 if want.dtype == np.float16 else 1e-4, atol=1e-6, strict=True
            )
        else:
            np.testing.assert_array_equal(got, want, strict=True)
