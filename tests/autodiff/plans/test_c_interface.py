"""What an exported header promises, and what `export_c` refuses."""

import errno
import re
from pathlib import Path

import numpy as np
import pytest

import autodiff as ad
from autodiff import nn
from autodiff.testing.samples import on_host
from dispatch import dtypes
from tests.autodiff.plans import samples
from tests.autodiff.plans.in_c import BAD_VALUE, CLANG, GCC, OK, STRICT, ZERO_DIVISOR, Exported, command
from tests.processes import finish, start
from tests.test_docs import script_of, text_of

NAMES = ['"', "*/ oops /*", "\\", "a\nb", "??/", "$name ${stamp} $", "%s%n", "é\u202e\ud800", "a\0b", "a", "x" * 5000]


def checks(*conditions):
    return " ".join(f'if (!({x})) {{ fputs("check {n}", stderr); abort(); }}' for n, x in enumerate(conditions))


def doubling():
    return ad.compile(lambda x: x * 2).plan(ad.ones(3))


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_manuals_program_trains_and_predicts(tmp_path):
    page = "docs/plans.md"
    finish(start(f"import autodiff; autodiff.manual_seed(0)\n{script_of(page)}", cwd=tmp_path))
    (tmp_path / "main.c").write_text(re.search(r"```c\n(.*?)```", text_of(page), re.DOTALL)[1])
    command(*re.search(r"^cc .*", text_of(page), re.MULTILINE)[0].split(), *STRICT, cwd=tmp_path)
    loss, guess, target = map(float, re.findall(r"[\d.]+", command(tmp_path / "a.out").decode()))
    assert loss < 1e-2 and guess == pytest.approx(target, abs=0.2)


def test_the_header_is_also_for_cpp(tmp_path):
    doubling().export_c(tmp_path, "class")
    command(CLANG[0], "-x", "c++", *STRICT[1:], "-fsyntax-only", tmp_path / "class.h")


def test_tensors_are_read_set_and_borrowed_by_name(tmp_path):
    total, scale = ad.zeros(2), ad.ones(2)
    plan = ad.compile(lambda x: total.add_(x * scale)).plan(ad.ones(2))
    setup = "static net_model unready; static const float two[] = {2, 3}; float out[2]; size_t bytes = 1;" + checks(
        "net_run(&unready, two, out) == net_NOT_READY && net_manual_seed(&unready, 1) == net_NOT_READY",
        'net_set_tensor(&unready, "total", two, 8) == net_NOT_READY && !net_get_tensor(&unready, "total", NULL)',
        '!net_get_tensor(&model, "other", &bytes) && bytes == 0 && !net_get_tensor(&model, NULL, NULL)',
        'net_set_tensor(&model, "other", two, 8) == net_UNKNOWN_NAME',
        'net_set_setting(&model, "lr", 1) == net_UNKNOWN_NAME',
        'net_set_tensor(&model, "total", two, 4) == net_WRONG_BYTES',
        'net_set_tensor(&model, "total", NULL, 8) == net_WRONG_BYTES',
        'net_set_tensor(&model, "scale", two, 8) == net_WRONG_KIND',
        'net_borrow_tensor(&model, "total", two, 8) == net_WRONG_KIND',
        "net_run(&model, two, out) == net_OK",
        "(net_reset(&model), net_run(&model, two, out)) == net_OK && out[1] == 3",
        'net_set_tensor(&model, "total", two, 8) == net_OK && net_borrow_tensor(&model, "scale", two, 8) == net_OK',
        'net_get_tensor(&model, "scale", &bytes) == two && bytes == 8',
    )
    (call,), state = Exported(plan, tmp_path, setup).build().run([ad.tensor([10.0, 100.0])])
    assert call.outputs[0].tolist() == state["total"].tolist() == [22, 303]


