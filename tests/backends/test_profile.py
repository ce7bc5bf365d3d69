"""The profiler, and the calls that wait for a device and measure its memory."""

import json

import autodiff as ad


def test_a_profile_has_each_kernel_operation_and_transfer(device, tmp_path):
    step, x = ad.compile(lambda x: (x @ x).relu().sum(0)), ad.ones(40, 40, device=device)
    with ad.profile() as profile:
        results = [step(x) for _ in range(3)]
        x.clone().copy_(x + x).to("cpu", copy=True)
    names = [event.name for event in profile.events]
    assert all(names.count(str(kernel)) == 3 for kernel in step.plan(x).kernels)
    assert {"add float32[40, 40]", "write of float32[40, 40]"} <= set(names)
    assert any("transfer" in name for name in names) == (device.type != "cpu")
    assert all(event.seconds > 0 for event in profile.events)
    assert results[-1].tolist() == [1600] * 40
    assert "matmul" in str(profile)

    profile.export_chrome_trace(tmp_path / "trace.json")
    assert [event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]] == names


def test_memory_stats_follow_a_large_tensor(device):
    before = ad.memory_stats(device)["allocated"]
    x = ad.ones(max(10 << 20, before), device=device)  # more than the CPU's heap can have spare
    ad.synchronize(device)
    assert ad.memory_stats(device)["allocated"] - before > x.numel() * 3
    del x
    ad.empty_cache(device)
    assert ad.memory_stats(device)["allocated"] - before < 10 << 20
