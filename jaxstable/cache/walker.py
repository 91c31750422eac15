"""Walks the missed calls of one runner."""

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence

from jaxstable import settings
from jaxstable.capture import walk
from jaxstable.capture.calls import Call
from jaxstable.capture.snapshot import Snapshot
from jaxstable.tracing.transform import Transform

_SHORT_WALK = 200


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


class Walker:
    """Takes the snapshots of one runner's calls, and remembers what makes the next walk quicker."""

    def __init__(self, name: str, transform: Transform) -> None:
        self.backoff = _Backoff()
        self._name = name
        self._transform = transform
        self._latest_names: tuple[Hashable, Sequence[str]] = (None, ())

    def snapshot(self, call: Call, hints: walk.Hints) -> Snapshot:
        """It is cut short while full walks keep going over their budget."""
        budget = settings.max_walk()
        hints.may_overdraw = self.backoff.is_full_walk_due()
        if not hints.may_overdraw:
            budget = min(budget, _SHORT_WALK)
        return self._walk(call, budget, hints)

    def full_snapshot(self, call: Call, hints: walk.Hints) -> Snapshot:
        return self._walk(call, settings.max_walk(), hints)

    def _walk(self, call: Call, budget: int, hints: walk.Hints) -> Snapshot:
        transform = self._transform
        names, static = self._parameter_names(call), transform.static.keys_in(call)
        return walk.snapshot_of_call(call, transform.usage, self._name, names, static, budget, hints)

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


def parameter_names_of(fun: Callable) -> list[str]:
    try:
        parameters = list(inspect.signature(fun).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
