"""Random programs, which test the planner and the generator: compiled, each must give its eager answers."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import autodiff
from autodiff.nn import functional
from autodiff.testing.parity import Trial
from autodiff.testing.samples import make_tensor, on_host
from autodiff.testing.statements import MOST_ELEMENTS, StatementWriter
from dispatch.devices import Device, DeviceLike
from dispatch.errors import ArgumentError, AutodiffError, UnsupportedError

_NAME = re.compile(r"\b[xv]\d+\b")


@dataclass(frozen=True)
class RandomProgram:
    """Lines of Python. `inputs` holds each one's arguments to `make_tensor`."""

    inputs: dict[str, str]
    lines: tuple[str, ...]
    outputs: tuple[str, ...]

    def _used(self) -> dict[str, str]:
        names = set(_NAME.findall(" ".join(self.lines + self.outputs)))
        return {name: arguments for name, arguments in self.inputs.items() if name in names}

    def _definition(self) -> str:
        body = "".join(f"    {line}\n" for line in (*self.lines, f"return [{', '.join(self.outputs)}]"))
        inputs = "".join(f"    make_tensor({arguments}),\n" for arguments in self._used().values())
        return f"def program({', '.join(self._used())}):\n{body}\n\ninputs = [\n{inputs}]\n"

    def built(self) -> tuple[Any, list[Any]]:
        """The function, and its inputs on the CPU."""
        scope: dict[str, Any] = {"ad": autodiff, "F": functional, "make_tensor": make_tensor}
        exec(self._definition(), scope)
        return scope["program"], scope["inputs"]

    def script(self, device: DeviceLike) -> str:
        """A script that checks this program."""
        return (
            "import autodiff as ad\nimport autodiff.nn.functional as F\n"
            f"from autodiff.testing import assert_parity, make_tensor\n\n\n{self._definition()}"
            f'assert_parity(program, *inputs, devices=["{device}"], compiled=True)\n'
        )

    def values(self, names: tuple[str, ...]) -> dict[str, Any]:
        function, inputs = replace(self, outputs=names).built()
        return dict(zip(names, function(*inputs)))


def random_program(seed: int, most_lines: int = 30, *, long: bool = True) -> RandomProgram:
    """A valid program, the same for a seed. Without `long`, its tensors stay small enough for a simulator."""
    writer, state = StatementWriter(seed, long), autodiff.get_rng_state()
    program, wanted = RandomProgram(writer.inputs, (), ()), writer.random.randint(min(3, most_lines), most_lines)
    for _ in range(4 * wanted):
        if len(program.lines) == wanted:
            break
        name = f"v{len(program.lines)}"
        longer = replace(program, lines=(*program.lines, writer.line(name)))
        if shapes := _shapes_if_valid(longer, MOST_ELEMENTS if long else 1200):
            program, writer.shapes = longer, shapes
    autodiff.set_rng_state(state)
    read = set(_NAME.findall(" ".join(line.split(" = ")[-1] for line in program.lines)))
    results = [name for name in writer.shapes if name[0] == "v" and (name not in read or writer.random.random() < 0.15)]
    return replace(program, outputs=tuple(results or list(writer.shapes)[-1:]))


def _shapes_if_valid(program: RandomProgram, most: int) -> dict[str, tuple[int, ...]] | None:
    """The floating values' shapes, if the last line is legal and keeps them of modest size and magnitude."""
    if any(np.prod(eval(text.split(")")[0] + ")")) > most for text in program._used().values()):
        return None
    names = tuple(dict.fromkeys(_NAME.findall(" ".join(line.split(" = ")[-1] + " " + line for line in program.lines))))
    try:
        values = {name: x for name, x in program.values(names).items() if x.is_floating_point()}
        if not all(0 < x.numel() <= most and x.ndim < 6 and abs(on_host(x)).max() < 1e3 for x in values.values()):
            return None
        if not re.match(r"v\d+ = ", program.lines[-1]):  # a write may spoil a value that a gradient needs
            _trial(replace(program, outputs=names))
    except AutodiffError:
        return None
    return {name: tuple(x.shape) for name, x in values.items()}


def _trial(program: RandomProgram) -> Trial:
    """Raises for a program that is not valid, which includes one that `compile` rightly leaves to run eagerly."""
    function, inputs = program.built()
    constants = [x for x in inputs if not x.requires_grad]
    function(*inputs)
    if any(x.requires_grad for x in constants):
        raise ArgumentError("a program cannot write a value that requires grad over one of its inputs")
    return Trial(*program.built())


def _problem(program: RandomProgram, device: Device) -> str | None:
    try:
        trial = _trial(program)
    except (AutodiffError, NameError):  # shrinking made it invalid
        return None
    try:
        return trial.compare(trial.run(device, compiled=True)).problem
    except UnsupportedError:
        raise
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def _without(program: RandomProgram, position: int) -> RandomProgram:
    """The program less one line, and less every line that needs it."""
    lost, lines = set[str](), []
    for n, line in enumerate(program.lines):
        if n != position and not lost & set(_NAME.findall(line)):
            lines.append(line)
        elif made := re.match(r"(v\d+) = ", line):
            lost.add(made[1])
    outputs = [name for name in program.outputs if name not in lost]
    last = [line.split()[0] for line in lines if re.match(r"v\d+ = ", line)][-1:]
    return replace(program, lines=tuple(lines), outputs=tuple(outputs or last))


def _simpler(program: RandomProgram) -> Iterator[RandomProgram]:
    """Programs with less in them, the boldest cuts first."""
    plain = {name: text.replace("requires_grad=True, ", "") for name, text in program._used().items()}
    if plain != program._used():
        yield replace(program, inputs=plain)
    if len(program.outputs) > 1:
        yield from (replace(program, outputs=(name,)) for name in program.outputs)
    yield from (_without(program, position) for position in range(len(program.lines)))
    for position, line in enumerate(program.lines):
        if made := re.match(r"(v\d+) = ", line):  # an input can stand in for a computed value
            x = program.values((made[1],))[made[1]]
            inputs = {made[1]: f"{tuple(x.shape)}, {'requires_grad=True, ' * x.requires_grad}seed={100 + position}"}
            yield RandomProgram(
                program.inputs | inputs, program.lines[:position] + program.lines[position + 1 :], program.outputs
            )
    if len(program.outputs) > 2:
        yield from (replace(program, outputs=tuple(y for y in program.outputs if y != x)) for x in program.outputs)


def check_program(program: RandomProgram, device: DeviceLike, *, most_shrinks: int = 150) -> None:
    """Require a program, compiled on `device`, to give the CPU's eager values and gradients.

    A failure is shrunk, with at most `most_shrinks` more compilations, and its message ends in a script that shows it.
    """
    device = Device(device)
    if (problem := _problem(program, device)) is None:
        return
    candidates, tried = _simpler(program), set[str]()
    while len(tried) < most_shrinks and (candidate := next(candidates, None)):
        if candidate.outputs and (text := candidate.script(device)) not in tried:
            tried.add(text)
            if found := _problem(candidate, device):
                program, problem, candidates = candidate, found, _simpler(candidate)
    raise AssertionError(f"compiled on {device}, a program fails: {problem}\n\n{program.script(device)}")
