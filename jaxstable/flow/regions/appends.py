"""What a long loop appends to lists. Each iteration's items become one row of the loop's stacked outputs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxstable.capture import forms
from jaxstable.capture.building import Builder
from jaxstable.capture.journal import Record
from jaxstable.capture.sources import ITEM, Step
from jaxstable.capture.templates import Parts, Template
from jaxstable.flow import rows, session
from jaxstable.flow.lowering.columns import INT32, Column
from jaxstable.flow.paths import Outcome
from jaxstable.flow.regions import stand_ins
from jaxstable.flow.regions.merge import Merge
from jaxstable.flow.regions.mismatches import Mismatch
from jaxstable.flow.regions.sketches import Sketch, original_of


class _Way(NamedTuple):
    """The outcomes that append so many items to each list, and a merge that makes a tuple of those for each."""

    outcomes: Sequence[Outcome]
    merge: Merge


class Appends(NamedTuple):
    """What one iteration of a rolled loop appends to lists.

    Its columns are the position of the way that the iteration has taken, and then the leaves of each way.
    """

    lists: Sequence[tuple[list, list]]  # each with its items from before the loop
    ways: Sequence[_Way]
    is_shared: bool  # an item that can be changed is also held by a variable

    @classmethod
    def take_from(cls, outcomes: Sequence[Outcome], merge: Callable[[Sequence[Outcome]], Merge]) -> "Appends | None":
        """Leaves each list of these outcomes as long as it was. Raises `Mismatch` if the items cannot be stacked."""
        records = {key: write[0] for each in outcomes for key, write in each.writes.items() if _appends(*write)}
        if not records:
            return None
        by_counts: dict[tuple[int, ...], dict[Outcome, Outcome]] = {}
        for outcome in outcomes:
            taken = [_take(outcome, record) for record in records.values()]
            counts = tuple(len(items.parts) for items in taken)
            by_counts.setdefault(counts, {})[outcome] = Outcome("next", _tuple(taken), {})
        ways = [_Way(list(alike), merge(list(alike.values()))) for alike in by_counts.values()]
        if any(way.merge.kept or way.merge.replaces_objects for way in ways):
            raise Mismatch("each iteration appends an object that only Python can make")
        appended = _all_parts([each.value for alike in by_counts.values() for each in alike.values()])
        held = _all_parts([part for each in outcomes for _, parts in each.writes.values() for part in parts.values()])
        lists = [(record.target, list(record.target)) for record in records.values()]
        return cls(lists, ways, any(map(_is_mutable, appended & held)))

    def columns(self) -> list[Column]:
        positions = {outcome: np.int32(position) for position, way in enumerate(self.ways) for outcome in way.outcomes}
        return [Column(INT32, positions), *(each for way in self.ways for each in way.merge.columns(way.outcomes))]

    def make(self, stacks: Sequence[jax.Array], known: Mapping[int, Sequence[Any]], count: int) -> None:
        """Give each list what `count` iterations have appended. `known` has the values of some columns, by position."""
        builders, start = [], 1
        for _, merge in self.ways:
            own = range(start, start := start + len(merge.leaves.variations))
            numbers = [(form, known[own[n]]) for n, form in merge.leaves.python_numbers().items() if own[n] in known]
            builders.append((Builder(merge.template), [rows.of(stacks[position]) for position in own], numbers))
            for form, _ in merge.leaves.numbers:
                form.bounds = [each.plain for each in form.bounds]
        for target, before in self.lists:
            target[:] = before
        latest: dict[int, Mapping] = {}  # what each way has made last
        for iteration, way in enumerate(known.get(0, [0] * count)):
            builder, columns, numbers = builders[way]
            for form, found in numbers:
                form.value = found[iteration]
            items, latest[way] = builder.build_and_list([each[iteration] for each in columns])
            for (target, _), new in zip(self.lists, items):
                target += new
        for way, made in latest.items() if self.is_shared else ():  # as the variable has another copy
            for part in filter(_is_mutable, made):
                stand_ins.watch(self.ways[way].merge.construct, made[part], [])


def _all_parts(roots: Sequence[Any]) -> set:
    return set(Template(_tuple(roots)).all_parts())


def _is_mutable(part: Any) -> bool:
    return isinstance(part, Sketch) and isinstance(part.form, forms.MutableForm)


def _tuple(items: Sequence[Any]) -> Sketch:
    parts = {Step(ITEM, position): item for position, item in enumerate(items)}
    return Sketch(forms.FrozenInstance(tuple), parts, original=())


def _positions(record: Record) -> tuple[int, ...] | None:
    """At which the loop reads the list. None if it may do more. The walk of the original code can tell more often."""
    return () if id(record.target) in session.current().monitor.unread_lists else record.node.positions


def _tail(record: Record) -> int:
    """How many of the last items the loop reads, as in `path[-1]`."""
    return max([0, *(-position for position in _positions(record) or ())])


def _appends(record: Record, parts: Parts) -> bool:
    """Whether the list has only grown, and the loop reads none of it but a few items at its ends."""
    target = record.target
    if type(target) is not list or (positions := _positions(record)) is None or len(parts) <= len(target):
        return False
    head = target[: len(target) - _tail(record)]
    if not all(-len(target) <= each < len(head) for each in positions):
        return False
    return all(original_of(part) is item for part, item in zip(parts.values(), head))


def _take(outcome: Outcome, record: Record) -> Sketch:
    key, length = id(record.target), len(record.target)
    if key not in outcome.writes or not _appends(*outcome.writes[key]):
        return _tuple([])
    items, tail = list(outcome.writes.pop(key)[1].values()), _tail(record)
    if tail > 0:
        outcome.writes[key] = record, _tuple([*items[: length - tail], *items[-tail:]]).parts
    return _tuple(items[length:])
