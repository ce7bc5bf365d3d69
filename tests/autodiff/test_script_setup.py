"""The lines at the top of a PyTorch script: choosing a device, switches, and mixed precision."""

import importlib

import pytest

import autodiff as ad
from autodiff.base import runtime


def test_the_accelerator_is_the_best_device(device, monkeypatch):
    monkeypatch.setenv("AUTODIFF_DEVICE", str(device))
    found = device.type != "cpu"
    assert ad.accelerator.is_available() == (ad.accelerator.device_count() > 0) == found
    assert ad.accelerator.current_accelerator() is (device if found else None)
    ad.accelerator.set_device_index(device)
    ad.accelerator.synchronize()
    ad.accelerator.empty_cache()
    assert ad.accelerator.max_memory_allocated() >= ad.accelerator.memory_allocated() >= 0


def test_cuda_calls_work_or_say_why_not():
    assert ad.cuda.device_count() == sum(device.type == "cuda" for device in ad.devices())
    ad.cuda.empty_cache()
    if ad.cuda.is_available():
        start, end = ad.cuda.Event(enable_timing=True), ad.cuda.Event(enable_timing=True)
        start.record()
        held = ad.zeros(1 << 20, device="cuda")
        end.record()
        assert ad.cuda.memory_allocated() >= 4 * held.numel() and start.elapsed_time(end) > 0
        assert ad.cuda.get_device_name(ad.cuda.current_device())
    else:
        assert ad.cuda.memory_allocated() == 0
        with pytest.raises(ad.DeviceUnavailableError, match="cuda:0 is not available"):
            ad.cuda.get_device_name()


def test_seeding_cuda_seeds_every_device():
    ad.cuda.manual_seed_all(4)
    assert ad.rand(3).tolist() == ad.rand(3, generator=ad.Generator().manual_seed(4)).tolist()


def test_switches_reach_the_runtime():
    import autodiff.backends.cudnn as cudnn

    try:
        cudnn.deterministic = ad.backends.cuda.matmul.allow_tf32 = True
        assert ad.are_deterministic_algorithms_enabled() and ad.get_float32_matmul_precision() == "high"
    finally:
        ad.use_deterministic_algorithms(False)
        ad.backends.cuda.matmul.allow_tf32 = False
    assert ad.get_float32_matmul_precision() == "highest" and not ad.backends.mps.is_available()


def test_mixed_precision_for_cuda_leaves_the_cpu_alone():
    p = ad.ones(2, requires_grad=True)
    optimizer = ad.optim.SGD([p], lr=0.25)
    scaler = ad.cuda.amp.GradScaler()
    with ad.autocast("cuda", dtype=ad.float16), ad.cuda.amp.autocast():
        loss = p @ p
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()
    assert loss.dtype is ad.float32 and p.tolist() == [0.5, 0.5]


@pytest.mark.parametrize(
    "path",
    ["optim.Absent", "optim.lr_scheduler.AbsentLR", "cuda.Stream", "distributions.Absent", "utils.cpp_extension"],
)
def test_a_missing_name_points_to_the_docs(path):
    module, _, name = f"autodiff.{path}".rpartition(".")
    with pytest.raises(AttributeError, match=rf"{name}.*docs/pytorch\.md"):
        getattr(importlib.import_module(module), name)


def test_resetting_the_peak_touches_only_that_device(monkeypatch):
    emptied = []
    monkeypatch.setattr(runtime, "empty_cache", lambda device=None: emptied.append(device))
    ad.accelerator.reset_peak_memory_stats("cpu")
    ad.accelerator.reset_peak_memory_stats()
    assert emptied == [ad.device("cpu"), ad.best_device()]
    emptied.clear()
    ad.cuda.reset_peak_memory_stats()
    assert emptied == ([ad.device("cuda:0")] if ad.cuda.is_initialized() else [])
