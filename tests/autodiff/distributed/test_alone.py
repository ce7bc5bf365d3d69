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


def test_a_named_backend_lasts_until_the_group_is_destroyed():
    dist.init_process_group("cpu:gloo,cuda:nccl")
    named = dist.is_initialized(), dist.get_backend()
    dist.destroy_process_group()
    assert named == (True, "cpu:gloo,cuda:nccl") and (dist.is_initialized(), dist.get_backend()) == (False, "mpi")


def test_refusals():
    with pytest.raises(ad.UnsupportedError, match="not 'ucc'"):
        dist.init_process_group("ucc")
    with pytest.raises(RuntimeError, match="rank 0 of 1; only a launcher such as `mpiexec -n 2`"):
        dist.init_process_group("gloo", rank=0, world_size=2)
    x = ad.ones(2)
    for call, message in [
        (lambda: dist.barrier("world"), "a group must be"),
        (lambda: dist.all_gather([x, x], x), "for each of the 1 ranks"),
        (lambda: dist.gather(x), "gather_list must hold"),
        (lambda: dist.scatter(x, [x.double()]), "scatter_list must hold"),
        (lambda: dist.all_gather_into_tensor(ad.ones(3), x), "as large as"),
        (lambda: dist.reduce(x, 1), "dst must be from 0 to 0"),
        (lambda: dist.gather_object(1), "a list to fill"),
    ]:
        with pytest.raises(ad.ArgumentError, match=message):
            call()
    weight = ad.nn.Parameter(ad.ones(()))
    with pytest.raises(ad.CaptureError, match=r"average_gradients.*DataParallelStep"):
        ad.capture(lambda: dist.average_gradients([weight]))
