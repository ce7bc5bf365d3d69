"""What is recorded and compiled, and when. All of it is decided by counts, so none of these tests has a clock."""

import threading
import tracemalloc

import numpy as np
import pytest

import autodiff as ad
from autodiff import nn
from autodiff.nn import functional as F
from dispatch import execute
from dispatch.lazy import policy, trace
from tests.autodiff.lazy.helpers import batches, both_ways, perceptron, started, train, wave
from tests.processes import finish, start


@pytest.fixture
def cheap_compiler(monkeypatch):
    """Shortens the warm-up from seconds of work to a few dozen steps."""
    monkeypatch.setattr(policy, "compile_seconds", lambda calls: 5e-4 * len(calls))
    monkeypatch.setattr(policy, "_ENTRY_SECONDS", 0)
    monkeypatch.setattr(policy, "_FLUSH_SECONDS", 10e-6)


def test_the_switch():
    assert not ad.is_lazy()
    with ad.lazy():
        assert ad.is_lazy() and not ad.lazy(False)(ad.is_lazy)()
        assert ad.is_lazy()
    assert ad.lazy(ad.is_lazy)() and ad.lazy()(ad.is_lazy)() and not ad.is_lazy()
    assert [(inside, ad.is_lazy()) for inside in ad.lazy(lambda: (yield ad.is_lazy()))()] == [(True, False)]
    with pytest.raises(ad.ArgumentError, match="True"):
        ad.set_lazy("off")


def test_set_lazy_reaches_other_threads():
    seen = []
    try:
        ad.set_lazy(True)
        thread = threading.Thread(target=lambda: seen.append(ad.is_lazy()))
        thread.start()
        thread.join()
    finally:
        ad.set_lazy(False)
    assert seen == [True]


@pytest.mark.parametrize(
    ("setting", "shown"), [("", "False 0"), ("0", "False 0"), ("1", "True 0"), ("always", "True 1")]
)
def test_the_environment(setting, shown):
    code = "import autodiff as ad; (ad.ones(1) * 2).item(); print(ad.is_lazy(), ad.lazy_report().plans_compiled)"
    assert finish(start(code, AUTODIFF_LAZY=setting))[0].strip() == shown


def test_a_wrong_setting_is_named():
    code = "try: import autodiff\nexcept ValueError as error: print(error)"
    assert "AUTODIFF_LAZY must be" in finish(start(code, AUTODIFF_LAZY="yes"))[0]


@pytest.mark.usefixtures("always")
def test_a_step_is_one_entry_for_each_layer_and_three_more():
    net = started(nn.Sequential(nn.Embedding(5, 4), nn.LSTM(4, 4)), "cpu")
    head = started(nn.Sequential(nn.LayerNorm(4), nn.Dropout(), nn.Linear(4, 5)), "cpu")
    optimizer, tokens = ad.optim.Adam([*net.parameters(), *head.parameters()]), ad.tensor([0, 1, 2])
    for is_lazy in (False, True):
        with ad.lazy(is_lazy):
            optimizer.zero_grad()
            F.cross_entropy(head(net(tokens)[0]), tokens).backward()
            optimizer.step()
    entry, names = execute.active.traces[tokens.device].root, []
    while entry.children:
        (entry,) = entry.children.values()
        names.append(getattr(entry.content[0], "name", None))
    layers = ["embedding", "recurrent_layers", "layer_norm", "dropped", "linear"]
    assert [name for name in names if name] == [*layers, "cross_entropy", "backward", "Adam.step"]
    assert names.count(None) == 2  # the LSTM's first state


@pytest.mark.usefixtures("cheap_compiler")
def test_changing_numbers_and_offsets_compile_one_plan(device):
    def loop():
        net, data = perceptron(device), wave(device, 300, 300)
        optimizer = ad.optim.SGD(net.parameters(), lr=0.01, momentum=0.5)
        schedule = ad.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        for n in range(290):
            if n == 280:
                plans.append(ad.lazy_report(reset=True).plans_compiled)
            x = F.dropout(data[n : n + 5, n : n + 3] + data[n, :3] * (n / 100), 0.1 + n / 1000)
            train(lambda x, n=n: net(x)[n % 5].clamp(max=n / 100) / (n + 1), optimizer, x)
            schedule.step()
        return list(net.parameters())

    plans = []
    assert both_ways(loop).fused_share > 0.7  # the rest is arithmetic on indices, which the CPU does at once
    assert plans == [0, 1] and ad.lazy_report().plans_compiled == 0


@pytest.mark.usefixtures("always")
def test_a_changing_factor_keeps_the_backward_pass_whole():
    net = perceptron("cpu")
    with ad.lazy():
        for n, x in enumerate(batches("cpu")):
            net.zero_grad()
            (net(x).sum() * (n / 2) / (n + 1)).backward()
            ad.synchronize()
    assert ad.lazy_report().plans_compiled == 1


