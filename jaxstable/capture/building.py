"""Runs a template. It is prepared once as a straight list of actions, so that a build is quick and never recurses."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from jaxstable.capture import objects
from jaxstable.capture.forms import FixedForm, MutableForm, Steps
from jaxstable.capture.sources import ATTR, SLOT
from jaxstable.capture.templates import Append, Const, Given, Leaf, New, Part, Template, Write
from jaxstable.capture.values import MISSING

_Task: TypeAlias = New | Write | Append
_DISCARDED = 0  # the place that receives the result of an action which has none


def picker(positions: Sequence[int]) -> Callable[[Any], Any]:
    """An `itemgetter` that gives a sequence for any number of positions, and not only for two or more."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1 or None) if positions else slice(0))


class Builder:
    """Builds one template any number of times.

    A build keeps every value in one list: constants and new objects, then the leaves, then the given objects in
    reverse. Each action calls a function on some places of the list, and stores the result in another.
    """

    def __init__(self, template: Template) -> None:
        schedule = _schedule(template)
        self._new = [task for task in schedule if isinstance(task, New)]
        used = [template.result, *[part for task in schedule for part in _inputs(task)]]
        constants = [part for part in used if isinstance(part, Const)]
        self._start: list[object] = [None, *[const.value for const in constants], *[None for _ in self._new]]
        self._places = {part: place for place, part in enumerate([*constants, *self._new], 1)}
        self._actions: list[tuple[Callable, Callable, int]] = []
        for new in self._new:
            if isinstance(new.form, MutableForm):
                self._add(new.form.blank, (), self._places[new])
        for sets_slots, tasks in itertools.groupby(schedule, _sets_one_slot):
            if sets_slots:
                self._add_slot_writes(list(tasks))
            else:
                for task in tasks:
                    self._add_task(task)
        self._result = self._place(template.result)
        # If the whole build is to make the result from the first leaf, the function that does so.
        is_one_step = len(self._actions) == 1 and not template.writes and used[1:] == [Leaf(0)]
        self.only_step = self._actions[0][0] if is_one_step else None

    def build(self, leaves: Iterable[object], given: Sequence[object] = ()) -> Any:
        values = [*self._start, *leaves, *given[::-1]]
        for function, get_arguments, destination in self._actions:
            values[destination] = function(*get_arguments(values))
        return values[self._result]

    def build_and_list(self, leaves: Iterable[object]) -> tuple[Any, dict[New, Any]]:
        """The result, and the object that was made for each `New`."""
        values = [*self._start, *leaves]
        for function, get_arguments, destination in self._actions:
            values[destination] = function(*get_arguments(values))
        return values[self._result], {new: values[self._places[new]] for new in self._new}

    def _place(self, part: Part) -> int:
        if isinstance(part, Leaf):
            return len(self._start) + part.position
        if isinstance(part, Given):
            return -1 - part.position
        return self._places[part]

    def _add(self, function: Callable, arguments: Iterable[Part], destination: int = _DISCARDED) -> None:
        places = [self._place(part) for part in arguments]
        self._actions.append((function, picker(places), destination))

    def _add_task(self, task: _Task) -> None:
        steps = tuple(task.parts)
        if isinstance(task, Append):
            self._add(_append, _inputs(task))
        elif isinstance(task, Write) and task.steps == steps:
            self._add(_assigner(steps), _inputs(task))
        elif isinstance(task, Write):
            self._add(functools.partial(_write, task.steps, steps), _inputs(task))
        elif isinstance(task.form, MutableForm):
            self._add(task.form.filler(steps), [task, *task.parts.values()])
        else:
            self._add(task.form.maker(steps), task.parts.values(), self._places[task])

    def _add_slot_writes(self, writes: Sequence[_Task]) -> None:
        """A model has one such write for each parameter, so a run of them is one action."""
        names = [step.key for write in writes for step in write.parts]
        self._add(functools.partial(_set_slots, names), [part for write in writes for part in _inputs(write)])


def _sets_one_slot(task: _Task) -> bool:
    if not isinstance(task, Write) or task.steps is None or len(task.steps) != 1:
        return False
    return task.steps[0].how == SLOT and task.steps[0] in task.parts


def _set_slots(names: Sequence[str], *targets_and_values: object) -> None:
    targets, new_values = targets_and_values[::2], targets_and_values[1::2]
    list(map(object.__setattr__, targets, names, new_values))  # a loop in C


def _append(target: list, *items: object) -> None:
    target.extend(items)


def _assigner(steps: Steps) -> Callable[..., None]:
    """The usual write sets attributes of a plain instance, and needs to find its `__dict__` only once."""
    if any(step.how != ATTR for step in steps):
        return functools.partial(_assign, steps)
    names = [step.key for step in steps]

    def assign_attributes(target: object, *parts: object) -> None:
        if isinstance(target, type):
            _assign(steps, target, *parts)
            return
        fields = objects.instance_dict(target)
        for name, part in zip(names, parts):
            if part is MISSING:
                del fields[name]
            else:
                fields[name] = part

    return assign_attributes


def _assign(steps: Steps, target: object, *parts: object) -> None:
    for step, part in zip(steps, parts):
        objects.write(target, step, part)


def _write(watched: Steps | None, steps: Steps, target: object, *parts: object) -> None:
    objects.write_parts(target, watched, dict(zip(steps, parts)))


def _inputs(task: _Task) -> list[Part]:
    return [*task.parts.values()] if isinstance(task, New) else [task.target, *task.parts.values()]


def _schedule(template: Template) -> list[_Task]:
    """Each object after its parts, and each write after what it stores."""
    schedule: list[_Task] = []
    visited: set[New] = set()
    for write in template.writes:
        schedule += [*_parts_first(write.parts.values(), visited), write]
    return [*schedule, *_parts_first([template.result], visited)]


def _parts_first(roots: Iterable[Part], visited: set[New]) -> list[New]:
    """The objects that have not been visited, depth first."""
    order: list[New] = []
    has_shared_parts = False
    stack: list[tuple[New | None, Iterator[Part]]] = [(None, iter(roots))]
    while stack:
        holder, parts = stack[-1]
        for part in parts:
            if not isinstance(part, New):
                continue
            if part not in visited:
                visited.add(part)
                stack.append((part, iter(part.parts.values())))
                break
            has_shared_parts = True
        else:
            stack.pop()
            if holder is not None:
                order.append(holder)
    return list(_with_cycles_broken(order)) if has_shared_parts else order


def _with_cycles_broken(order: Sequence[New]) -> Iterator[New]:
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
