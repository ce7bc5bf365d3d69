"""Recurrent layers and their cells."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from autodiff.nn.functional.arguments import require_choice, require_shape
from autodiff.nn.modules.linear import fill_by_fan_in
from autodiff.nn.modules.module import Module
from autodiff.nn.modules.rnn.recurrence import State, Weights, _recurrent_cell, _recurrent_layers
from autodiff.nn.modules.utils import new_parameter
from autodiff.nn.utils.rnn import PackedSequence, _on_host
from autodiff.tensor_class import Tensor
from dispatch.devices import DeviceLike
from dispatch.dtypes import DType
from dispatch.errors import ArgumentError, ShapeError
from dispatch.layout import Shape
from dispatch.primitives.recurrence import CELLS

_WEIGHT_NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")


def _mode_of(nonlinearity: str) -> str:
    require_choice("nonlinearity", nonlinearity, ("tanh", "relu"))
    return f"RNN_{nonlinearity.upper()}"


class _Recurrent(Module):
    """What layers and cells share. Each set of weights has a suffix, such as `_l0_reverse`."""

    def __init__(self, mode: str, input_size: int, hidden_size: int, bias: bool, proj_size: int = 0) -> None:
        if hidden_size < 1 or not 0 <= proj_size < hidden_size or (proj_size and mode != "LSTM"):
            raise ArgumentError(
                f"hidden_size must be positive, and only an LSTM takes a proj_size, a smaller one; "
                f"got {hidden_size} and {proj_size}"
            )
        self.mode, self.input_size, self.hidden_size = mode, input_size, hidden_size
        self.bias, self.proj_size = bias, proj_size

    def _add_weights(self, suffix: str, inputs: int, device: DeviceLike | None, dtype: DType | None) -> None:
        rows = CELLS[self.mode].gates * self.hidden_size
        shapes: dict[str, Shape] = {
            "weight_ih": (rows, inputs),
            "weight_hh": (rows, self.proj_size or self.hidden_size),
        }
        if self.bias:
            shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)}
        if self.proj_size:
            shapes["weight_hr"] = (self.proj_size, self.hidden_size)
        for name, shape in shapes.items():
            self.register_parameter(name + suffix, new_parameter(shape, device, dtype))

    def reset_parameters(self) -> None:
        """Give the parameters new starting values."""
        fill_by_fan_in(self.parameters(), self.hidden_size)

    def _weights(self, suffix: str) -> Weights:
        return [getattr(self, name + suffix, None) for name in _WEIGHT_NAMES]

    def _check_input(self, input: Tensor, dimensions: tuple[int, ...]) -> None:
        if input.ndim not in dimensions or input.shape[-1] != self.input_size:
            raise ShapeError(
                f"{type(self).__name__} takes {' or '.join(map(str, dimensions))} dimensions, the last of size "
                f"{self.input_size}, not a {input.layout}"
            )

    def _initial(self, hx: Any, input: Tensor, leading: Shape) -> State:
        """The given state, checked, or zeros."""
        sizes = [self.proj_size or self.hidden_size] + [self.hidden_size] * (self.mode == "LSTM")
        if hx is None:
            return tuple(input.new_zeros((*leading, size)) for size in sizes)
        state = (hx,) if isinstance(hx, Tensor) else tuple(hx)
        if len(state) != len(sizes):
            raise ArgumentError(
                f"{type(self).__name__}'s state must be {'a pair (h, c)' if sizes[1:] else 'one tensor'}"
            )
        for part, size in zip(state, sizes):
            require_shape(type(self).__name__, f"for an input {input.layout}, the state", part, (*leading, size))
        return state

    def _returned(self, state: Sequence[Tensor]) -> Any:
        return tuple(state) if self.mode == "LSTM" else state[0]


class RNNBase(_Recurrent):
    """Stacked recurrent layers. A call gives the last layer's outputs, and every layer's final state."""

    _shown = ("input_size", "hidden_size", "num_layers", "batch_first", "bidirectional")

    def __init__(
        self,
        mode: str,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(mode, input_size, hidden_size, bias, proj_size)
        for name, flag in (("bias", bias), ("batch_first", batch_first)):  # catches a dropout rate in the wrong place
            require_choice(f"{type(self).__name__}: {name}", flag or False, (False, True))
        bidirectional = bool(bidirectional)
        if num_layers < 1:
            raise ArgumentError(f"num_layers must be at least 1, not {num_layers}")
        self.num_layers, self.batch_first = num_layers, batch_first
        self.dropout, self.bidirectional = float(dropout), bidirectional
        for layer in range(num_layers):
            inputs = (proj_size or hidden_size) * (1 + bidirectional) if layer else input_size
            for suffix in self._suffixes(layer):
                self._add_weights(suffix, inputs, device, dtype)
        self.reset_parameters()

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]

    @property
    def all_weights(self) -> list[list[Tensor]]:
        """The parameters of each layer in each direction."""
        suffixes = [suffix for layer in range(self.num_layers) for suffix in self._suffixes(layer)]
        return [[x for x in self._weights(suffix) if x is not None] for suffix in suffixes]

    def flatten_parameters(self) -> None:
        """A hint about memory layout in PyTorch. Here the weights are used where they lie."""

    def forward(self, input: Tensor | PackedSequence, hx: Any = None) -> tuple[Any, Any]:
        count = self.num_layers * (1 + self.bidirectional)
        if isinstance(input, PackedSequence):
            return self._forward_packed(input, hx, count)
        self._check_input(input, (2, 3))
        if input.ndim == 2:
            state = self._initial(hx, input, (count,))
            output, state = self._run(input.unsqueeze(1), None, tuple(part.unsqueeze(1) for part in state))
            return output.select(1, 0), self._returned([part.select(1, 0) for part in state])
        x = input.transpose(0, 1) if self.batch_first else input
        output, state = self._run(x, None, self._initial(hx, input, (count, x.shape[1])))
        return output.transpose(0, 1) if self.batch_first else output, self._returned(state)

    def _forward_packed(self, input: PackedSequence, hx: Any, count: int) -> tuple[PackedSequence, Any]:
        self._check_input(input.data, (2,))
        batch_sizes = _on_host(input.batch_sizes).tolist()
        if sum(batch_sizes) != len(input.data) or batch_sizes != sorted(batch_sizes)[::-1]:
            raise ShapeError(
                f"a PackedSequence's batch_sizes must never increase and add up to the "
                f"{len(input.data)} rows of its data, but are {batch_sizes}"
            )
        state = _reordered(self._initial(hx, input.data, (count, batch_sizes[0])), input.sorted_indices)
        output, state = self._run(input.data, batch_sizes, state)
        return input._replace(data=output), self._returned(_reordered(state, input.unsorted_indices))

    def _run(self, x: Tensor, batch_sizes: list[int] | None, initial: State) -> tuple[Tensor, State]:
        if x.shape[0] == 0:
            raise ShapeError(f"{type(self).__name__} needs at least one time step, but got a {x.layout}")
        layers = [list(map(self._weights, self._suffixes(layer))) for layer in range(self.num_layers)]
        results = _recurrent_layers(x, batch_sizes, initial, self.mode, layers, self.dropout if self.training else 0)
        return results[0], results[1:]


def _reordered(state: State, order: Tensor | None) -> State:
    return state if order is None else tuple(part.index_select(1, order) for part in state)


class RNN(RNNBase):
    """Elman layers, with tanh or ReLU. The other arguments are `RNNBase`'s, from `bias` on."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **options: Any,
    ) -> None:
        super().__init__(_mode_of(nonlinearity), input_size, hidden_size, num_layers, *args, **options)
        self.nonlinearity = nonlinearity


