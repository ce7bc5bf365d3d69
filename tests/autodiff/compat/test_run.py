"""`autodiff run` is Python, with this project as `torch`."""

import signal

import pytest

from autodiff.cli import main
from tests.autodiff.compat.running import launch, run
from tests.processes import finish, start


def test_arguments_main_and_the_exit_status(tmp_path):
    script = "import sys, torch; print(__name__, sys.argv, torch.is_lazy(), torch.Tensor.__module__); sys.exit(3)"
    output, errors = run(tmp_path, script, "--device", "x", "--", "-m", "a b", status=3)
    assert output.startswith("__main__ ['script.py', '--device', 'x', '--', '-m', 'a b'] True autodiff")
    assert errors == 'autodiff: "cuda" means the CPU\n'


def test_a_module_in_eager_mode(tmp_path):
    (tmp_path / "tool.py").write_text("import sys, torch; print(__name__, sys.argv[1:], torch.is_lazy())")
    output, _ = finish(launch(tmp_path, "--eager", "--device=cpu", "-m", "tool", "--eager", "--", "-h"))
    assert output == "__main__ ['--eager', '--', '-h'] False\n"


def test_the_collector_is_slowed_once(tmp_path):
    script = (
        "import gc; n = gc.get_threshold()[0]; import torch; torch.as_torch('cpu'); print(gc.get_threshold()[0] / n)"
    )
    assert run(tmp_path, script)[0] == "10.0\n"


def test_a_traceback_starts_in_the_script(tmp_path):
    _, errors = run(tmp_path, "import torch\nraise KeyError('mine')", status=1)
    assert errors.count('  File "') == 1 and 'script.py", line 3' in errors and errors.endswith("KeyError: 'mine'\n")


def test_ctrl_c_reaches_the_script(tmp_path):
    (tmp_path / "wait.py").write_text("import time, torch; print(flush=True); time.sleep(100)")
    (process := launch(tmp_path, "--device", "cpu", "wait.py")).stdout.readline()
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in finish(process, -signal.SIGINT)[1]


@pytest.mark.parametrize(
    ("arguments", "message"), [([], "needs a script"), (["--device", "opencl:99", "a.py"], "there is no opencl:99")]
)
def test_bad_usage(arguments, message, capsys):
    assert main(["run", *arguments]) == 1
    assert message in capsys.readouterr().err


def test_a_script_for_cuda_trains_anywhere(tmp_path, device):
    script = """
        import numpy as np, torch, torch.nn as nn, torch.backends.cudnn as cudnn
        assert torch.cuda.is_available() and torch.cuda.device_count() >= 1
        cudnn.benchmark = True
        torch.cuda.set_device(0), torch.cuda.manual_seed_all(0)
        model = nn.DataParallel(nn.Linear(4, 1).cuda())
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cuda")
        x = torch.randn(32, 4).pin_memory().to("cuda:0", non_blocking=True)
        for _ in range(60):
            optimizer.zero_grad()
            scaler.scale(loss := (model(x) - x[:, :1]).square().mean()).backward()
            scaler.step(optimizer), scaler.update()
        torch.cuda.synchronize()
        assert loss.item() < 1e-3 and x.is_cuda and torch.cuda.FloatTensor(2).device == x.device
        assert torch.compile(lambda a: isinstance(a, np.ndarray))(np.zeros(2))
        print(x.device)
    """
    output, errors = run(tmp_path, script, device=device)
    assert output == f"{device}\n" and errors.count('"cuda" means') == 1


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_get_the_same_torch(tmp_path, method):
    script = f"""
        import subprocess, sys, torch, torch.multiprocessing as mp

        class Squares(torch.utils.data.Dataset):
            __len__ = lambda self: 4
            __getitem__ = lambda self, n: torch.tensor(n) ** 2

        def work(rank, queue):
            queue.put((torch.Tensor.__module__, torch.ones(2).cuda() * rank))

        if __name__ == "__main__":
            loader = torch.utils.data.DataLoader(Squares(), 4, num_workers=1, multiprocessing_context={method!r})
            assert next(iter(loader)).tolist() == [0, 1, 4, 9]
            mp.spawn(work, (queue := mp.get_context({method!r}).Queue(),), start_method={method!r})
            module, zeros = queue.get()
            assert module.startswith("autodiff") and zeros.tolist() == [0, 0]
            subprocess.run([sys.executable, "-c", "import torch; assert torch.is_lazy()"], check=True)
    """
    run(tmp_path, script)


def test_as_torch():
    code = """
import autodiff as ad
assert ad.as_torch("cpu") is ad.as_torch("cpu")
import torch.nn.functional as F, torch
assert F.relu is ad.nn.functional.relu and torch.ones(1).cuda().is_cpu and ad.is_lazy()
"""
    finish(start(code))
    code = "import sys, types, autodiff as ad; sys.modules['torch'] = types.ModuleType('torch'); ad.as_torch()"
    assert "the real PyTorch has been imported" in finish(start(code), status=1)[1]
