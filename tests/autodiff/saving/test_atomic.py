"""A save that stops half way leaves the previous file whole."""

import os
import random
import stat
import subprocess
import sys
import time

import pytest

import autodiff as ad

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses POSIX signals and limits")

SAVER = """
import itertools, sys, autodiff as ad
for n in itertools.count():
    ad.save({"n": n, "parts": [ad.full((100_000,), n)] * 8}, sys.argv[1])
    print(flush=True)
"""
FILLER = """
import resource, sys, autodiff as ad
save = ad.save
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
save(ad.zeros(1000), sys.argv[1])
"""


def test_a_kill_at_a_random_moment(tmp_path):
    path, moments = tmp_path / "state", random.Random(0)
    for _ in range(5):
        with subprocess.Popen([sys.executable, "-c", SAVER, path], stdout=subprocess.PIPE) as saver:
            saver.stdout.readline()
            time.sleep(moments.uniform(0, 0.05))
            saver.kill()
        state = ad.load(path)
        assert len(state["parts"]) == 8 and all((part == state["n"]).all() for part in state["parts"])


def test_no_room(tmp_path):
    ad.save("old", path := tmp_path / "state")
    result = subprocess.run([sys.executable, "-B", "-c", FILLER, path], capture_output=True, text=True)
    assert f"File too large: '{path}'" in result.stderr
    assert ad.load(path) == "old" and list(tmp_path.iterdir()) == [path]


def test_a_link_is_followed_and_the_mode_is_kept(tmp_path):
    ad.save(1, real := tmp_path / "real")
    real.chmod(0o640)
    (link := tmp_path / "link").symlink_to(real)
    ad.save(2, link)
    assert link.is_symlink() and ad.load(real) == 2 and stat.S_IMODE(real.stat().st_mode) == 0o640


def test_a_missing_folder_is_reported_by_the_name_given(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere/state'"):
        ad.save(1, tmp_path / "nowhere/state")
