"""The cache of one piece, and what it takes to trust its trace.

A piece has no effect until its program has run, so it can always decline, and leave its steps to Python.
"""

import collections
import enum
import traceback
import types
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import jax

from jaxstable import errors
from jaxstable.cache import store, table
from jaxstable.cache.compile import Compiled
from jaxstable.cache.functions import FunctionCache
from jaxstable.cache.reasons import Reason
from jaxstable.cache.runner import Runner
from jaxstable.cache.verdicts import Foregone
from jaxstable.capture import values
from jaxstable.capture.calls import Call
from jaxstable.capture.snapshot import Snapshot
from jaxstable.compat import config, error_kinds, trace_caches
from jaxstable.errors import ControlFlowError
from jaxstable.flow.host import exactness, excerpts, packing
from jaxstable.flow.policy import FlowPolicy
from jaxstable.flow.regions.function import TracedFunction
from jaxstable.flow.staging import FlowTrial
from jaxstable.flow.transform import Flow, FlowOptions
from jaxstable.guards import explanation
from jaxstable.guards.explanation import Expectation, Facts
from jaxstable.guards.miss import Miss
from jaxstable.programs import fresh, jaxprs
from jaxstable.programs.program import Program
from jaxstable.tracing.call import TracedCall
from jaxstable.tracing.transform import Policy, Staged, Stager

if TYPE_CHECKING:
    from jaxstable.flow.host.sites import PieceSite

_HEALTHY_HITS_PER_MISS = 4
_RETRACES_FOR_ONE_VALUE = 2  # in a row, after which the piece is cut where it reads that value
_PROGRAMS_FOR_ONE_VALUE = 3
_PROGRAMS_BEFORE_WEIGHING = 4  # for other shapes, after which each must be cheaper to compile than to run eagerly
_MAX_PROGRAMS = 128
_MAX_RETRACES = 8  # whatever the cause
# Compiling a program takes about as long as a few single operations, plus one for each so many of its equations.
_OPERATIONS_PER_PROGRAM, _EQUATIONS_PER_OPERATION = 3, 16
_SIGHTINGS_OF_A_LASTING_SHAPE = 16
_MAX_ERRORS = 2


class Declined(enum.Enum):
    """What a piece gives in place of its outputs."""

    FOR_NOW = enum.auto()  # its function should be called as it is
    FOR_GOOD = enum.auto()  # a shorter piece should be tried


class WouldRaise(Exception):
    """The program has found that the steps raise, or cannot serve this call. It has changed nothing."""

    def __init__(self, error: BaseException | None = None, devices_may_differ: bool = False) -> None:
        self.error = error
        self.devices_may_differ = devices_may_differ


class WhyClosed(NamedTuple):
    """Why a piece is closed. Unlike the error, it keeps nothing of the trace alive."""

    reason: str  # empty if the steps are plain Python
    step: int | None = None  # among those of the piece, the one that was running


# Finds that step, from the traceback of an error.
Blame: TypeAlias = Callable[[Sequence[traceback.FrameSummary]], int | None]


class PieceTransform(Flow):
    """How the pieces of one wrapper are traced."""

    name = "cond_dispatch"
    is_piece = True

    def __init__(self, options: FlowOptions) -> None:
        self.configure(options._replace(mode="device"))

    def trial(self) -> "PieceTrial":
        return PieceTrial(self)


