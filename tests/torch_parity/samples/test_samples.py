"""Outputs, gradients, dtypes and what is left in the inputs are PyTorch's. The long profile runs every case."""

import math
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch

import autodiff as ad
from tests.profiles import LONG
from tests.torch_parity.samples.entries import ENTRIES
from tests.torch_parity.samples.gaps import ABSENT, REFUSED
from tests.torch_parity.samples.sides import Side, find

pytestmark = pytest.mark.filterwarnings("ignore:::torch", "ignore:::tests.torch_parity.samples")

PRESENT = [name for name in ENTRIES if name not in ABSENT]
TOLERANCES = {"float16": 1e-2, "bfloat16": 5e-2, "float64": 1e-7, "complex128": 1e-7}

if torch.cuda.is_available():
    torch.cuda.init()  # which makes its generators, from which some samples draw


def kinds(seen):
    return {name: (dtype, values.shape) for name, (dtype, values) in seen.items()}


def differences(found, expected):
    for name, (dtype, wanted) in expected.items():
        values, rtol = found[name][1], TOLERANCES.get(dtype, 1e-4)
        if wanted.dtype.kind in "fc":
            largest = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=1))
            same = np.isclose(values, wanted, rtol, rtol * largest / 10, equal_nan=True)
        else:
            same = np.asarray(values == wanted)
        if not same.all():
            yield f"{name} has {values[~same][:3]}, not {wanted[~same][:3]}, in {(~same).sum()} of {same.size} places"


def in_pytorch(run, wide=False):
    """What is seen, or None if PyTorch fails on its own sample, and whether it drew random numbers."""
    generators = torch.default_generator, *torch.cuda.default_generators
    untouched = [generator.manual_seed(0).get_state() for generator in generators]
    try:
        seen = run(Side(torch, wide=wide))
    except (RuntimeError, TypeError, ValueError, IndexError):
        seen = None
    return seen, not all(state.equal(generator.get_state()) for state, generator in zip(untouched, generators))


def compare(run, side, refusal):
    expected, is_random = in_pytorch(run)
    if expected is None:
        return "failed in PyTorch"
    torch.default_generator.manual_seed(0)  # for a module's weights
    try:
        found = run(side)
    except ad.AutodiffError as error:
        if refusal and refusal in str(error):
            return "refused"
        raise
    assert kinds(found) == kinds(expected)
    if not is_random and (wrong := list(differences(found, expected))):
        precise, _ = in_pytorch(run, wide=True)  # if it agrees with this, the rounding is PyTorch's
        assert precise and not list(differences(found, precise)), wrong
    return "passed"


def check(name, make_side, enough):
    """Run an entry's cases until `enough` have been compared, and any refusal that is listed has been seen."""
    verdicts = Counter()
    for label, run in ENTRIES[name].cases():
        try:
            verdicts[compare(run, make_side(), REFUSED.get(name))] += 1
        except Exception as error:
            error.add_note(f"In the case {label}")
            raise
        if verdicts["passed"] + verdicts["refused"] >= enough and (verdicts["refused"] or name not in REFUSED):
            break
    assert verdicts["passed"] or verdicts["refused"], verdicts
    assert bool(verdicts["refused"]) == (name in REFUSED)


def test_the_gaps_are_as_listed():
    assert {name for name, entry in ENTRIES.items() if not find(ad, entry.public_name)} == set(ABSENT)
    assert set(REFUSED) <= set(PRESENT)
    assert len(PRESENT) - len(REFUSED) >= 690


@pytest.mark.parametrize("name", PRESENT)
def test_on_the_cpu(name):
    check(name, partial(Side, ad), math.inf if LONG else 6)


@pytest.mark.skipif(not LONG, reason="builds thousands of kernels; set AUTODIFF_TEST_PROFILE=long")
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", PRESENT if LONG else PRESENT[:1])
def test_on_each_device(name, device, compiled):
    check(name, partial(Side, ad, str(device), compiled), 2)
