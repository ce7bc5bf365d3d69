"""What the ranks run to test `DistributedDataParallel` and PyTorch's collectives. Each checks its own results."""

import contextlib
import copy
import os
import sys

import pytest

import autodiff as ad
import autodiff.distributed as dist
import autodiff.nn.functional as F
from autodiff import nn
from autodiff.compat.parallel import DistributedDataParallel
from autodiff.distributed.launchers import torchrun_variables
from autodiff.testing import assert_close
from autodiff.utils.checkpoint import checkpoint


def network(seed):
    ad.manual_seed(seed)
    model = nn.Sequential(nn.Conv1d(2, 3, 2, bias=False), nn.BatchNorm1d(3), nn.Tanh(), nn.Flatten(), nn.Linear(9, 2))
    model.unused = nn.Parameter(ad.ones(2))
    return model


def trained(model, device, share, step_of=lambda step: step):
    """Two batches add up for each update, and only the second is averaged."""
    random, optimizer = ad.Generator().manual_seed(0), ad.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=0.1)

    @step_of
    def step(inputs, targets):
        optimizer.zero_grad()
        for x, y, block in zip(
            inputs, targets, [getattr(model, "no_sync", contextlib.nullcontext)(), ad.enable_grad()]
        ):
            with block:
                F.mse_loss(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()

    for _ in range(6):
        step(*(ad.randn(2, 8, *shape, generator=random)[:, share].to(device) for shape in [(2, 4), (2,)]))
    return [x.cpu() for x in model.state_dict().values()]


def train(mode, *devices):
    rank = dist.get_rank()
    expected = trained(network(0), "cpu", slice(None))
    ad.set_lazy(mode == "lazy")
    model = nn.SyncBatchNorm.convert_sync_batchnorm(network(rank), dist.group.WORLD).to(device := devices[rank])
    model = DistributedDataParallel(ad.compile(model) if mode == "compiled inside" else model, [device])
    model = ad.compile(model) if mode == "compiled outside" else model
    found = trained(model, device, slice(rank, None, 2), ad.compile if mode == "compiled step" else lambda step: step)
    assert_close(found, expected)


def gradient_of(layer):
    found = layer.weight.grad.item()
    layer.zero_grad()
    return found


def passes(mode):
    """Rank 0's input is 1 and rank 1's is 3, so an averaged gradient is 2."""
    ad.set_lazy(mode == "lazy")
    model, other = (DistributedDataParallel(nn.Linear(1, 1, bias=False)) for _ in range(2))
    layer, x = model.module, ad.tensor([own := 1.0 + 2 * dist.get_rank()])
    for _ in range(4):
        first, second, third = model(x), model(x), other(x)
        first.backward()
        third.backward()
        second.backward()
        assert (gradient_of(layer), gradient_of(other.module)) == (4, 2)
        (y := model(x)).backward(retain_graph=True)
        y.backward()
        assert gradient_of(layer) == 4
        if dist.get_rank() == 0:  # work of one rank's own, which waits for no other
            layer(x).backward()
            assert gradient_of(layer) == 1
    (model(x) + model(x)).backward()
    assert gradient_of(layer) == 4
    with model.no_sync():
        model(x).backward()
    assert layer.weight.grad.item() == own
    checkpoint(model, x).backward()
    assert gradient_of(layer) == 4
    (twin := copy.deepcopy(model))(x).backward()
    assert gradient_of(twin.module) == 2 and layer.weight.grad is None


class Branches(nn.Module):
    _ddp_params_and_buffers_to_ignore = ["own"]

    def __init__(self, rank):
        self.first, self.second, self.own = (nn.Parameter(ad.tensor(1.0 + rank)) for _ in range(3))
        self.mask, self.calls = nn.Buffer(ad.tensor(4.0 + rank)), nn.Buffer(ad.tensor(0))

    def forward(self, rank):
        self.calls += 1 + rank
        return (self.second if rank else self.first) * self.mask + self.own**2


def state():
    rank = dist.get_rank()
    model = DistributedDataParallel(inner := Branches(rank))
    (model(rank) + model(rank)).backward()
    assert [x.grad.item() for x in inner.parameters()] == [4, 4, 4 + 4 * rank] and inner.calls == 2 + rank
    with ad.no_grad():
        for _ in range(3 if rank == 0 else 0):
            model(rank)
    model(rank).backward()
    unshared = DistributedDataParallel(Branches(rank), broadcast_buffers=False, init_sync=False)
    assert unshared(rank) == [5, 14][rank]
    with pytest.raises(RuntimeError, match=r"out of step: rank 0 is at sharing 2 parameters"):
        DistributedDataParallel(nn.Linear(1, 1 + rank))


def batch_norm():
    """The ranks' batches differ in size, and one may be empty. The mean is large beside the spread."""
    rank, random = dist.get_rank(), ad.Generator().manual_seed(0)
    for shape, cut, options in [
        ((5, 3), 1, {}),
        ((4, 3, 2, 2), 0, {"momentum": None}),
        ((5, 3, 2), 3, {"affine": False}),
    ]:
        x, weights = (ad.randn(shape, generator=random, dtype=ad.float64) for _ in range(2))
        share, results = slice(cut, None) if rank else slice(cut), []
        plain = getattr(nn, f"BatchNorm{max(len(shape) - 2, 1)}d")(3, **options).double()
        for layer, part in [(nn.SyncBatchNorm(3, **options).double(), share), (plain, slice(None))]:
            y = layer(leaf := (x[part] + 1e6).requires_grad_())
            (gradient,) = ad.autograd.grad((y * weights[part]).sum(), leaf, create_graph=True)
            gradient.square().sum().backward()
            seen = share if layer is plain else slice(None)
            results.append([y[seen], gradient[seen], leaf.grad[seen], layer.running_mean, layer.running_var])
        assert_close(*results)
    with pytest.raises(ad.ShapeError, match="all ranks have 1"):
        nn.SyncBatchNorm(3)(ad.ones(rank, 3))


def collectives(device):
    os.environ.update(variables := torchrun_variables())
    dist.init_process_group("nccl", "env://", rank=int(variables["RANK"]), world_size=int(variables["WORLD_SIZE"]))
    rank, group = dist.get_rank(), dist.new_group([1, 0], backend="gloo")
    assert (variables["LOCAL_RANK"], variables["LOCAL_WORLD_SIZE"]) == (str(dist.get_local_rank()), "2")
    assert (dist.get_backend(), group.rank(), dist.get_world_size(dist.group.WORLD)) == ("nccl", rank, 2)
    x = ad.tensor([1, 2], device=device) + 10 * rank
    both = [[1, 2], [11, 12]]

    assert dist.all_gather(parts := [ad.empty_like(x), ad.empty_like(x)], x, group, async_op=True).wait()
    assert dist.all_gather_into_tensor(joined := x.new_empty(4), x) is None
    assert [part.tolist() for part in parts] == joined.view(2, 2).tolist() == both
    dist.gather(x, parts := [x * 0, x * 0] if rank else None, dst=1)
    assert parts is None or [part.tolist() for part in parts] == both
    dist.scatter(y := x * 0, [x, -x] if rank else None, src=1)
    assert y.tolist() == [[11, 12], [-11, -12]][rank]
    dist.reduce(y := x.clone(), 1, dist.ReduceOp.PRODUCT)
    assert y.tolist() == [[1, 2], [11, 24]][rank]
    dist.reduce_scatter_tensor(y := x.new_empty(1), x)
    assert y.tolist() == [[12], [14]][rank] and x.tolist() == both[rank]
    dist.broadcast_object_list(objects := [range(rank), x], src=1)
    assert objects[0] == range(1) and objects[1].tolist() == both[1]
    dist.gather_object(rank, found := None if rank else [None, None])
    assert found == (None if rank else [0, 1])
    with pytest.raises(ad.UnsupportedError, match="all 2 ranks"):
        dist.new_group([0])
    dist.barrier(device_ids=[rank])
    dist.destroy_process_group()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
