"""Ten more classifiers, unlike the six jobs and of odd sizes, to show whether speed carries over."""

import numpy as np
import workloads

NODES, EDGES = 2708, 10556


def _module(T, forward, *layers):
    class Function(T.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = T.nn.ModuleList(layers)

        def forward(self, x):
            return forward(x, *self.layers)

    return Function()


def _conv(T, inputs, outputs, size=3, stride=1, groups=1):
    block = T.nn.Sequential(T.nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False))
    block.add_module("norm", T.nn.BatchNorm2d(outputs))
    return block


def _pooled_head(T, channels):
    return T.nn.AdaptiveAvgPool2d(1), T.nn.Flatten(), T.nn.Linear(channels, 10)


def _resnet(T, width):
    def residual(x, first, second, shortcut):
        return (second(first(x).relu()) + shortcut(x)).relu()

    def block(inputs, stride):
        outputs = inputs * stride
        shortcut = _conv(T, inputs, outputs, 1, stride) if stride > 1 else T.nn.Identity()
        return _module(T, residual, _conv(T, inputs, outputs, 3, stride), _conv(T, outputs, outputs), shortcut)

    blocks = block(width, 1), block(width, 2), block(2 * width, 2)
    return T.nn.Sequential(_conv(T, 3, width), T.nn.ReLU(), *blocks, *_pooled_head(T, 4 * width))


def _depthwise(T, device):
    sizes = (3, 32), (32, 32, 3, 1, 32), (32, 64, 1), (64, 64, 3, 2, 64), (64, 128, 1)
    layers = [layer for size in sizes for layer in (_conv(T, *size), T.nn.ReLU6())]
    return T.nn.Sequential(*layers, *_pooled_head(T, 128))


def _autoencoder(T, device):
    nn = T.nn
    down = nn.Conv2d(1, 32, 4, 2, 1), nn.ReLU(), nn.Conv2d(32, 64, 4, 2, 1), nn.ReLU()
    up = nn.ConvTranspose2d(64, 32, 4, 2, 1), nn.ReLU(), nn.ConvTranspose2d(32, 1, 4, 2, 1)
    return nn.Sequential(*down, *up, nn.Flatten())


def _dilated(T, device):
    nn = T.nn
    blocks = [(nn.Conv1d(48, 48, 5, 1, 2 * gap, gap), nn.GroupNorm(4, 48), nn.SiLU()) for gap in (1, 2, 4, 8)]
    return nn.Sequential(*(layer for block in blocks for layer in block), nn.AdaptiveAvgPool1d(1), nn.Flatten())


def _gru(T, device):
    gru = T.nn.GRU(40, 100, 2, batch_first=True, bidirectional=True)
    return _module(T, lambda x, gru, head: head(gru(x)[0]), gru, T.nn.Linear(200, 10))


def _wide_mlp(T, device):
    nn = T.nn
    return nn.Sequential(nn.Linear(1001, 1531), nn.GELU(), nn.Linear(1531, 777), nn.GELU(), nn.Linear(777, 10))


def _encoder(T, device):
    nn = T.nn
    layers = [nn.TransformerEncoderLayer(192, 6, 768, dropout=0, batch_first=True) for _ in range(2)]
    return nn.Sequential(nn.Embedding(10_000, 192), *layers, nn.Linear(192, 10_000))


def _recommender(T, device):
    nn = T.nn
    return nn.Sequential(nn.Embedding(100_000, 32), nn.Flatten(), nn.Linear(320, 128), nn.ReLU(), nn.Linear(128, 2))


def _graph(T, device):
    sources, targets = (
        T.tensor(ends, device=device) for ends in np.random.default_rng(0).integers(0, NODES, (2, EDGES))
    )

    def gathered(x):
        return T.zeros_like(x).index_add(0, targets, x.index_select(0, sources))

    layers = T.nn.Linear(1433, 64), T.nn.Linear(64, 7)
    return _module(T, lambda x, first, second: gathered(second(gathered(first(x)).relu())), *layers)


# A model's maker; the input's shape, and its range if it holds tokens; the labels' shape and range.
MODELS = {
    "resnet": (lambda T, device: _resnet(T, 16), (128, 3, 32, 32), None, (128,), 10),
    "resnet-wide": (lambda T, device: _resnet(T, 64), (64, 3, 32, 32), None, (64,), 10),
    "depthwise": (_depthwise, (64, 3, 32, 32), None, (64,), 10),
    "autoencoder": (_autoencoder, (128, 1, 28, 28), None, (128,), 784),
    "dilated": (_dilated, (32, 48, 500), None, (32,), 48),
    "gru": (_gru, (50, 25, 40), None, (50, 25), 10),
    "mlp-wide": (_wide_mlp, (333, 1001), None, (333,), 10),
    "encoder": (_encoder, (24, 100), 10_000, (24, 100), 10_000),
    "recommender": (_recommender, (2048, 10), 100_000, (2048,), 2),
    "graph": (_graph, (NODES, 1433), None, (NODES,), 7),
}


def batches(name):
    rng, (_, shape, tokens, labels, classes) = np.random.default_rng(0), MODELS[name]
    inputs = [rng.integers(0, tokens, shape) if tokens else rng.standard_normal(shape, np.float32) for _ in range(8)]
    return [(x, rng.integers(0, classes, labels)) for x in inputs]


def network(T, name, device):
    model = MODELS[name][0](T, device)
    workloads.start(T, model, device)
    return model


def build(T, name, device, **optimizer_options):
    model = network(T, name, device)
    return workloads.classifying(T, model), T.optim.Adam(model.parameters(), workloads.ADAM_LR, **optimizer_options)