class PieceTrial(FlowTrial):
    """Accepts only a trace that is exact, and that can be guarded."""

    def __init__(self, transform: PieceTransform) -> None:
        super().__init__(transform, has_host=True)
        self.operations: Sequence[Hashable] = ()  # of the accepted program, each with the types of its operands
        self._traced_function: TracedFunction | None = None

    def stager(self, snapshot: Snapshot) -> Stager:
        if snapshot.obstacle is not None:
            raise _refusal(snapshot.obstacle, "Read what the line needs from it beforehand, or see jaxstable.key_by.")
        return super().stager(snapshot)

    def staged(self, traced: TracedFunction) -> Staged:
        self._traced_function = traced
        return super().staged(traced)

    def policy(self, traced: TracedFunction) -> Policy:
        return _PiecePolicy(traced, may_run_eagerly=not self.transform.is_mapped)

    def executor(self, program: Program, policy: Policy | None, operands: Sequence[object]) -> Callable:
        return program.jitted if self.transform.is_mapped else packing.executor(program, operands)

    def accept(self, traced: TracedCall) -> None:
        assert self._traced_function is not None
        function, jaxpr = self._traced_function, traced.recording.jaxpr
        self._traced_function = None  # it holds tracers
        eqns = list(jaxprs.nested_equations(jaxpr.eqns))
        if not eqns:
            raise ControlFlowError  # the steps are plain Python, which needs no reason
        if function.failures and jaxpr.effects:
            raise _refusal("it may raise after a callback", "Move the callback after the check.")
        # Only a program can follow a condition that differs between devices.
        if not function.devices_may_differ and function.has_narrowed:
            raise _refusal("a Python value here depends on a traced condition", "Make it a JAX array from the start.")
        if (problem := exactness.why_not_repeatable(traced)) is not None:
            raise _refusal(problem, "Keep that apart from the array work.")
        self.condition = self._condition()
        self.operations = [(eqn.primitive, *(atom.aval for atom in eqn.invars)) for eqn in eqns]


def _is_ours(error: Exception) -> bool:
    return isinstance(error, ControlFlowError) or error_kinds.is_about_a_tracer(error)


def _refusal(problem: str, remedy: str) -> ControlFlowError:
    return ControlFlowError(f"{problem}. {remedy}")


class _PiecePolicy(FlowPolicy):
    """Leaves an exception to Python, which makes the writes before it and has the real values for its message."""

    def __init__(self, traced: TracedFunction, may_run_eagerly: bool) -> None:
        super().__init__(traced, is_host_mode=False, may_run_eagerly=may_run_eagerly, has_host=False)
        self.devices_may_differ = traced.devices_may_differ

    def runs_eagerly(self, operands: Sequence[object]) -> bool:
        if super().runs_eagerly(operands):
            raise WouldRaise
        return False

    def select(
        self, selector: jax.Array, rerun: Callable[[], object] | None, has_writes: bool, has_left_mark: bool
    ) -> int:
        if values.is_tracer(selector):
            raise WouldRaise
        if (position := values.read_integer(selector)) < 0:
            raise WouldRaise(self._failures[-position - 1].exception(), self.devices_may_differ)
        return 0


class _PieceCache(FunctionCache):
    """A piece that keeps missing is cut, so there is nothing to warn of. Its misses count as its wrapper's."""

    def __init__(self, code: types.CodeType, on_miss: Callable[[Reason], None]) -> None:
        super().__init__(code, None)
        self._on_miss = on_miss

    def _report(self, reason: Reason, may_warn: bool = True) -> None:
        self.reason = reason
        self._on_miss(reason)

    def note_not_stored(self, problem: str | None) -> None:
        if problem is not None and self.reason is not None:
            super().note_not_stored(excerpts.without_our_names(problem))
            self._on_miss(self.reason)


