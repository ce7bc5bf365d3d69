"""Whatever the compiler, `CC` or the disk is like, a compiled function gives its answer."""

import errno
import os
import shutil
import tempfile

import pytest

import autodiff as ad
from backends import cache
from backends.cpu import toolchain
from tests.processes import finish, start

ANSWER = "int answer(void) { return 42; }"
STEP = "import autodiff as ad; print(ad.compile(lambda x: (x * 3).sum())(ad.arange(4.0)).item())"
# No file may grow, in this process or in a compiler that it starts.
FULL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)); "


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTODIFF_CACHE", str(tmp_path))


def script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def test_a_warm_cache_serves_when_the_disk_is_full():
    assert finish(start(STEP)) == finish(start(FULL_DISK + STEP)) == ("18.0\n", "")


def test_a_cold_cache_on_a_full_disk_runs_unfused():
    output, errors = finish(start(FULL_DISK + STEP))
    assert output == "18.0\n" and "run unfused" in errors and "disk is full" in errors


def test_a_damaged_entry_is_never_loaded_in_place(monkeypatch):
    def full(*args, **kwargs):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    found = toolchain.find(None)
    binary = found.compile(ANSWER)
    found.load(ANSWER)
    (entry,) = cache.folder().iterdir()
    os.truncate(entry, 600)
    monkeypatch.setattr(found, "compile", lambda text: binary)
    monkeypatch.setattr(tempfile, "mkstemp", full)
    monkeypatch.setattr(tempfile, "mkdtemp", full)
    with pytest.raises(ad.KernelError, match="No space left"):
        found.load(ANSWER)


def test_windows_loads_from_the_cache_and_else_from_a_copy(monkeypatch):
    monkeypatch.setattr(toolchain, "_WINDOWS", True)
    library = toolchain.find(None).load(ANSWER)
    assert library.answer() == 42 and [library._name] == list(map(str, cache.folder().iterdir()))
    monkeypatch.setattr(cache, "folder", lambda: None)
    assert toolchain.find(None).load(ANSWER).answer() == 42


@pytest.mark.parametrize("blank", ["", " ", "\t\n"])
def test_a_blank_cc_is_no_choice(blank):
    assert toolchain.find(blank).command == toolchain.find(None).command


@pytest.mark.parametrize("chosen", ['"gcc', "''", "gcc --no-such-option", "{folder}", "{folder}/not a program"])
def test_a_cc_that_cannot_run_gives_the_warning(monkeypatch, tmp_path, chosen):
    (tmp_path / "not a program").write_bytes(b"\0\1")
    (tmp_path / "not a program").chmod(0o755)
    monkeypatch.setenv("CC", chosen.format(folder=tmp_path))
    with pytest.warns(UserWarning, match=r"No working C compiler.*CC is.*ziglang \(the cc extra\)"):
        assert ad.compile(lambda x: x + 1)(ad.ones(2)).tolist() == [2, 2]


def test_cc_may_be_a_path_with_spaces(tmp_path):
    path = script(tmp_path / "Program Files" / "cc", f'exec {shutil.which("cc")} "$@"')
    for chosen in (path, f'"{path}" -g'):
        assert toolchain.find(chosen).load(ANSWER).answer() == 42


def test_backslashes_in_cc_stay_on_windows(monkeypatch):
    monkeypatch.setattr(toolchain, "_WINDOWS", True)
    assert toolchain._commands(r"C:\mingw\gcc.exe -g") == [[r"C:\mingw\gcc.exe", "-g"]]
    assert toolchain._commands(r'"C:\Program Files\clang.exe" -g') == [[r"C:\Program Files\clang.exe", "-g"]]


def test_gcc_for_windows_is_kept_from_avx(tmp_path):
    macros = r"#define __GNUC__ 14\n#define _WIN32 1\n#define __SIZEOF_POINTER__ 8\n"
    path = script(tmp_path / "gcc", f"printf '{macros}'; case $1 in *=native) echo '#define __AVX__ 1'; esac")
    assert toolchain.find(path).command == [path]


def test_a_compiler_that_rejects_the_runtime_runs_unfused(monkeypatch, tmp_path):
    (tmp_path / "pthread.h").write_text("#error no threads here")
    monkeypatch.setenv("CC", f"cc -I{tmp_path}")
    with pytest.warns(UserWarning, match="(?s)run unfused.*no threads here"):
        assert ad.compile(lambda x: x + 1)(ad.ones(2)).tolist() == [2, 2]
