"""The attempt to make one program of a direct call, which has the host to fall back on."""

import collections
import dataclasses
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from jaxstable import errors, origins
from jaxstable.capture import generators, values
from jaxstable.capture.snapshot import Node, Snapshot
from jaxstable.capture.sources import Source
from jaxstable.capture.templates import Const
from jaxstable.errors import ControlFlowError
from jaxstable.flow.regions.function import TracedFunction
from jaxstable.flow.staging import FlowTrial
from jaxstable.flow.transform import Flow
from jaxstable.tracing import leaks, places
from jaxstable.tracing.call import TracedCall
from jaxstable.tracing.history import is_number
from jaxstable.tracing.transform import Staged

_TRACES_OF_A_HABIT = 3  # that it takes to show that each call will need its own


@dataclasses.dataclass
class Habits:
    """What the traces of one function have had in common."""

    # What it has found in each place that it changes, and that its guards key on.
    states: dict[Source, set[Hashable]] = dataclasses.field(default_factory=lambda: collections.defaultdict(set))
    near_misses: int = 0  # traces in which only the value of a number kept Python from a host step


class WhyNotWhole(NamedTuple):
    """Why there is no one program. Unlike the error, it keeps nothing of the trace alive."""

    reason: str
    site: origins.Site
    needs_host: bool  # or else the function itself has raised, and eager Python can run it
    snapshot: Snapshot | None


class WholeTrial(FlowTrial):
    """Gives up on one program where that would be right only for this call."""

    def __init__(self, transform: Flow, habits: Habits) -> None:
        super().__init__(transform, has_host=True)
        self._habits = habits
        self._may_raise = self._raises_after_writes = False

    def staged(self, traced: TracedFunction) -> Staged:
        self._may_raise = any(failure.is_pythons for failure in traced.failures)
        self._raises_after_writes = traced.raises_after_writes
        return super().staged(traced)

    def verdict(self, error: Exception) -> WhyNotWhole | None:
        failure = self.failure(error)
        return failure._replace(snapshot=None) if failure is not None and failure.needs_host else None

    def failure(self, error: Exception) -> WhyNotWhole | None:
        """None for an error that host steps would not mend."""
        reason, is_refusal = str(error).partition("\n")[0], isinstance(error, ControlFlowError)
        if errors.is_final(error) or not (is_refusal or any(error is each for each in self.errors)):
            return None
        if not is_refusal:
            reason = f"under a trace, this raises {type(error).__name__}: {reason}"
        site = (origins.sites_of(error) or [origins.user_site()])[-1]
        return WhyNotWhole(reason, site, is_refusal or self.has_nested_flow, self.snapshot)

    def accept(self, traced: TracedCall) -> None:
        definition = traced.request.definition.partition(" at ")[2] or origins.user_site()
        if traced.recording.effects.changes_buffers:
            raise ControlFlowError(f"{definition}: the function writes into a NumPy array. Keep it in a JAX array.")
        # The writes before an exception are made by running the function again, which would repeat its effects.
        recording = traced.recording
        has_callbacks = bool(recording.jaxpr.effects)
        loses_writes = self._raises_after_writes and (has_callbacks or recording.effects.has_standing_writes)
        if loses_writes or (self._may_raise and recording.results.updated and has_callbacks):
            raise ControlFlowError(
                f"{definition}: the function writes, has other effects and may raise. Move the check outside it."
            )
        # Under `jax.jit` such a function fails, so no user counts on effects that happen only when it is traced.
        if self.monitor.has_read_arrays and (self.monitor.held or recording.effects.has_standing_writes):
            raise ControlFlowError(
                f"{definition}: the function reads the value of an array, and prints or stores a constant, which one "
                "program would do only once. Move that outside it."
            )
        for node, state, problem in _restless_states(traced):
            self._habits.states[node.source].add(state)
            if len(self._habits.states[node.source]) >= _TRACES_OF_A_HABIT:
                raise ControlFlowError(f"{definition}: {problem}")
        self._habits.near_misses += self.wanted_data
        if self.wanted_data and self._habits.near_misses >= _TRACES_OF_A_HABIT:
            raise self.errors[0]
        for template in traced.recording.results.templates:
            for part in template.all_parts():
                if isinstance(part, Const) and _is_for_one_call(part.value):
                    raise ControlFlowError(
                        f"{definition}: the function hands out a {type(part.value).__name__}, which only Python can "
                        "make again. Return arrays, lists and plain objects."
                    )
        super().accept(traced)


def _restless_states(traced: TracedCall) -> Iterator[tuple[Node, Hashable, str]]:
    """The values that this trace is tied to, though the call itself changes them."""
    recording = traced.recording
    for node, length in recording.effects.resized.items():
        yield node, length, f"the function reads `{node.label}`, whose length changes. Only append, or fill an array."
    for node in places.rewritten(recording):
        if node not in recording.inputs and node not in recording.numbers:
            problem = f"Python needs the value of `{node.label}`, which keeps changing. Use jax.numpy on it."
            if is_number(node):
                yield node, node.value, problem
            elif values.is_concrete_array(node.value):
                yield node, object(), problem  # each trace has another


def _is_for_one_call(value: object) -> bool:
    held = (each.value for each in leaks.held_by(value))
    return any(issubclass(type(each), (Iterator, *generators.CLASSES)) for each in held) or leaks.holds_stand_in(value)
