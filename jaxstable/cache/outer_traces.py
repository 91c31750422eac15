"""Writes under somebody else's transformation, where what a call would store is a tracer."""

from collections.abc import Sequence

from jaxstable import origins
from jaxstable.capture import kinds, objects, rules, values
from jaxstable.capture.templates import Leaf
from jaxstable.compat import traces
from jaxstable.errors import ControlFlowError
from jaxstable.programs import fresh
from jaxstable.tracing.results import Results
from jaxstable.tracing.transform import Transform


class Writes:
    """Which of the given objects an entry changes, and what it stores in them."""

    def __init__(self, results: Results, transform: Transform) -> None:
        updated, is_piece = set(results.updated), transform.is_piece
        targets = [(position, node) for position, node in enumerate(results.given) if node in updated]
        self._stateful = [position for position, node in targets if node.stateful]
        # A piece stores what its lines would, and a container that was passed in is its caller's to look after.
        self._plain = {
            position: node.label for position, node in targets if not (node.stateful or node.is_callers_own or is_piece)
        }
        self._stored = results.stored
        self._follows_python = transform.follows_python

    def require_allowed(self, outputs: Sequence[object], given: Sequence[object]) -> None:
        for position in self._stateful:
            rules.for_value(given[position]).require_can_update(given[position])
        if not self._plain or fresh.writes_are_watched() or (self._follows_python and traces.has_concrete_values()):
            return
        stored = [(outputs if isinstance(part, Leaf) else given)[part.position] for part in self._stored]
        new_traces = {id(traces.trace_of(value)) for value in stored if values.is_tracer(value)}
        for position, label in self._plain.items():
            # An object that holds tracers of this trace already was made inside it, and ends with it.
            if not new_traces <= _traces_in(given[position]):
                name = f"`{label}`" if label else "a global variable"
                raise ControlFlowError(
                    f"{origins.user_site()}: this call stores an array in {name}, but it runs under jax.jit, grad, "
                    "vmap or scan, whose tracer would stay behind there. Put stable_jit around the outermost function, "
                    "in place of jax.jit or outside grad, or return the value instead."
                )


def _traces_in(holder: object) -> set[int]:
    parts = list(objects.read_parts(holder, None).values())
    return {id(traces.trace_of(leaf)) for leaf in kinds.leaves(parts) if values.is_tracer(leaf)}
