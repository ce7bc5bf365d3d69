"""Random programs give their eager answers when compiled."""

import runpy

import numpy as np
import pytest

import autodiff as ad
from autodiff.testing import check_program, random_program
from autodiff.testing.programs import RandomProgram
from tests.parity.effort import LONG, is_gpu
from tests.parity.plugins import registered, with_forms

SHARDS = 50 if LONG else 7


@pytest.mark.parametrize("shard", range(SHARDS))
def test_random_programs(target, shard):
    cheap = LONG or is_gpu(target) or target.type == "cpu"
    count = 1000 if LONG else 70 if is_gpu(target) else 21 if cheap else 7
    for seed in range(shard, count, SHARDS):
        check_program(random_program(seed, 30 if cheap else 12), target)


def test_random_programs_with_fusion_off():
    removed = [ad.fusion.remove(provider.name) for provider in ad.fusion.providers()]
    try:
        for seed in range(1000, 1050 if LONG else 1003):
            check_program(random_program(seed, 12), "cpu")
    finally:
        for provider in removed:
            ad.fusion.register(provider)


def test_a_seed_gives_one_program_and_programs_vary():
    assert random_program(5) == random_program(5)
    text = "\n".join(line for seed in range(12) for line in random_program(seed).lines)
    assert all(part in text for part in (" @ ", "_(", "ad.cat", "F.conv", "scatter", ".permute(", ".mean("))


def test_a_failure_shrinks_to_a_script_that_shows_it(tmp_path):
    inputs = {"x0": "(3, 4), requires_grad=True, seed=0", "x1": "(4, 5), seed=1"}
    lines = ("v0 = x0 @ x1", "v1 = v0.tanh()", "v2 = v1.sin()", "v0[0] = 1", "v4 = v2 + v0", "v5 = v1.sum(0)")
    with registered("badsine", with_forms(sin=lambda a: np.sin(a) + 0.01)) as device:
        with pytest.raises(AssertionError) as failure:
            check_program(RandomProgram(inputs, lines, ("v4", "v5")), device)
        script = str(failure.value).partition("\n\n")[2]
        assert "def program(v1):\n    v2 = v1.sin()\n    return [v2]\n" in script
        (tmp_path / "script.py").write_text(script)
        with pytest.raises(AssertionError, match="first part at sin"):
            runpy.run_path(str(tmp_path / "script.py"))


@pytest.mark.parametrize("part", ["v0[:4].sum(1)", "v0 / v0[0].sum()", "v0[0].softmax(0)", "v0[:4] @ x0.T"])
def test_a_value_is_computed_whole_though_a_reader_takes_only_its_front(target, part):
    check_program(
        RandomProgram({"x0": "(8, 100)"}, ("v0 = x0.exp()", f"v1 = {part}"), ("v0", "v1")), target, most_shrinks=0
    )


ALWAYS = "ad.ones(1, dtype=ad.bool, device=x0.device)"
AWKWARD = {
    "a product that nothing reads": (
        "(8, 8)",
        ["v0 = x0.exp()", "v2 = (x0 @ x0 + v0).tanh()", f"v1 = ad.where({ALWAYS}, x0, v2) + ad.where({ALWAYS}, 1, v2)"],
    ),
    "a sum that nothing reads": (
        "(2, 70000)",
        ["v0 = x0.exp()", f"v1 = ad.where({ALWAYS}, x0, v0.sum(1, keepdim=True))"],
    ),
    "a long chain of copies": ("(4, 4)", ["v0 = v1 = x0", *["v1 = v1.flip(0)"] * 301]),
    "a split with a tail across rows": ("(5,)", ["v0 = x0", "v1 = x0.repeat_interleave(20000)[:99991].mean()"]),
}


@pytest.mark.parametrize("case", AWKWARD)
def test_an_awkward_program(target, case):
    shape, lines = AWKWARD[case]
    check_program(RandomProgram({"x0": shape}, tuple(lines), ("v0", "v1")), target, most_shrinks=0)
