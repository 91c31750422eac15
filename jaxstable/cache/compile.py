"""Turns a miss into a finished entry: walk, load or trace, find or make the program, and plan the guard."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Container, Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from jaxstable import loading, origins, settings
from jaxstable.cache import execution, guarding, operands, relocation, store
from jaxstable.cache.attribution import ProgramObserver
from jaxstable.cache.entry import Entry, Expected, Invocation
from jaxstable.cache.functions import FunctionCache
from jaxstable.cache.guarding import Guarding
from jaxstable.cache.operands import Supplier
from jaxstable.cache.outcome import Outcome, concrete_leaves
from jaxstable.cache.verdicts import Foregone, VerdictOf
from jaxstable.capture import generators, walk
from jaxstable.capture.calls import Call
from jaxstable.capture.snapshot import Kind, Node, Snapshot, released
from jaxstable.capture.sources import Source
from jaxstable.compat import config, traces
from jaxstable.guards.build import Requirements
from jaxstable.guards.explanation import Facts
from jaxstable.programs import collection, fingerprint
from jaxstable.programs.program import Draft, Program, Signature
from jaxstable.tracing.call import TracedCall, trace_call
from jaxstable.tracing.history import TraceHistory
from jaxstable.tracing.request import Request
from jaxstable.tracing.transform import Transform, Trial

if TYPE_CHECKING:
    from jaxstable.cache.disk.entries import Stored
    from jaxstable.cache.disk.visit import Found, Visit

_SHORT_WALK = 200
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


class _Backoff:
    """After a walk has gone over its budget, the full walk is tried again only on calls 2, 4, 8 and so on."""

    def __init__(self) -> None:
        self._overruns_in_a_row = 0

    def is_full_walk_due(self) -> bool:
        call_number = self._overruns_in_a_row + 1
        return call_number.bit_count() == 1

    def note(self, snapshot: Snapshot) -> None:
        # A short walk could leave stateful objects unfound, and so without their updates.
        may_shorten = snapshot.over_budget and not any(node.stateful for node in snapshot.nodes)
        self._overruns_in_a_row = self._overruns_in_a_row + 1 if may_shorten else 0

    def note_writes(self, has_writes: bool) -> None:
        if has_writes:  # which a short walk could miss too
            self._overruns_in_a_row = 0


class Compiler:
    """Handles the misses of one runner. It adds programs to the function, and touches no table."""

    def __init__(self, function: FunctionCache, transform: Transform) -> None:
        self._function = function
        self._transform = transform
        self._history = TraceHistory(hints=walk.Hints(shares_containers=transform.shares_containers))
        self._backoff = _Backoff()
        self._is_always_traced = False  # the latest call got no guard
        self._latest_names: tuple[Hashable, Sequence[str]] = (None, ())

    @released()
    def compile(
        self, call: Call, trial: Trial, refused: Container[str], verdict_of: VerdictOf | None
    ) -> Compiled | None:
        """None if the call must run inline. The entries on disk whose keys are `refused` are passed over."""
        snapshot = self._snapshot(call)
        if snapshot.must_inline:
            return None
        self._backoff.note(snapshot)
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
        with loading.modules():
            from jaxstable.cache.disk.visit import Visit

        walk_with = functools.partial(self._walk, call, settings.max_walk())
        return Visit.start(self._function, self._transform, walk_with, snapshot, self._history.hints)

    def _compile(self, call: Call, trial: Trial, snapshot: Snapshot, visit: "Visit | None") -> Compiled | None:
        global_states = generators.global_states(snapshot.library_modules)
        with contextlib.nullcontext() if visit is None or visit.problem else visit.witness.watching(snapshot):
            traced = self._trace(call, trial, snapshot, traces.is_top_level())
        recording = traced.recording
        self._backoff.note_writes(bool(recording.results.updated))
        if traced.overwrote_a_const():
            recording.effects.undo()
            self._function.note_trace(is_new_program=False, facts={}, obstacle=_OVERWRITES)
            return None
        suppliers = operands.suppliers_of(traced)
        values = [operands.current_value(supplier) for supplier in suppliers]
        program, is_new = self._program(traced, suppliers, values)
        scalars = list(map(operands.on_device, program.scalar_inputs(traced.fingerprint)))
        placed: list = [each if isinstance(each, Node) else value for each, value in zip(suppliers, values)]

        obstacle = guarding.obstacle_of(traced, suppliers)
        is_steady_retrace = obstacle is not None and not is_new  # which must be quick, and needs no plan
        required = (
            Requirements() if is_steady_retrace else guarding.requirements_of(traced, program, suppliers, self._history)
        )
        outcome = Outcome(
            recording.results,
            required,
            [*placed, *scalars],
            concrete_leaves(traced),
            recording.effects.has_standing_writes,
        )
        guarded = Guarding(None, obstacle, {})
        if not is_steady_retrace:
            guarded = guarding.guard_for(call, traced.request.snapshot, self._transform, outcome, obstacle)
        self._is_always_traced = guarded.guard is None
        if visit is not None:
            visit.problem = "it has no guard" if guarded.guard is None else visit.problem
            visit.shelve(program)
        expected = _expected(traced) if guarded.guard is not None and settings.verify() else None
        invocation = self._invocation(call, trial, outcome, program, guarded, [*values, *scalars], expected)
        if visit is not None and visit.problem is None:
            from jaxstable.cache.disk import entries

            entries.keep(visit, traced, outcome, program, self._history, _expected(traced), is_new)

        states_after = generators.global_states(snapshot.library_modules)
        drawn_from = (name for name, state in states_after.items() if state != global_states.get(name))
        frozen = None if guarded.guard is None else next(drawn_from, None)
        table = None if guarded.guard is None else self._compared_table(traced.request.snapshot)
        return Compiled(
            invocation, is_new, guarded.facts, guarded.obstacle, frozen, table, visit.problem if visit else None
        )

    def _load(self, call: Call, trial: Trial, found: "Found") -> Compiled | None:
        stored: Stored = found.contents
        outcome = stored.whole_outcome()
        guarded = guarding.guard_for(call, found.snapshot, self._transform, outcome, None)
        if guarded.guard is None:
            return None
        self._history.learn_from(stored.history)
        self._history.note_numbers(found.snapshot)
        values = [operands.current_value(supplier) for supplier in outcome.suppliers]
        expected = stored.expected if settings.verify() else None
        if expected is not None:
            self.verify(expected, call)
        invocation = self._invocation(call, trial, outcome, found.program, guarded, values, expected, found.key)
        table = self._compared_table(found.snapshot)
        return Compiled(invocation, stored.was_new_program, guarded.facts, None, None, table, None)

    def _invocation(
        self,
        call: Call,
        trial: Trial,
        outcome: Outcome,
        program: Program,
        guarded: Guarding,
        values: Sequence[object],
        expected: Expected | None,
        loaded_from: str | None = None,
    ) -> Invocation:
        results = outcome.results
        executor = trial.executor(program, results.policy, values)
        entry = Entry(
            guard=guarded.guard,
            execute=executor
            if results.is_plain
            else execution.make_execute(outcome, self._transform, program, executor),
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
        inputs = relocation.apart_from_donated(values, program.signature)
        if not entry.is_plain:
            inputs = [*call, tuple(node.value for node in results.given), *inputs]
        return Invocation(entry, inputs)

    def _compared_table(self, snapshot: Snapshot) -> str | None:
        """The variables of a piece are its caller's locals, which are seldom tables."""
        table = None if self._transform.is_piece else operands.large_writable_table(snapshot)
        return table.label if table else None

    def expect_to_vary(self, numbers: Collection[Source]) -> None:
        self._history.varying.update(numbers)

    def verify(self, expected: Expected, call: Call) -> None:
        traced = self._trace(call, self._transform.trial(), self._snapshot(call), expected.top_level, expected.inputs)
        summary = _summary(traced)
        if isinstance(expected.summary, str):
            from jaxstable.cache.disk import entries

            summary = entries.lasting(summary)
        if summary != expected.summary:
            raise AssertionError(
                f"JAXSTABLE_VERIFY: at {origins.user_site()}, a fresh trace of {self._function.title} differs from "
                "the cached program. If the function reads no clock, file, environment variable or global random "
                "state, this is a bug in jaxstable. Otherwise pass what it reads as an argument."
            )

    def _trace(
        self, call: Call, trial: Trial, snapshot: Snapshot, top_level: bool, inputs: Collection[Source] | None = None
    ) -> TracedCall:
        def request(snapshot: Snapshot) -> Request:
            return Request(trial, call, snapshot, self._function.definition_of(call.fun), top_level)

        return trace_call(request(snapshot), lambda: request(self._snapshot(call)), self._history, inputs)

    def _snapshot(self, call: Call) -> Snapshot:
        budget, hints = settings.max_walk(), self._history.hints
        hints.may_overdraw = self._backoff.is_full_walk_due()
        if not hints.may_overdraw:
            budget = min(budget, _SHORT_WALK)
        return self._walk(call, budget, hints)

    def _walk(self, call: Call, budget: int, hints: walk.Hints) -> Snapshot:
        transform = self._transform
        names, static = self._parameter_names(call), transform.static.keys_in(call)
        return walk.snapshot_of_call(call, transform.usage, self._function.name, names, static, budget, hints)

    def _parameter_names(self, call: Call) -> Sequence[str]:
        """Kept from one miss to the next, as `inspect.signature` is slow beside a small trace."""
        if self._transform.parameter_names is not None:
            return self._transform.parameter_names
        fun = call.fun
        form = id(type(fun)), len(fun.args) if isinstance(fun, functools.partial) else 0
        known_form, names = self._latest_names
        if form != known_form:
            names = parameter_names_of(fun)
            self._latest_names = form, names
        return names

    def _program(self, traced: TracedCall, suppliers: Sequence[Supplier], values: list[object]) -> tuple[Program, bool]:
        """Also says whether it is new."""
        request = traced.request
        aliases_scalars = any(not node.value.ndim for node in request.snapshot.of_kind(Kind.NUMPY))
        signature = _signature(traced, suppliers)
        draft = Draft(traced.recording.jaxpr, traced.fingerprint, signature, values, request.top_level, aliases_scalars)
        labels = list(map(operands.label_of, suppliers))
        name = self._function.name if request.transform.is_piece else self._function.name_of(request.call.fun)
        return find_or_make_program(self._function, name, draft._replace(labels=labels))


