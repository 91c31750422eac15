"""One trace of a call, with a chosen set of its values replaced by tracers."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax

from jaxstable.capture import values
from jaxstable.capture.copies import copy_call
from jaxstable.capture.journal import Journal
from jaxstable.capture.snapshot import Kind, Node
from jaxstable.compat import error_kinds, jits, trace_caches
from jaxstable.compat.classes import ClosedJaxpr
from jaxstable.programs import fresh, jaxprs
from jaxstable.tracing import results
from jaxstable.tracing.driver import Correction
from jaxstable.tracing.effects import Effects
from jaxstable.tracing.request import Request
from jaxstable.tracing.results import Results
from jaxstable.tracing.transform import Shardings, Stager


@dataclasses.dataclass(frozen=True)
class Recording:
    """A trace that raised nothing, though it may yet be wrong. The jaxpr takes `arguments`, then `captured`."""

    jaxpr: ClosedJaxpr
    arguments: Sequence[Node]
    captured: Sequence[Node]
    results: Results
    effects: Effects
    stand_in_ids: set[int]  # of the copies and tracers that the function saw in place of the user's objects

    @property
    def inputs(self) -> list[Node]:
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

    def __init__(self, request: Request, arguments: Sequence[Node], captured: Sequence[Node], stager: Stager) -> None:
        self._request = request
        self._arguments = arguments
        self._captured = captured
        self._inputs = [*arguments, *captured]
        self._stager = stager
        self.effects = Effects(request.snapshot)  # filled in even if the function raises
        self._results: Results
        self._raised: TraceError | None = None
        self._stand_in_ids: set[int] = set()

    def run(self) -> Recording | Correction | TraceError:
        request = self._request
        in_shardings = [request.shardings.get(node) for node in self._inputs]

        def traced(*inputs: jax.Array) -> list[jax.Array]:
            return request.transform.enclose(self._body, inputs, in_shardings, len(self._arguments))

        jits.name_inputs(traced, request.definition, [node.label for node in self._inputs])
        for node in request.snapshot.of_kind(Kind.NUMPY):
            if values.is_numeric_numpy(node.value):
                trace_caches.refresh_narrowed_copy(node.value)
        try:
            with fresh.traces():
                jaxpr = jaxprs.trace(traced, *(node.value for node in self._inputs))
        except _Interrupted as interrupted:
            return interrupted.correction
        except Exception as error:
            return self._raised if self._raised and self._raised.error is error else TraceError.of(error)
        return Recording(jaxpr, self._arguments, self._captured, self._results, self.effects, self._stand_in_ids)

    def _body(self, *inputs: jax.Array) -> tuple[list[jax.Array], Sequence[Shardings]]:
        request = self._request
        tracers = dict(zip(self._inputs, inputs))
        call, copies = copy_call(request.snapshot, self._inputs, inputs, request.pinned)
        stand_ins = {**copies, **{node: tracers[node] for node in self._captured}}
        self._stand_in_ids = set(map(id, stand_ins.values()))
        python_scalars = [tracers[node] for node in self._arguments if node.kind is Kind.SCALAR]
        journal = Journal(request.snapshot, copies)
        try:
            staged = self._stager.stage(call, python_scalars)
        except Exception as error:
            self._raised = TraceError.of(error)
            raise
        finally:
            updates = self.effects.sort(journal.changes(), stand_ins)
        if isinstance(staged, Correction):
            raise _Interrupted(staged)
        outputs, self._results = results.describe(request, staged, updates, copies, tracers)
        return outputs, self._results.out_shardings