class PieceRunner(Runner):
    """Its `call` gives the outputs, or `Declined`. Once it is closed, it serves only the entries that it has."""

    site: "PieceSite | None" = None  # if this is the first piece that it tries

    def __init__(
        self, code: types.CodeType, transform: PieceTransform, on_miss: Callable[[Reason], None], blame: Blame | None
    ) -> None:
        """Without `blame`, there is no shorter piece, and so this one may not decline."""
        super().__init__(_PieceCache(code, on_miss), transform)
        self.function.runners[()] = self
        self.failure: WhyClosed | None = None  # why it is closed
        self._blame = blame
        self._may_decline = blame is not None
        self._error_count = 0

    def reset(self) -> None:
        super().reset()
        self._facts: Facts = {}  # of the latest trace
        self._changes: collections.Counter[str] = collections.Counter()  # misses in a row, by the value that changed
        self._operations: set[Hashable] = set()
        self._runs_new_shapes_eagerly = False
        self._sightings: collections.Counter[Hashable] = collections.Counter()

    def _go_direct(self, row: table.Row) -> None:
        with store.lock:
            if row is self._recent and (self.site is None or not self.site.run_only(row)):
                super()._go_direct(row)

    def _route_to(self, route: Callable) -> None:
        super()._route_to(route)
        if self.site is not None:
            self.site.try_all()

    def _search(self, call: Call) -> Any:
        if fresh.is_active():  # as when another trace resumes a generator
            return Declined.FOR_NOW if self._may_decline else self.transform.call_inline(call)
        if (invocation := self._look_up(call)) is not None:
            return self._run(call, invocation, was_traced=False)
        if self.failure is not None:
            return Declined.FOR_GOOD
        if self._may_decline and (config.jit_is_disabled() or self._is_passing_shape(call)):
            return Declined.FOR_NOW
        try:
            return self._first_time(call)
        finally:
            trace_caches.release_narrowed_copies()

    def _first_time(self, call: Call) -> Any:
        trial = self.transform.trial()
        assert isinstance(trial, PieceTrial)
        try:
            compiled = self._compile(call, trial, self._verdict if self._may_decline else None)
        except Foregone as known:
            self.failure = known.verdict
            return Declined.FOR_GOOD
        except Exception as error:
            if errors.is_final(error) or not self._may_decline:
                raise
            return self._after_error(error)
        if compiled is None:
            return self.close(_refusal("a library's method is running", "Decorate a function outside it."))
        if self._may_decline:
            self._weigh(compiled, trial.operations)
        return self._run(call, compiled.invocation, was_traced=True)

    def close(self, error: Exception) -> Declined:
        self.failure = self._failure(error)
        return Declined.FOR_GOOD

    def _failure(self, error: Exception) -> WhyClosed:
        step = self._blame and self._blame(traceback.extract_tb(error.__traceback__))
        return WhyClosed(str(error).partition("\n")[0], step)

    def _verdict(self, error: Exception) -> WhyClosed | None:
        return self._failure(error) if _is_ours(error) and not errors.is_final(error) else None

    def _after_error(self, error: Exception) -> Declined:
        """Bad input must not cost the piece its place."""
        self._error_count += 1
        return self.close(error) if _is_ours(error) or self._error_count >= _MAX_ERRORS else Declined.FOR_NOW

    # Pieces that keep missing

    def _weigh(self, compiled: Compiled, operations: Sequence[Hashable]) -> None:
        """After each trace: is the piece worth keeping as it is?"""
        if compiled.obstacle is not None:
            self.close(_refusal(compiled.obstacle, "Keep that apart from the array work."))
            return
        changed = [new for _, new in explanation.changes(self._facts, compiled.facts)]
        labels = [fact.label for fact in changed if isinstance(fact.expected, Expectation)]
        self._changes = collections.Counter({label: self._changes[label] + 1 for label in labels})
        new_operations = len(set(operations) - self._operations)
        self._facts = compiled.facts
        self._operations.update(operations)
        hits, retraces, compiles = self.function.info()
        loads = self.function.counts.loads  # are misses here, so that a warm process cuts it where a cold one did
        if hits - loads >= _HEALTHY_HITS_PER_MISS * (retraces + compiles + loads):
            return
        allowed = _PROGRAMS_FOR_ONE_VALUE if compiled.is_new_program else _RETRACES_FOR_ONE_VALUE
        restless = [label for label, count in self._changes.most_common() if count >= allowed]
        if restless or retraces >= _MAX_RETRACES:
            name = f"`{restless[0]}`" if restless else "something that it reads"
            self.close(_refusal(f"{name} keeps changing, and Python needs its value", "Keep it in a JAX array."))
            if not compiled.is_new_program:  # its entries will hardly match again, and would slow each call
                self.function.clear()
        elif compiles + loads >= _PROGRAMS_BEFORE_WEIGHING and not labels:
            cost = max(_OPERATIONS_PER_PROGRAM, len(operations) / _EQUATIONS_PER_OPERATION)
            self._runs_new_shapes_eagerly |= new_operations < cost or compiles >= _MAX_PROGRAMS

    def _is_passing_shape(self, call: Call) -> bool:
        """Whether this miss is better run eagerly. Types that keep coming back are compiled after all."""
        if not self._runs_new_shapes_eagerly or not self.table.rows:
            return False
        miss = table.match(self.table.rows[0].entry, call)
        hint = miss.hint() if isinstance(miss, Miss) else None
        if len(self._sightings) > _MAX_PROGRAMS * _SIGHTINGS_OF_A_LASTING_SHAPE:
            self._sightings.clear()
        self._sightings[hint] += 1
        if self._sightings[hint] < _SIGHTINGS_OF_A_LASTING_SHAPE or len(self.table.rows) >= _MAX_PROGRAMS:
            return True
        del self._sightings[hint]
        return False
