"""Turns a miss into a finished entry: walk, load or trace, find or make the program, and plan the guard."""

import contextlib
import functools
import itertools
from collections.abc import Collection, Container, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxstable import collector, settings
from jaxstable.cache import execution, guarding, operands, programs, relocation, verification
from jaxstable.cache.entry import Entry, Expected, Invocation
from jaxstable.cache.functions import FunctionCache
from jaxstable.cache.guarding import Guarding
from jaxstable.cache.operands import Supplier
from jaxstable.cache.outcome import Outcome, concrete_leaves
from jaxstable.cache.verdicts import Foregone, VerdictOf
from jaxstable.cache.walker import Walker
from jaxstable.capture import generators, walk
from jaxstable.capture.calls import Call
from jaxstable.capture.snapshot import Node, Snapshot, released
from jaxstable.capture.sources import Source
from jaxstable.compat import traces
from jaxstable.guards.build import Requirements
from jaxstable.guards.explanation import Facts
from jaxstable.programs.program import Program
from jaxstable.tracing.call import TracedCall, trace_call
from jaxstable.tracing.history import TraceHistory
from jaxstable.tracing.request import Request
from jaxstable.tracing.transform import Transform, Trial

if TYPE_CHECKING:
    from jaxstable.cache.disk.entries import Stored
    from jaxstable.cache.disk.visit import Found, Visit

_OVERWRITES = "it overwrites a NumPy array that it also gives to JAX. It is then run again, uncompiled"


class Compiled(NamedTuple):
    """The outcome of a miss: how to run this call, and what to tell the user."""

    invocation: Invocation
    is_new_program: bool  # for an entry from the disk cache, in the process that stored it
    facts: Facts
    obstacle: str | None  # why the entry has no guard
    frozen_generator: str | None  # the module of a global generator whose draws the entry repeats
    compared_table: str | None  # the name of a large NumPy array that each hit compares
    not_stored: str | None  # why the disk cache, if it is on, has not taken the entry


