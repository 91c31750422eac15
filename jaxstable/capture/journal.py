"""Notices what running code did to the objects of a snapshot, and can undo it."""

import types
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxstable.capture import objects, rules, values
from jaxstable.capture.objects import Contents
from jaxstable.capture.snapshot import Kind, Node, Snapshot
from jaxstable.capture.sources import ALL_ITEMS, ATTR, DICT, MEMBER, Step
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
        node = self.record.node
        if node.whole or node.kind is Kind.NUMPY:
            return True
        appends_and_reads = ALL_ITEMS in node.written and bool(node.children)
        return appends_and_reads or any(step in node.children for step in self.steps)


def changed_steps(before: Contents, after: Contents) -> list[Step]:
    if type(before.get(ALL_ITEMS)) is np.ndarray:
        return [ALL_ITEMS] if values.numpy_differs(after[ALL_ITEMS], before[ALL_ITEMS]) else []
    steps = [
        step for step in {**before, **after} if not values.is_same(after.get(step, MISSING), before.get(step, MISSING))
    ]
    if not steps and list(before) != list(after):  # only the order has changed
        return list(after)
    return steps


def _watched_steps(node: Node) -> tuple[Step, ...] | None:
    """Which parts of a node's object the walked code can change. None for any."""
    if node.kind is Kind.CELL:
        return None
    if node.kind in (Kind.OBJECT, Kind.FLAT) and (node.whole or ALL_ITEMS in node.written):
        return None if objects.is_mutable(node.value) else ()
    if node.kind is Kind.NAMESPACE and node.whole:
        return (*node.written, *node.children)
    if node.kind is Kind.KNOWN and node.whole:
        names = [step.key for step in (*node.written, *node.children) if step.how in (ATTR, MEMBER)]
        return tuple(Step(ATTR, name) for name in dict.fromkeys(names))
    return node.written


class Journal:
    """The state of every object that the walked code can change, as it was when the journal was made."""

    def __init__(self, snapshot: Snapshot, copies: Mapping[Node, object] = types.MappingProxyType({})) -> None:
        self.records: list[Record] = []
        for node in snapshot.nodes:
            if node.kind is Kind.NUMPY:
                if snapshot.may_write or not node.is_direct:
                    self.records.append(Record(node, node.value, None))
            elif (steps := _watched_steps(node)) != ():
                self.records.append(Record(node, node.value, steps))
                if node in copies:
                    self.records.append(Record(node, copies[node], steps))
        for node, module in copies.items():
            if node.kind is Kind.MODULE:
                namespace = node.children[DICT].target
                self.records.append(Record(namespace, module, _watched_steps(namespace)))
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

    def stateful_objects(self) -> list[object]:
        return [record.target for record in self.records if record.node.stateful and rules.is_stateful(record.target)]


def undo(changes: Iterable[Change]) -> None:
    for change in changes:
        change.record.write(change.before)
