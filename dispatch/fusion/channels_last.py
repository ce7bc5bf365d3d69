"""Layout assignment: on a GPU, the temporaries around a convolution are stored with their channels innermost.

A convolution is a matmul over a window of its image. If the inner dimension runs through the channels of one tap and
then the next, and the channels are contiguous, loads are vectors, and a tap's bounds are tested once for all channels.

The pass finds such matmuls by their addresses, and gives their operands an `Order`. That spreads to every temporary
which some kernel accesses by the same coordinate of the same loop, so that norms and activations need no transpose.
Then addresses are rewritten, and loops are reordered to follow. Both are bijections, so a poor choice is only slow.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from dispatch.fusion.tasks import Task
from dispatch.ir import index as ix
from dispatch.ir import values
from dispatch.ir.expr import Buffer, Expr, walk
from dispatch.ir.kernel import Form, Kernel, Store

_FEWEST_CHANNELS, _LONGEST_STRIDE = 8, 4


class Order(NamedTuple):
    """A buffer of shape (any, `channels`, `stride`) is stored as (any, `stride`, `channels`)."""

    channels: int
    stride: int


class _Digit(NamedTuple):
    """One of the coordinates that a flattened loop stands for: `variable // div % extent`."""

    variable: Expr
    div: int
    extent: int


def with_channels_last(tasks: list[Task], fixed: set[Buffer], devices: set[object]) -> list[Task]:
    """The tasks, changed, and with any copies that they need. The `fixed` buffers are seen outside the plan."""
    kernels = {task: task.work for task in tasks if isinstance(task.work, Kernel) and task.device in devices}
    windows = {task: found for task, kernel in kernels.items() if (found := _window_of(kernel))}
    if not windows:
        return tasks
    layout, copies = _Reordering(kernels, windows, fixed), {}
    for task, (digit, image, order) in windows.items():
        wanted = {image: order} | {x: own for x, own in _orders_along(kernels[task], digit) if x is not image}
        copies[task] = [copy for x, own in wanted.items() for copy in layout.require(task, x, own)]
    layout.spread()
    ordered = [each for task in tasks for each in (*copies.get(task, ()), task)]
    for task in ordered:
        if task in kernels and not layout.orders.keys().isdisjoint(kernels[task].buffers):
            digits = _worth_moving(kernels[task], layout.orders)
            if window := windows.get(task):
                digits[window.channel.variable] = window.channel
            task.work = _rewritten(kernels[task], layout.orders, digits.values())
    return ordered


class _Reordering:
    def __init__(self, kernels: dict[Task, Kernel], windows: dict[Task, _Window], fixed: set[Buffer]) -> None:
        self.kernels, self.windows, self.fixed = kernels, windows, fixed
        self.orders: dict[Buffer, Order] = {}
        self.copies: dict[tuple[Buffer, Order, int], Buffer] = {}
        self.users: dict[Buffer, list[Task]] = defaultdict(list)
        for task, kernel in kernels.items():
            for buffer in kernel.buffers:
                self.users[buffer].append(task)

    def assign(self, buffer: Buffer, order: Order) -> bool:
        """Give the buffer this order if it is free to take it, and return whether the buffer now has the order."""
        if (
            buffer not in self.orders
            and buffer not in self.fixed
            and all(self._suits(x, buffer, order) for x in self.users[buffer])
        ):
            self.orders[buffer] = order
        return self.orders.get(buffer) == order

    def _suits(self, task: Task, buffer: Buffer, order: Order) -> bool:
        """Whether a task can use the buffer in this order.

        A matmul with no sliding window can, if one whole loop runs over the channels, as in a 1 x 1 convolution.
        """
        kernel = self.kernels[task]
        if kernel.form is not Form.MATMUL or task in self.windows:
            return kernel.form in (Form.MAP, Form.ROWS, Form.MATMUL) and not kernel.amends
        digits = [_channel_digit(address, order) for x, address in kernel.accesses if x is buffer]
        return all(digit and digit.extent == ix.extent(digit.variable) for digit in digits)

    def require(self, task: Task, buffer: Buffer, order: Order) -> list[Task]:
        """Give a convolution an operand in this order. Returns the task that copies the operand, if one is needed."""
        kernel, key = self.kernels[task], (buffer, order, task.phase)
        if self.assign(buffer, order) or buffer in kernel.writes:
            return []
        made = []
        if key not in self.copies:
            self.copies[key] = copy = Buffer(buffer.dtype, buffer.size)
            self.orders[copy] = order
            work = Kernel.of_copy(buffer, copy)
            made.append(Task(work, task.device, [], task.position, task.phase))
            self.kernels[made[0]] = work
        self.kernels[task] = kernel.substituted(
            {}, lambda x: values.load(self.copies[key], *x.args) if x.op == "load" and x.data is buffer else x
        )
        return made

    def spread(self) -> None:
        pending = list(self.orders)
        for buffer in pending:
            for kernel in (self.kernels[task] for task in self.users[buffer]):
                places = [address for x, address in kernel.accesses if x is buffer and kernel.form is not Form.MATMUL]
                for digit in filter(None, (_channel_digit(address, self.orders[buffer]) for address in places)):
                    found = _orders_along(kernel, digit) if digit.extent == self.orders[buffer].channels else ()
                    pending += [x for x, order in found if x not in self.orders and self.assign(x, order)]


class _Window(NamedTuple):
    channel: _Digit
    image: Buffer
    order: Order


def _window_of(kernel: Kernel) -> _Window | None:
    """If a matmul is a convolution, its image and the digit that steps through that image's channels.

    The image is loaded by two loop variables: a *patch* of (channel, tap), and a *pixel* of (sample, position). The
    addresses treat the two alike, so the patch is taken to be the variable whose inner part is shorter.
    """
    if kernel.form is not Form.MATMUL or kernel.amends:  # a recurrent step relies on the order of its columns
        return None
    (batch, *sides), (k, *factors) = kernel.axes, kernel.dot.args
    loads = [(side, x) for side, factor in zip(sides, factors) for x in walk([factor]) if x.op == "load"]
    found = [x for side, load in loads for pair in ((k, side), (side, k)) for x in _windows(load, batch, *pair)]
    window = min(found, key=lambda window: (-window.image.size, window.channel.div), default=None)
    return window if window and window.channel.extent >= _FEWEST_CHANNELS else None


def _windows(load: Expr, batch: Expr, patch: Expr, pixel: Expr) -> Iterator[_Window]:
    """The ways to read a load as a sliding window over `patch` and `pixel`. A convolution's groups are in `batch`."""
    address = load.args[0]
    reads = math.prod(ix.extent(x) for x in (batch, patch, pixel) if x.free <= address.free)
    slides = 1 <= ix.stride(address, pixel) <= _LONGEST_STRIDE and reads > load.data.size
    for digit, stride in _digits_of(address) if slides else ():
        is_top = digit.variable is patch and digit.div * digit.extent == ix.extent(patch)
        groups = ix.extent(batch) if ix.stride(address, batch) == stride * digit.extent else 1
        order = Order(groups * digit.extent, stride)
        if is_top and 1 < digit.div <= ix.extent(pixel) and _divides(order, load.data):
            yield _Window(digit, load.data, order)


