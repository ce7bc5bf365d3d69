"""A run that is stopped anywhere goes on to the bits of an unbroken one."""

import random
import subprocess
import sys
import time
from pathlib import Path

import pytest

import autodiff as ad
from tests.autodiff.train import job

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def unbroken():
    return job.bits(*job.train())


@pytest.mark.parametrize(("reads", "every"), [(45, None), (65, 1), (81, 4), (115, 3)])
def test_a_crash(reads, every, unbroken, tmp_path):
    with pytest.raises(job.Crash):
        job.train(tmp_path, on_read=job.crash_after(reads), checkpoint_every=every)
    assert job.bits(*job.train(tmp_path, seed=1, resume=True, checkpoint_every=every)) == unbroken


def test_kills_at_random_moments(unbroken, tmp_path):
    moments = random.Random(0)
    for _ in range(3):
        command = [sys.executable, "-m", job.__name__, tmp_path]
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as process:
            assert all(process.stdout.readline() for _ in range(moments.randrange(25, 45)))
            time.sleep(moments.uniform(0, 0.02))
            process.kill()
    assert len(ad.load(tmp_path / "last.safetensors")["history"]["rows"]) < 4
    assert job.bits(*job.train(tmp_path, seed=1, resume=True)) == unbroken
    assert {path.name for path in tmp_path.iterdir()} == {"last.safetensors", "best.safetensors", "metrics.csv"}


def test_from_one_backend_to_another_and_back(device, unbroken, tmp_path):
    job.train(tmp_path, epochs=1)
    job.train(tmp_path, device, seed=1, epochs=2, resume=True)
    _, history = job.train(tmp_path, seed=2, resume=True)
    assert history["val_loss"] == pytest.approx(unbroken[1]["val_loss"], abs=1e-4)


def test_a_finished_run_trains_no_more_and_other_settings_are_refused(unbroken, tmp_path):
    job.train(tmp_path, resume=True, config={"width": 8})
    again = job.train(tmp_path, seed=1, resume=True, config={"width": 8}, on_read=job.crash_after(0))
    assert job.bits(*again) == unbroken
    with pytest.raises(ad.ArgumentError, match="its width was 8 and is now 9"):
        job.train(tmp_path, resume=True, config={"width": 9})
    (tmp_path / "best.safetensors").replace(tmp_path / "last.safetensors")
    with pytest.raises(ad.FileFormatError, match="not a checkpoint that fit wrote"):
        job.train(tmp_path, resume=True)


def test_parameters_outside_the_model_resume_too(tmp_path):
    job.tempered(tmp_path, epochs=2)
    assert job.tempered(tmp_path, seed=1, resume=True) == job.tempered()
    with pytest.raises(ad.ArgumentError, match="outside the model"):
        job.tempered(tmp_path, shape=(2,), resume=True)
