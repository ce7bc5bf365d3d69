"""A script that was written for `torchrun`, under `mpiexec -n 2 autodiff run`."""

import pytest

import autodiff as ad
from tests.processes import finish, start

SCRIPT = """
import contextlib, os, sys
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.elastic.multiprocessing.errors import record
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.parallel.distributed import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.data.distributed import DistributedSampler
from torch.utils.tensorboard import SummaryWriter


@record
def main(out):
    rank, local_rank, ranks = (int(os.environ.get(*x)) for x in [("RANK", 0), ("LOCAL_RANK", 0), ("WORLD_SIZE", 1)])
    torch.cuda.set_device(local_rank)
    torch.manual_seed(0)
    data, sampler = TensorDataset(torch.randn(32, 3), torch.randint(2, (32,))), None
    torch.manual_seed(rank)
    model = nn.Sequential(nn.Linear(3, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2)).to(local_rank)
    if ranks > 1:
        dist.init_process_group(dist.Backend.NCCL if dist.is_nccl_available() else "gloo", rank=rank, world_size=ranks)
        model = torch.compile(nn.SyncBatchNorm.convert_sync_batchnorm(model))
        model = DDP(model, device_ids=[local_rank], output_device=local_rank)
        sampler = DistributedSampler(data, shuffle=False)
    else:
        model = nn.DataParallel(model)
    assert isinstance(model, (nn.parallel.DataParallel, DistributedDataParallel))
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), []
    for epoch in range(3):
        for step, (x, y) in enumerate(DataLoader(data, 8 // ranks, sampler=sampler)):
            with model.no_sync() if ranks > 1 and step % 2 == 0 else contextlib.nullcontext():
                loss = nn.functional.cross_entropy(model(x), y.cuda(local_rank, non_blocking=True))
                loss.backward()
            if step % 2:
                optimizer.step()
                optimizer.zero_grad()
        if dist.is_initialized():
            dist.all_reduce(loss, op=dist.ReduceOp.SUM)
        losses.append(loss.item() / ranks)
    if rank == 0:
        SummaryWriter(out + "-logs").add_scalar("loss", losses[-1])
        torch.save({"model": model.module.state_dict(), "losses": losses}, out)
    if ranks > 1:
        dist.barrier()
        model.module.load_state_dict(torch.load(out, map_location={"cuda:0": f"cuda:{local_rank}"})["model"])
        dist.destroy_process_group()


main(sys.argv[1])
"""


@pytest.mark.parametrize("options", [[], ["--eager"]], ids=["lazy", "eager"])
def test_two_ranks_match_one_process_with_twice_the_batch(options, launch, device, tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    errors = launch("run", "--device", device, *options, script, tmp_path / "two", module="autodiff").stderr
    alone = ["run", "--device", "cpu", "--eager", str(script), str(tmp_path / "one")]
    finish(start(f"from autodiff.cli import main; main({alone})"))
    one, two = (ad.load(tmp_path / name, "cpu") for name in ("one", "two"))
    ad.testing.assert_close(list(two["model"].values()), list(one["model"].values()))
    assert two["losses"] == pytest.approx(one["losses"], abs=1e-5) and errors.count('"cuda" means') == 1
    assert len(list((tmp_path / "two-logs").iterdir())) == 1
