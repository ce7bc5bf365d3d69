"""The kernel cache is only ever a shortcut."""

import errno
import os
import stat

import pytest

import autodiff as ad
from autodiff import nn
from backends import cache
from backends.cpu import toolchain
from tests.processes import finish, start

STEP = "import autodiff as ad; print(ad.compile(lambda x: (x * 3).sum())(ad.arange(4.0)).item())"


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTODIFF_CACHE", str(tmp_path))
    return tmp_path / "kernels"


def builds(name="kernel", binary=b"binary" * 10):
    """Whether fetching it took a build."""
    built = []
    assert cache.fetch([name], lambda: built.append(name) or binary) == binary
    return bool(built)


def test_an_entry_is_built_once_in_a_private_folder(home):
    assert [builds(), builds(), builds("other")] == [True, False, True]
    assert [stat.S_IMODE(path.stat().st_mode) for path in (home, *home.iterdir())] == [0o700, 0o600, 0o600]


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-1], lambda x: x[:40] + b"?" + x[41:]])
def test_a_damaged_entry_is_built_again(home, damage):
    builds()
    (entry,) = home.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [builds(), builds()] == [True, False]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
@pytest.mark.parametrize("call", ["os.replace", "tempfile.mkstemp", "pathlib.Path.mkdir"])
def test_a_full_or_read_only_disk(home, monkeypatch, call, code):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patch:
        patch.setattr(call, fail)
        assert [builds(), builds()] == [True, True]
    assert list(home.glob("*")) == []


def test_a_folder_that_others_can_write_is_not_trusted(home, monkeypatch):
    builds()
    home.chmod(0o777)
    assert builds()
    home.chmod(0o700)
    monkeypatch.setattr(os, "getuid", lambda: home.stat().st_uid + 1)
    assert builds()


def test_the_longest_unused_entries_go_first(home, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 300)
    for name in "abc":
        builds(name)
    for path in home.iterdir():
        os.utime(path, (1, 1))
    assert [builds(name) for name in "abd"] == [False, False, True]
    assert [builds(name) for name in "abdc"] == [False, False, False, True]
    assert sum(path.stat().st_size for path in home.iterdir()) <= 300


def test_it_is_not_listed_for_each_small_entry(home, monkeypatch):
    looks = []
    monkeypatch.setattr(cache, "MOST_BYTES", 256 * 150)
    monkeypatch.setattr(cache, "_trim", looks.append)
    assert all(builds(name, bytes(60)) for name in "abcdefg")
    assert looks == [home] * 3  # after the first, the fourth and the seventh


def test_another_processor_gets_its_own_binary(home):
    here = toolchain.find(os.environ.get("CC"))
    for each in (here, here, toolchain.Toolchain(here.command, here.macros + "\n#define __OTHER_FEATURE__ 1")):
        assert each.load("int answer(void) { return 42; }").answer() == 42
    assert len(list(home.iterdir())) == 2


def test_eight_processes_fill_it_at_once_and_a_later_one_mends_it(home):
    assert [finish(process)[0] for process in [start(STEP) for _ in range(8)]] == ["18.0\n"] * 8
    sizes = {path: path.stat().st_size for path in home.iterdir()}
    assert sizes and not any(path.name.startswith("tmp") for path in sizes)
    for path, size in sizes.items():
        os.truncate(path, size // 2)
    assert finish(start(STEP))[0] == "18.0\n"
    assert {path: path.stat().st_size for path in home.iterdir()} == sizes


def test_names_do_not_reach_the_source(device):
    def sources(name):
        layer = type(name, (nn.Linear,), {})(3, 2).to(device)
        model = nn.ModuleDict({name.replace(".", ""): layer})
        variables = {"model": model}
        exec(compile("def step(x, label): return [*model.values()][0](x).exp()", name, "exec"), variables)
        variables["step"].__name__ = name
        return [kernel.source for kernel in ad.compile(variables["step"]).plan(ad.ones(3).to(device), name).kernels]

    assert sources('*/ "odd"\n#error name') == sources("plain") != []


def test_awkward_numbers_reach_it_as_data(device):
    numbers = [float("nan"), float("inf"), -float("inf"), -0.0, -1.5, 1e-30, 1e300]
    results = ad.compile(lambda x: [x - n for n in numbers])(ad.zeros(1).to(device))
    assert [str(x.item()) for x in results] == [str((ad.zeros(1) - n).item()) for n in numbers]
