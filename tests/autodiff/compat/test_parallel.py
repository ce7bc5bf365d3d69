"""The wrappers in a job of one rank. tests/autodiff/distributed has the jobs of two."""

import pytest

import autodiff as ad
from autodiff import nn
from autodiff.compat.parallel import DataParallel, DistributedDataParallel


@pytest.mark.parametrize("wrapper", [DataParallel, DistributedDataParallel])
def test_inputs_and_outputs_are_moved(wrapper, device):
    layer, x = nn.Bilinear(2, 2, 1).to(device), ad.ones(3, 2)
    model = wrapper(layer, [device], output_device="cpu")
    assert list(model.state_dict()) == ["module.weight", "module.bias"]
    assert model(x, input2=x).equal(layer(x.to(device), x.to(device)).cpu())


def test_data_parallel_needs_no_gpu_and_keeps_one_that_the_module_is_on(device):
    layer = nn.Linear(2, 1).to(device)
    assert DataParallel(layer)(ad.ones(2, device=device)).device is layer.weight.device
    assert device.type == "cpu" or layer.weight.device is device


def test_refusals():
    layer = nn.Linear(1, 1)
    for call, error, message in [
        (lambda: DistributedDataParallel(abs), ad.DTypeError, "wraps a Module"),
        (lambda: DistributedDataParallel(nn.ReLU()), ad.ArgumentError, "no parameter requires grad"),
        (lambda: DistributedDataParallel(layer, [0, 1]), ad.ArgumentError, "one device"),
        (lambda: DistributedDataParallel(layer, [0]), ad.DeviceError, "move it there first"),
        (lambda: DistributedDataParallel(layer).join(), ad.UnsupportedError, "in_lockstep"),
        (lambda: DistributedDataParallel(layer).register_comm_hook(None, abs), ad.UnsupportedError, "comm_hook"),
    ]:
        with pytest.raises(error, match=message):
            call()
