"""What is stored of a wrapper's trace, from which another process makes the same entry."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from jaxstable.cache import operands
from jaxstable.cache.disk.encoding import Encoder
from jaxstable.cache.disk.folder import digest
from jaxstable.cache.disk.pickling import WithLines
from jaxstable.cache.disk.visit import Visit
from jaxstable.cache.entry import Expected
from jaxstable.cache.outcome import Outcome
from jaxstable.capture import members, objects
from jaxstable.capture.snapshot import Kind, Node, Snapshot
from jaxstable.capture.sources import ALL_ITEMS, Step
from jaxstable.programs.program import Program
from jaxstable.tracing.call import TracedCall
from jaxstable.tracing.history import TraceHistory


class Stored(NamedTuple):
    """The contents of an entry on disk."""

    outcome: Outcome  # without its policy
    policy: WithLines
    history: TraceHistory
    expected: Expected  # with the digest of its summary
    was_new_program: bool

    def whole_outcome(self) -> Outcome:
        """It serves direct calls only, as a transformation needs the jaxpr."""
        return self.outcome._replace(
            results=self.outcome.results._replace(policy=self.policy.value),
            requirements=dataclasses.replace(self.outcome.requirements, top_level_only=True),
        )


def keep(
    visit: Visit,
    traced: TracedCall,
    outcome: Outcome,
    program: Program,
    history: TraceHistory,
    expected: Expected,
    is_new_program: bool,
) -> None:
    snapshot, results, required = traced.request.snapshot, outcome.results, outcome.requirements
    for node, step in traced.recording.effects.standing:
        if not _is_a_count_of_traces(snapshot, node, step):
            name = f"`{node.label or step.key}`"
            visit.problem = visit.problem or f"its trace writes to {name}, which a warm start would leave out"
    stored = Stored(
        outcome._replace(results=results._replace(policy=None, totals={}, constants=())),
        WithLines(results.policy),
        dataclasses.replace(history, first_numbers={}),
        expected._replace(summary=lasting(expected.summary)) if visit.problem is None else expected,
        is_new_program,
    )
    labels: Sequence[str | None] = list(map(operands.label_of, outcome.suppliers))
    visit.keep(snapshot, history.hints, required.inputs, required.formulas, program, labels, stored)


def lasting(summary: Hashable) -> str:
    return digest(Encoder().text(summary))


def _is_a_count_of_traces(snapshot: Snapshot, node: Node, step: Step) -> bool:
    """As `count += 1` and `traces.append(1)` are. Python's own notes in a class mean as little."""
    if (node, step) in snapshot.counted or (node.kind is Kind.KNOWN and step.key in members.DESCRIPTIVE):
        return True
    added = objects.read_stored(node.value, step)
    is_mark = added is None or (isinstance(added, int) and added == 1)
    return is_mark and type(node.value) is list and ALL_ITEMS in node.written