@pytest.mark.usefixtures("cheap_compiler")
@pytest.mark.parametrize("reads", [True, False])
def test_a_loop_without_an_optimizer_is_fused(reads, monkeypatch):
    monkeypatch.setattr(trace, "_MOST_SKIPPED", 1 << 11)
    with ad.lazy():
        x = wave("cpu", 1 << 14)
        for n in range(3000):
            x = (x * 0.5 + 1).sin().cos() - x.sum() * 0.1
            if reads:
                x[0].item()
            if n == 2000:
                ad.lazy_report(reset=True)
    assert ad.lazy_report().fused_share > 0.9


def test_traces_that_seldom_recur_are_not_even_recorded():
    net, lengths = perceptron("cpu"), np.random.default_rng(0).integers(1, 36, 200)
    optimizer = ad.optim.Adam(net.parameters())
    with ad.lazy():
        for length in lengths:
            train(net, optimizer, wave("cpu", int(length), 3)).item()
    report = ad.lazy_report()
    assert report.plans_compiled == 0 and execute.active.traces[ad.device("cpu")]._entries < 80
    assert "helpers.py" in report.obstacles[0] and "as linear(float32[" in report.obstacles[0]


@pytest.mark.usefixtures("cheap_compiler")
@pytest.mark.parametrize(("rows", "is_fused"), [(1 << 12, False), (1 << 18, True)])
def test_a_stretch_among_many_reads_is_recorded_early_only_if_it_is_heavy(rows, is_fused):
    x = wave("cpu", rows)
    with ad.lazy():
        for _ in range(24):
            y = x
            for _ in range(12):
                y = y.sin() * 0.9
            for n in range(12):
                y[n].item()
    assert (ad.lazy_report().fused_operations > 0) == is_fused


def test_a_short_job_compiles_nothing():
    with ad.lazy():
        net = perceptron("cpu")
        optimizer = ad.optim.Adam(net.parameters())
        for x in batches("cpu", 100):
            train(net, optimizer, x)
    assert ad.lazy_report().plans_compiled == 0 and "not repeated enough" in str(ad.lazy_report())


def test_a_program_that_never_reads_holds_bounded_memory():
    batch = np.ones(1 << 18, np.float32)
    tracemalloc.start()
    with ad.lazy():
        total = ad.zeros(())
        execute.active.traces[total.device].skipping = False
        execute.active.traces[total.device]._weight = 1  # as in a stretch that is sampled
        for _ in range(400):
            total += ad.tensor(batch).sum()
        peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total.item() == 400 << 18 and 16 << 20 < peak < 64 << 20


def test_the_trie_is_bounded_and_keeps_its_plans(monkeypatch, cheap_compiler):
    monkeypatch.setattr(trace, "_MOST_ENTRIES", 64)
    net, x = perceptron("cpu"), wave("cpu", 5, 3)
    with ad.lazy():
        for n in range(600):
            net(x).square().mean().backward()
            ad.synchronize()
            (wave("cpu", n + 1) * 2).tolist()
    assert len(execute.active.traces[x.device].root.children) <= 65 and ad.lazy_report().plans_compiled == 1


SAME_BITS = """
import zlib, autodiff as ad
ad.manual_seed(0)
net = ad.nn.Sequential(ad.nn.Linear(300, 300), ad.nn.Tanh(), ad.nn.Linear(300, 1))
optimizer = ad.optim.Adam(net.parameters())
for _ in range(600):
    optimizer.zero_grad()
    net(ad.randn(64, 300)).square().mean().backward()
    optimizer.step()
report = ad.lazy_report()
print(report.plans_compiled, report.fused_operations, zlib.crc32(net[0].weight.detach().numpy().tobytes()))
"""


def test_a_cold_and_a_warm_cache_give_the_same_bits(tmp_path):
    cold, warm = (finish(start(SAME_BITS, AUTODIFF_LAZY="1", AUTODIFF_CACHE=tmp_path))[0] for _ in range(2))
    assert cold == warm and cold.startswith("1 ")


@pytest.mark.usefixtures("always")
def test_the_report_and_the_profile_name_the_lines_that_flush():
    x = wave("cpu", 4)
    with ad.lazy(), ad.profile() as profile:
        for _ in range(3):
            (x * 2 + 1).sum().item()
        x.exp().tolist()
    first = test_the_report_and_the_profile_name_the_lines_that_flush.__code__.co_firstlineno
    for report in (ad.lazy_report(), profile.lazy):
        assert report.flushes == {f"{__file__}:{first + 5}": 3, f"{__file__}:{first + 6}": 1}
        assert (report.fused_operations, report.fused_share, report.plans_compiled) == (10, 1, 2)
    assert "100.0% of 10 operations ran fused" in str(profile) and "mul add sum" in str(profile)
