"""What earlier traces of a function have shown."""

import dataclasses

import numpy as np

from jaxstable.capture import values
from jaxstable.capture.snapshot import Kind, Node, Snapshot
from jaxstable.capture.sources import Source

_MAX_REMEMBERED_FLOATS = 50_000


def is_float(node: Node) -> bool:
    return node.kind is Kind.CONSTANT and type(node.value) in (float, np.float32, np.float64)


@dataclasses.dataclass
class TraceHistory:
    """It decides where the next trace starts, and so how many attempts that takes and what becomes an input."""

    needed: set[Source] = dataclasses.field(default_factory=set)  # Python needs the value
    varying: set[Source] = dataclasses.field(default_factory=set)  # floats that have had two values
    first_floats: dict[Source, object] = dataclasses.field(default_factory=dict)
    reads_back: bool = False  # the function changes state that it also reads
    # Whether a callback or derivative rule has held a captured value, at top level and under a transformation.
    callbacks_capture_at_top_level: bool = False
    callbacks_capture_when_transformed: bool = False

    def note_floats(self, snapshot: Snapshot) -> None:
        if len(self.first_floats) > _MAX_REMEMBERED_FLOATS:
            self.first_floats.clear()
        for node in filter(is_float, snapshot.nodes):
            if values.differs(self.first_floats.setdefault(node.source, node.value), node.value):
                self.varying.add(node.source)

    def callbacks_capture(self, top_level: bool) -> bool:
        return self.callbacks_capture_at_top_level if top_level else self.callbacks_capture_when_transformed

    def note_callbacks_capture(self, top_level: bool) -> None:
        if top_level:
            self.callbacks_capture_at_top_level = True
        else:
            self.callbacks_capture_when_transformed = True
