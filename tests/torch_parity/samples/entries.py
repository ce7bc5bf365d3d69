"""PyTorch's databases as one table. An entry has cases, and a case is a label and a function of a `Side`."""

import random
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch

from tests.torch_parity.samples.calls import public_name, run_operator
from tests.torch_parity.samples.sides import Side, find

# On import, PyTorch's test helpers would freeze its flags and load a Hypothesis profile for every other test too.
with mock.patch("hypothesis.settings"), mock.patch("torch.backends.disable_global_flags"):
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db
    from torch.testing._internal.common_optimizers import optim_db

# Private, prototype, sparse and CUDA-only entries, and those that return uninitialised memory.
LEFT_OUT = r"^_[a-z]|^torch\.|_backward|^slice$|jiterator|^masked\.|[sS]parse|\.complex|triton|cudnn|empty|^resize_"


class Entry(NamedTuple):
    public_name: str
    make_cases: Callable

    def cases(self):
        """The same cases on every run, in an order that mixes their kinds."""
        torch.manual_seed(0)
        random.seed(0)
        cases = list(self.make_cases())
        return random.Random(0).sample(cases, len(cases))


def operator_cases(info):
    dtypes = [dtype for dtype in (torch.float32, torch.int64, torch.bool) if info.supports_dtype(dtype, "cpu")]
    for dtype in dtypes or [torch.complex64]:
        trained = dtype in {torch.float32, torch.complex64} & set(info.supported_backward_dtypes("cpu"))
        for sample in info.sample_inputs("cpu", dtype, trained):
            yield sample.summary(), partial(run_operator, info, sample)


def run_module(info, sample, training, side):
    made, given = sample.constructor_input, sample.forward_input

    def build(library):
        copy = Side(library).copy
        return find(library, info.name)(*copy(made.args), **copy(made.kwargs))

    with torch.random.fork_rng(devices=[]):  # drawing the weights does not make the case a random one
        original, module = build(torch), build(side.library)
        if info.is_lazy:
            original(*given.args, **given.kwargs)
    module.to(side.device, side.copy(torch.float32)).train(training)
    module.load_state_dict({key: side.tensor(value) for key, value in original.state_dict().items()})
    return side.observe(module, side.copy(given.args), side.copy(given.kwargs), module.state_dict(keep_vars=True))


def module_cases(info):
    for training in (True, False):
        options = {"device": "cpu", "dtype": torch.float32, "requires_grad": True, "training": training}
        for sample in info.module_inputs_func(info, **options):
            made = sample.constructor_input
            yield f"{sample.desc} {made.args} {made.kwargs} {training=}", partial(run_module, info, sample, training)


def run_optimizer(info, sample, side):
    """In float64, since updates are small beside the weights and LBFGS magnifies rounding."""
    a, b = side.copy([torch.linspace(-1, 2, n).double().view(3, -1).requires_grad_() for n in (9, 12)])
    optimizer = find(side.library, f"optim.{info.name}")([a, b], **Side(side.library).copy(sample.kwargs))

    def closure():
        optimizer.zero_grad()
        loss = ((a @ b).tanh() - 0.3).square().sum()
        loss.backward()
        return loss

    step = side.wrap(lambda: optimizer.step(closure))
    for _ in range(1 if info.step_requires_closure else 6):  # one step of LBFGS is up to 20 iterations
        step()
    return {"first weight": side.read(a), "second weight": side.read(b)}


def optimizer_cases(info):
    return [(repr(sample), partial(run_optimizer, info, sample)) for sample in info.optim_inputs_func("cpu")]


ALL = {info.full_name: Entry(public_name(info), partial(operator_cases, info)) for info in op_db}
ALL |= {info.name: Entry(info.name, partial(module_cases, info)) for info in module_db}
ALL |= {f"optim.{info.name}": Entry(f"optim.{info.name}", partial(optimizer_cases, info)) for info in optim_db}
ENTRIES = {name: entry for name, entry in ALL.items() if not re.search(LEFT_OUT, name)}
