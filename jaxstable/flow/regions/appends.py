"""What a long loop appends to lists. Each iteration's items become one row of the loop's stacked outputs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jaxstable.capture import forms
from jaxstable.capture.building import Builder
from jaxstable.capture.journal import Record
from jaxstable.capture.sources import ITEM, Step
from jaxstable.capture.templates import Parts, Template
from jaxstable.flow import rows
from jaxstable.flow.lowering.columns import Column
from jaxstable.flow.paths import Outcome
from jaxstable.flow.regions import stand_ins
from jaxstable.flow.regions.merge import Merge
from jaxstable.flow.regions.mismatches import Mismatch
from jaxstable.flow.regions.sketches import Sketch, original_of


class Appends(NamedTuple):
    """The lists, each with its items from before the loop, and a merge that makes a tuple of new items for each."""

    lists: Sequence[tuple[list, list]]
    merge: Merge
    outcomes: Sequence[Outcome]
    is_shared: bool  # an item is also held by a variable

    @classmethod
    def take_from(cls, outcomes: Sequence[Outcome], merge: Callable[[Sequence[Outcome]], Merge]) -> "Appends | None":
        """Leaves each list of these outcomes as long as it was. Raises `Mismatch` if they append in different ways."""
        records = {
            key: record for each in outcomes for key, (record, parts) in each.writes.items() if _appends(record, parts)
        }
        if not records:
            return None
        new = [Outcome("next", _tuple([_take(each, record) for record in records.values()]), {}) for each in outcomes]
        merged = merge(new)
        if merged.kept or merged.replaces_objects:
            raise Mismatch("each iteration appends an object that only Python can make")
        variables = set(
            Template(_tuple([x for _, parts in outcomes[0].writes.values() for x in parts.values()])).all_parts()
        )
        is_shared = any(_is_mutable(part) and part in variables for part in Template(new[0].value).all_parts())
        return cls([(record.target, list(record.target)) for record in records.values()], merged, outcomes, is_shared)

    def columns(self) -> list[Column]:
        return self.merge.columns(self.outcomes)

    def make(self, stacks: Sequence[jax.Array], count: int) -> None:
        """Give each list what `count` iterations have appended."""
        for form, _ in self.merge.leaves.numbers:
            form.bounds = [each.plain for each in form.bounds]
        by_stack, builder = [rows.of(stack) for stack in stacks], Builder(self.merge.template)
        for target, before in self.lists:
            target[:] = before
        for position in range(count):
            items, made = builder.build_and_list([each[position] for each in by_stack])
            for (target, _), new in zip(self.lists, items):
                target += new
        for part in filter(_is_mutable, made) if self.is_shared else ():  # as the variable has another copy
            stand_ins.watch(self.merge.construct, made[part], [])


def _is_mutable(part: Any) -> bool:
    return isinstance(part, Sketch) and isinstance(part.form, forms.MutableForm)


def _tuple(items: Sequence[Any]) -> Sketch:
    parts = {Step(ITEM, position): item for position, item in enumerate(items)}
    return Sketch(forms.FrozenInstance(tuple), parts, original=())


def _tail(record: Record) -> int:
    """How many of the last items the loop reads, as in `path[-1]`."""
    return max([0, *(-position for position in record.node.positions or ())])


def _appends(record: Record, parts: Parts) -> bool:
    """Whether the list has only grown, and the loop reads none of it but a few items at its ends."""
    target, positions = record.target, record.node.positions
    if type(target) is not list or positions is None or len(parts) <= len(target):
        return False
    if not all(-len(target) <= each < 0 or 0 <= each < len(target) - _tail(record) for each in positions):
        return False
    return all(original_of(part) is item for part, item in zip(parts.values(), target[: len(target) - _tail(record)]))


def _take(outcome: Outcome, record: Record) -> Sketch:
    key, length = id(record.target), len(record.target)
    if key not in outcome.writes or not _appends(*outcome.writes[key]):
        raise Mismatch(f"`{record.node.label}` grows on one path only")
    items, tail = list(outcome.writes.pop(key)[1].values()), _tail(record)
    if tail > 0:
        outcome.writes[key] = record, _tuple([*items[: length - tail], *items[-tail:]]).parts
    return _tuple(items[length:])
