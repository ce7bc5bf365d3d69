"""`with device:` blocks and the `meta` device."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest

import autodiff as ad
from autodiff import nn


def test_blocks_nest_and_belong_to_one_thread(device):
    with device as entered, ThreadPoolExecutor(1) as pool:
        with pytest.raises(KeyError), ad.device("meta"):
            assert ad.ones(1).is_meta and ad.ones(1, device="cpu").is_cpu
            assert pool.submit(ad.ones, 1).result().is_cpu
            raise KeyError
        assert entered is nn.Linear(1, 1).weight.device is ad.get_default_device() is device
    assert ad.tensor(1).is_cpu


def test_a_compiled_function_follows_the_block_around_it():
    make = ad.compile(lambda: ad.ones(2) * 2)
    for name in ("cpu", "cpu", "cpu", "meta", "meta", "meta", "cpu"):
        with ad.device(name):
            assert make().device is ad.device(name)


def test_a_block_inside_a_compiled_function_is_replayed(device):
    @ad.compile
    def shifted(x):
        with x.device:
            return x + ad.arange(2)

    assert [shifted(ad.ones(2, device=device)).tolist() for _ in range(3)] == [[1, 2]] * 3
    assert "2 replayed" in shifted.explain()


def test_a_huge_model_trains_without_values(in_mode):
    state = ad.get_rng_state()
    with ad.device("meta"):
        model = nn.Sequential(nn.Embedding(10**7, 10**4), nn.Dropout(), nn.LayerNorm(10**4), nn.Linear(10**4, 5))
        x = ad.randint(5, (3,))
    optimizer = ad.optim.Adam(model.parameters())

    @in_mode
    def step():
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), x)
        loss.backward()
        optimizer.step()
        return loss.detach()

    assert [f"{step()}" for _ in range(3)] == ["tensor(..., device='meta', size=())"] * 3
    assert all(p.grad.is_meta and p.grad.shape == p.shape for p in model.parameters())
    assert ad.get_rng_state().equal(state)


def test_a_model_on_meta_takes_real_weights():
    real = nn.Linear(2, 3)
    model = copy.deepcopy(nn.Linear(2, 3, device="meta"))
    model.load_state_dict(real.state_dict(), assign=True)
    assert model(ad.ones(2)).equal(real(ad.ones(2)))


@pytest.mark.parametrize("read", ["x.tolist()", "x.cpu()", "x.sum().item()", "ad.ones(2).copy_(x)", "x.nonzero()"])
def test_meta_has_no_values(read):
    with pytest.raises(ad.UnsupportedError, match="meta device has no values"):
        eval(read, {"ad": ad, "x": ad.ones(2).to("meta")})


def test_meta_checks_operands_and_is_not_listed():
    with pytest.raises(ad.ShapeError):
        ad.ones(2, device="meta") + ad.ones(3, device="meta")
    assert ad.device("meta") not in ad.devices()
