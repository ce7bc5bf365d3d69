"""One library's side of a comparison: its copy of a sample, and what is seen when that runs."""

import functools

import numpy as np
import torch


def find(library, name):
    """The function or class of this name, else the tensor's method or property as a function, else None."""
    found = functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), library)
    if callable(found):
        return found
    if (member := getattr(library.Tensor, name, None)) is None or type(member).__name__ == "Absent":
        return None
    if callable(member):
        return lambda x, *args, **kwargs: getattr(x, name)(*args, **kwargs)
    return lambda x: getattr(x, name)


def leaves(value):
    return [leaf for part in value for leaf in leaves(part)] if isinstance(value, list | tuple) else [value]


class Side:
    """PyTorch gets a copy too, so that both see the same strides and sharing. A `wide` side has float64 for float32."""

    def __init__(self, library, device="cpu", compiled=False, wide=False):
        self.library, self.device, self.wide = library, device, wide
        self.wrap = library.compile if compiled else lambda function: function
        self.tensors = {}

    def copy(self, x):
        if isinstance(x, torch.Tensor):
            if x not in self.tensors:
                self.tensors[x] = self.tensor(x)
            return self.tensors[x]
        if isinstance(x, list | tuple):
            return (list if isinstance(x, list) else tuple)(map(self.copy, x))
        if isinstance(x, dict):
            return {key: self.copy(value) for key, value in x.items()}
        if isinstance(x, torch.dtype | torch.memory_format | torch.layout):
            return getattr(self.library, "float64" if self.wide and x is torch.float32 else str(x).split(".")[-1])
        if isinstance(x, torch.device | str) and str(x) == "cpu":
            return self.device
        return self.function(x) if callable(x) else x

    def function(self, x):
        """A function or a layer that is an argument of another."""
        nn = self.library.nn
        if isinstance(x, torch.nn.PairwiseDistance):
            return nn.PairwiseDistance(x.norm, x.eps, x.keepdim)
        if isinstance(x, torch.nn.TransformerEncoderLayer):
            sizes = x.linear1.in_features, x.self_attn.num_heads, x.linear1.out_features, x.dropout.p
            options = self.copy(x.activation), x.norm1.eps, x.self_attn.batch_first, x.norm_first
            return nn.TransformerEncoderLayer(*sizes, *options, bias=x.linear1.bias is not None)
        return getattr(nn.functional, getattr(x, "__name__", ""), x)

    def tensor(self, x):
        """A leaf that is transposed, stepped and expanded where `x` is."""
        order = sorted(range(x.ndim), key=lambda dim: -x.stride(dim))
        core = x.detach()[tuple(slice(None if stride else 1) for stride in x.stride())].permute(order)
        _, values = Side(torch).read(core)
        place = {"dtype": self.copy(x.dtype), "device": self.device}
        if core.is_contiguous():
            y = self.library.tensor(values, **place)
        else:
            y = self.library.tensor(np.stack([values, values], -1), **place)[..., 1]
        return y.permute(np.argsort(order).tolist()).expand(tuple(x.shape)).detach().requires_grad_(x.requires_grad)

    def read(self, x):
        """The name of a value's type, and its numbers."""
        if not isinstance(x, self.library.Tensor):
            return type(x).__name__, np.array(np.nan if x is None else x)
        dtype = "float32" if self.wide and x.dtype is torch.float64 else str(x.dtype).split(".")[-1]
        return dtype, (x.float() if dtype == "bfloat16" else x).numpy(force=True).copy()

    def observe(self, function, args, kwargs, state=()):
        """The outputs, the gradients of a random weighting of them, and the inputs and state afterwards."""
        outputs = leaves(self.wrap(function)(*args, **kwargs))
        self.backward([y for y in outputs if getattr(y, "requires_grad", False)])
        held = {f"input {n}": x for n, x in enumerate(self.tensors.values())} | dict(state)
        seen = {f"output {n}": y for n, y in enumerate(outputs)} | held
        for name, x in held.items():
            if x.requires_grad:
                seen[f"gradient of {name}"] = self.library.zeros_like(x) if x.grad is None else x.grad
        return {name: self.read(x) for name, x in seen.items()}

    def backward(self, outputs):
        draw = np.random.default_rng(0).uniform
        if weights := [self.library.tensor(draw(0.5, 2, y.shape), dtype=y.dtype, device=y.device) for y in outputs]:
            self.library.autograd.backward(outputs, weights)
