"""The project's own code is trusted, so whatever it keeps between calls must be guarded or refused."""

import ast
import builtins
import contextlib
from pathlib import Path

import pytest

import autodiff as ad
from autodiff import distributions, nn
from autodiff.autograd.passes import observers
from autodiff.compat import devices
from autodiff.compiler.guards import kinds
from autodiff.nn.utils import parametrizations, parametrize
from autodiff.optim import swa_utils
from tests.autodiff.compat.running import run
from tests.autodiff.compiler.twins import Job, as_eager, assert_replayed, batch, settle
from tests.processes import finish, start

X = ad.tensor([-1.0, 2.0])

ACCOUNTED_FOR = {
    "guarded": """
        tape/anomaly.enabled autograd/passes.observers tape/modes.mode tape/mutation.resting
        compat/devices.meaning functions/arguments._default_device""",
    "assumed, or read at each replay": """
        distributions/kl._rules functions/generator.default_generator kernels/definition._checking""",
    "read only where a capture has given up": """
        tape/anomaly._check_nan tape/anomaly._notes tape/composites/patches.tensor_methods""",
    "of the call under way": """
        tape/balanced._keepers tape/balanced.recipes tape/graph.finished
        tape/grads.watching functions/creation/from_data._arrays kernels/tracing.active""",
    "moved only with a tensor's memory, which is guarded": "tape/changes._epochs tape/changes.epoch",
    "no part of any result": "kernels/definition.DEFINED nn/hooks._ids nn/modules/module.twins",
    "only gives a leaf the node that it had": "tape/mutation._frozen",
    "constant": """
        tape/composites/cache._PARTS tape/record.GRADIENTS compat/overlays/top.ops
        distributions/transforms/base.identity_transform functions/arguments.strided""",
}


def variables_of(path):
    """Globals that are assigned again, or that start as an empty container or as an object of the file's own class."""
    tree = ast.parse(path.read_text())
    makers = {x.name for x in tree.body if isinstance(x, ast.ClassDef)} | {"set", "defaultdict", "count"}
    yield from (name for x in ast.walk(tree) if isinstance(x, ast.Global) for name in x.names)
    for x in tree.body:
        if isinstance(x, ast.Assign | ast.AnnAssign) and x.value is not None:
            text = ast.unparse(x.value)
            maker = text.partition("(")[0].rpartition(".")[2] if isinstance(x.value, ast.Call) else ""
            if text in ("{}", "[]") or maker in makers or maker.startswith("Weak"):
                targets = x.targets if isinstance(x, ast.Assign) else [x.target]
                yield from (target.id for target in targets if isinstance(target, ast.Name))


def test_every_variable_of_trusted_code_is_accounted_for():
    """No guard follows the project's globals by itself. See `_SETTINGS`, `execute.assume` and `refuse_capture`."""
    root = Path(ad.__file__).parent
    found = {
        f"{path.relative_to(root).with_suffix('').as_posix()}.{name}"
        for path in root.rglob("*.py")
        if kinds.is_replayable(str(path)) and path.relative_to(root).parts[0] not in ("testing", "compiler")
        for name in variables_of(path)
        if path.stem != "constraints"  # which are constants
    }
    assert not found - {name for names in ACCOUNTED_FOR.values() for name in names.split()}


@as_eager
def test_a_decorated_method_reads_its_layer(compile):
    layer = nn.LeakyReLU()
    forward = compile(ad.no_grad()(layer.forward))
    for n in range(8):
        layer.negative_slope = n // 5
        yield forward(X)
    assert_replayed(forward)


@pytest.mark.parametrize("method", ["zero_grad", "eval"])
@as_eager
def test_a_decorated_method_changes_its_layer(compile, method):
    layer = nn.Linear(2, 1)
    change = compile(ad.no_grad()(getattr(layer, method)))
    for _ in range(6):
        layer.train()(X).sum().backward()
        change()
        yield layer.weight.grad, layer.training


@as_eager
def test_a_hook_on_a_tensor_that_is_frozen_between_calls(compile):
    w = nn.Parameter(ad.ones(2), requires_grad=False)

    @compile
    def slope(x):
        (found,) = ad.autograd.grad((w.requires_grad_() * x).sum(), w)
        w.requires_grad_(False)
        return found * 1

    yield from settle(slope, X)
    handle = w.requires_grad_().register_hook(lambda grad: -grad)
    w.requires_grad_(False)
    for n in range(8):
        if n == 4:
            handle.remove()
        yield slope(X)


@as_eager
def test_an_observer_of_backward_passes(compile):
    job, passes = Job(compile), []
    yield from job.settle()

    @contextlib.contextmanager
    def observer(keeps_graph):
        yield passes.append(keeps_graph)

    observers.append(observer)
    try:
        yield from job.run()
    finally:
        observers.remove(observer)
    yield passes


