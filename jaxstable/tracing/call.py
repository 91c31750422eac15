"""Traces a call with as many of its values abstract as it allows."""

import contextlib
import sys
from collections.abc import Callable, Collection
from typing import NamedTuple

import jax
import numpy as np

from jaxstable.capture.snapshot import Kind
from jaxstable.capture.sources import Source
from jaxstable.compat import equations
from jaxstable.errors import ControlFlowError
from jaxstable.programs import fingerprint, jaxprs
from jaxstable.programs.fingerprint import Fingerprint
from jaxstable.tracing import driver, hoisting, leaks, places, unused
from jaxstable.tracing.attempt import Attempt, Recording, Replaced, TraceError
from jaxstable.tracing.driver import Correction
from jaxstable.tracing.effects import Effects
from jaxstable.tracing.history import TraceHistory
from jaxstable.tracing.request import Request
from jaxstable.tracing.review import ChooseValues, EvaluateConstants, Review, WalkAgain, loop_bounds, names
from jaxstable.tracing.search import Narrowing, Widening


class TracedCall(NamedTuple):
    """A recording that has passed every check."""

    request: Request
    recording: Recording
    fingerprint: Fingerprint
    top_level_only: bool  # under a transformation, the call would be traced in another way

    def overwrote_a_const(self) -> bool:
        """Whether the function wrote to a NumPy buffer that the jaxpr aliases, so that its value is lost."""
        if self.request.snapshot.consumable is not None:
            return False  # and there could be no second run
        consts = [array.value for array in self.fingerprint.const_arrays if isinstance(array.value, np.ndarray)]
        buffers = self.recording.effects.changed_buffers()
        return any(np.may_share_memory(buffer, const) for buffer in buffers for const in consts)


def trace_call(
    request: Request, walk_again: Callable[[], Request], history: TraceHistory, inputs: Collection[Source] | None = None
) -> TracedCall:
    """With `inputs`, the first attempt replaces just those values."""
    strategy = _CallStrategy(request, walk_again, history, inputs)
    try:
        recording, found = driver.drive(strategy)
        traced = _finished(strategy.request, recording, found)
        request.trial.accept(traced)
    except BaseException:
        if request.trial.has_host:
            strategy.take_back()
        raise
    finally:
        leaks.empty_memos(strategy.request.snapshot)
    history.reads_back = recording.effects.read_back is not None
    recording.effects.keep_tallies()
    for error in strategy.errors:
        error.__traceback__ = error.__context__ = error.__cause__ = None  # its frames hold the call, in a cycle
    return traced


def _finished(request: Request, recording: Recording, found: Fingerprint) -> TracedCall:
    traces_integer_argument = request.transform.keeps_integers and any(
        node.kind is Kind.SCALAR and hoisting.is_integer_scalar(node) for node in recording.arguments
    )
    depends_on_level = bool(found.rules) or traces_integer_argument or bool(loop_bounds(recording))
    if (narrower := unused.left_out(request, recording)) is not None:
        recording, found = narrower, fingerprint.of(narrower.jaxpr, len(narrower.arguments), request.top_level)
    return TracedCall(request, recording, found, request.top_level and depends_on_level)


