"""The first four jobs for tinygrad under TinyJit: the peer that trains on OpenCL."""

import numpy as np
import workloads as w
from tinygrad import Context, Tensor, TinyJit, nn

NAMES = ("tiny", "mlp", "cnn", "gpt")


def prepare(workload):
    """Return (step, batches)."""
    params = {}

    def param(name, shape):
        if name not in params:
            params[name] = Tensor(w.initial(name, shape)).contiguous().realize()
        return params[name]

    def linear(name, x, out, bias=True):
        y = x @ param(f"{name}.weight", (out, x.shape[-1])).T
        return y + param(f"{name}.bias", (out,)) if bias else y

    def norm(name, x):
        return x.layernorm() * param(f"{name}.weight", x.shape[-1:]) + param(f"{name}.bias", x.shape[-1:])

    def dense(x, sizes):
        for i, size in enumerate(sizes):
            x = linear(f"layers.{i}", x.relu() if i else x, size)
        return x

    def cnn(x):
        for i, channels in ((1, 16), (2, 32)):
            x = x.conv2d(param(f"conv{i}.weight", (channels, x.shape[1], 3, 3)), padding=1)
            scale, shift = (param(f"norm{i}.{p}", (channels,)).reshape(1, -1, 1, 1) for p in ("weight", "bias"))
            x = (x.layernorm((0, 2, 3)) * scale + shift).relu().max_pool2d(2)
        return linear("head", x.flatten(1), 10)

    def gpt(x):
        x = x.one_hot(w.VOCAB).float() @ param("token.weight", (w.VOCAB, w.WIDTH))
        x = x + param("place.weight", (w.CONTEXT, w.WIDTH))
        for at in (f"blocks.{i}" for i in range(w.LAYERS)):
            qkv = linear(f"{at}.qkv", norm(f"{at}.norm1", x), 3 * w.WIDTH, bias=False)
            q, k, v = (p.reshape(*x.shape[:2], w.HEADS, -1).transpose(1, 2) for p in qkv.split(w.WIDTH, 2))
            mixed = q.scaled_dot_product_attention(k, v, is_causal=True)
            x = x + linear(f"{at}.out", mixed.transpose(1, 2).reshape(x.shape), w.WIDTH)
            up = linear(f"{at}.up", norm(f"{at}.norm2", x), 4 * w.WIDTH)
            x = x + linear(f"{at}.down", up * 0.5 * (1 + (up * 0.5**0.5).erf()), w.WIDTH)
        return linear("head", norm("norm", x), w.VOCAB)

    model = {"tiny": lambda x: dense(x, (32, 10)), "mlp": lambda x: dense(x, (256, 128, 10)), "cnn": cnn, "gpt": gpt}[
        workload
    ]
    pool = [
        tuple(Tensor(a.astype(np.int32) if a.dtype == np.int64 else a).realize() for a in pair)
        for pair in w.batches(workload)
    ]
    model(pool[0][0])
    weights = list(params.values())
    if workload == "tiny":
        optimizer = nn.optim.SGD(weights, w.SGD_LR, w.SGD_MOMENTUM)
    else:
        optimizer = nn.optim.AdamW(weights, w.ADAM_LR, weight_decay=w.GPT_DECAY * (workload == "gpt"))

    @TinyJit
    @Context(TRAINING=1)
    def step(x, y):
        optimizer.zero_grad()
        logits = model(x)
        loss = logits.reshape(-1, logits.shape[-1]).sparse_categorical_crossentropy(y.flatten()).backward()
        return loss.realize(*optimizer.schedule_step())

    return step, pool