class GRU(RNNBase):
    """Gated recurrent layers. The arguments are `RNNBase`'s, without `mode`."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__("GRU", *args, **options)


class LSTM(RNNBase):
    """Long short-term memory layers, whose state is a pair `(h, c)`. The arguments are `RNNBase`'s, without `mode`."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__("LSTM", *args, **options)


class RNNCellBase(_Recurrent):
    """One time step. A call gives the next state."""

    _shown = ("input_size", "hidden_size")
    mode: str

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(self.mode, input_size, hidden_size, bias)
        self._add_weights("", input_size, device, dtype)
        for name in () if bias else ("bias_ih", "bias_hh"):
            self.register_parameter(name, None)
        self.reset_parameters()

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        self._check_input(input, (1, 2))
        state, weights = self._initial(hx, input, input.shape[:-1]), self._weights("")
        if input.ndim == 2:
            return self._returned(_recurrent_cell(input, state, self.mode, weights))
        state = _recurrent_cell(input.unsqueeze(0), tuple(part.unsqueeze(0) for part in state), self.mode, weights)
        return self._returned([part.select(0, 0) for part in state])


class RNNCell(RNNCellBase):
    """One step of an `RNN`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        self.mode, self.nonlinearity = _mode_of(nonlinearity), nonlinearity
        super().__init__(input_size, hidden_size, bias, device, dtype)


class GRUCell(RNNCellBase):
    """One step of a `GRU`."""

    mode = "GRU"


class LSTMCell(RNNCellBase):
    """One step of an `LSTM`."""

    mode = "LSTM"
