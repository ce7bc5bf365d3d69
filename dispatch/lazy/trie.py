"""The traces that a thread has seen on one device, as a prefix tree. The path to an entry is a program.

An entry says which storage each operand is in, as a *reference*: `n >= 0` for the trace's n-th result, `~n` for its
n-th input, or a layout for an input that is met for the first time. Python numbers and offsets into storages are
not part of an entry. They are data that each visit brings along, so a change in them leads to the same entry.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from dispatch.graph.composite import Composite
from dispatch.layout import Layout
from dispatch.primitives import Call

if TYPE_CHECKING:
    from dispatch.lazy.policy import Ending

# Limits on a trace's entries and input bytes. At the lower limit it is *long*, and is flushed where it starts to
# repeat. At the upper limit it is *full*, and is flushed at once.
_ENTRIES = 256, 2048
_BYTES = 32 << 20, 1 << 30
_FIRST_SAMPLE = 4


class Write(NamedTuple):
    """Overwrites all of its first operand's storage with its second operand."""

    target: Layout
    source: Layout

    def __repr__(self) -> str:
        return f"a write to {self.target}"


Operation = Call | Write | Composite


def operands_of(operation: Operation) -> list[Layout]:
    """The layouts of the operands that are tensors."""
    if isinstance(operation, Composite):
        return operation.operands
    layouts = operation if isinstance(operation, Write) else operation.operands
    return [x for x in layouts if isinstance(x, Layout)]


def results_of(operation: Operation) -> list[Layout]:
    if isinstance(operation, Call):
        return [operation.result]
    return [] if isinstance(operation, Write) else operation.results


def calls_of(operation: Operation) -> list[Call]:
    if isinstance(operation, Call):
        return [operation]
    return [] if isinstance(operation, Write) else operation.calls


def numbers_of(operation: Operation) -> int:
    """How many run-time numbers it takes."""
    if isinstance(operation, Composite):
        return len(operation.reads)
    return 0 if isinstance(operation, Write) else len(operation.operands) - len(operands_of(operation))


def is_huge(operation: Operation) -> bool:
    """Such an operation is never recorded, so that a lack of memory is raised at its line."""
    return any(call.result.nbytes >= _BYTES[1] for call in calls_of(operation))


class Totals(NamedTuple):
    """What a trace holds up to some entry."""

    entries: int = 0
    inputs: int = 0
    results: int = 0
    numbers: int = 0
    offsets: int = 0
    primitives: int = 0
    input_bytes: int = 0


class Entry:
    """A trie node: one operation after a prefix. `content` is the operation, followed by its operands' references.

    A child is found by its operation alone, before any operand is looked at. The rare sibling that has the same
    operation and other operands is found by its whole content, and names that first child as its `gate`.
    """

    __slots__ = (
        "born", "children", "content", "due", "ending", "full", "gate", "key", "large", "long", "open", "parent",
        "sampled", "totals", "visits",
    )  # fmt: skip

    def __init__(self, parent: Entry | None, key: Any, born: int) -> None:
        self.parent, self.key, self.gate = parent, key, self
        self.children: dict[Any, Entry] = {}
        self.content: list[Any] = []
        self.totals, self.long, self.full = Totals(), False, False
        self.open = False  # whether it leads to a plan, so that every visit is recorded
        self.born, self.visits, self.sampled, self.due = born, 0, 0, _FIRST_SAMPLE  # see `policy.sample`
        self.large = 0  # how many large primitives have run eagerly, in the stretches that were skipped from here
        self.ending: Ending | None = None  # what is known of the traces that were flushed here

    def define(self, content: list[Any]) -> None:
        assert self.parent is not None
        before, (operation, *references) = self.parent.totals, content
        new, results = [x for x in references if isinstance(x, Layout)], results_of(operation)
        self.totals = totals = Totals(
            before.entries + 1,
            before.inputs + len(new),
            before.results + len(results),
            before.numbers + numbers_of(operation),
            before.offsets + len(references),
            before.primitives + len(calls_of(operation)),
            before.input_bytes + sum(layout.nbytes for layout in new),
        )
        self.long = totals.entries >= _ENTRIES[0] or totals.input_bytes >= _BYTES[0]
        self.full = totals.entries >= _ENTRIES[1] or totals.input_bytes >= _BYTES[1]
        self.content = content

    def path(self) -> list[Entry]:
        """The entries from the start of the trace to this one."""
        entries, entry = [], self
        while entry.parent is not None:
            entries.append(entry)
            entry = entry.parent
        return entries[::-1]

    def program(self) -> list[tuple[Operation, list[int]]]:
        """Each operation up to here, with a number for each reference."""
        program, inputs = [], 0
        for operation, *references in (entry.content for entry in self.path()):
            for n, reference in enumerate(references):
                if isinstance(reference, Layout):
                    references[n], inputs = ~inputs, inputs + 1
            program.append((operation, references))
        return program

    def prune(self) -> int:
        """Drop the descendants that lead to no plan. Returns how many entries are left."""
        count, unvisited = 0, [self]
        while unvisited:
            entry = unvisited.pop()
            entry.children = {key: child for key, child in entry.children.items() if child.open}
            unvisited += entry.children.values()
            count += len(entry.children)
        return count
