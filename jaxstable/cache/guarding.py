"""Gives a traced call its guard, or the reason why it can have none."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from jaxstable import collector, settings
from jaxstable.cache import execution, operands
from jaxstable.cache.operands import Supplier
from jaxstable.cache.outcome import Outcome
from jaxstable.capture import values
from jaxstable.capture.calls import Call
from jaxstable.capture.snapshot import Kind, Node, Snapshot
from jaxstable.compat.classes import ArrayImpl
from jaxstable.guards import facts
from jaxstable.guards.build import Requirements, build_plan
from jaxstable.guards.explanation import Facts
from jaxstable.guards.generate import Guard, generate
from jaxstable.guards.miss import Miss
from jaxstable.guards.plan import Plan, SameBuffer
from jaxstable.programs import callbacks
from jaxstable.programs.program import Program
from jaxstable.tracing.call import TracedCall
from jaxstable.tracing.history import TraceHistory
from jaxstable.tracing.transform import Transform


class Guarding(NamedTuple):
    """Either a `guard` or an `obstacle`. The guard and the facts come from one plan."""

    guard: Guard | None
    obstacle: str | None
    facts: Facts  # empty if there is nothing to explain but the obstacle
    stored_bytes: int = 0


def requirements_of(
    traced: TracedCall, program: Program, suppliers: Sequence[Supplier], history: TraceHistory
) -> Requirements:
    snapshot, code = traced.request.snapshot, program.callbacks + program.rules
    mutable = callbacks.mutable_nodes(snapshot) if code else {}
    holdings = callbacks.Holdings(code, mutable)
    # Where they hold too much to search, they may hold anything.
    held = [node for identity, node in mutable.items() if identity in holdings.objects or not holdings.is_complete]
    swappable = [] if code else operands.swappable(traced, suppliers, history)
    recording = traced.recording
    return Requirements(
        inputs={*recording.inputs, *swappable, *(number.node for number in recording.ledger.numbers)},
        formulas=list(recording.ledger.formulas.values()),
        updated=recording.results.updated,
        checked_by_program=set(recording.arguments[: program.signature.checked_argument_count]),
        like_arrays=_like_arrays(traced),
        sees_wide_numpy=traced.request.transform.sees_scalars,
        equivalents=recording.effects.equivalents,
        held_objects={node for node in held if node.kind is not Kind.ARRAY},
        held_cells=holdings.cells,
        top_level_only=traced.top_level_only,
        # A direct call must come to the disk cache, or it would compile in every process.
        transformed_only=not traced.request.top_level and settings.cache_dir() is not None,
        condition=traced.request.trial.condition,
    )


@collector.paused()
def guard_for(call: Call, snapshot: Snapshot, transform: Transform, outcome: Outcome, obstacle: str | None) -> Guarding:
    results, requirements, suppliers, *_ = outcome
    plan = build_plan(snapshot, requirements)
    numbers = {node.source: node.value for node in requirements.inputs if node.kind is Kind.CONSTANT}
    found = facts.facts_of(plan, {node.source: node.label for node in snapshot.nodes}, numbers)
    found.update(facts.settings_facts(transform.describe()))
    if obstacle is not None:
        return Guarding(None, obstacle, found)

    given = None if results.is_plain else [node.source for node in results.given]
    guard = generate(
        plan,
        [operands.for_guard(supplier) for supplier in suppliers],
        given,
        execution.attribute_writes(results, transform),
        transform.is_piece,
    )
    if type(guard.check(*call, lambda *_: None)) is Miss:
        return Guarding(None, "something that it reads changed during the trace, or is made anew at every read", found)
    return Guarding(guard, None, found, stored_bytes(plan, suppliers))


def obstacle_of(traced: TracedCall, suppliers: Sequence[Supplier]) -> str | None:
    if traced.request.snapshot.obstacle:
        return traced.request.snapshot.obstacle
    if (read_back := traced.recording.effects.read_back) is not None:
        return f"it changes `{read_back.label}`, which it also reads"
    if any(map(values.is_tracer, suppliers)):
        return "it uses a tracer that is held by an installed library"
    return traced.recording.effects.obstacle


def _like_arrays(traced: TracedCall) -> Collection[Node]:
    """A step counter starts as a Python 0 and comes back as an array. One entry serves both."""
    if traced.request.transform.sees_scalars:
        return ()
    scalars = {node for node in traced.recording.arguments if node.kind is Kind.SCALAR}
    return scalars.difference(traced.recording.results.given)


def stored_bytes(plan: Plan, suppliers: Sequence[Supplier]) -> int:
    compared = [check.saved for check in plan.checks if isinstance(check, SameBuffer)]
    mirrored = [each.value for each in suppliers if isinstance(each, Node) and each.kind is Kind.NUMPY]
    return sum(
        array.nbytes for array in (*compared, *mirrored, *suppliers) if isinstance(array, np.ndarray | ArrayImpl)
    )
