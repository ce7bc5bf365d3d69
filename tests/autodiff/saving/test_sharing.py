"""DLPack and `__cuda_array_interface__`, against NumPy and CuPy."""

import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import autodiff as ad
from autodiff.functions.conversion import capsules
from dispatch import dtypes
from tests.conftest import device_of

VIEWS = [lambda x: x, lambda x: x.T, lambda x: x[1:, ::2], lambda x: x[1], lambda x: x[1, 1, ...], lambda x: x[:0]]


@pytest.fixture(params=["cpu", "cuda"])
def peer(request):
    """A device that shares memory, and its array library."""
    return device_of(request.param), np if request.param == "cpu" else pytest.importorskip("cupy")


@pytest.fixture
def cupy():
    device_of("cuda")
    return pytest.importorskip("cupy")


@pytest.mark.parametrize("view", VIEWS)
def test_memory_is_shared_both_ways(peer, view):
    device, xp = peer
    ours, theirs = ad.arange(12.0).view(3, 4).to(device), xp.arange(12, dtype="float32").reshape(3, 4)
    out, taken = xp.from_dlpack(view(ours)), ad.from_dlpack(view(theirs))
    assert out.tolist() == taken.tolist() == view(theirs).tolist() and taken.device is device
    out *= 2
    taken.mul_(2)
    assert ours.tolist() == theirs.tolist() and view(ours).tolist() == out.tolist()
    assert ad.compile(lambda x: x + 1)(taken).tolist() == (out + 1).tolist()


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_every_dtype_survives_a_capsule(peer, dtype):
    x = ad.tensor([0, 1, 3], dtype=dtype, device=peer[0])
    y = ad.from_dlpack(capsule := ad.to_dlpack(x))
    x.copy_(ad.tensor([1, 0, 1]))
    assert y.dtype is dtype and y.tolist() == [1, 0, 1]
    with pytest.raises(ad.ArgumentError, match="only once"):
        ad.from_dlpack(capsule)


def test_memory_lives_as_long_as_its_borrower():
    array = np.arange(4.0)
    alive, tensor = weakref.ref(array), ad.from_dlpack(array)[1:]
    del array
    gc.collect()
    assert alive() is not None and tensor.tolist() == [1, 2, 3]
    del tensor
    assert alive() is None


def test_what_cannot_be_shared_is_copied_unless_forbidden():
    base = np.arange(4.0)
    for array in (base[::-1], np.broadcast_to(base, (2, 4))):
        assert ad.from_dlpack(array).add_(1).tolist() == (array + 1).tolist()
        with pytest.raises(BufferError, match="copy is False"):
            ad.from_dlpack(array, copy=False)
    ad.from_dlpack(base, copy=True).zero_()
    np.from_dlpack(ad.from_numpy(base), copy=True)[...] = 0
    assert base.tolist() == [0, 1, 2, 3]


def test_a_capsule_says_whether_it_holds_a_copy(peer):
    def flags(tensor, **options):
        capsule = tensor.__dlpack__(max_version=(1, 0), **options)
        return capsules.opened(capsule).flags

    x = ad.ones(3, device=peer[0])
    assert [flags(x, copy=copy) for copy in (None, False, True)] == [0, 0, 2]
    assert flags(x, dl_device=(1, 0)) == (2 if x.is_cuda else 0)
    assert ad.from_dlpack(x.__dlpack__(copy=True)).zero_().tolist() != x.tolist()  # the older kind has no flags


def test_any_device_copies_to_and_from_the_host_on_request(device):
    x = ad.from_dlpack(np.float32([1, 2]), device=device)
    assert x.device is device and np.from_dlpack(x, device="cpu").tolist() == [1, 2]
    assert hasattr(x, "__cuda_array_interface__") == x.is_cuda
    if device.type == "opencl":
        with pytest.raises(BufferError, match=r"\.cpu\(\)"):
            np.from_dlpack(x)


def test_refusals():
    with pytest.raises(BufferError, match="detach"):
        np.from_dlpack(ad.ones(1, requires_grad=True))
    with pytest.raises(ad.DTypeError, match="uint32"):
        ad.from_dlpack(np.ones(1, np.uint32))
    with pytest.raises(ad.DTypeError, match="no __dlpack__"):
        ad.from_dlpack([1])
    with pytest.raises(ad.CaptureError, match="share it outside"):
        ad.capture(ad.to_dlpack, ad.ones(1))


def test_the_cuda_array_interface(cupy):
    x = ad.zeros(2, 3, device="cuda")
    cupy.asarray(x.T)[1] = 5
    array = cupy.arange(3.0)
    ad.from_dlpack(SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__)).add_(1)
    assert x.tolist() == [[0, 5, 0]] * 2 and array.tolist() == [1, 2, 3]


def test_streams_are_ordered(cupy):
    """Each producer has far more work queued than the hand-over takes."""
    size, rounds, stream = 1 << 26, 100, cupy.cuda.Stream(non_blocking=True)
    for take in (cupy.from_dlpack, cupy.asarray) * 2:
        x = ad.zeros(size, device="cuda")
        for _ in range(rounds):
            x += 1
        with stream:
            assert take(x)[-1].item() == rounds
    for _ in range(2):
        with stream:
            array = cupy.zeros(size, "float32")
            for _ in range(rounds):
                array += 1
            taken = ad.from_dlpack(array)
        assert taken[-1].item() == rounds


class OnlyDLPack:
    """An array that NumPy cannot read, as CuPy's are."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def test_tensor_copies_and_as_tensor_shares_any_dlpack_array(device):
    array = np.int16([1, 2])
    foreign = OnlyDLPack(array)
    copied, shared = ad.tensor(foreign, device=device), ad.as_tensor(foreign)
    stacked, widened = ad.tensor([foreign, foreign]), ad.as_tensor(foreign, ad.float32)
    array[0] = 7
    assert (copied.tolist(), copied.dtype, copied.device) == ([1, 2], ad.int16, device)
    assert shared.tolist() == [7, 2] and stacked.tolist() == [[1, 2]] * 2
    assert widened.tolist() == [1, 2] and widened.dtype is ad.float32