@pytest.mark.parametrize("kind", ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Adadelta"])
def test_settings_change_as_in_python_even_after_saving(kind, tmp_path):
    model, (x, y) = nn.Linear(4, 3), samples.batch()
    groups = [{"params": [model.weight], "weight_decay": 0.1}, {"params": [model.bias]}]
    optimizer = getattr(ad.optim, kind)(groups, lr=0.01)
    step = samples.step_of(lambda x, y: nn.functional.cross_entropy(model(x), y), optimizer)
    step.plan(x, y).save(tmp_path / "step.plan")
    changes = {(0, "lr"): 0.2, (0, "weight_decay"): 0.5, (1, "lr"): 0.05}
    setup = checks(
        *(f'net_set_setting(&model, "{n}.{key}", {value}) == net_OK' for (n, key), value in changes.items()),
        *(f'net_set_setting(&model, "0.lr", {value}) == net_BAD_VALUE' for value in ("-1", 'atof("nan")')),
    )
    _, state = Exported(ad.load_plan(tmp_path / "step.plan"), tmp_path, setup).build().run(*[[x, y]] * 3)
    for (n, key), value in changes.items():
        optimizer.param_groups[n][key] = value
    samples.losses(step.__wrapped__, [x, y])
    for name, tensor in model.state_dict().items():
        np.testing.assert_allclose(state[f"model.{name}"], tensor.numpy(), rtol=1e-4, atol=1e-6)


def test_results_may_be_views_repeats_arguments_and_state(tmp_path):
    count, table = ad.zeros(2, 3), (ad.arange(6.0).reshape(3, 2).T * 2).T

    def function(x, *, into):
        into += x.T
        count.add_(1)
        y = x @ table
        return {"a": [y, y, y.T, y[1:, 0]], "b": (x, into, count[1], table, x[:0], 5, x.sum().expand(2))}

    x, into = ad.randn(3, 2).T, ad.ones(3, 2)
    exported = Exported(ad.compile(function).plan(x, into=into), tmp_path)
    (call,), _ = exported.build().run([x, into])
    expected = function(x, into=into)
    for found, tensor in zip(call.outputs, [*expected["a"], *expected["b"][:5], expected["b"][6]], strict=True):
        np.testing.assert_allclose(found, tensor.numpy(), rtol=1e-6, strict=True)
    assert call.inputs[1].tolist() == into.tolist()
    assert "input1 is Python's kwargs['into']: float32[3, 2], changed in place" in (tmp_path / "net.h").read_text()


def test_a_function_may_have_no_arguments_or_no_results(tmp_path):
    count = ad.zeros((), dtype=ad.int64)

    def tick():
        count.add_(1)

    assert Exported(ad.compile(tick).plan(), tmp_path).build(GCC).run([], [])[1] == {"count": 2}
    assert Exported(ad.compile(lambda x: None).plan(count), tmp_path).build(CLANG).run([count])[0][0].status == OK


@pytest.mark.parametrize("compiler", [GCC, CLANG], ids=["gcc", "clang"])
def test_weights_of_every_dtype_keep_their_bits(compiler, tmp_path):
    rng = np.random.default_rng(0)
    weights = [
        ad.tensor(rng.integers(0, 2 if dtype is ad.bool else 256, size * dtype.itemsize, np.uint8).view(dtype.numpy))
        for dtype in dtypes.ALL
        for size in (0, 7, 17_000, 17_001)
    ]
    (call,), _ = Exported(ad.compile(lambda: weights).plan(), tmp_path).build(compiler).run([])
    assert [x.tobytes() for x in call.outputs] == [on_host(x).tobytes() for x in weights]


def test_each_kind_of_fault_has_a_status_and_spares_the_inputs(tmp_path):
    def function(a, b, p):
        a //= b
        return nn.functional.binary_cross_entropy(p, p)

    a, b, p = ad.tensor([7, -(2**63)]), ad.tensor([2, -1]), ad.tensor([0.5])
    exported = Exported(ad.compile(function).plan(a, b, p), tmp_path).build()
    calls, _ = exported.run([a, b, p], [a, b * 0, p], [a, b, p * 3])
    assert [call.status for call in calls] == [OK, ZERO_DIVISOR, BAD_VALUE]
    assert [call.inputs[0].tolist() for call in calls] == [(a // b).tolist(), a.tolist(), a.tolist()]


@pytest.mark.parametrize("compiler", [GCC, CLANG], ids=["gcc", "clang"])
def test_a_models_names_stay_text(compiler, tmp_path):
    model = nn.ParameterDict({name: nn.Parameter(ad.full((1,), float(n))) for n, name in enumerate(NAMES)})

    @ad.kernel(dtypes=[ad.float32], grid=1)
    def copy(x: ad.kernels.In, out: ad.kernels.Out):
        ad.kernels.store(out, 0, ad.kernels.load(x, 0))

    def function(given):
        return {name: copy(given[name] + model[name]) for name in NAMES}

    given = {name: ad.ones(1) for name in NAMES}
    with ad.no_grad():
        exported = Exported(ad.compile(function).plan(given), tmp_path)
    (call,), state = exported.build(compiler).run(given.values())
    assert [x.item() for x in call.outputs] == [n + 1 for n in range(len(NAMES))]
    names = [re.sub(rb"\\(...)", lambda x: bytes([int(x[1], 8)]), name.encode()) for name in state]
    assert len(set(names)) == len(NAMES) and {b'model."', b"model.*/ oops /*", b"model.a\nb"} <= set(names)
    assert all(text.isascii() for name, text in files_in(tmp_path).items() if name.startswith("net."))


def test_exports_of_any_names_link_together(tmp_path):
    names = ["int", "main", "map", "float_vector", "model", "net", "net_run", "INT64", "start0", "x" * 64]
    for name in names:
        doubling().export_c(tmp_path, name)
    (tmp_path / "all.c").write_text("".join(f'#include "{x}.h"\n' for x in names) + "int main(void) { return 0; }\n")
    command("gcc", *STRICT, "all.c", *(f"{name}.c" for name in names), "-lm", cwd=tmp_path)


@pytest.mark.parametrize("name", ["", "3d", "my-net", "../net", "net\n", "é", "_net", "x" * 65, "math", "Stdint", None])
def test_a_bad_name_is_refused(name, tmp_path):
    with pytest.raises(ad.ArgumentError, match=r"export_c: .*name"):
        doubling().export_c(tmp_path / "new", name)
    assert files_in(tmp_path) == {}


def test_what_c_cannot_do_is_refused_by_name(tmp_path):
    generator, x = ad.Generator(), ad.ones(2, 2)
    refused = {
        rf"inv at .*{Path(__file__).name}:\d+": lambda x: ad.linalg.inv(x),
        "a generator of its own": lambda x: x + ad.rand(2, generator=generator),
        "can be differentiated": nn.Linear(2, 2),
    }
    for reason, function in refused.items():
        with pytest.raises(ad.UnsupportedError, match=f"cannot be exported, since .*{reason}"):
            ad.compile(function).plan(x).export_c(tmp_path / "new", "net")
    assert files_in(tmp_path) == {}


@pytest.mark.parametrize("file", ["net.c", "net.h"])
def test_a_users_own_file_is_not_replaced(file, tmp_path):
    (tmp_path / file).write_text("mine")
    with pytest.raises(ad.ArgumentError, match="is not an export"):
        doubling().export_c(tmp_path, "net")
    assert files_in(tmp_path) == {file: b"mine"}


@pytest.mark.parametrize("file", ["net.c", "net.h"])
def test_a_failed_write_leaves_things_as_they_were(file, tmp_path, monkeypatch):
    doubling().export_c(tmp_path, "net")
    before, replace = files_in(tmp_path), Path.replace

    def failing(path, target):
        if target.name == file:
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", failing)
    for folder in (tmp_path, tmp_path / "new" / "deeper"):
        with pytest.raises(OSError, match="No space"):
            ad.compile(ad.sin).plan(ad.ones(5)).export_c(folder, "net")
    assert files_in(tmp_path) == before


def test_the_same_plan_gives_the_same_text_and_changes_nothing(tmp_path):
    step, model, batch = samples.training_step()
    before, random_state = {name: x.clone() for name, x in model.state_dict().items()}, ad.get_rng_state()
    for folder in "ab":
        step.plan(*batch).export_c(tmp_path / folder, "net")
    assert files_in(tmp_path / "a") == files_in(tmp_path / "b")
    assert ad.equal(random_state, ad.get_rng_state())
    assert all(ad.equal(x, before[name]) for name, x in model.state_dict().items())


def test_a_wrong_build_does_not_compile(tmp_path):
    doubling().export_c(tmp_path, "net")
    with pytest.raises(AssertionError, match="without -ffast-math"):
        command("gcc", "-ffast-math", "-c", "net.c", cwd=tmp_path)
    header = (tmp_path / "net.h").read_text()
    ad.compile(ad.sin).plan(ad.ones(5)).export_c(tmp_path, "net")
    (tmp_path / "net.h").write_text(header)
    with pytest.raises(AssertionError, match="different exports"):
        command("gcc", "-c", "net.c", cwd=tmp_path)


def test_a_kernels_name_and_what_it_prints_stay_text(tmp_path):
    def shows(x: ad.kernels.In, out: ad.kernels.Out):
        ad.kernels.debug_print(label, ad.kernels.load(x, 0))
        ad.kernels.store(out, 0, 0)

    label = shows.__name__ = shows.__qualname__ = '*/ "%n\n??/ $name NAME sqrt( {'
    kernel = ad.kernel(dtypes=[ad.int64], grid=1)(shows)
    exported = Exported(ad.compile(lambda x: kernel(x)).plan(ad.tensor([0])), tmp_path)
    for compiler in (GCC, CLANG):
        exported.build(compiler)
        assert command(tmp_path / "main", input=b"!" + np.int64(2**40).tobytes()).startswith(
            f"{label}[0] = {2**40}\n".encode()
        )
