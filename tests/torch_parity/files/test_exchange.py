"""Files and memory, to and from PyTorch. Run as a module, it writes the checkpoint that `make test` reads."""

import numpy as np
import pytest
import safetensors.torch
import torch

import autodiff as ad
from dispatch import dtypes
from tests.autodiff.saving.test_files import FILES
from tests.autodiff.saving.test_pytorch import assert_is_the_checkpoint
from tests.conftest import device_of


def write_checkpoint(path):
    model = torch.nn.Linear(3, 2)
    model.load_state_dict({"weight": torch.arange(6.0).view(2, 3), "bias": torch.zeros(2)})
    optimizer = torch.optim.Adam(model.parameters(), lr=0.5)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3])
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    whole = torch.arange(9).view(3, 3)
    contents = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "schedule": schedule.state_dict(),
        "views": [whole, whole[1:, 1:].T],
        "narrow": [torch.tensor([1, 0], dtype=dtype) for dtype in (torch.half, torch.bfloat16, torch.bool)],
        "parameter": model.bias,
        "plain": (torch.Size([2]), torch.float16, torch.device("cpu"), {1}, b"\xff", np.float64(0.5)),
        "array": np.arange(4).reshape(2, 2).T,
        "empty": torch.zeros(0, 2),
    }
    torch.save(contents, path)


def test_a_fresh_checkpoint(tmp_path):
    write_checkpoint(tmp_path / "a.pt")
    assert_is_the_checkpoint(ad.load(tmp_path / "a.pt"))


def test_a_whole_module_is_refused(tmp_path):
    torch.save(torch.nn.Linear(1, 1), tmp_path / "a.pt")
    with pytest.raises(ad.FileFormatError, match=r"a\.pt.*Linear.*state_dict"):
        ad.load(tmp_path / "a.pt")


def tied_model(T, dtype):
    model = T.nn.Sequential(T.nn.Embedding(5, 4), T.nn.BatchNorm1d(4), T.nn.Linear(4, 5))
    model[2].weight = model[0].weight
    return model.to(getattr(T, dtype))


def values(model):
    return {name: (str(x.dtype).split(".")[1], x.tolist()) for name, x in model.state_dict().items()}


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_state_dicts_go_both_ways(dtype, tmp_path):
    path, ours, theirs = str(tmp_path / "weights"), tied_model(ad, dtype), tied_model(torch, dtype)
    ad.save(ours.state_dict(), path)
    theirs.load_state_dict(safetensors.torch.load_file(path))
    assert values(theirs) == values(ours)
    for save in (safetensors.torch.save_model, lambda model, path: torch.save(model.state_dict(), path)):
        save(theirs := tied_model(torch, dtype), path)
        ours.load_state_dict(state := ad.load(path))
        assert values(ours) == values(theirs) and state["0.weight"].storage is state["2.weight"].storage


def test_training_goes_on_from_pytorchs_optimizer(tmp_path):
    def advance(T, model, optimizer):
        for _ in range(3):
            optimizer.zero_grad()
            model(T.arange(6.0).view(2, 3)).square().sum().backward()
            optimizer.step()
        return model.weight.detach().numpy()

    theirs, ours = (((model := T.nn.Linear(3, 2)), T.optim.AdamW(model.parameters(), lr=0.1)) for T in (torch, ad))
    advance(torch, *theirs)
    torch.save([part.state_dict() for part in theirs], tmp_path / "a.pt")
    for part, state in zip(ours, ad.load(tmp_path / "a.pt")):
        part.load_state_dict(state)
    np.testing.assert_allclose(advance(ad, *ours), advance(torch, *theirs), atol=1e-5)


def both_have(kind):
    device_of(kind)
    if kind == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_dlpack_shares_memory(kind, dtype):
    both_have(kind)
    ours = ad.zeros(2, 3, dtype=dtype, device=kind)
    theirs = torch.zeros(2, 3, dtype=getattr(torch, dtype.name), device=kind)
    out, taken = torch.from_dlpack(ours.T[1:]), ad.from_dlpack(theirs.T[1:])
    assert out.dtype is theirs.dtype and taken.dtype is dtype and taken.device is ours.device
    out.fill_(1)
    taken.fill_(1)
    assert ours.tolist() == theirs.tolist() == [[0, 1, 1]] * 2
    assert ad.from_dlpack(torch.to_dlpack(theirs)).tolist() == torch.from_dlpack(ad.to_dlpack(ours)).tolist()


def test_the_cuda_array_interface_and_streams():
    both_have("cuda")
    size, rounds, stream = 1 << 26, 100, torch.cuda.Stream()
    for _ in range(2):
        ours = ad.zeros(size, device="cuda")
        for _ in range(rounds):
            ours += 1
        with torch.cuda.stream(stream):
            theirs = torch.from_dlpack(ours)
            assert theirs[-1].item() == rounds
            for _ in range(rounds):
                theirs += 1
            taken = ad.from_dlpack(theirs)
        assert taken[-1].item() == 2 * rounds
    assert torch.as_tensor(ours, device="cuda").data_ptr() == theirs.data_ptr()


if __name__ == "__main__":
    write_checkpoint(FILES / "checkpoint.pt")
