"""Notices what running code did to the objects of a snapshot, and can undo it."""

import collections
import types
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxstable.capture import members, objects, rules, values
from jaxstable.capture.objects import Contents
from jaxstable.capture.snapshot import Kind, Node, Snapshot, suffix
from jaxstable.capture.sources import ALL_ITEMS, DICT, ITEM, MEMBER, Step
from jaxstable.capture.values import MISSING


class Record(NamedTuple):
    """One object, which is the node's own or a copy of it, and the parts of it that are watched."""

    node: Node
    target: Any
    steps: tuple[Step, ...] | None  # None for all

    def read(self) -> Contents:
        return objects.read_parts(self.target, self.steps)

    def write(self, parts: Contents) -> None:
        objects.write_parts(self.target, self.steps, parts)


class Change(NamedTuple):
    """The watched parts of one object before and after, and the steps at which they differ."""

    record: Record
    before: Contents
    after: Contents
    steps: list[Step]

    @property
    def is_read_back(self) -> bool:
        """Whether the code also reads what was changed."""
        return any(map(self.is_read_back_at, self.steps))

    def is_read_back_at(self, step: Step) -> bool:
        node = self.record.node
        if node.kind is Kind.KNOWN and step.key in members.DESCRIPTIVE:  # as a library may swap in and out
            return Step(MEMBER, step.key) in node.children
        if node.whole or node.kind is Kind.NUMPY:
            return True
        return step in node.children or node.appends_and_names_items

    @property
    def is_piecewise(self) -> bool:
        """Whether each step can be written by itself. If not, it takes all of the new contents."""
        if self.record.steps is not None or issubclass(type(self.record.target), type | types.ModuleType):
            return True
        items, old_items = ([step for step in parts if step.how == ITEM] for parts in (self.after, self.before))
        if issubclass(type(self.record.target), dict):
            return items[: len(old_items)] == old_items
        return not any(step.how == ITEM for step in self.steps)

    def divided(self, steps: list[Step]) -> tuple["Change", "Change"]:
        """A piecewise change as two: one at these steps, and one at the others."""

        def part(chosen: list[Step]) -> Change:
            before, after = ({step: parts[step] for step in chosen if step in parts} for parts in self[1:3])
            return Change(self.record._replace(steps=tuple(chosen)), before, after, chosen)

        return part(steps), part([step for step in self.steps if step not in steps])

    def appended(self) -> list[object] | None:
        """The new items, if all that happened is that they were appended to a list or deque."""
        target = self.record.target
        if self.record.steps is not None or type(target) not in (list, collections.deque):
            return None
        old, new = ([item for step, item in parts.items() if step.how == ITEM] for parts in self[1:3])
        is_full = len(new) == getattr(target, "maxlen", None)  # and so may have dropped its first items
        for dropped in range(len(old) + 1 if is_full else 1):
            kept = len(old) - dropped
            if kept < len(new) and all(old[dropped + n] is new[n] for n in range(kept)):
                return new[kept:]
        return None

    def differs_from(self, other: "Change", step: Step) -> bool:
        """Whether another change of the same object leaves something else at this step, or in a sequence at any."""
        is_piecewise = self.is_piecewise and other.is_piecewise
        differing = changed_steps(self.after, other.after)
        return step in differing if is_piecewise else bool(differing)

    def label_at(self, step: Step) -> str:
        node = self.record.node
        if node.kind is Kind.NAMESPACE or (node.kind is Kind.KNOWN and type(node.value) is dict):
            return str(step.key)
        return node.label + (suffix(node.value, step) if self.is_piecewise else "")


def changed_steps(before: Contents, after: Contents) -> list[Step]:
    if type(before.get(ALL_ITEMS)) is np.ndarray:
        return [ALL_ITEMS] if values.numpy_differs(after[ALL_ITEMS], before[ALL_ITEMS]) else []
    steps = [
        step for step in {**before, **after} if not values.is_same(after.get(step, MISSING), before.get(step, MISSING))
    ]
    if not steps and list(before) != list(after):  # only the order has changed
        return list(after)
    return steps


def _watched_steps(node: Node, snapshot: Snapshot) -> tuple[Step, ...] | None:
    """Which parts of a node's object the walked code can change. None for any."""
    if node.kind is Kind.CELL or (node.kind in (Kind.NAMESPACE, Kind.KNOWN) and node.whole):
        return None
    if node.kind is Kind.TREE:
        is_state = node.stateful and type(node.value) in (list, dict)
        return None if is_state or (node.is_callers_own and node.parent) else ()
    is_any_written = node.whole or ALL_ITEMS in node.written or (snapshot.may_write and node in snapshot.oversized)
    if node.kind in (Kind.OBJECT, Kind.FLAT) and is_any_written:
        return None if objects.is_mutable(node.value) else ()
    return node.written


class Journal:
    """The state of every object that the walked code can change, as it was when the journal was made."""

    def __init__(self, snapshot: Snapshot, copies: Mapping[Node, object] = types.MappingProxyType({})) -> None:
        self.records: list[Record] = []
        for node in snapshot.nodes:
            if node.kind is Kind.NUMPY:
                if snapshot.may_write or not node.is_direct:
                    self.records.append(Record(node, node.value, None))
            elif (steps := _watched_steps(node, snapshot)) != ():
                self.records.append(Record(node, node.value, steps))
                if node in copies:
                    self.records.append(Record(node, copies[node], steps))
        for node, module in copies.items():
            if node.kind is Kind.MODULE:
                namespace = node.children[DICT].target
                self.records.append(Record(namespace, vars(module), _watched_steps(namespace, snapshot)))
        self._baseline = [record.read() for record in self.records]

    def extend(self, records: Iterable[Record]) -> None:
        """Also watch what another journal does."""
        positions = {id(record.target): position for position, record in enumerate(self.records)}
        for record in records:
            position = positions.setdefault(id(record.target), len(self.records))
            if position == len(self.records):
                self.records.append(record)
                self._baseline.append(record.read())
            elif (steps := self.records[position].steps) is not None and steps != record.steps:
                both = None if record.steps is None else tuple(dict.fromkeys(steps + record.steps))
                self.records[position] = record._replace(steps=both)
                self._baseline[position] = self.records[position].read()

    def changes(self) -> list[Change]:
        found = []
        for record, before in zip(self.records, self._baseline):
            after = record.read()
            if steps := changed_steps(before, after):
                found.append(Change(record, before, after, steps))
        return found

    def unread_values(self) -> list[object]:
        """What was at the places that the code only writes. The walk has not met those."""
        watched = ((each.node, before) for each, before in zip(self.records, self._baseline) if not each.node.whole)
        return [value for node, before in watched for step, value in before.items() if not node.children_at(step)]

    def stateful_objects(self) -> list[object]:
        return [record.target for record in self.records if record.node.stateful and rules.is_stateful(record.target)]


def places(changes: Iterable[Change]) -> set[tuple[int, Step]]:
    """Each part that has changed, by the id of its object."""
    return {(id(change.record.target), step) for change in changes for step in change.steps}


def undo(changes: Iterable[Change]) -> None:
    for change in changes:
        change.record.write(change.before)
