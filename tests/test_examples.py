"""Each example runs, and a model's loss falls."""

import re
import runpy
import sys
from pathlib import Path

import pytest

from autodiff.testing import assert_parity, make_tensor
from tests.conftest import device_of
from tests.parity.plugins import registered

EXAMPLES = Path(__file__).parent.parent / "examples"
TEXT = "façade, naïve café. " * 20


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        """What the script prints after its last loss."""
        monkeypatch.setenv("AUTODIFF_DEVICE", "cpu")
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        *losses, rest = re.split(r"step \d+: loss (.*)\n", capsys.readouterr().out)[1:]
        assert float(losses[-1]) < 0.7 * float(losses[0])
        return rest

    return run


def test_gpt_samples_the_characters_of_its_text(run, tmp_path):
    (file := tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    sizes = "--steps 60 --batch 8 --context 8 --width 16 --heads 2 --layers 1 --sample 30"
    sample = run("gpt.py", str(file), *sizes.split()).removesuffix("\n")
    assert len(sample) == 30 and set(sample) <= set(TEXT)


def test_gpt_learns_the_same_from_text_that_windows_saved(run, tmp_path):
    sizes = "--steps 60 --batch 8 --context 8 --width 16 --heads 2 --layers 1 --sample 30"
    (clean := tmp_path / "clean.txt").write_text(f"{TEXT}\n", encoding="utf-8")
    (marked := tmp_path / "marked.txt").write_text(f"{TEXT}\n", encoding="utf-8-sig", newline="\r\n")
    assert run("gpt.py", str(marked), *sizes.split()) == run("gpt.py", str(clean), *sizes.split())


@pytest.mark.parametrize(
    ("encoding", "cause"), [("latin-1", "line 2 has the byte 0xe7"), ("utf-16", "line 1 has the byte 0xff")]
)
def test_gpt_refuses_text_that_is_not_utf_8(run, encoding, cause, tmp_path, capsys):
    (file := tmp_path / "text.txt").write_text(f"Title\n{TEXT}", encoding=encoding)
    with pytest.raises(SystemExit):
        run("gpt.py", str(file))
    assert f"text.txt is not UTF-8 text: {cause}" in capsys.readouterr().err


def test_gpt_names_a_missing_file(run, tmp_path, capsys):
    with pytest.raises(SystemExit):
        run("gpt.py", str(tmp_path / "absent.txt"))
    assert re.search("cannot read .*absent.txt: No such file", capsys.readouterr().err)


def test_vae_draws_digits(run):
    picture = run("vae.py", "--steps", "60")
    assert len(picture.splitlines()) == 8 and {"*", " "} <= set(picture)


def test_pinn_nears_the_exact_solution(run):
    assert float(run("pinn.py", "--steps", "100").split()[-1]) < 0.05


def test_the_gaussian_process_finds_the_noise_and_covers_the_truth(run):
    *_, noise, error, covered = map(float, re.findall(r"\d+\.\d+", run("gaussian_process.py")))
    assert 0.15 < noise < 0.25 and error < 0.1 and covered > 0.8


def test_the_fourier_operator_carries_over_to_a_finer_grid(run):
    assert float(run("fourier_operator.py", "--steps", "150").split()[-1]) < 0.1


def test_the_agents_learn_to_balance_in_a_replayed_step(monkeypatch, capsys):
    monkeypatch.setenv("AUTODIFF_DEVICE", "cpu")
    monkeypatch.setattr(sys, "argv", ["cartpole.py", *["--agents", "4", "--horizon", "100", "--steps", "60"]])
    runpy.run_path(str(EXAMPLES / "cartpole.py"), run_name="__main__")
    first, *_, last = map(float, re.findall(r"mean episode ([\d.]+)", printed := capsys.readouterr().out))
    assert last > 2 * first and "step is replayed" in printed


def test_a_kernel_backend_in_one_file_agrees_with_the_cpu():
    device_of("opencl")
    from examples.kernel_backend import SmallBackend

    with registered("small", SmallBackend) as device:
        for compiled in (False, True):
            x = make_tensor((9, 20), requires_grad=True)
            assert_parity(lambda x: (x[1:] @ x.T).softmax(1), x, devices=[device], compiled=compiled)