class _CallStrategy:
    """Decides, after each attempt, what the driver should try next.

    After an error it searches: first it widens, then it narrows. A trace that raised nothing is then reviewed. The
    corrections of the transform's own stager pass through, and start afresh with each choice of values.
    """

    def __init__(
        self,
        request: Request,
        walk_again: Callable[[], Request],
        history: TraceHistory,
        inputs: Collection[Source] | None,
    ) -> None:
        self._walk_again = walk_again
        self._history = history
        self._inputs = inputs
        self._is_first_walk = True
        self._all_effects: list[Effects] = []
        self.errors: list[Exception] = []  # of the attempts so far
        self._start(request)

    def _start(self, request: Request) -> None:
        history, inputs = self._history, self._inputs
        history.note_numbers(request.snapshot)
        if request.transform.is_piece:
            history.expect_variables_to_vary(request.snapshot)
        self.request = request
        candidates = hoisting.candidates(request, history, inputs)
        self._numbers = set(candidates.numbers)
        self._captured = [*candidates.inputs, *candidates.numbers]
        self._arguments = [node for node in request.arguments if node not in self._numbers]
        self._all = [*self._arguments, *self._captured]
        if inputs is None:
            self._concrete = hoisting.concrete_at_first(request, self._captured, history)
        else:
            self._concrete = frozenset(node for node in self._all if node.source not in inputs)
        self._stager = request.trial.stager(request.snapshot)
        self._search: Widening | Narrowing | None = None
        self._latest_effects: Effects | None = None
        self._evaluates_constants = False
        self._may_evaluate_constants = request.snapshot.consumable is None

    def apply(self, correction: Correction) -> None:
        if isinstance(correction, EvaluateConstants):
            self._evaluates_constants, self._may_evaluate_constants = correction.is_on, False
        if isinstance(correction, WalkAgain):
            self._undo_latest()
            if self._latest_effects is not None:
                self._latest_effects.undo_tallies()
            self._is_first_walk = False
            self._start(self._walk_again())
        elif isinstance(correction, ChooseValues):
            self._concrete = correction.concrete
            self._stager = self.request.trial.stager(self.request.snapshot)
        else:
            self._stager.apply(correction)

    def attempt(self) -> tuple[Recording, Fingerprint] | Correction:
        outcome = self._trace()
        if isinstance(outcome, Correction):
            return outcome
        if isinstance(self._search, Narrowing):
            if isinstance(outcome, TraceError):
                self._search.note_failure()
            else:
                self._search.note_success(outcome)
            return self._narrow(self._search)
        if isinstance(outcome, TraceError):
            return self._widen(outcome)
        if isinstance(self._search, Widening):
            self._search = Narrowing(self._search, self._concrete, outcome, self._all)
            return self._narrow(self._search)
        return self._review(outcome)

    def take_back(self) -> None:
        """Undo what any attempt has left in the user's objects."""
        self._undo_latest()
        for effects in reversed(self._all_effects):
            effects.undo_tallies()

    def _undo_latest(self) -> None:
        if self._latest_effects is not None:
            self._latest_effects.undo()
            leaks.empty_memos(self.request.snapshot)

    def _trace(self) -> Recording | Correction | TraceError:
        self._undo_latest()
        request = self.request
        arguments = [node for node in self._arguments if node not in self._concrete]
        replaced = [node for node in self._captured if node not in self._concrete]
        captured, numbers = ([node for node in replaced if (node in self._numbers) is side] for side in (False, True))
        repeats_all_writes = self._history.advances_state or request.transform.is_piece
        attempt = Attempt(request, Replaced(arguments, captured, numbers), self._stager, repeats_all_writes)
        self._all_effects.append(attempt.effects)
        self._latest_effects, module_count = attempt.effects, len(sys.modules)
        with jax.ensure_compile_time_eval() if self._evaluates_constants else contextlib.nullcontext():
            outcome = attempt.run()
        if isinstance(outcome, TraceError):
            self.errors.append(outcome.error)
        if isinstance(outcome, Recording):
            attempt.ledger.note_operands(equations.consts_of(outcome.jaxpr))
        if needed := attempt.ledger.needed | attempt.flags:
            self._history.needed.update(node.source for node in needed)
            return WalkAgain(f"Python needs the value of {names(needed)}")
        if drawn_from := places.restore_idle_generators(request):
            self._history.hints.draws_from_remote = True
            return WalkAgain(f"it draws from {names(drawn_from)}")
        if (imported := places.newly_imported(request)) and request.snapshot.consumable is None:
            for name in list(sys.modules)[module_count:]:
                places.reload_if_traced(name)
            return WalkAgain(f"it imported {imported[0]}")
        return outcome

    def _widen(self, raised: TraceError) -> Correction:
        if self._search is None and self.request.trial.is_hopeless:
            raise raised.error
        if not isinstance(self._search, Widening):
            self._search = Widening(self.request, self._captured, self._concrete)
        widening, reason = self._search, f"the trace raised {type(raised.error).__name__}"
        choice = widening.next_choice(self._concrete, raised)
        if choice is not None:
            return ChooseValues(reason, choice)
        self._search = None
        if self._evaluates_constants:
            return EvaluateConstants(reason, widening.start, is_on=False)
        error = widening.error_for_the_user()
        is_users_own = not raised.is_about_a_tracer and not isinstance(error, ControlFlowError)
        if is_users_own and not self.request.trial.has_host and self._latest_effects is not None:
            self._latest_effects.keep_plain_values()
        raise error

    def _narrow(self, narrowing: Narrowing) -> tuple[Recording, Fingerprint] | Correction:
        choice = narrowing.next_choice()
        if choice is not None:
            return ChooseValues(f"Python may not need {names(narrowing.concrete - choice)}", choice)
        self._search, self._concrete = None, narrowing.concrete
        self._history.needed.update(node.source for node in narrowing.needed)
        best = narrowing.best
        if self._latest_effects is not None and self._latest_effects is not best.effects:
            self._latest_effects.undo()
            best.effects.redo()
            self._latest_effects = best.effects
        return self._review(best)

    def _review(self, recording: Recording) -> tuple[Recording, Fingerprint] | Correction:
        hoisted = hoisting.avoidable(self.request, self._captured) - self._concrete
        found = Review(self.request, self._history, recording, self._concrete, hoisted, self._is_first_walk).run()
        if isinstance(found, Correction):
            return found
        if self._may_evaluate_constants and _builds_a_table(recording):
            # Computed at once, it is an input from the start, and the next call needs no other program.
            return EvaluateConstants("it stores a value that it has computed", self._concrete, is_on=True)
        return recording, found


def _builds_a_table(recording: Recording) -> bool:
    """Whether it fills an empty place, which it also reads, with an array that depends on no input."""
    positions = recording.results.first_fillings
    return bool(positions) and not jaxprs.depend_on_inputs(recording.jaxpr, positions)
