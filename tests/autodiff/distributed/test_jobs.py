"""Jobs of two real ranks on this machine."""

import json

import pytest

import autodiff as ad
from autodiff.cli import main
from tests.autodiff.distributed import ranks


def test_two_ranks_match_one_process_with_twice_the_batch(launch, device, tmp_path):
    launch("train", tmp_path, "cpu", device)
    weights, losses = ranks.regression("cpu", 8)
    for rank in "01":
        their_weights, their_losses = ad.load(tmp_path / rank)
        assert their_losses == pytest.approx(losses, abs=1e-5) and their_weights["unused"].tolist() == [1, 1]
        assert all(their_weights[name].allclose(x, atol=1e-5) for name, x in weights.items())


def test_a_synchronised_batch_norm_is_that_of_the_whole_batch(launch):
    assert launch("synchronised_norm").stdout == ""


def test_collectives(launch):
    assert launch("collectives").stdout == ""


def test_max_and_min_agree_on_nan_and_on_the_sign_of_zero(launch):
    assert launch("extremes").stdout == ""


def test_a_job_resumes_to_the_same_bits_and_only_rank_0_saves(launch, tmp_path):
    launch("resume", tmp_path)
    assert [path.name for path in (tmp_path / "broken").iterdir()] == ["0"]


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raise", "ValueError: no data here"),
        ("early", "ValueError: no data here"),
        ("absent", "_wait_for_every_rank_to_join"),
        ("return", "rank 0 is at barrier; rank 1 is at its exit"),
        ("kill", "Killed"),
    ],
)
def test_a_rank_that_fails_ends_the_job(how, message, launch):
    result = launch(how, module=f"{__package__}.failing", succeeds=False)
    assert message in result.stdout + result.stderr


def test_a_nan_on_one_rank_stops_them_all(launch, tmp_path):
    launch("diverge", tmp_path)
    assert ad.load(tmp_path / "last.safetensors")["step"] == 1


def test_the_command(launch, tmp_path, capsys):
    arguments = ["train", "--model", "mlp", "--device", "cpu", "--epochs", "1", "--json"]
    lines = launch(*arguments, "--batch-size", 32, "--out", tmp_path, module="autodiff").stdout.splitlines()
    assert main(arguments) == 0
    alone = json.loads(capsys.readouterr().out.splitlines()[-1])["test_accuracy"]
    assert len(lines) == 3 and json.loads(lines[-1])["test_accuracy"] == pytest.approx(alone, abs=0.003)


def test_ranks_share_parameters_outside_the_model(launch):
    launch("tempered")


def test_only_a_loader_that_reads_everything_is_warned_of(launch):
    launch("warned")


WRAPPED = f"{__package__}.wrapped"


@pytest.mark.parametrize("mode", ["eager", "lazy"])
def test_a_wrapped_model_matches_one_process_with_twice_the_batch(mode, launch, device):
    launch("train", mode, "cpu", device, module=WRAPPED)


@pytest.mark.parametrize("where", ["inside", "outside", "step"])
def test_a_wrapped_model_matches_it_when_compiled(where, launch):
    launch("train", f"compiled {where}", "cpu", "cpu", module=WRAPPED)


@pytest.mark.parametrize("mode", ["eager", "lazy"])
def test_which_backward_passes_are_averaged(mode, launch):
    launch("passes", mode, module=WRAPPED)


def test_buffers_and_parameters_that_only_some_ranks_use(launch):
    launch("state", module=WRAPPED)


def test_batch_norm_over_all_ranks_is_stable_and_twice_differentiable(launch):
    launch("batch_norm", module=WRAPPED)


def test_what_scripts_for_torchrun_call(launch, device):
    launch("collectives", device, module=WRAPPED)