class Compiler:
    """Handles the misses of one runner. It adds programs to the function, and touches no table."""

    def __init__(self, function: FunctionCache, transform: Transform) -> None:
        self._function = function
        self._transform = transform
        self._history = TraceHistory(hints=walk.Hints(shares_containers=transform.shares_containers))
        self._walker = Walker(function.name, transform)
        self._is_always_traced = False  # the latest call got no guard

    @released()
    def compile(
        self, call: Call, trial: Trial, refused: Container[str], verdict_of: VerdictOf | None
    ) -> Compiled | None:
        """None if the call must run inline. The entries on disk whose keys are `refused` are passed over."""
        snapshot = self._snapshot(call)
        if snapshot.must_inline:
            return None
        self._walker.backoff.note(snapshot)
        visit = self._visit(call, snapshot)
        if visit is None:
            return self._compile(call, trial, snapshot, None)
        if (found := visit.find(refused)) is not None and (loaded := self._load(call, trial, found)) is not None:
            return loaded
        if verdict_of is not None and (verdict := visit.find_verdict()) is not None:
            raise Foregone(verdict, snapshot)
        try:
            return self._compile(call, trial, snapshot, visit)
        except Exception as error:
            if verdict_of is not None:
                visit.keep_verdict(verdict_of(error))
            raise

    def _visit(self, call: Call, snapshot: Snapshot) -> "Visit | None":
        if settings.cache_dir() is None or (snapshot.obstacle is not None and self._is_always_traced):
            return None
        with collector.paused():
            from jaxstable.cache.disk.visit import Visit

        walk_with = functools.partial(self._walker.full_snapshot, call)
        return Visit.start(self._function, self._transform, walk_with, snapshot, self._history.hints)

    def _compile(self, call: Call, trial: Trial, snapshot: Snapshot, visit: "Visit | None") -> Compiled | None:
        global_states = generators.global_states(snapshot.library_modules)
        with contextlib.nullcontext() if visit is None or visit.problem else visit.witness.watching(snapshot):
            traced = self._trace(call, trial, snapshot, traces.is_top_level())
        self._walker.backoff.note_writes(bool(traced.recording.results.updated))
        if traced.overwrote_a_const():
            traced.recording.effects.undo()
            self._function.note_trace(is_new_program=False, facts={}, obstacle=_OVERWRITES)
            return None
        suppliers = operands.suppliers_of(traced)
        values = [operands.current_value(supplier) for supplier in suppliers]
        program, is_new = programs.program_for(self._function, traced, suppliers, values)
        values += map(operands.on_device, program.scalar_inputs(traced.fingerprint))
        outcome, guarded = self._guard(traced, program, suppliers, values, is_new)
        self._is_always_traced = guarded.guard is None
        if visit is not None:
            visit.problem = "it is traced on every call" if guarded.guard is None else visit.problem
            visit.shelve(program)
        expected = verification.expected_of(traced) if guarded.guard is not None and settings.verify() else None
        entry = _entry(trial, outcome, program, guarded, values, expected, loaded_from=None)
        if visit is not None and visit.problem is None:
            from jaxstable.cache.disk import entries

            entries.keep(visit, traced, outcome, program, self._history, is_new)

        frozen = table = None
        if guarded.guard is not None:
            states_after = generators.global_states(snapshot.library_modules)
            frozen = next((name for name, state in states_after.items() if state != global_states.get(name)), None)
            table = self._compared_table(traced.request.snapshot)
        invocation, not_stored = _invocation(entry, call, outcome, values), visit.problem if visit else None
        return Compiled(invocation, is_new, guarded.facts, guarded.obstacle, frozen, table, not_stored)

    def _guard(
        self, traced: TracedCall, program: Program, suppliers: Sequence[Supplier], values: Sequence[Any], is_new: bool
    ) -> tuple[Outcome, Guarding]:
        """`values` has an operand for each supplier, and then the program's scalars."""
        recording, obstacle = traced.recording, guarding.obstacle_of(traced, suppliers)
        kept = [each if isinstance(each, Node) else value for each, value in itertools.zip_longest(suppliers, values)]
        has_standing_writes = recording.effects.has_standing_writes
        outcome = Outcome(recording.results, Requirements(), kept, concrete_leaves(traced), has_standing_writes)
        if obstacle is not None and not is_new:
            return outcome, Guarding(None, obstacle, {})  # a steady retrace, which must be quick
        outcome = outcome._replace(requirements=guarding.requirements_of(traced, program, suppliers, self._history))
        return outcome, guarding.guard_for(
            traced.request.call, traced.request.snapshot, self._transform, outcome, obstacle
        )

    def _load(self, call: Call, trial: Trial, found: "Found") -> Compiled | None:
        stored: Stored = found.contents
        outcome = stored.whole_outcome()
        guarded = guarding.guard_for(call, found.snapshot, self._transform, outcome, None)
        if guarded.guard is None:
            return None
        self._history.learn_from(stored.history)
        self._history.note_numbers(found.snapshot)
        expected = stored.expected if settings.verify() else None
        if expected is not None:
            self.verify(expected, call)
        values = [operands.current_value(supplier) for supplier in outcome.suppliers]
        entry = _entry(trial, outcome, found.program, guarded, values, expected, found.key)
        invocation, table = _invocation(entry, call, outcome, values), self._compared_table(found.snapshot)
        return Compiled(invocation, stored.was_new_program, guarded.facts, None, None, table, None)

    def _compared_table(self, snapshot: Snapshot) -> str | None:
        """The variables of a piece are its caller's locals, which are seldom tables."""
        table = None if self._transform.is_piece else operands.large_writable_table(snapshot)
        return table.label if table else None

    def expect_to_vary(self, numbers: Collection[Source]) -> None:
        self._history.varying.update(numbers)

    def verify(self, expected: Expected, call: Call) -> None:
        traced = self._trace(call, self._transform.trial(), self._snapshot(call), expected.top_level, expected.inputs)
        verification.require_repeated(expected, traced, self._function.title)

    def _trace(
        self, call: Call, trial: Trial, snapshot: Snapshot, top_level: bool, inputs: Collection[Source] | None = None
    ) -> TracedCall:
        def request(snapshot: Snapshot) -> Request:
            return Request(trial, call, snapshot, self._function.definition_of(call.fun), top_level)

        return trace_call(request(snapshot), lambda: request(self._snapshot(call)), self._history, inputs)

    def _snapshot(self, call: Call) -> Snapshot:
        return self._walker.snapshot(call, self._history.hints)


def _entry(
    trial: Trial,
    outcome: Outcome,
    program: Program,
    guarded: Guarding,
    values: Sequence[object],
    expected: Expected | None,
    loaded_from: str | None,
) -> Entry:
    results = outcome.results
    executor = trial.executor(program, results.policy, values)
    return Entry(
        guard=guarded.guard,
        execute=executor if results.is_plain else execution.make_execute(outcome, trial.transform, program, executor),
        program=program,
        executor=executor,
        is_plain=results.is_plain,
        is_single=results.is_single,
        templates=results.templates,
        policy=results.policy,
        concrete_leaves=outcome.concrete_leaves,
        stored_bytes=guarded.stored_bytes,
        expected=expected,
        loaded_from=loaded_from,
    )


def _invocation(entry: Entry, call: Call, outcome: Outcome, values: Sequence[object]) -> Invocation:
    inputs = relocation.apart_from_donated(values, entry.program.signature)
    if not entry.is_plain:
        inputs = [*call, tuple(node.value for node in outcome.results.given), *inputs]
    return Invocation(entry, inputs)
