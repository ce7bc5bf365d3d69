"""What needs no launcher: the sampler, and a job of one rank."""

import pytest

import autodiff as ad
import autodiff.distributed as dist
from autodiff.utils.data.distributed import DistributedSampler


def dealt(count, ranks, epoch=0, **options):
    samplers = [DistributedSampler(range(count), ranks, rank, **options) for rank in range(ranks)]
    for sampler in samplers:
        sampler.set_epoch(epoch)
        assert len(sampler) == len(list(sampler))
    return [list(sampler) for sampler in samplers]


def test_the_sampler_pads_drops_or_does_neither():
    assert dealt(5, 3, shuffle=False) == [[0, 3], [1, 4], [2, 0]]
    assert dealt(5, 3, shuffle=False, drop_last=True) == [[0], [1], [2]]
    assert dealt(5, 3, shuffle=False, pad=False) == [[0, 3], [1, 4], [2]]
    assert dealt(1, 3) == [[0]] * 3 and dealt(0, 2) == [[], []]
    with pytest.raises(ad.ArgumentError, match="from 0 to 1, got 2"):
        DistributedSampler(range(3), 2, 2)


def test_the_ranks_share_one_shuffle():
    assert sorted(index for share in dealt(50, 4, pad=False) for index in share) == list(range(50))
    assert dealt(50, 4, epoch=1) != dealt(50, 4) == dealt(50, 4) != dealt(50, 4, seed=1)


def test_one_process_is_a_job_of_one():
    dist.init_process_group()
    assert (dist.get_rank(), dist.get_world_size(), dist.is_initialized()) == (0, 1, False)
    assert dist.local_device() is ad.best_device() and list(dist.in_lockstep("ab")) == ["a", "b"]
    dist.all_reduce(x := ad.tensor([2.0]), dist.ReduceOp.AVG)
    dist.broadcast(x)
    optimizer = ad.optim.SGD([weight := ad.nn.Parameter(ad.ones(()))], lr=0.25)
    assert dist.DataParallelStep(lambda batch: (weight * batch).mean(), optimizer)(x) == 2 and weight == 0.5


def test_refusals():
    with pytest.raises(ad.UnsupportedError, match="mpiexec"):
        dist.init_process_group("nccl")
    weight = ad.nn.Parameter(ad.ones(()))
    with pytest.raises(ad.CaptureError, match=r"average_gradients.*DataParallelStep"):
        ad.capture(lambda: dist.average_gradients([weight]))
