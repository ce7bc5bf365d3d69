"""Recurrent layers as ONNX's `RNN`, `GRU` and `LSTM`, which take a sequence of any length."""

from __future__ import annotations

from typing import Any

from autodiff.export.onnx.values import NoForm, Value, constant, op

# For each mode: the operator, which of our gates goes in each of its places, and its attributes for one direction.
_MODES: dict[str, tuple[str, list[int], dict[str, Any]]] = {
    "RNN_TANH": ("RNN", [0], {"activations": ["Tanh"]}),
    "RNN_RELU": ("RNN", [0], {"activations": ["Relu"]}),
    "GRU": ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    "LSTM": ("LSTM", [0, 3, 1, 2], {}),
}


def recurrent_layers(
    x: Value, batch_sizes: Any, initial: tuple[Value, ...], mode: str, layers: list[list[Any]], dropout: float
) -> tuple[Value, ...]:
    has_projection = layers[0][0][4] is not None
    if batch_sizes is not None or has_projection or 0 in x.shape or (dropout and len(layers) > 1):
        raise NoForm
    (steps, batch, _), size, count, finals = x.shape, initial[0].shape[-1], len(layers[0]), []
    for depth, directions in enumerate(layers):
        state = [op("Slice", part, starts=[depth * count], ends=[(depth + 1) * count], axes=[0]) for part in initial]
        outputs = _layer(x, state, mode, directions, size)
        finals.append([outputs.output(1 + n) for n in range(len(state))])
        x = (outputs if count == 1 else outputs.permute([0, 2, 1, 3])).reshape((steps, batch, count * size))
    return x, *(_joined(parts, 0).shaped(first.shape) for parts, first in zip(zip(*finals), initial))


def _layer(x: Value, state: list[Value], mode: str, directions: list[Any], size: int) -> Value:
    name, gates, attrs = _MODES[mode]

    def packed(position: int) -> Value:
        """One kind of weight, for all directions."""
        rows = constant([gate * size + row for gate in gates for row in range(size)])
        return _joined([op("Unsqueeze", op("Gather", weights[position], rows), axes=[0]) for weights in directions], 0)

    biases = None if directions[0][2] is None else _joined([packed(2), packed(3)], 1)
    attrs = {key: value * len(directions) if isinstance(value, list) else value for key, value in attrs.items()}
    direction = "bidirectional" if len(directions) == 2 else None
    return op(name, x, packed(0), packed(1), biases, None, *state, hidden_size=size, direction=direction, **attrs)


def _joined(parts: Any, axis: int) -> Value:
    return parts[0] if len(parts) == 1 else op("Concat", *parts, axis=axis)
