"""The attempt to make one program of a direct call, which has the host to fall back on."""

import collections
import dataclasses
from collections.abc import Iterator

from jaxstable import origins
from jaxstable.capture import generators
from jaxstable.capture.sources import Source
from jaxstable.capture.templates import Const
from jaxstable.errors import ControlFlowError
from jaxstable.flow.staging import FlowTrial
from jaxstable.flow.transform import Flow
from jaxstable.tracing import leaks
from jaxstable.tracing.call import TracedCall

_TRACES_OF_A_HABIT = 3  # that it takes to show that each call will need its own


@dataclasses.dataclass
class Habits:
    """What the traces of one function have had in common."""

    # Of each container that it reads and adds to.
    lengths: dict[Source, set[int]] = dataclasses.field(default_factory=lambda: collections.defaultdict(set))
    near_misses: int = 0  # traces in which only the value of a number kept Python from a host step


class WholeTrial(FlowTrial):
    """Gives up on one program where that would be right only for this call."""

    def __init__(self, transform: Flow, habits: Habits) -> None:
        super().__init__(transform, has_host=True)
        self._habits = habits

    def accept(self, traced: TracedCall) -> None:
        definition = traced.request.definition.partition(" at ")[2] or origins.user_site()
        for node, length in traced.recording.effects.grown.items():
            self._habits.lengths[node.source].add(length)
            if len(self._habits.lengths[node.source]) >= _TRACES_OF_A_HABIT:
                raise ControlFlowError(
                    f"{definition}: the function reads `{node.label}`, which grows with each call. Only append to it, "
                    "or fill a preallocated array."
                )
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


def _is_for_one_call(value: object) -> bool:
    held = (each.value for each in leaks.held_by(value))
    return any(issubclass(type(each), (Iterator, *generators.CLASSES)) for each in held) or leaks.holds_stand_in(value)
