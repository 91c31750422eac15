"""Checks a trace that raised nothing for the ways in which it can still be wrong, or slower than it need be."""

import dataclasses
from collections.abc import Iterable

import jax
import numpy as np

from jaxstable.capture.snapshot import Kind, Node
from jaxstable.compat import primitives
from jaxstable.programs import callbacks, fingerprint, jaxprs
from jaxstable.programs.fingerprint import Fingerprint
from jaxstable.tracing import arithmetic, hoisting, places
from jaxstable.tracing.attempt import Recording
from jaxstable.tracing.driver import Correction
from jaxstable.tracing.history import TraceHistory, is_float, is_number
from jaxstable.tracing.request import Request
from jaxstable.tracing.search import Concrete

_MAX_NAMES_IN_REASON = 3


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ChooseValues(Correction):
    """Leave just these values concrete."""

    concrete: Concrete


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class EvaluateConstants(ChooseValues):
    """The same, and start or stop computing at once whatever does not depend on a tracer."""

    is_on: bool


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class WalkAgain(Correction):
    """Start from a new snapshot, with what the history has been told."""


def names(nodes: Iterable[Node]) -> str:
    return ", ".join(sorted(f"`{node.label}`" for node in nodes)[:_MAX_NAMES_IN_REASON])


def loop_bounds(recording: Recording) -> list[Node]:
    """Captured integers that may have turned a differentiable loop into a `while_loop`."""
    integers = list(filter(hoisting.is_integer_scalar, recording.captured))
    return integers if integers and jaxprs.contains(recording.jaxpr.eqns, primitives.WHILE) else []


