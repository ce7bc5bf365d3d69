"""What tensors and modules can do only under `autodiff run`."""

from tests.autodiff.compat.running import run


def test_processes_train_one_model_in_shared_memory(tmp_path):
    script = """
        import copy, torch, torch.multiprocessing as mp

        def train(model, count):
            optimizer = torch.optim.SGD(model.parameters(), 1)
            for _ in range(50):
                optimizer.zero_grad()
                model(torch.ones(2)).sum().backward()
                optimizer.step()
                count += 1

        if __name__ == "__main__":
            model, counts = torch.nn.Linear(2, 1), torch.zeros(2).share_memory_()
            torch.nn.init.ones_(model.weight)
            assert not model.weight.is_shared() and model.share_memory().weight.is_shared()
            for n, method in enumerate(mp.get_all_start_methods()[:2]):
                apart = copy.deepcopy(model)
                for trained in (model, apart):
                    process = mp.get_context(method).Process(target=train, args=(trained, counts[1]))
                    process.start()
                    process.join()
                assert model.weight.tolist() == [[-49 - 50 * n] * 2] and apart.weight[0, 0] == 1 - 50 * n
                assert counts.tolist() == [0, 100 * (n + 1)]
    """
    run(tmp_path, script)


def test_addresses_tell_which_tensors_overlap(tmp_path, device):
    script = """
        import ctypes, torch
        x, y = torch.arange(4.0).cuda() + 1, torch.ones(4).cuda()
        assert x[1].data_ptr() == x.data_ptr() + 4 and abs(x.data_ptr() - y.data_ptr()) >= 16
        assert x[1].untyped_storage().data_ptr() == x.data_ptr()
        host = x.cpu()
        assert ctypes.c_float.from_address(host[2].data_ptr()).value == 3
        if not x.is_cpu:
            with raises(NotImplementedError, match="share_memory on"):
                x.share_memory_()
    """
    run(tmp_path, script, device=device)


def test_the_safetensors_package_saves_and_loads(tmp_path):
    script = """
        import torch
        from safetensors.torch import load_file, save_file
        state = {"a": torch.arange(6.0).view(2, 3) * 2, "b": torch.ones(3).bfloat16(), "c": torch.tensor(7)}
        save_file(state, "state.safetensors")
        load_file("state.safetensors")["a"].zero_()
        torch.testing.assert_close(load_file("state.safetensors"), state)
    """
    run(tmp_path, script)


def test_a_compiled_model_notices_hooks_on_every_module(tmp_path):
    script = """
        import torch
        model, x = torch.compile(torch.nn.Sequential(torch.nn.ReLU())), torch.ones(1)
        results = lambda: {model(x).item() for _ in range(4)}
        for _ in range(2):
            assert results() == {1}
            with torch.nn.modules.module.register_module_forward_hook(lambda module, args, output: output * 2):
                assert results() == {4}
    """
    run(tmp_path, script)


def test_what_would_differ_from_pytorch_is_refused(tmp_path):
    script = """
        import torch
        layer = torch.nn.Linear(2, 2)
        layer.register_backward_hook(lambda module, inputs, outputs: inputs[0])
        with raises(NotImplementedError, match="register_full_backward_hook"):
            layer(torch.ones(2)).sum().backward()
        with torch.autograd.profiler.profile(False) as profile, raises(NotImplementedError, match="profile"):
            assert profile is None
            torch.autograd.profiler.profile()
        with raises(Exception, match="out must be empty"):
            torch.zeros(2, out=torch.ones(3))
    """
    run(tmp_path, script)


def test_a_model_that_overrides_methods_is_still_converted(tmp_path):
    script = """
        import torch
        class Picky(torch.nn.Linear):
            def parameters(self):
                return [self.weight]
            def to(self, dtype):
                return self.double()
        assert Picky(1, 1).to(torch.float64).bias.dtype == torch.float64
    """
    run(tmp_path, script)
