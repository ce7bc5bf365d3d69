"""Importing never fails, and each name gives PyTorch's result or says that it is not supported."""

import pytest

import autodiff as ad
from tests.autodiff.compat.running import run


def test_what_is_missing_imports_and_names_itself_when_used(tmp_path):
    script = """
        import warnings, torch, torch.fx, torch._dynamo, torch.ao.quantization, torch.utils.cpp_extension
        from torch.fx import Tracer
        from torch.distributed.fsdp import FullyShardedDataParallel
        from torch.nn.modules.dropout import Dropout
        from autodiff import UnsupportedError

        class Mine(Tracer): ...

        assert Dropout is torch.nn.Dropout and not isinstance(1, FullyShardedDataParallel)
        uses = {
            "torch.fx.Tracer": Mine,
            "torch.fx.symbolic_trace": lambda: torch.fx.symbolic_trace(len),
            "torch.hub.load": lambda: torch.hub.load("a", "b"),
            "torch.jit.save": lambda: torch.jit.save(None, "a"),
            "torch.ops.aten.add": lambda: torch.ops.aten.add(1, 2),
            "torch.profiler.profile": lambda: torch.profiler.profile(),
            "aten::add": lambda: torch.library.Library("aten", "IMPL").impl("add", len, "CPU"),
            "mine::a": lambda: torch.library.custom_op("mine::a", len, mutates_args=()).register_kernel("cpu"),
            "torch.qint8": lambda: torch.zeros(1, dtype=torch.qint8),
            "Tensor.q_scale": lambda: torch.zeros(1).q_scale(),
        }
        for name, use in uses.items():
            with raises(UnsupportedError, match=name):
                use()
        warnings.simplefilter("ignore", torch.jit.TracerWarning)
        with raises(KeyError):
            try:
                {}[0]
            except (torch.cuda.CudaError, torch._dynamo.exc.Unsupported):
                pass
        assert not hasattr(torch, "zeroes") and not hasattr(torch.nn, "Lineal")
        with raises(ImportError):
            import torch.nothing
    """
    run(tmp_path, script)


def test_what_only_steers_pytorch_gives_its_results(tmp_path):
    script = """
        import importlib.metadata, typing, torch
        from torch.utils._pytree import tree_map

        @torch.jit.script
        def double(x): return x * 2

        @torch.library.custom_op("mine::triple", mutates_args=())
        def triple(x): return x * 3
        torch.library.register_autograd("mine::triple", lambda ctx, g: g * 3)

        x = torch.ones(2, requires_grad=True)
        with torch.profiler.record_function("a"), torch.cuda.stream(torch.cuda.Stream()):
            torch.jit.trace(double, x)(triple(x)).sum().backward()
        assert x.grad.tolist() == [6, 6] and not x.is_xpu and not torch.jit.is_scripting()
        assert torch.jit.isinstance([x], typing.List[torch.Tensor]) and not torch.jit.isinstance([1], typing.List[str])
        with torch.backends.cudnn.flags(enabled=False, deterministic=True):
            assert torch.backends.cudnn.deterministic
        assert not torch.backends.cudnn.deterministic and isinstance(x, torch._C.TensorBase)
        assert tree_map(abs, {"a": [-1, (-2,)]}) == {"a": [1, (2,)]}
        assert "2.8" < torch.__version__ == importlib.metadata.version("torch")
    """
    run(tmp_path, script)


def test_checkpoints_are_pytorchs_and_run_code_only_when_asked(tmp_path):
    script = """
        import os, zipfile, torch

        class Net(torch.nn.Linear): ...

        torch.save(net := Net(2, 2), "whole.pt")
        assert any(name.endswith("data.pkl") for name in zipfile.ZipFile("whole.pt").namelist())
        assert torch.equal(torch.load("whole.pt", weights_only=False).weight, net.weight)
        with raises(Exception, match="Net"):
            torch.load("whole.pt")
        os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
        assert type(torch.load("whole.pt")) is Net
        os.environ["TORCH_FORCE_WEIGHTS_ONLY_LOAD"] = "1"
        with raises(Exception, match="Net"):
            torch.load("whole.pt", weights_only=False)
    """
    run(tmp_path, script)


def test_published_weights_are_fetched_once_and_checked(tmp_path):
    script = """
        import hashlib, pathlib, torch
        torch.save({"w": torch.ones(2)}, file := pathlib.Path("weights.pth").resolve())
        load, digest = torch.hub.load_state_dict_from_url, hashlib.sha256(file.read_bytes()).hexdigest()
        with raises(ValueError, match="SHA-256"):
            load(file.as_uri(), check_hash=True, file_name="net-00000000.pth")
        assert not list(pathlib.Path("hub/checkpoints").iterdir())
        for _ in range(2):
            assert load(file.as_uri(), check_hash=True, file_name=f"net-{digest[:8]}.pth")["w"].tolist() == [1, 1]
            file.unlink(missing_ok=True)
    """
    run(tmp_path, script)


def test_a_subclass_whose_hook_would_be_bypassed_is_refused(tmp_path):
    script = """
        import torch
        class Sticky(torch.Tensor):
            @classmethod
            def __torch_function__(cls, func, types, args=(), kwargs=None):
                return super().__torch_function__(func, types, args, kwargs)
        with raises(NotImplementedError, match="Sticky's __torch_function__"):
            torch.ones(1).as_subclass(Sticky)
    """
    run(tmp_path, script)


def test_only_a_typo_gets_a_guess():
    with pytest.raises(ad.UnsupportedError, match="PyTorch's is not supported here; docs"):
        _ = ad.qint8
    with pytest.raises(AttributeError, match="the nearest name is 'zeros'"):
        _ = ad.zeroes