def _divides(order: Order, buffer: Buffer) -> bool:
    return order.stride > 1 and buffer.size % (order.channels * order.stride) == 0


def _digits_of(index: Expr) -> Iterator[tuple[_Digit, int]]:
    """The terms that are digits of a loop variable, each with the size of its coefficient."""
    for atom, coefficient in ix.terms(index)[0].items():
        variable, div = (atom.args[0], atom.data[0]) if atom.op == "digit" else (atom, 1)
        if variable.op == "var":
            yield _Digit(variable, div, atom.high + 1), abs(coefficient)


def _channel_digit(address: Expr, order: Order) -> _Digit | None:
    """The digit of a loop that steps through a buffer's channels, or through a group of them."""
    for (variable, div, extent), stride in _digits_of(address):
        lower, rest = divmod(order.stride, stride)
        channels = 0 if rest or extent % lower else min(extent // lower, order.channels)
        if channels > 1 and ix.extent(variable) % (div * lower * channels) == 0:
            return _Digit(variable, div * lower, channels)
    return None


def _orders_along(kernel: Kernel, digit: _Digit) -> list[tuple[Buffer, Order]]:
    """The orders that would put a digit innermost in each buffer that it steps through."""
    orders = [(x, Order(digit.extent, ix.stride(at, digit.variable, digit.div))) for x, at in kernel.accesses]
    return [(buffer, order) for buffer, order in orders if _divides(order, buffer)]


def _rewritten(kernel: Kernel, orders: dict[Buffer, Order], digits: Iterable[_Digit]) -> Kernel:
    def rewrite(x: Expr) -> Expr:
        if x.op == "load" and x.data in orders:
            return values.load(x.data, _transposed(x.args[0], x.args[1], orders[x.data]), x.args[1])
        return values.rebound(x, kernel.inner)

    new = kernel.substituted({digit.variable: _innermost(digit) for digit in digits}, rewrite)

    def moved(store: Store) -> Store:
        order = orders.get(store.buffer)
        return store._replace(address=_transposed(store.address, store.mask, order)) if order else store

    return replace(new, stores=tuple(map(moved, new.stores)))


def _worth_moving(kernel: Kernel, orders: dict[Buffer, Order]) -> dict[Expr, _Digit]:
    """For each loop, the channel digit to move innermost, if most memory traffic (by buffer size) favours the move."""
    votes: dict[Expr, Counter[_Digit | None]] = defaultdict(Counter)
    loops = [
        x for x in (*kernel.axes, kernel.inner) if x is not None and (kernel.limit is None or x is not kernel.inner)
    ]
    for buffer, address in kernel.accesses:
        if buffer not in orders:
            for variable in (x for x in loops if ix.stride(address, x) == 1):
                votes[variable][None] += buffer.size
        elif (digit := _channel_digit(address, orders[buffer])) and digit.variable in loops:
            votes[digit.variable][digit] += buffer.size + 1
    return {x: digit for x, counts in votes.items() if (digit := counts.most_common(1)[0][0]) and digit.div > 1}


def _innermost(digit: _Digit) -> Expr:
    variable, div, extent = digit
    outer, lower, moved = ix.unravel(variable, [ix.extent(variable) // (div * extent), div, extent])
    return ix.linear([(outer, div * extent), (moved, div), (lower, 1)])


def _transposed(address: Expr, mask: Expr, order: Order) -> Expr:
    """Where an element lies once its buffer has this order.

    The result is simple only if no coordinate can carry into the channel, and a padded coordinate is in range only
    where the mask holds. So a variable with the mask's bounds replaces that coordinate while the address is split.
    """
    coordinates: dict[Expr, Expr] = {}
    for coordinate, bound in (x.args for x in values.conditions(mask) if x.op == "below"):
        if ix.constant(bound) and (scale := _coefficient(address, coordinate)):
            stand_in = ix.var(f"inside{len(coordinates)}", bound)
            coordinates[stand_in] = coordinate
            address = ix.linear([(address, 1), (coordinate, -scale), (stand_in, scale)])
    outer, channel, pixel = ix.unravel(address, [0, *order])
    new = ix.linear([(outer, order.channels * order.stride), (pixel, order.channels), (channel, 1)])
    return values.substitute([new], coordinates)[new]


def _coefficient(address: Expr, coordinate: Expr) -> int:
    """How far the address seems to move with the coordinate, or 0."""
    for (variable, div, _), scale in _digits_of(coordinate):
        return ix.stride(address, variable, div) // scale
    return 0
