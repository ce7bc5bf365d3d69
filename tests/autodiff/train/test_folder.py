"""The folder holds one run's files, where the user meant it, and a fault in it shows before training."""

import math

import pytest

import autodiff as ad
from autodiff.train import fit
from tests.autodiff.train import job
from tests.autodiff.train.test_fit import line, towards
from tests.processes import finish, start


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_new_run_leaves_no_file_of_the_earlier_one(tmp_path):
    fit(*line(), towards(1.0), out=tmp_path)
    fit(*line(), towards(1.0), towards(math.nan), out=tmp_path)  # it has no best epoch
    assert contents(tmp_path).keys() == {"last.safetensors", "metrics.csv"}
    fit(*line(), towards(1.0), out=tmp_path)
    with pytest.raises(job.Crash):
        job.train(tmp_path, on_read=job.crash_after(15), checkpoint_every=1)
    assert contents(tmp_path).keys() == {"last.safetensors"}


def test_a_new_run_that_never_saves_leaves_the_earlier_one_whole(tmp_path):
    fit(*line(), towards(1.0), out=tmp_path)
    before = contents(tmp_path)
    with pytest.raises(ad.GradientError, match="no checkpoint"):
        fit(*line(), towards(math.nan), out=tmp_path)
    model, loss, optimizer = line()
    optimizer.param_groups[0]["unsaveable"] = print
    with pytest.raises(ad.DTypeError, match="unsaveable"):
        fit(model, loss, optimizer, towards(2.0), out=tmp_path)
    assert contents(tmp_path) == before


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    fit(*line(), towards(1.0), out="~/run")
    assert (tmp_path / "home/run/last.safetensors").exists() and not (tmp_path / "~").exists()


def test_faults_show_before_the_first_batch(tmp_path):
    (tmp_path / "best.safetensors").mkdir()
    with pytest.raises(IsADirectoryError, match=r"best\.safetensors"):
        job.train(tmp_path, on_read=job.crash_after(0))
    with pytest.raises(ad.DTypeError, match="activation"):
        job.train(tmp_path / "run", on_read=job.crash_after(0), config={"activation": print})


def test_an_unwritable_folder_shows_before_the_first_batch(tmp_path):
    """A limit on the size of files binds even root, whom permissions do not."""
    code = f"""
import resource
from tests.autodiff.train import job
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
job.train({str(tmp_path)!r}, on_read=job.crash_after(0))
"""
    error = finish(start(code), status=1)[1].splitlines()[-1]
    assert "cannot write the run's files" in error and str(tmp_path) in error and not contents(tmp_path)
