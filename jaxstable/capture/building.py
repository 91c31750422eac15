"""Runs a template. It is prepared once as a straight list of actions, so that a build is quick and never recurses."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from jaxstable.capture import objects
from jaxstable.capture.forms import FixedForm, MutableForm, Steps
from jaxstable.capture.sources import SLOT
from jaxstable.capture.templates import Const, Given, Leaf, New, Part, Template, Write

_DISCARDED = 0  # the place that receives the result of an action which has none


class Builder:
    """Builds one template any number of times.

    A build keeps every value in one list: constants and new objects, then the leaves, then the given objects in
    reverse. Each action calls a function on some places of the list, and stores the result in another.
    """

    def __init__(self, template: Template) -> None:
        schedule = list(_schedule(template))
        self._new = [task for task in schedule if isinstance(task, New)]
        constants = [part for task in schedule for part in _inputs(task) if type(part) is Const]
        if type(template.result) is Const:
            constants.append(template.result)
        self._start: list[object] = [None, *(const.value for const in constants), *(None for _ in self._new)]
        self._places = {part: place for place, part in enumerate([*constants, *self._new], 1)}
        self._actions: list[tuple[Callable, Callable, int]] = []
        for new in self._new:
            if isinstance(new.form, MutableForm):
                self._add(new.form.blank, (), self._places[new])
        for task in schedule:
            if isinstance(task, New):
                self._add_new(task)
            else:
                self._add_write(task)
        self._result = self._place(template.result)

    def build(self, leaves: Iterable[object], given: Sequence[object] = ()) -> Any:
        return self._run(leaves, given)[self._result]

    def build_and_list(self, leaves: Iterable[object]) -> tuple[Any, dict[New, Any]]:
        """The result, and the object that was made for each `New`."""
        values = self._run(leaves, ())
        return values[self._result], {new: values[self._places[new]] for new in self._new}

    def _run(self, leaves: Iterable[object], given: Sequence[object]) -> list[object]:
        values = [*self._start, *leaves, *given[::-1]]
        for function, get_arguments, destination in self._actions:
            values[destination] = function(*get_arguments(values))
        return values

    def _place(self, part: Part) -> int:
        if isinstance(part, Leaf):
            return len(self._start) + part.position
        if isinstance(part, Given):
            return -1 - part.position
        return self._places[part]

    def _add(self, function: Callable, arguments: Iterable[Part], destination: int = _DISCARDED) -> None:
        places = [self._place(part) for part in arguments]
        # `itemgetter` gives a sequence only for two places or more.
        get_arguments = operator.itemgetter(*places) if len(places) > 1 else lambda values: [values[n] for n in places]
        self._actions.append((function, get_arguments, destination))

    def _add_new(self, new: New) -> None:
        steps = tuple(new.parts)
        if isinstance(new.form, MutableForm):
            self._add(functools.partial(new.form.fill, steps), [new, *new.parts.values()])
        else:
            self._add(functools.partial(new.form.make, steps), new.parts.values(), self._places[new])

    def _add_write(self, write: Write) -> None:
        steps = tuple(write.parts)
        sets_one_slot = len(steps) == 1 and steps == write.steps and steps[0].how == SLOT
        # That is the usual write, made once for each parameter of a model.
        function = _slot_setter(steps[0].key) if sets_one_slot else functools.partial(_write, write.steps, steps)
        self._add(function, _inputs(write))


def _slot_setter(name: str) -> Callable[[object, object], None]:
    set_slot = object.__setattr__
    return lambda target, value: set_slot(target, name, value)


def _write(watched: Steps | None, steps: Steps, target: object, *parts: object) -> None:
    objects.write_parts(target, watched, dict(zip(steps, parts)))


def _inputs(task: New | Write) -> list[Part]:
    return [*task.parts.values()] if isinstance(task, New) else [task.target, *task.parts.values()]


def _schedule(template: Template) -> Iterator[New | Write]:
    """Each object after its parts, and each write after what it stores."""
    visited: set[New] = set()
    for write in template.writes:
        yield from _when_possible(list(_parts_first(write.parts.values(), visited)))
        yield write
    yield from _when_possible(list(_parts_first([template.result], visited)))


def _parts_first(roots: Iterable[Part], visited: set[New]) -> Iterator[New]:
    """The objects that have not been visited, depth first."""
    stack: list[tuple[New | None, Iterator[Part]]] = [(None, iter(roots))]
    while stack:
        holder, parts = stack[-1]
        for part in parts:
            if isinstance(part, New) and part not in visited:
                visited.add(part)
                stack.append((part, iter(part.parts.values())))
                break
        else:
            stack.pop()
            if holder is not None:
                yield holder


def _when_possible(order: Sequence[New]) -> Iterator[New]:
    """In a cycle, an object waits for each fixed part that is yet to be made. A mutable part exists from the start."""
    unmade = {new for new in order if isinstance(new.form, FixedForm)}
    waiting: dict[Part, list[New]] = {}
    for first in order:
        pending = [first]
        while pending:
            new = pending.pop()
            missing = next((part for part in new.parts.values() if isinstance(part, New) and part in unmade), None)
            if missing is None:
                unmade.discard(new)
                yield new
                pending += waiting.pop(new, ())
            else:
                waiting.setdefault(missing, []).append(new)
