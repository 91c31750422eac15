"""Sorts what one trace did to the user's objects, and to their copies."""

import threading
from collections.abc import Iterable, Mapping

import jax
import numpy as np

from jaxstable.capture import journal, objects, rules, values
from jaxstable.capture.journal import Change
from jaxstable.capture.snapshot import Kind, Node, Snapshot
from jaxstable.capture.sources import CONTENTS, Step
from jaxstable.capture.values import MISSING


class Effects:
    """The writes of one attempt. Updates of stateful objects are not among them: those belong to the result."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self.has_writes = False
        self.read_back: Node | None = None  # something that the function both changes and reads
        self.equivalents: dict[Node, object] = {}  # what a library has turned a constant of its own into
        self._undoable: list[Change] = []
        self._tallies: list[tuple[object, Step, object]] = []  # writes to copies, for the user's own objects

    def sort(self, changes: Iterable[Change], stand_ins: Mapping[Node, object]) -> list[Change]:
        """Returns the changes to stateful objects, which every call must repeat."""
        originals = {id(stand_in): node.value for node, stand_in in stand_ins.items()}
        updates = []
        for change in changes:
            node = change.record.node
            is_to_copy = change.record.target is not node.value
            if is_to_copy and node.stateful:
                updates.append(change)
            elif is_to_copy and node in self._snapshot.scratch:
                continue
            elif _is_normalisation(change):
                self.equivalents[node.children[CONTENTS]] = change.after[CONTENTS]
            else:
                self._add_write(change, is_to_copy, originals)
        return updates

    def _add_write(self, change: Change, is_to_copy: bool, originals: Mapping[int, object]) -> None:
        node = change.record.node
        self.has_writes = True
        if change.is_read_back:
            self.read_back = self.read_back or node.children.get(change.steps[0], node)
            if not is_to_copy and self._is_by_this_thread(node):
                self._undoable.append(change)
        if is_to_copy:
            for step in change.steps:
                value = change.after.get(step, MISSING)
                self._tallies.append((node.value, step, originals.get(id(value), value)))

    def _is_by_this_thread(self, node: Node) -> bool:
        """With no code that could have made a change, it was another thread's, and must stand."""
        could_write = bool(node.written) if node.kind is Kind.CELL else self._snapshot.may_write
        return could_write or threading.active_count() == 1

    def undo(self) -> None:
        """Restore what the next attempt would read."""
        journal.undo(self._undoable)

    def redo(self) -> None:
        for change in self._undoable:
            change.record.write(change.after)

    def keep_tallies(self) -> None:
        """Move writes that are never read back, such as a trace counter, from copies to the user's objects."""
        for target, step, value in self._tallies:
            objects.write_parts(target, (step,), {step: value})

    def cached_a_tracer(self) -> bool:
        """Whether it filled an empty place, which it also reads, with something from inside the trace."""
        return any(
            any(map(values.is_tracer, jax.tree.leaves(change.after.get(step))))
            for change in self._undoable
            for step in change.steps
            if change.before.get(step) is None
        )

    def changed_buffers(self) -> list[np.ndarray]:
        return [change.record.target for change in self._undoable if change.record.node.kind is Kind.NUMPY]


def _is_normalisation(change: Change) -> bool:
    cell = change.record.node
    if cell.kind is not Kind.CELL or cell.parent is None or CONTENTS not in cell.children:
        return False
    before, after = change.before.get(CONTENTS), change.after.get(CONTENTS)
    return any(library.is_normalisation(cell.parent.value, before, after) for library in rules.libraries)
