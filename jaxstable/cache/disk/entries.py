"""What is stored of a wrapper's trace, from which another process makes the same entry."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from jaxstable.cache import operands
from jaxstable.cache.disk import writes
from jaxstable.cache.disk.encoding import Encoder
from jaxstable.cache.disk.folder import digest
from jaxstable.cache.disk.pickling import WithLines
from jaxstable.cache.disk.visit import Visit
from jaxstable.cache.entry import Expected
from jaxstable.cache.outcome import Outcome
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
    visit.problem = writes.problem_with(snapshot, traced.recording.effects.standing)
    if visit.problem is not None:
        return
    stored = Stored(
        outcome._replace(results=results._replace(policy=None, totals={}, constants=())),
        WithLines(results.policy),
        dataclasses.replace(history, first_numbers={}),
        expected._replace(summary=lasting(expected.summary)),
        is_new_program,
    )
    labels: Sequence[str | None] = list(map(operands.label_of, outcome.suppliers))
    visit.keep(snapshot, history.hints, required.inputs, required.formulas, program, labels, stored)


def lasting(summary: Hashable) -> str:
    return digest(Encoder().text(summary))
