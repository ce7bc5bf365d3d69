"""What the ranks of the tests' jobs run: `python -m` this module, with a function's name and its arguments."""

import math
import sys
import warnings

import pytest

import autodiff as ad
import autodiff.distributed as dist
import autodiff.nn.functional as F
from autodiff import nn
from autodiff.base import runtime
from autodiff.distributed import gradients
from autodiff.utils.data import BatchSampler, DataLoader, DistributedSampler, TensorDataset, WeightedRandomSampler
from tests.autodiff.train import job


def regression(device, batch, count=17):
    """With two ranks and batches of 4, one rank has a third batch of one sample, and the other has none."""
    random = ad.Generator().manual_seed(0)
    data = TensorDataset(ad.randn(count, 3, generator=random), ad.randn(count, 2, generator=random))
    ad.manual_seed(dist.get_rank())
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))
    model.unused = nn.Parameter(ad.ones(2))
    optimizer = ad.optim.SGD(model.to(device).parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)
    loader = DataLoader(data, batch, sampler=DistributedSampler(data))
    history = ad.train.fit(model, F.mse_loss, optimizer, loader, loader, epochs=3, max_grad_norm=0.5)
    return {name: x.cpu() for name, x in model.state_dict().items()}, history["loss"] + history["val_loss"]


def train(out, *devices):
    ad.save(regression(devices[dist.get_rank()], 4), f"{out}/{dist.get_rank()}")


def synchronised_norm():
    random, rank = ad.Generator().manual_seed(0), dist.get_rank()
    for sizes in ([1, 4], [5, 0]):
        x, weights = ad.randn(2, 5, 3, 2, generator=random, dtype=ad.float64)
        mine = x.split(sizes)[rank].clone().requires_grad_()
        plain = nn.BatchNorm1d(3, momentum=None).double()
        synced = nn.SyncBatchNorm.convert_sync_batchnorm(nn.BatchNorm1d(3, momentum=None).double())
        (whole := plain(x.requires_grad_())).backward(weights)
        (part := synced(mine)).backward(weights.split(sizes)[rank])
        dist.all_reduce(synced.weight.grad)
        assert part.allclose(whole.split(sizes)[rank]) and mine.grad.allclose(x.grad.split(sizes)[rank])
        assert synced.weight.grad.allclose(plain.weight.grad) and all(
            map(ad.allclose, synced.buffers(), plain.buffers())
        )
    if rank:  # evaluation needs no other rank
        assert synced.eval()(x).allclose(plain.eval()(x))


def collectives():
    rank = dist.get_rank()
    assert (dist.get_world_size(), dist.get_local_rank(), dist.is_initialized()) == (2, rank, True)
    assert ad.get_num_threads() == max(1, runtime.settings.available_cores() // 2)
    for op, expected in zip(dist.ReduceOp, [5, 2.5, 6, 2, 3]):
        for dtype in (ad.bfloat16, ad.float64) + (ad.int8,) * (op is not dist.ReduceOp.AVG):
            dist.all_reduce((x := ad.full((2, 2), rank + 2, dtype=dtype))[:, 0], op)
            assert x.tolist() == [[expected, rank + 2]] * 2
    dist.broadcast(x := ad.tensor(bool(rank)), src=1)
    dist.all_gather_object(names := [None, None], f"rank {rank}")
    assert x.item() and names == ["rank 0", "rank 1"]
    assert list(dist.in_lockstep(range(1 + rank))) == [0, 1 if rank else None]

    gradients._BUFFER_BYTES = 8
    both, one, none = parameters = [nn.Parameter(ad.ones(2, dtype=dtype)) for dtype in (ad.double, ad.half, ad.float)]
    both.grad, one.grad = ad.full_like(both, 4 * rank), ad.full_like(one, 8) if rank == 0 else None
    dist.average_gradients(parameters, samples=1 + 2 * rank)
    assert (both.grad.tolist(), one.grad.tolist(), none.grad) == ([3, 3], [2, 2], None)

    with pytest.raises(ad.CaptureError, match="DataParallelStep"):
        ad.capture(dist.all_reduce, ad.ones(1))
    summed = ad.compile(lambda x: (dist.all_reduce(y := x * 2), y)[1])
    assert [summed(ad.tensor(n + rank)).item() for n in range(4)] == [2, 6, 10, 14]
    with pytest.raises(RuntimeError, match=r"rank 0 is at all_reduce SUM of float32\[1\]; rank 1 .*\[2\]"):
        dist.all_reduce(ad.ones(1 + rank))


def extremes():
    rank, nan, inf = dist.get_rank(), math.nan, math.inf
    given = [[nan, 1, -nan, -inf, 0.0, -0.0, -2, -2, inf], [1, nan, 1, nan, -0.0, 0.0, -3, 3, -inf]][rank]
    for op, expected in [
        (dist.ReduceOp.MAX, "[nan, nan, nan, nan, 0.0, 0.0, -2.0, 3.0, inf]"),
        (dist.ReduceOp.MIN, "[nan, nan, nan, nan, -0.0, -0.0, -3.0, -2.0, -inf]"),
    ]:
        for dtype in (ad.float16, ad.bfloat16, ad.float32, ad.float64):
            dist.all_reduce(x := ad.tensor(given, dtype=dtype), op)
            dist.all_reduce(one := ad.tensor(given[0], dtype=dtype), op)
            assert str(x.tolist()) == expected and one.isnan()


def resume(out):
    unbroken = job.bits(*job.train(f"{out}/whole", checkpoint_every=1))
    dist.all_gather_object(seen := [None, None], (unbroken, ad.rand(1).item()))
    assert seen[0][0] == seen[1][0] and seen[0][1] != seen[1][1]
    folder = f"{out}/broken/{dist.get_rank()}"  # as if each host had its own disk
    with pytest.raises(job.Crash):
        job.train(folder, checkpoint_every=1, on_read=job.crash_after(35))
    assert job.bits(*job.train(folder, seed=1, resume=True, checkpoint_every=1)) == unbroken


def diverge(out):
    """Only rank 1 meets the NaN, and both must stop."""
    model = nn.Linear(1, 1)
    batches = [(ad.ones(1, 1), ad.full((1, 1), y)) for y in (1.0, math.nan if dist.get_rank() else 1.0, 1.0)]
    with pytest.raises(ad.GradientError, match="at step 2 of epoch 1"):
        ad.train.fit(model, F.mse_loss, ad.optim.SGD(model.parameters()), batches, out=out, checkpoint_every=1)


def tempered():
    dist.all_gather_object(seen := [None, None], job.tempered(seed=dist.get_rank()))
    assert seen[0] == seen[1]


def warned():
    rows = TensorDataset(ad.ones(4, 1), ad.ones(4, 1))
    own, weighted = DistributedSampler(rows), WeightedRandomSampler([1] * 4, 4)
    for reads_all, options in [
        (True, {}),
        (True, {"shuffle": True}),
        (True, {"sampler": weighted}),
        (True, {"batch_sampler": BatchSampler(weighted, 2, False)}),
        (False, {"sampler": own}),
        (False, {"batch_sampler": BatchSampler(own, 2, False)}),
        (False, {"sampler": BatchSampler(own, 2, False), "batch_size": None}),
    ]:
        model = nn.Linear(1, 1)
        with warnings.catch_warnings(record=True, action="always") as caught:
            ad.train.fit(
                model, F.mse_loss, ad.optim.SGD(model.parameters()), DataLoader(rows, **options), compile=False
            )
        places = [warning.filename for warning in caught if "every rank reads all" in str(warning.message)]
        assert places == ([__file__] if reads_all and dist.get_rank() == 0 else []), options


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
