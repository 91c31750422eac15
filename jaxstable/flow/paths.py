"""One run of a region, and how it ended. `regions` records these, and `lowering` joins them."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

import jax

from jaxstable.capture.journal import Record
from jaxstable.capture.objects import Contents
from jaxstable.capture.templates import Part, Parts
from jaxstable.compat import traces
from jaxstable.compat.classes import ClosedJaxpr, Trace
from jaxstable.flow.session import Construct

# The first five are Python's. "done" means that the test of a loop failed, "step" ends one rolled iteration, and "test"
# gives a part of a condition.
ExitKind: TypeAlias = Literal["next", "break", "continue", "return", "raise", "done", "step", "test"]


class Exit(NamedTuple):
    """How a block ended."""

    kind: ExitKind
    value: Any = None


NEXT = Exit("next")


class Decision(NamedTuple):
    """A traced index for which Python was given a value."""

    answer: int
    arm_count: int
    where: str
    difference: str  # what kept the arms from being merged, if that is why this is a decision


@dataclasses.dataclass(frozen=True, eq=False)
class Outcome:
    """One way in which a region ended, as it was at that moment. It equals only itself."""

    kind: ExitKind
    value: Part
    writes: dict[int, tuple[Record, Parts]]  # the new contents of objects that existed before, by id
    hidden_type: str | None = None  # of a new object that may hold tracers, or change, unseen


class StandIn(NamedTuple):
    """A merged object. It is right only for as long as neither it nor an object that it replaces is changed."""

    construct: Construct
    replaces: list[object]
    watched: list[tuple[object, Contents]]


class Chosen(NamedTuple):
    """A merged array or tuple. Only `is` can tell it from what it was on each path."""

    construct: Construct
    value: object
    originals: list[object]


@dataclasses.dataclass(eq=False)
class Path:
    """One run of a region, in a trace of its own. Its decisions follow `script`, and then take their first answer."""

    script: tuple[int, ...]
    parent: "Path | None"
    on_new_decision: Callable[["Path"], None]
    trace: Trace = dataclasses.field(init=False)
    jaxpr: ClosedJaxpr = dataclasses.field(init=False)  # once it has ended
    decisions: list[Decision] = dataclasses.field(default_factory=list)
    answered: dict[int, tuple[jax.Array, int]] = dataclasses.field(default_factory=dict)  # by the id of a tracer
    stand_ins: list[StandIn] = dataclasses.field(default_factory=list)
    outcomes: list[Outcome] = dataclasses.field(default_factory=list)
    selector: jax.Array | None = None  # chooses among several outcomes
    failure: int = 0  # the code of the exception in which it ended
    exported: list[jax.Array] = dataclasses.field(default_factory=list)  # the outputs of its jaxpr
    output_positions: dict[int, int] = dataclasses.field(default_factory=dict)  # of those, by id

    def lineage(self) -> Iterator["Path"]:
        path: Path | None = self
        while path is not None:
            yield path
            path = path.parent

    def export(self, tracer: jax.Array) -> None:
        """Make it an output of the jaxpr, unless it comes from outside."""
        if traces.trace_of(tracer) is self.trace and id(tracer) not in self.output_positions:
            self.output_positions[id(tracer)] = len(self.exported)
            self.exported.append(tracer)