@as_eager
def test_what_cuda_means(compile, monkeypatch):
    monkeypatch.setattr(ad.device, "_cuda_means", devices._Meaning())
    make = compile(lambda: ad.ones(2, device="cuda") * 2)
    for n in range(8):
        ad.device._cuda_means.only = ad.device("meta" if n > 4 else "cpu")
        yield make().device
        if n == 4:
            assert_replayed(make)


@as_eager
def test_a_switch_that_is_not_a_bool(compile, monkeypatch):
    monkeypatch.setattr(distributions.Distribution, "_validate_args", 0)
    entropy = compile(lambda scale: distributions.Normal(0.0, scale).entropy())
    yield from settle(entropy, X.abs())
    distributions.Distribution.set_default_validate_args(1)
    with pytest.raises(ad.ArgumentError):
        entropy(X)


@as_eager
def test_a_rule_that_is_typed_in_at_a_prompt(compile):
    class Mine(distributions.Normal):
        pass

    prompt = {"__name__": "__main__"}
    exec(builtins.compile("def rule(p, q): return p.loc * weight", "<stdin>", "exec"), prompt)
    distributions.register_kl(Mine, Mine)(prompt["rule"])
    divergence = compile(lambda x: distributions.kl_divergence(Mine(x, 1.0), Mine(x, 2.0)))
    for n in range(8):
        prompt["weight"] = n // 5
        yield divergence(X)


def test_a_submodule_that_is_first_imported_inside():
    script = """if True:
        import autodiff as ad
        step = ad.compile(lambda x: ad.special.expit(x))
        for _ in range(4):
            step(ad.zeros(1))
        assert " is replayed" in step.explain()
        ad.special.expit = ad.cos
        print(step(ad.zeros(1)).item())
    """
    assert finish(start(script))[0] == "1.0\n"


def test_the_switches_of_an_imported_backend(tmp_path):
    script = """
        import torch, torch.backends.cudnn as cudnn

        read = torch.compile(lambda: cudnn.benchmark)

        @torch.compile
        def write():
            cudnn.benchmark = True

        for n in range(8):
            cudnn.benchmark = n > 4
            assert read() == (n > 4)
            write()
            assert cudnn.benchmark

        layer = torch.nn.LazyLinear(2)
        compiled = torch.compile(layer)
        compiled(torch.ones(3))
        assert compiled._orig_mod is layer
    """
    run(tmp_path, script)


def test_a_step_that_is_written_for_pytorch_is_replayed(tmp_path):
    script = """
        import torch

        layer = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(layer.parameters(), 0.5)

        @torch.compile
        def step(x):
            optimizer.zero_grad()
            layer(x).add(1).backward()
            optimizer.step()
            layer.bias.data.add_(-0.5, layer.bias.grad)

        layer.bias.data.zero_()
        for _ in range(6):
            step(torch.ones(2))
        assert layer.bias.item() == -6 and " is replayed" in step.explain(), step.explain()
    """
    run(tmp_path, script)


@as_eager
def test_a_lazy_layer_becomes_an_ordinary_one(compile):
    layer = compile(nn.LazyLinear(2))
    for _ in range(3):
        yield layer(X), isinstance(layer, nn.LazyLinear), isinstance(layer, nn.Linear)


@pytest.mark.parametrize("norm", [parametrizations.weight_norm, parametrizations.spectral_norm, nn.utils.spectral_norm])
@as_eager
def test_a_norm_that_is_added_midway(compile, norm):
    job = Job(compile)
    yield from job.settle()
    layer = norm(job.model[0])
    for is_training in (True, False):
        job.model.train(is_training)
        yield from job.run()
    if parametrize.is_parametrized(layer):
        assert_replayed(job.step)
        parametrize.remove_parametrizations(layer, "weight")
        yield from job.settle()


@as_eager
def test_an_average_that_a_hook_of_the_optimizer_keeps(compile):
    job = Job(compile)
    average = swa_utils.AveragedModel(job.model)
    yield from job.settle()
    with job.optimizer.register_step_post_hook(lambda *_: average.update_parameters(job.model)):
        yield from job.settle()
        average.avg_fn = swa_utils.get_ema_avg_fn(0.5)
        yield from job.settle()
    yield from job.settle()
    yield average.state_dict()


@as_eager
def test_an_average_by_foreach(compile):
    net, twin = nn.Linear(3, 2), nn.Linear(3, 2)
    blend = compile(lambda: ad._foreach_lerp_([*twin.state_dict().values()], [*net.state_dict().values()], 0.25))
    for n in range(6):
        net.weight.data.add_(batch(2, n)[0])
        blend()
        yield twin.state_dict()