@dataclasses.dataclass
class Review:
    """Of one recording. What it learns for later calls goes into the history."""

    request: Request
    history: TraceHistory
    recording: Recording
    concrete: Concrete  # in this attempt
    hoisted: Concrete  # the captured values that it replaced, and need not have
    is_first_walk: bool  # of this call

    def run(self) -> Fingerprint | Correction:
        is_guardable = self.request.snapshot.obstacle is None
        of_writes = (self._written_places, self._advancing_state, self._totals) if is_guardable else ()
        for check in (self._swallowed_errors, *of_writes, self._read_back, self._arithmetic, self._loops):
            if (correction := check()) is not None:
                return correction
        recording = self.recording
        found = fingerprint.of(recording.jaxpr, len(recording.arguments), ignore_rules=self.request.top_level)
        return self._callbacks(found) or found

    def _keep(self, nodes: Iterable[Node], reason: str) -> Correction:
        return ChooseValues(reason, self.concrete.union(nodes))

    def _swallowed_errors(self) -> Correction | None:
        asked = self.recording.asked
        if not asked or self.request.snapshot.consumable is not None:
            return None
        self.history.needed.update(node.source for node in asked)
        return self._keep(asked, f"some code went on without the value of {names(asked)}")

    def _written_places(self) -> Correction | None:
        request, recording, history = self.request, self.recording, self.history
        hints, rewritten = history.hints, places.rewritten(recording)
        unread = {(node.source, step) for node, step in places.unread_but_needed(request, recording)} - hints.read
        pinned = {node.source for node in rewritten if node in request.pinned and places.holds_input(node)} - hints.lent
        counters = {node.source for node in rewritten if is_number(node) and places.stays_a_number(recording, node)}
        # The last trace needed the user's own objects, as when it filled a table. This one has not.
        has_settled = history.reads_back and recording.effects.read_back is None and bool(self.concrete)
        if not (unread or pinned or has_settled) and counters <= history.varying:
            return None
        hints.read |= unread
        hints.lent |= pinned
        history.varying |= counters
        history.reads_back = False
        return WalkAgain("the values that it replaces must be inputs")

    def _advancing_state(self) -> Correction | None:
        """If it changes what the guard keys on, it comes back to each entry with its other variables changed too."""
        history = self.history
        is_keyed = (node.source in history.needed for node in places.rewritten(self.recording))
        advances = self.recording.effects.advances_state or any(is_keyed)
        # Within one call it may stop only once, or the attempts could go round in a circle.
        if advances == history.advances_state or not (advances or self.is_first_walk):
            return None
        history.advances_state = advances
        if not advances:  # it only set something up, and a trace counter beside that may be one again
            history.hints.read.clear()
        return WalkAgain("it changes state that decides what else it writes")

    def _totals(self) -> Correction | None:
        """`self.tokens += n` must not turn a Python number into 32 bits, just because the argument `n` was traced."""
        results, history = self.recording.results, self.history
        # With several endings, every write passes through the choice among them, even one that is the same in all.
        has_endings = len(results.templates) > 1
        for position, replaced in results.totals.items():
            for with_conditions in (True, False) if has_endings else (True,):
                behind = self._scalars_behind(position, replaced, with_conditions)
                if summands := {node.source for node in behind} - history.summands:
                    history.summands |= summands
                    if replaced is not None:
                        history.varying.add(replaced.source)
                    return WalkAgain(f"it stores a number that Python computes from {names(behind)}")
        return None

    def _scalars_behind(self, position: int, replaced: Node | None, with_conditions: bool) -> list[Node]:
        """The arguments from which Python could compute this output by itself. Empty if it could not."""
        recording = self.recording
        inputs, operations = jaxprs.ancestry(recording.jaxpr, [position], with_conditions)
        if not _may_be_python_number(recording.jaxpr.out_avals[position], operations, replaced):
            return []
        behind = [recording.inputs[n] for n in inputs]
        return behind if all(hoisting.can_stay_on_host(self.request, node) for node in behind) else []

    def _read_back(self) -> Correction | None:
        changed = self.recording.effects.read_back
        if changed is None or not self.hoisted:
            return None
        return self._keep(self.hoisted, f"it changes `{changed.label}`, which it also reads")

    def _arithmetic(self) -> Correction | None:
        recording = self.recording
        on_host = {n: node for n, node in enumerate(recording.inputs) if node.kind in (Kind.CONSTANT, Kind.NUMPY)}
        computed = arithmetic.computed_by_python(recording.jaxpr, on_host) if on_host or recording.numbers else ()
        if not computed:
            return None
        roots = {number.node: number.roots for number in recording.ledger.numbers}
        needed = {root for node in computed for root in roots.get(node, [node])}
        self.history.needed.update(node.source for node in needed)
        # Once one float needs a retrace, a single program with holes serves them all.
        floats = filter(is_float, self.hoisted) if any(map(is_float, needed)) else ()
        return self._keep([*needed, *floats], f"Python computes with {names(needed)}")

    def _loops(self) -> Correction | None:
        bounds = [] if self.request.top_level else loop_bounds(self.recording)
        return self._keep(bounds, f"{names(bounds)} may bound a loop that is differentiated") if bounds else None

    def _callbacks(self, found: Fingerprint) -> Correction | None:
        request, hints = self.request, self.history.hints
        code = found.callbacks if request.top_level else found.callbacks + found.rules
        if not code or not self.hoisted:
            return None
        holdings = callbacks.Holdings(code, callbacks.mutable_nodes(request.snapshot))
        if holdings.is_complete and self.recording.stand_in_ids.isdisjoint(holdings.objects):
            return None
        reason = "a callback or derivative rule holds a captured value"
        self.history.note_callbacks_capture(request.top_level)
        # It must hold the user's own object. What the function replaces there can still be an input.
        if (
            rewritten := {node.source for node in filter(places.holds_input, places.rewritten(self.recording))}
            - hints.lent
        ):
            hints.lent |= rewritten
            return WalkAgain(reason)
        return self._keep(self.hoisted, reason)


def _may_be_python_number(stored: jax.core.ShapedArray, operations: set[str], replaced: Node | None) -> bool:
    """Whether eager Python might have stored a number where the trace stored a scalar made by these operations."""
    if operations & primitives.ONLY_FOR_ARRAYS:  # such as a schedule's rate
        return False
    if replaced is None and not operations:  # an argument, stored as it is
        return False
    # Python's numbers give weak types, except through `round` or in a sum with a NumPy scalar.
    replaces_numpy = replaced is not None and isinstance(replaced.value, np.generic)
    return stored.weak_type or not operations.isdisjoint((primitives.ROUND, primitives.EXACT)) or replaces_numpy
