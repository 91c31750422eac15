"""What earlier traces of a function have shown."""

import dataclasses

import numpy as np

from jaxstable.capture import values
from jaxstable.capture.snapshot import Kind, Node, Snapshot
from jaxstable.capture.sources import FUN, Source
from jaxstable.capture.walk import Hints
from jaxstable.tracing.numbers import NUMBER_TYPES

_MAX_REMEMBERED_NUMBERS = 50_000


def is_float(node: Node) -> bool:
    return node.kind is Kind.CONSTANT and type(node.value) in (float, np.float32, np.float64)


def is_number(node: Node) -> bool:
    return node.kind is Kind.CONSTANT and type(node.value) in NUMBER_TYPES


@dataclasses.dataclass
class TraceHistory:
    """It decides where the next trace starts, and so how many attempts that takes and what becomes an input."""

    needed: set[Source] = dataclasses.field(default_factory=set)  # Python needs the value
    varying: set[Source] = dataclasses.field(default_factory=set)  # numbers that have had two values
    summands: set[Source] = dataclasses.field(default_factory=set)  # scalar arguments that go into a Python number
    first_numbers: dict[Source, object] = dataclasses.field(default_factory=dict)
    hints: Hints = dataclasses.field(default_factory=Hints)
    advances_state: bool = False  # it changes what its guards key on, so all its writes are repeated
    reads_back: bool = False  # the function changes state that it also reads, in a way that cannot be repeated
    # Whether a callback or derivative rule has held a captured value, at top level and under a transformation.
    callbacks_capture_at_top_level: bool = False
    callbacks_capture_when_transformed: bool = False

    def expect_variables_to_vary(self, snapshot: Snapshot) -> None:
        """The function's own free variables, without waiting for a second value, which would cost a compile."""
        cells = [child for child in snapshot.roots[FUN].children.values() if child.kind is Kind.CELL]
        self.varying.update(node.source for cell in cells for node in cell.children.values() if is_number(node))

    def note_numbers(self, snapshot: Snapshot) -> None:
        if len(self.first_numbers) > _MAX_REMEMBERED_NUMBERS:
            self.first_numbers.clear()
        for node in filter(is_number, snapshot.nodes):
            if values.differs(self.first_numbers.setdefault(node.source, node.value), node.value):
                self.varying.add(node.source)

    def learn_from(self, other: "TraceHistory") -> None:
        """Take up what the traces of another process have shown."""
        self.needed |= other.needed
        self.varying |= other.varying
        self.summands |= other.summands
        self.hints.read |= other.hints.read
        self.hints.lent |= other.hints.lent
        self.hints.draws_from_remote |= other.hints.draws_from_remote
        self.advances_state |= other.advances_state

    def callbacks_capture(self, top_level: bool) -> bool:
        return self.callbacks_capture_at_top_level if top_level else self.callbacks_capture_when_transformed

    def note_callbacks_capture(self, top_level: bool) -> None:
        if top_level:
            self.callbacks_capture_at_top_level = True
        else:
            self.callbacks_capture_when_transformed = True
