"""Finds tracers that a trace has left where no later call could write real arrays."""

import contextvars
import gc
import itertools
import queue
import types
from collections.abc import Callable, Container, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from jaxstable import origins, settings
from jaxstable.capture import journal, objects, values, walk
from jaxstable.capture.journal import Journal
from jaxstable.capture.snapshot import Kind, Node, Snapshot
from jaxstable.capture.values import MISSING
from jaxstable.capture.walk.hidden import MEMOISED
from jaxstable.errors import ControlFlowError

T = TypeVar("T")
_MAX_SEARCHED = 2_000  # objects inside one whose state is hidden


class Held(NamedTuple):
    """An object inside another."""

    value: object
    sealed_in: type | None  # the class of an object around it that cannot be made again


def held_by(root: object, known: Container[int] = ()) -> Iterator[Held]:
    """The object and all inside it, but for constants. It does not enter the objects whose ids are `known`."""
    pending, seen, sealed_count = [Held(root, None)], set(), 0
    while pending:
        value, sealed_in = held = pending.pop()
        if id(value) in seen or values.is_constant(value):
            continue
        seen.add(id(value))
        yield held
        if id(value) in known or _holds_nothing_new(value) or sealed_count > _MAX_SEARCHED:
            continue
        if objects.is_ordinary(value):
            parts = list(objects.contents(value).values())
        else:
            parts = list(value.flat) if isinstance(value, np.ndarray) else gc.get_referents(value)
            sealed_in = sealed_in or type(value)
        sealed_count += len(parts) if sealed_in else 0
        pending += [Held(part, sealed_in) for part in parts]


def _holds_nothing_new(value: object) -> bool:
    if values.is_jax_value(value) or values.is_inert(value):
        return True
    is_definition = issubclass(type(value), type | types.ModuleType | types.FrameType)
    return is_definition or (callable(value) and origins.is_library_export(value))


def holds_stand_in(root: object) -> bool:
    """Whether it holds a tracer, other than one of a transformation that is running around our own trace."""
    return any(values.is_host_number(value) or values.is_finished_tracer(value) for value, _ in held_by(root))


def refusal(label: str, problem: str, remedy: str = "Return the value instead.") -> ControlFlowError:
    return ControlFlowError(
        f"{origins.user_site()}: the function stores an array in `{label}`, and {problem}. {remedy}"
    )


def empty_memos(snapshot: Snapshot) -> None:
    """A `functools.cache` that was filled during a trace may hold its tracers, which could only raise in the next."""
    for node in snapshot.of_kind(Kind.OPAQUE, Kind.KEYED, Kind.KNOWN):
        if type(node.value) is MEMOISED and any(map(holds_stand_in, _tables_of(node.value))):
            node.value.cache_clear()


def _tables_of(memoised: Callable) -> list[object]:
    """Its results. The function itself, and its attributes, are left out."""
    own = (getattr(memoised, "__wrapped__", None), vars(memoised))
    held = (each for each in gc.get_referents(memoised) if not any(each is other for other in own))
    return list(itertools.islice(held, _MAX_SEARCHED))


class HiddenPlaces:
    """Watches the objects that the walk did not look into, during one trace."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._variables = [node for node in snapshot.of_kind(Kind.OBJECT) if type(node.value) is contextvars.ContextVar]
        hidden = snapshot.of_kind(Kind.OPAQUE, Kind.KEYED) if snapshot.may_write else []
        self._journals = {
            node: Journal(walk.snapshot_of_contents(node.value, settings.max_walk()))
            for node in hidden
            if node.kind is Kind.KEYED and objects.can_take_apart(node.value)
        }
        self._object_arrays = {node: node.value.copy() for node in hidden if type(node.value) is np.ndarray}
        # A generator may keep a tracer that it has yielded, in a variable that it never reads again.
        self._others = [
            node
            for node in hidden
            if node not in self._journals and not callable(node.value) and not isinstance(node.value, Iterator)
        ]
        self._set_in_trace: dict[Node, object] = {}

    def run(self, function: Callable[[], T]) -> T:
        """A context variable cannot be unset again, so it is set on a copy of the context."""
        if not self._variables:
            return function()
        context = contextvars.copy_context()
        try:
            return context.run(function)
        finally:
            changed = [
                node for node in self._variables if context.get(node.value, MISSING) is not node.value.get(MISSING)
            ]
            self._set_in_trace = {node: context[node.value] for node in changed}

    def take_back_tracers(self) -> ControlFlowError | None:
        """To be called after the trace. Returns the refusal, if there were any."""
        error = None
        for node, value in self._set_in_trace.items():
            if holds_stand_in(value):
                error = refusal(node.label, "a context variable cannot be written by a compiled call")
            else:
                node.value.set(value)
        for node, watched in self._journals.items():
            changes = watched.changes()
            if any(holds_stand_in(change.after.get(step)) for change in changes for step in change.steps):
                journal.undo(changes)
                problem = f"key_by({type(node.value).__name__}) keeps jaxstable out of that object"
                error = refusal(node.label, problem, "Return the value, or keep it in another object.")
        for node in filter(lambda node: holds_stand_in(node.value), self._others):
            if node in self._object_arrays:
                node.value[...] = self._object_arrays[node]
            elif type(node.value) is queue.SimpleQueue:
                _drop_stand_ins(node.value)
            error = refusal(node.label, f"a {type(node.value).__name__} cannot be written by a compiled call")
        return error


def _drop_stand_ins(waiting: queue.SimpleQueue) -> None:
    for item in [waiting.get() for _ in range(waiting.qsize())]:
        if not holds_stand_in(item):
            waiting.put(item)