def parameter_names_of(fun: Callable) -> list[str]:
    try:
        parameters = list(inspect.signature(fun).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]


def find_or_make_program(function: FunctionCache, name: str, draft: Draft) -> tuple[Program, bool]:
    """Also says whether it is new."""
    with store.lock:
        if (known := function.programs.find(draft)) is not None:
            return known, False
        holes = function.programs.holes_for(draft)
    program = Program(name, draft, holes, ProgramObserver(function, draft.labels))
    if collection.is_shareable(draft):
        with store.lock:
            if (other_threads := function.programs.find(draft)) is not None:
                return other_threads, False
            function.programs.add(draft, program, settings.max_per_function())
            store.note_programs(function)
    return program, True


def _signature(traced: TracedCall, suppliers: Sequence[Supplier]) -> Signature:
    request, arguments, results = traced.request, traced.recording.arguments, traced.recording.results
    transform = request.transform
    in_shardings = out_shardings = None
    if not transform.is_mapped:  # or else they are the specs of a `shard_map` inside the program
        if transform.in_shardings is not None:
            in_shardings = tuple(request.shardings.get(node) for node in arguments)
        if any(sharding is not None for sharding in results.out_shardings):
            out_shardings = tuple(results.out_shardings)
    return Signature(
        argument_count=len(arguments),
        in_shardings=in_shardings,
        out_shardings=out_shardings,
        donated=tuple(position for position, node in enumerate(arguments) if node in request.donated),
        out_tree=results.out_tree,
        options=tuple(transform.jit_options.items()),
        context=config.trace_context(),
        embedded=operands.embedded(traced, suppliers),
        hides_unused_donations=transform.hides_unused_donations,
        inlines_when_staged=transform.inlines_when_staged,
    )


def _expected(traced: TracedCall) -> Expected:
    inputs = frozenset(node.source for node in (*traced.recording.inputs, *traced.recording.numbers))
    return Expected(inputs, traced.request.top_level, _summary(traced))


def _summary(traced: TracedCall) -> Hashable:
    """All that a trace decided, for JAXSTABLE_VERIFY to compare."""
    found, results = traced.fingerprint, traced.recording.results
    stored = [fingerprint.digest(each) for each in operands.suppliers_of(traced) if not isinstance(each, Node)]
    return found.key, *found.literal_values(), *stored, *results.constants, results.out_tree
