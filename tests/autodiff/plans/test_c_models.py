"""Models exported as C build without a warning, pass the sanitizers, and give Python's answers."""

import numpy as np
import pytest

import autodiff as ad
from autodiff import nn
from benchmarks import workloads
from tests.autodiff.plans import samples
from tests.autodiff.plans.in_c import BAD_INDEX, CLANG, GCC, OK, SANITIZED, Exported, command

COMPILERS = [GCC, CLANG, SANITIZED]


def benchmark(name):
    """Its model, its training step, and two batches."""
    loss_of, optimizer = workloads.build(ad, name, "cpu")
    batches = [[ad.tensor(array) for array in pair] for pair in workloads.batches(name, 2)]
    return workloads.network(ad, name, "cpu"), samples.step_of(loss_of, optimizer), batches


@pytest.mark.parametrize("name", workloads.NAMES)
def test_a_benchmarks_forward_pass(name, tmp_path):
    model, _, [(example, _), (fresh, _)] = benchmark(name)
    with ad.no_grad():
        exported, expected = Exported(ad.compile(model.eval()).plan(example), tmp_path), model(fresh).numpy()
    for compiler in COMPILERS:
        (call,), _ = exported.build(compiler).run([fresh])
        np.testing.assert_allclose(call.outputs[0], expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", workloads.NAMES)
def test_a_benchmarks_training_step(name, tmp_path):
    _, step, (first, second) = benchmark(name)
    exported, batches = Exported(step.plan(*first), tmp_path), [first, first, second]
    expected = [step.__wrapped__(*batch).item() for batch in batches]
    for compiler in COMPILERS:
        calls, _ = exported.build(compiler).run(*batches)
        np.testing.assert_allclose([call.outputs[0] for call in calls], expected, rtol=1e-5)


def test_the_digits_are_learnt_and_classified_as_in_python(tmp_path):
    model, step, batches, (images, labels) = samples.digits()
    training = Exported(step.plan(*batches[0]), tmp_path / "training")
    losses = [step(*batch).item() for batch in batches]
    with ad.no_grad():
        inference, logits = Exported(ad.compile(model.eval()).plan(images), tmp_path / "inference"), model(images)
    assert (logits.argmax(1) == labels).float().mean() > 0.9
    for compiler in COMPILERS:
        calls, state = training.build(compiler).run(*batches)
        np.testing.assert_allclose([call.outputs[0] for call in calls], losses, rtol=1e-3)
        for name, tensor in model.state_dict().items():
            np.testing.assert_allclose(state[f"model.{name}"], tensor.numpy(), rtol=1e-3, atol=1e-4)
        (call,), _ = inference.build(compiler).run([images])
        assert call.outputs[0].argmax(1).tolist() == logits.argmax(1).tolist()


def test_a_step_goes_on_from_where_python_left_it_on_any_device(device, tmp_path):
    step, _, batch = samples.training_step(device)
    samples.losses(step, batch)
    exported = Exported(step.plan(*batch), tmp_path)
    calls, _ = exported.build().run(*[batch] * 3)
    np.testing.assert_allclose([x.outputs[0] for x in calls], [step(*batch).item() for _ in calls], rtol=1e-5)


def test_a_loaded_plan_is_exported_and_a_seed_repeats_pythons_dropout(tmp_path):
    step, _, batch = samples.training_step()
    step.plan(*batch).save(tmp_path / "step.plan")
    exported = Exported(ad.load_plan(tmp_path / "step.plan"), tmp_path, "net_manual_seed(&model, 5);")
    calls, _ = exported.build().run(*[batch] * 3)
    np.testing.assert_allclose([call.outputs[0] for call in calls], samples.losses(step, batch), rtol=1e-5)


def test_a_bad_index_or_label_is_reported_and_changes_nothing(tmp_path):
    model = nn.Sequential(nn.Embedding(7, 5), nn.Dropout(0.2), nn.BatchNorm1d(5), nn.Linear(5, 3))
    step = samples.step_of(lambda x, y: nn.functional.cross_entropy(model(x), y), ad.optim.Adam(model.parameters()))
    good, wrong = ad.tensor([0, 1, 2, 1]), [ad.tensor([0, bad, 2, 1]) for bad in (7, -8, 2**32, 2**62, -(2**63))]
    exported = Exported(step.plan(good, good.clone()), tmp_path).build()
    calls, state = exported.run([good, good], *([x, good] for x in wrong), *([good, x] for x in wrong), [good, good])
    assert [call.status for call in calls] == [OK, *[BAD_INDEX] * 10, OK]
    np.testing.assert_equal(state, exported.run([good, good], [good, good])[1])


def test_it_allocates_nothing_keeps_nothing_and_has_small_stack_frames(tmp_path):
    _, step, batches = benchmark("cnn")
    step.plan(*batches[0]).export_c(tmp_path, "net")
    command("gcc", "-Os", "-fno-pie", "-fno-stack-protector", "-Wstack-usage=2048", "-c", "net.c", cwd=tmp_path)
    symbols = [line.split()[-2:] for line in command("nm", tmp_path / "net.o").decode().splitlines()]
    assert {kind.upper() for kind, _ in symbols} == {"T", "R", "U"}  # code, constants and the library: no variable
    assert all(name.startswith("net_") for kind, name in symbols if kind in "TR")
    library = {"memcpy", "memmove", "memset", "strcmp", "sqrtf", "expm1f"}
    assert {name for kind, name in symbols if kind == "U"} <= library
