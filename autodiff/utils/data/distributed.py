"""Where PyTorch keeps `DistributedSampler`."""

from autodiff.distributed.sampler import DistributedSampler

__all__ = ["DistributedSampler"]
