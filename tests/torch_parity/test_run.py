"""One script, run by PyTorch and by `autodiff run`, must print the same."""

import json
import subprocess
import sys

import pytest

from tests.autodiff.compat.running import run

SCRIPT = """
import json, torch, torch.nn as nn, torch.nn.functional as F, torch.nn.utils.stateless

def plain(value):
    if isinstance(value, torch.Tensor):
        return [str(value.dtype), *value.shape, *value.flatten().tolist()]
    return [x for part in value for x in plain(part)] if isinstance(value, (tuple, list)) else [value]

def hooked(layer, x, use):
    seen = []
    layer.register_backward_hook(lambda *args: seen.append(use(*args)))
    layer(x.requires_grad_() - 0.5).square().sum().backward()
    return seen

def watched(kind, x):
    seen, model = [], nn.Sequential(nn.Tanh(), nn.ReLU())
    getattr(model[0], f"register_{kind}")(lambda *args: seen.append("own"))
    with getattr(nn.modules.module, f"register_module_{kind}")(lambda m, *args: seen.append([type(m).__name__, args])):
        model(x.requires_grad_()).sum().backward()
    model(x)
    return seen

def forked():
    before = torch.get_rng_state()
    with torch.random.fork_rng(devices=[]):
        torch.rand(3)
    return torch.equal(before, torch.get_rng_state())

results = {}
for line in open("lines.txt").read().splitlines():
    x, y = torch.arange(1.0, 7).view(2, 3) / 7, torch.arange(6.0).view(2, 3).cos()
    results[line] = plain(eval(line))
print(json.dumps(results))
"""
LINES = """
torch.relu_(y), torch.clamp_(x, 0.3, 0.5), x, y
torch.conv2d(x[None, None], y[None, None], None, 1, 1), torch.conv_transpose1d(x[None], y[:, None], None, 2)
torch.max_pool1d(y, 2, 1, 1, 1, True), torch.avg_pool1d(y, 2, 1, 1, False, False), torch.adaptive_avg_pool1d(y, 2)
torch.cosine_similarity(x, y, 0), torch.pairwise_distance(x, y, 1), torch.pdist(y), torch.prelu(y, x[0])
torch.celu(y, 2), torch.selu(y), torch.hardshrink(y, 0.6), torch.threshold(y, 0, 3), torch.rrelu(y, 0.1, 0.3, False)
torch.layer_norm(y, [3], x[0], x[1]), torch.group_norm(y, 1, x[0]), torch.rms_norm(y, [3])
torch.batch_norm(y, x[0], x[1], y[0].clone(), x[0].clone(), False, 0.1, 1e-3, False)
torch.constant_pad_nd(x, (1, -1), 2), torch.embedding(x, torch.tensor([1, 0])), torch.dropout(x, 0.5, False)
torch.range(1, 4), torch.range(0, 1, 0.3), torch.range(3, 1, -1, dtype=torch.long), torch.poisson(x * 0)
torch.norm_except_dim(y, 1, 1), torch._weight_norm(y, x[:, :1].clone(), 0)
x.add_(2, y), torch.sub(x, 2, y), x.addcmul(2, y, y), y.addcdiv_(-1, x, x + 4), x.add(y, alpha=3)
x.addmm(2, 3, y, torch.eye(3)), torch.addmm(2, x, 3, y, torch.eye(3)), x.addmm_(2, 3, y, torch.eye(3))
torch.zeros(2, 3, out=x), x, torch.arange(3, out=torch.IntTensor()), torch.randperm(1, out=torch.LongTensor())
x.apply_(lambda value: value * 2), F.max_pool1d_with_indices(y, 2)
x[1].data_ptr() - x.data_ptr(), x.data_ptr() == y.data_ptr(), x[1].storage().data_ptr() == x.data_ptr()
x[1].storage().size(), x[1].untyped_storage().nbytes(), x.untyped_storage()[3], x.is_shared(), x.is_pinned()
isinstance(torch.channels_last, torch.memory_format), isinstance(torch.strided, torch.layout)
torch.finfo(torch.float8_e4m3fn).max, torch.finfo(torch.half).eps, torch.finfo().bits
torch._utils._unflatten_dense_tensors(torch._utils._flatten_dense_tensors([x, y[0]]), [y, x[0]])
torch._C._nn._parse_to(x)[2:], str(torch._C._nn._parse_to("cpu", torch.half)[1]), torch._C._nn._parse_to(x.dtype)[0]
torch.utils.data._utils.collate.default_collate([1, 2]), nn._reduction.get_enum("sum")
nn.utils.stateless.functional_call(nn.Linear(3, 2, False), {"weight": y}, x), forked()
hooked(nn.ReLU(), x, lambda module, inputs, outputs: (inputs, outputs))
hooked(nn.Softmax(1), x, lambda module, inputs, outputs: outputs)
watched("forward_pre_hook", x), watched("forward_hook", y)
watched("full_backward_pre_hook", x), watched("full_backward_hook", y)
torch.set_default_tensor_type(torch.DoubleTensor), torch.Tensor([1]), torch.set_default_tensor_type("torch.FloatTensor")
""".strip()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    (folder / "lines.txt").write_text(LINES)
    ours, _ = run(folder, SCRIPT)
    theirs = subprocess.run([sys.executable, "script.py"], cwd=folder, stdout=subprocess.PIPE, check=True).stdout
    return json.loads(ours), json.loads(theirs)


@pytest.mark.parametrize("line", LINES.splitlines())
def test_names_that_exist_only_there(results, line):
    ours, theirs = results
    assert ours[line] == [pytest.approx(x, 1e-5, 1e-6) if type(x) is float else x for x in theirs[line]]
