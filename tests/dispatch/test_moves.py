"""Every move between two devices, and models that are split over them."""

import copy
import itertools

import numpy as np
import pytest

import autodiff as ad
from autodiff import nn
from dispatch import execute, transfer
from dispatch.registry import backend_for
from tests.autodiff.compiler.twins import assert_close, snapshot
from tests.conftest import KINDS, device_of
from tests.profiles import thorough

DTYPES = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
VIEWS = [
    lambda x: x[1],
    lambda x: x[1, 2],
    lambda x: x[:0],
    lambda x: x.T,
    lambda x: x[1:, ::2],
    lambda x: x[0].expand(2, 6),
]


def bits(tensor):
    return tensor.shape, tensor.dtype, execute.to_host(tensor.cpu()).tobytes()


def test_the_matrix_names_nine_routes():
    matrix, kinds = ad.transfer_matrix(), ["cpu", "cuda", "opencl"]
    assert [str(matrix[pair]).partition(",")[0] for pair in itertools.product(kinds, kinds)] == [
        *("same device", "upload", "upload"),
        *("download", "same device", "staged through the host"),
        *("download", "staged through the host", "same device"),
    ]
    assert [line.split()[0] for line in repr(matrix).splitlines()[1:4]] == kinds


@pytest.mark.parametrize("name", DTYPES)
def test_a_move_keeps_every_bit(device, other_device, name):
    dtype = getattr(ad, name)
    if dtype in backend_for(device).missing_dtypes | backend_for(other_device).missing_dtypes:
        pytest.skip(f"a device has no {name}")
    raw = np.random.default_rng(0).integers(0, 2 if name == "bool" else 256, (4, 6 * dtype.itemsize), np.uint8)
    raw[0, : dtype.itemsize] |= 255 * (name != "bool")  # a NaN with a payload
    whole = execute.from_host(raw.view(dtype.numpy), ad.device("cpu"))
    for view in [lambda x: x, *VIEWS]:
        moved = view(whole.to(device)).to(other_device, copy=True)
        assert (moved.device, moved.kind) == (other_device, other_device.type)
        assert bits(moved) == bits(view(whole))


def test_a_move_takes_its_route_and_shares_nothing(device, other_device, monkeypatch):
    pair, taken = (device.type, other_device.type), []
    route, x = ad.transfer_matrix()[pair], ad.ones(3).to(device)
    monkeypatch.setitem(transfer._direct, pair, ad.Route("noted", lambda *args: taken.append(1) or route.move(*args)))
    moved = x.to(other_device, copy=True)
    assert taken == [1] or device == other_device
    moved += 1
    assert x.tolist() == [1, 1, 1] and x.to(device) is x


def test_a_gradient_returns_to_its_leaf(device, other_device):
    x = ad.arange(3.0).to(device).requires_grad_(checkpointing="balanced")
    moved = x.to(other_device)
    assert moved.autodiff.enabled and moved.autodiff.checkpointing == "balanced"
    assert not x.detach().to(other_device).autodiff.enabled
    (moved * moved).backward(ad.ones(3).to(other_device))
    assert (x.grad.device, x.grad.tolist()) == (device, [0, 2, 4])


def test_operands_on_two_devices_are_refused(device, other_device):
    x, y = ad.ones(3).to(device), ad.ones(3).to(other_device)
    if device == other_device:
        assert (x + y + ad.tensor(1.0)).tolist() == [3, 3, 3]
        return
    with pytest.raises(ad.DeviceError, match=rf"add: operands are on {device} and {other_device}.*\.to\("):
        x + y


def trained(devices, compile):
    ad.manual_seed(0)
    layers = [nn.Linear(3, 3, bias=False).to(device) for device in devices]
    optimizer = ad.optim.SGD([layer.weight for layer in layers], 0.1, momentum=0.5)

    @compile
    def step(x):
        optimizer.zero_grad()
        for layer in layers:
            x = layer(x.to(layer.weight.device))
        (loss := (x * x).sum()).backward()
        optimizer.step()
        return loss

    losses = [step(ad.ones(3, 3)) for _ in range(4)]
    assert [layer.weight.grad.device for layer in layers] == [ad.device(device) for device in devices]
    return snapshot([losses, [layer.weight for layer in layers]])


@pytest.mark.parametrize("compile", [lambda f: f, ad.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize("kinds", [*itertools.permutations(KINDS, 2), tuple(KINDS)], ids="-".join)
def test_a_model_split_over_backends_trains(kinds, compile):
    assert_close(trained([device_of(kind) for kind in kinds], compile), trained(["cpu"] * len(kinds), lambda f: f))


def test_a_fault_on_one_device_stops_the_writes_on_another(device, other_device):
    table, total = ad.arange(3.0).to(device), ad.zeros(1).to(other_device)
    step = ad.compile(lambda index: (total.add_(1), table[index])[1])
    step(ad.tensor([0], device=device))
    with pytest.raises(IndexError):
        step(ad.tensor([3], device=device)).item()
    assert total.item() == 1


def test_optimizer_state_follows_a_module(device, other_device):
    def steps(model, optimizer):
        for p in model.parameters():
            p.grad = ad.ones(p.shape).to(p.device)
        optimizer.step()

    model = nn.Linear(3, 3, bias=False)
    reference, weight = copy.deepcopy(model), model.weight
    kind = ad.optim.Adam if thorough(device) or device == other_device == ad.device("cpu") else ad.optim.Adagrad
    optimizer, unmoved = kind(model.to(device).parameters()), kind(reference.parameters())
    steps(model, optimizer)
    assert model.to(other_device).weight is weight
    assert {x.device for x in (weight, weight.grad, *optimizer.state[weight].values())} == {other_device}
    steps(model, optimizer), steps(reference, unmoved), steps(reference, unmoved)
    assert_close(snapshot(weight), snapshot(reference.weight))


def test_a_compiled_function_moves_state_that_it_has_just_written(device, other_device):
    total = ad.zeros(20, device=device)
    step = ad.compile(lambda: (total.to(other_device, copy=True), total.add_(1).to(other_device, copy=True)))
    for count in range(3):
        assert [x.tolist() for x in step()] == [[count] * 20, [count + 1] * 20]
