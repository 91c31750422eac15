"""What is stored of a wrapper's trace, from which another process makes the same entry."""

import dataclasses
from typing import NamedTuple

from jaxstable.cache import verification
from jaxstable.cache.disk.pickling import WithLines
from jaxstable.cache.disk.visit import Basis, Visit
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
    visit: Visit, traced: TracedCall, outcome: Outcome, program: Program, history: TraceHistory, is_new_program: bool
) -> None:
    def contents() -> Stored:
        return Stored(
            outcome._replace(results=outcome.results._replace(policy=None, totals={}, constants=())),
            WithLines(outcome.results.policy),
            dataclasses.replace(history, first_numbers={}),
            verification.for_disk(verification.expected_of(traced)),
            is_new_program,
        )

    required, effects = outcome.requirements, traced.recording.effects
    basis = Basis(
        traced.request.snapshot,
        history.hints,
        required.inputs,
        required.formulas,
        effects.repeated,
        effects.standing,
        normalised=[node.parent for node in effects.equivalents if node.parent is not None],
    )
    visit.keep(basis, program, contents)
