"""Sorts what one trace did to the user's objects, and to their copies."""

import collections
import threading
from collections.abc import Container, Mapping, Sequence

import jax
import numpy as np

from jaxstable.capture import journal, objects, rules, values
from jaxstable.capture.journal import Change
from jaxstable.capture.later import LaterNumber
from jaxstable.capture.snapshot import Kind, Node
from jaxstable.capture.sources import CONTENTS, Step
from jaxstable.capture.values import MISSING
from jaxstable.errors import ControlFlowError
from jaxstable.tracing import borrowing, leaks, writes
from jaxstable.tracing.history import is_number
from jaxstable.tracing.numbers import NUMBER_TYPES, HostNumber
from jaxstable.tracing.request import Request

_NEW_NUMBERS = (*NUMBER_TYPES, LaterNumber)


class Effects:
    """The writes of one attempt. Those that every call repeats are taken back, and belong to the result."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._snapshot = request.snapshot
        self.has_standing_writes = False
        self.changes_buffers = False  # of NumPy arrays
        self.read_back: Node | None = None  # something that it reads, and changes in a way that cannot be repeated
        self.equivalents: dict[Node, object] = {}  # what a library has turned a constant of its own into
        self.repeated: set[tuple[Node, Step]] = set()  # the places of each kind of write
        self.standing: set[tuple[Node, Step]] = set()
        self.new_numbers: set[tuple[Node, object]] = set()  # holder and key, where it has put a Python number
        self.first_fillings: set[int] = set()  # the ids of tracers that filled an empty place which it also reads
        # The ids of stored tracers that may stand for Python numbers, each with the number that it replaces, if read.
        self.totals: dict[int, Node | None] = {}
        self.refusal: ControlFlowError | None = None
        self.obstacle: str | None = None  # why no other call may repeat its writes
        # If Python may go another way in the next call that the guard lets through: the changes before that point.
        self.unconditional: Sequence[Change] | None = None
        self.advances_state = False  # it changes a constant, or the length of a container, that it also reads
        self.resized: dict[Node, int] = {}  # the containers that it reads and resizes, with their lengths before
        self._tallied: list[Change] = []  # on the user's own objects
        self._plain_values: list[tuple[object, Step, object]] = []  # the repeated writes that need no program
        self._undoable: list[Change] = []
        self._tallies: list[tuple[object, Step, object]] = []  # writes to copies, for the user's own objects

    def note_condition(self, changes_so_far: Sequence[Change]) -> None:
        if self.unconditional is None:
            self.unconditional = changes_so_far

    def sort(
        self, endings: Sequence[Sequence[Change]], copies: Mapping[Node, object], tracers: Mapping[Node, object]
    ) -> list[list[Change]]:
        """For each ending, the changes that a call must repeat. The objects are now as the last one left them."""
        updates: list[list[Change]] = [[] for _ in endings]
        if not any(endings):
            return updates
        divider = writes.Divider(self._request, copies, endings, self.unconditional)
        originals = {id(stand_in): node.value for node, stand_in in (*copies.items(), *tracers.items())}
        divider.survey([change for changes in endings for change in changes if self._is_plain(change)])
        for changes, found in zip(endings, updates):
            for change in changes:
                node = change.record.node
                is_to_copy = change.record.target is not node.value
                if is_to_copy and node.stateful:
                    if self._request.transform.repeats_structure or _is_in_a_value(node):
                        found.append(change)
                elif is_normalisation(change):
                    self.equivalents[node.children[CONTENTS]] = change.after[CONTENTS]
                elif self._is_plain(change):
                    repeated, standing = divider.divide(change)
                    if (node.whole or node.kind is Kind.TREE) and _is_resized(change):
                        self.resized[node] = len(change.before)
                    numbers = [step for step in change.steps if type(change.after.get(step)) in _NEW_NUMBERS]
                    self.new_numbers.update((node, step.key) for step in numbers if change.is_piecewise)
                    if repeated is not None:
                        found.append(repeated)
                        self._add_repeated(repeated, take_back=found is updates[-1] and not is_to_copy)
                        self._note_totals(repeated, divider.known)
                    if standing is not None and found is updates[-1]:
                        self._add_standing(standing, is_to_copy, originals)
        self.refusal, self.obstacle = divider.refusal, divider.obstacle
        return updates

    def _is_plain(self, change: Change) -> bool:
        """Whether no library's rule says what becomes of it."""
        node = change.record.node
        if change.record.target is not node.value and (node.stateful or node in self._snapshot.scratch):
            return False
        return not is_normalisation(change)

    def _add_repeated(self, change: Change, take_back: bool) -> None:
        node = change.record.node
        if take_back:
            journal.undo([change])
        self.repeated.update((node, step) for step in change.steps)
        self.advances_state |= node.whole and not change.is_piecewise and len(change.before) != len(change.after)
        for step in change.steps:
            value = change.after.get(step, MISSING)
            if change.is_piecewise and (values.is_plain_value(value) or type(value) is HostNumber):
                self._plain_values.append((node.value, step, value.node.value if type(value) is HostNumber else value))
                self.advances_state |= values.is_plain_value(value) and change.is_read_back_at(step)
            if change.before.get(step) is None and change.is_read_back_at(step):
                held = (each.value for each in leaks.held_by(change.after.get(step)))
                self.first_fillings.update(map(id, filter(values.is_tracer, held)))
        # The guard does not know the length of such a list, so it cannot tell which of the items are new.
        if node.appends_and_names_items and not node.whole:
            self.read_back = self.read_back or node

    def _note_totals(self, change: Change, callers_objects: Container[int]) -> None:
        for step in change.steps:
            stored = change.after.get(step, MISSING)
            replaced = next(filter(is_number, change.record.node.children_at(step)), None)
            for value, _ in leaks.held_by(stored, callers_objects):
                if not values.is_tracer(value) or value.ndim:
                    continue
                # Each total costs the review a pass over the program, so a model's scalar weights are left out.
                is_weak_or_whole = jax.typeof(value).weak_type or jax.dtypes.issubdtype(value.dtype, np.integer)
                if replaced is None and not is_weak_or_whole and type(stored) is not LaterNumber:
                    continue
                if self.totals.get(id(value)) is None:  # one tracer may be stored in several places
                    self.totals[id(value)] = replaced if value is stored or type(stored) is LaterNumber else None

    def _add_standing(self, change: Change, is_to_copy: bool, originals: Mapping[int, object]) -> None:
        node = change.record.node
        self.has_standing_writes = True
        self.changes_buffers |= node.kind is Kind.NUMPY
        self.standing.update((node, step) for step in change.steps)
        if change.is_read_back:
            self.read_back = self.read_back or node.children.get(change.steps[0], node)
        # An iterator cannot be turned back, so neither may the lists that it keeps.
        if not is_to_copy and not node.is_behind_obstacle and self._is_by_this_thread(node):
            (self._undoable if change.is_read_back else self._tallied).append(change)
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

    def undo_tallies(self) -> None:
        """Before a new walk, after which every call may repeat them."""
        with borrowing.unbounded_deques(self._snapshot):  # as they were when the changes were noted
            journal.undo(self._tallied)

    def keep_plain_values(self) -> None:
        """After the user's own exception. The numbers that were assigned before it stand, as in eager Python."""
        for target, step, value in self._plain_values:
            objects.write_part(target, step, value)

    def undo_for_good(self) -> None:
        self.undo()
        self._undoable = []

    def redo(self) -> None:
        for change in self._undoable:
            change.record.write(change.after)

    def keep_tallies(self) -> None:
        """Move writes that are never read back, such as a trace counter, from copies to the user's objects."""
        for target, step, value in self._tallies:
            objects.write_part(target, step, value)

    def changed_buffers(self) -> list[np.ndarray]:
        return [change.record.target for change in self._undoable if change.record.node.kind is Kind.NUMPY]


def _is_in_a_value(node: Node) -> bool:
    return any(rules.for_value(each.value).value_slot is not None for each in node.lineage())


def _is_resized(change: Change) -> bool:
    target = change.record.target
    is_unbounded = isinstance(target, list | dict | set | collections.deque) and not getattr(target, "maxlen", None)
    return is_unbounded and len(change.after) != len(change.before)


def is_normalisation(change: Change) -> bool:
    cell = change.record.node
    if cell.kind is not Kind.CELL or cell.parent is None or CONTENTS not in cell.children:
        return False
    before, after = change.before.get(CONTENTS), change.after.get(CONTENTS)
    return any(library.is_normalisation(cell.parent.value, before, after) for library in rules.libraries)
