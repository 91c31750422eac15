"""One trace of a call, with a chosen set of its values replaced by stand-ins."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax

from jaxstable.capture import journal, objects, values
from jaxstable.capture.calls import Call
from jaxstable.capture.copies import copy_call
from jaxstable.capture.journal import Change, Journal
from jaxstable.capture.snapshot import Kind, Node, released
from jaxstable.compat import error_kinds, jits, trace_caches, traces
from jaxstable.compat.classes import ClosedJaxpr
from jaxstable.programs import fresh, jaxprs
from jaxstable.tracing import borrowing, leaks, results, swallowed
from jaxstable.tracing.driver import Correction
from jaxstable.tracing.effects import Effects
from jaxstable.tracing.numbers import Ledger
from jaxstable.tracing.request import Request
from jaxstable.tracing.results import Results
from jaxstable.tracing.transform import Shardings, Staged, Stager


class Replaced(NamedTuple):
    """The values for which the function gets stand-ins. The jaxpr takes `arguments`, then `captured`."""

    arguments: Sequence[Node]
    captured: Sequence[Node]
    numbers: Sequence[Node]


class Recording(NamedTuple):
    """A trace that raised nothing, though it may yet be wrong."""

    jaxpr: ClosedJaxpr
    arguments: Sequence[Node]
    captured: Sequence[Node]
    numbers: Sequence[Node]
    ledger: Ledger
    results: Results
    effects: Effects
    stand_in_ids: set[int]  # of the copies and tracers that the function saw in place of the user's objects
    asked: set[Node]  # inputs whose value some code wanted, and went on without
    has_branched: bool  # on a traced condition

    @property
    def inputs(self) -> list[Node]:
        """Of the jaxpr."""
        return [*self.arguments, *self.captured]


class TraceError(NamedTuple):
    """A trace that raised. JAX removes its own frames from an error on the way out, so it is judged before that."""

    error: Exception
    is_from_jax: bool
    is_about_a_tracer: bool

    @classmethod
    def of(cls, error: Exception) -> "TraceError":
        return cls(error, error_kinds.is_from_jax(error), error_kinds.is_about_a_tracer(error))


class _Interrupted(BaseException):
    """Carries a stager's correction out of JAX's trace, which must not be finished."""

    def __init__(self, correction: Correction) -> None:
        self.correction = correction


class Attempt:
    """Runs once. It keeps none of the trace's tracers, which `jax.checking_leaks` would report."""

    def __init__(self, request: Request, replaced: Replaced, stager: Stager, repeats_all_writes: bool) -> None:
        self._request = request
        self._replaced = replaced
        self._inputs = [*replaced.arguments, *replaced.captured]
        self._stager = stager
        # These are filled in even if the function raises.
        self.effects = Effects(request)
        self.effects.unconditional = [] if repeats_all_writes else None
        self.ledger = Ledger()
        self.flags: set[Node] = set()  # Python bools among the arguments, on which the function branches
        self._hidden = leaks.HiddenPlaces(request.snapshot)
        self._results: Results
        self._raised: TraceError | None = None
        self._stand_in_ids: set[int] = set()
        self._asked: set[Node] = set()
        self._has_branched = False

    def run(self) -> Recording | Correction | TraceError:
        request = self._request
        in_shardings = [request.shardings.get(node) for node in self._inputs]

        def traced(*inputs: jax.Array) -> list[jax.Array]:
            with traces.releasing_on_error():
                return request.transform.enclose(body, inputs, in_shardings, len(self._replaced.arguments))

        body = functools.partial(self._body)
        for each in (traced, body):
            jits.name_inputs(each, request.definition, [node.label for node in self._inputs])
        for node in request.snapshot.of_kind(Kind.NUMPY):
            if values.is_numeric_numpy(node.value):
                trace_caches.refresh_narrowed_copy(node.value)
        try:
            with fresh.traces(), fresh.watching_writes():
                jaxpr = jaxprs.trace(traced, *(node.value for node in self._inputs))
        except _Interrupted as interrupted:
            return interrupted.correction
        except Exception as error:
            return self._raised if self._raised and self._raised.error is error else TraceError.of(error)
        finally:
            self.ledger.is_closed = True
            refusal = self._hidden.take_back_tracers()
        if refusal is not None:
            return TraceError.of(refusal)
        return Recording(
            jaxpr,
            *self._replaced,
            ledger=self.ledger,
            results=self._results,
            effects=self.effects,
            stand_in_ids=self._stand_in_ids | set(map(id, self.ledger.numbers)),
            asked=self._asked,
            has_branched=self._has_branched,
        )

    @released()
    def _body(self, *inputs: jax.Array) -> tuple[list[jax.Array], Sequence[Shardings]]:
        request, (_, captured, numbers) = self._request, self._replaced
        given = dict(zip(self._inputs, inputs))
        tracers = {node: self._stager.stand_in(node, tracer, self.ledger) for node, tracer in given.items()}
        leaves = [*tracers.values(), *map(self.ledger.stand_in, numbers)]
        call, copies, lent = copy_call(request.snapshot, [*self._inputs, *numbers], leaves, request.pinned)
        self._stand_in_ids = {*map(id, copies.values()), *(id(tracers[node]) for node in captured)}
        describer = results.Describer(request, copies, tracers)
        with self._lending(lent, copies), borrowing.unbounded_deques(request.snapshot):
            watched, endings = Journal(request.snapshot, copies), []
            self.ledger.before_first_condition = lambda: self.effects.note_condition(watched.changes())
            try:
                staged = self._stage(call, given)
                describer.add_selector(staged)
                endings = self._finish(staged, describer, watched, copies)
            finally:
                self.ledger.before_first_condition = None
                updates = self.effects.sort(endings or [watched.changes()], copies, tracers)
        if self.effects.refusal is not None:
            raise self.effects.refusal
        outputs, self._results = describer.finish(updates, self.effects)
        return outputs, self._results.out_shardings

    def _stage(self, call: Call, tracers: Mapping[Node, jax.Array]) -> Staged:
        try:
            with swallowed.watch(tracers, self._request) as questions:
                self._asked, self.flags = questions.asked, questions.flags
                staged = self._hidden.run(lambda: self._stager.stage(call))
        except Exception as error:
            self._raised = TraceError.of(error)
            raise
        if isinstance(staged, Correction):
            raise _Interrupted(staged)
        self._has_branched = staged.has_branched
        return staged

    def _finish(
        self, staged: Staged, describer: results.Describer, watched: Journal, copies: Mapping[Node, object]
    ) -> list[list[Change]]:
        """Describe the result of each ending, and return its changes. Those of the last one stay in place."""
        common = Journal(self._request.snapshot, copies) if len(staged.endings) > 1 else None
        endings = []
        for finish in staged.endings:
            if common is not None:
                journal.undo(common.changes())
            describer.add_result(finish())
            endings.append(watched.changes())
        return endings

    @contextlib.contextmanager
    def _lending(self, lent: Mapping[Node, object], copies: Mapping[Node, object]) -> Iterator[None]:
        """Puts stand-ins into the user's own objects, at places that the function is about to write anyway."""
        if not lent:
            yield
            return
        with borrowing.lock:
            places = [(copies.get(node.parent, node.parent.value), node.step) for node in lent if node.parent]
            before = [objects.read_stored(*place) for place in places]
            try:
                for place, stand_in in zip(places, lent.values()):
                    objects.write(*place, stand_in)
                yield
            finally:
                self.effects.undo_for_good()  # as a later undo would bring the stand-ins back
                for (target, step), value in zip(places, before):
                    objects.write_part(target, step, value)
