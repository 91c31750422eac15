"""Notices what running code did to the objects of a snapshot, and can undo it."""

import types
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxstable.capture import flax_rules, objects, values
from jaxstable.capture.graph import Kind, Node, Snapshot
from jaxstable.capture.objects import ATTR, ITEM, SLOT, Parts, Step
from jaxstable.capture.values import MISSING

_BUFFER: Step = (ITEM, ...)


class Record(NamedTuple):
    """One object, and the parts of it that are watched."""

    node: Node
    target: Any
    steps: tuple[Step, ...] | None  # None for all

    def read(self) -> Parts:
        target = self.target
        if type(target) is np.ndarray:
            return {_BUFFER: target.copy()}
        if self.steps is None:
            return objects.contents(target)
        found = {step: _read(target, step) for step in self.steps}
        return {step: value for step, value in found.items() if value is not MISSING}

    def write(self, parts: Parts) -> None:
        target = self.target
        if type(target) is np.ndarray:
            target[...] = parts[_BUFFER]
        elif self.steps is None:
            objects.overwrite(target, parts)
        else:
            for step in self.steps:
                self.write_one(step, parts.get(step, MISSING))

    def write_one(self, step: Step, value: Any) -> None:
        target = self.target
        if _read(target, step) is value:
            return
        if not isinstance(target, type):
            objects.write(target, (ATTR, step[1]) if type(target) is types.ModuleType else step, value)
        elif value is MISSING:
            delattr(target, step[1])
        else:
            setattr(target, step[1], value)


def _read(target: Any, step: Step) -> Any:
    if isinstance(target, type | types.ModuleType) or step[0] == ATTR:
        return vars(target).get(step[1], MISSING)
    if step[0] == ITEM and issubclass(type(target), dict):
        return dict.get(target, step[1], MISSING)  # without running `__missing__`
    return objects.read(target, step)


def _same(before: Any, after: Any) -> bool:
    return before is after or (values.is_constant(before) and not values.differs(after, before))


def changed_steps(before: Parts, after: Parts) -> list[Step]:
    if _BUFFER in before and type(before[_BUFFER]) is np.ndarray:
        return [_BUFFER] * values.numpy_differs(after[_BUFFER], before[_BUFFER])
    steps = [step for step in {**before, **after} if not _same(before.get(step, MISSING), after.get(step, MISSING))]
    return steps or (list(after) if list(before) != list(after) else [])


class Change(NamedTuple):
    record: Record
    before: Parts
    after: Parts
    steps: list[Step]

    @property
    def is_read_back(self) -> bool:
        node = self.record.node
        if node.whole or node.kind is Kind.NUMPY:
            return True
        appended = _BUFFER in node.written
        return any(step in node.children for step in self.steps) or (appended and bool(node.children))


def _watched_steps(node: Node) -> tuple[Step, ...] | None:
    """Which parts of a node's object the walked code can change. None for any."""
    if node.kind is Kind.CELL:
        return None
    if node.kind in (Kind.OBJECT, Kind.FLAT) and (node.whole or _BUFFER in node.written):
        return None if objects.is_mutable(node.value) else ()
    written = tuple(dict.fromkeys(node.written))
    if node.kind is Kind.NAMESPACE and node.whole:
        return (*written, *node.children)
    if node.kind is Kind.TRUSTED and node.whole:
        return tuple({(ATTR, name): None for kind, name in (*written, *node.children) if kind in (ATTR, SLOT)})
    return written


class Journal:
    def __init__(self, snapshot: Snapshot, copies: Mapping[Node, Any] = types.MappingProxyType({})) -> None:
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
                namespace = node.children[ATTR, "__dict__"].target
                self.records.append(Record(namespace, module, _watched_steps(namespace)))
        self.baseline = [record.read() for record in self.records]

    def extend(self, records: Iterable[Record]) -> None:
        """Also watch what another journal does."""
        positions = {id(record.target): n for n, record in enumerate(self.records)}
        for record in records:
            n = positions.setdefault(id(record.target), len(self.records))
            if n == len(self.records):
                self.records.append(record)
                self.baseline.append(record.read())
            elif (steps := self.records[n].steps) is not None and steps != record.steps:
                both = None if record.steps is None else tuple(dict.fromkeys(steps + record.steps))
                self.records[n] = record._replace(steps=both)
                self.baseline[n] = self.records[n].read()

    def changes(self) -> list[Change]:
        found = []
        for record, before in zip(self.records, self.baseline):
            after = record.read()
            if steps := changed_steps(before, after):
                found.append(Change(record, before, after, steps))
        return found

    def nnx_objects(self) -> list[Any]:
        return [r.target for r in self.records if r.node.stateful and flax_rules.is_nnx_node(r.target)]


def undo(changes: Iterable[Change]) -> None:
    for change in changes:
        change.record.write(change.before)
