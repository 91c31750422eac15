"""Looks up the entry that a call matches."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

from jaxstable.cache.entry import Entry, Invocation
from jaxstable.capture.calls import Call
from jaxstable.guards.miss import Miss

if TYPE_CHECKING:
    from jaxstable.guards.generate import DirectForm, FrameLayout

_MAX_SHORTCUTS = 1024


class Row:
    """An entry in a table, with all that changes as it is used."""

    def __init__(self, entry: Entry) -> None:
        assert entry.guard is not None
        self.entry = entry
        self.check = entry.guard.check
        self.execute = entry.execute
        self.served = 0  # calls that passed its guard
        self.has_direct_form = entry.guard.direct is not None
        self._direct: Callable | None = None
        self._in_frame: Callable | None = None
        # Shortcuts for when its guard fails, by the hint of the miss:
        self.detours: dict[Hashable, Row] = {}  # where a search from the first row goes next
        self.followers: dict[Hashable, Row] = {}  # which row took the call, if this one had taken the last

    def direct_form(self, on_error: Callable, on_miss: Callable) -> Callable:
        if self._direct is None:
            assert self.entry.guard is not None and self.entry.guard.direct is not None
            self._direct = self._compiled(self.entry.guard.direct, on_error, on_miss)
        return self._direct

    def in_frame(self, layout: FrameLayout, on_error: Callable, on_miss: Callable) -> Callable | None:
        assert self.entry.guard is not None
        if self._in_frame is None and self.entry.guard.in_frame is not None:
            self._in_frame = self._compiled(self.entry.guard.in_frame(layout), on_error, on_miss)
        return self._in_frame

    def _compiled(self, form: DirectForm, on_error: Callable, on_miss: Callable) -> Callable:
        return form.compile(self.entry.executor if form.makes_writes else self.execute, self, on_error, on_miss)


def remember(shortcuts: dict[Hashable, Row], hint: Hashable, row: Row) -> None:
    if len(shortcuts) > _MAX_SHORTCUTS:
        shortcuts.clear()
    shortcuts[hint] = row


def _as_tuple(*inputs: object) -> tuple:
    return inputs


def match(entry: Entry, call: Call) -> Invocation | Miss:
    """Run the guard of an entry, and nothing else."""
    assert entry.guard is not None
    found = entry.guard.check(*call, _as_tuple)
    return found if type(found) is Miss else Invocation(entry, found)


class Table:
    """The entries of one function under one set of options.

    `rows` is replaced and never changed, so a lookup needs no lock. Shortcuts only choose which guard to try next.
    """

    def __init__(self) -> None:
        self.rows: tuple[Row, ...] = ()

    def add(self, row: Row) -> None:
        self.rows += (row,)

    def remove(self, row: Row) -> None:
        self.rows = tuple(each for each in self.rows if each is not row)
        for each in self.rows:
            each.detours.clear()
            each.followers.clear()

    def find(self, call: Call) -> tuple[Row, Invocation] | None:
        rows = self.rows
        if not rows:
            return None
        row, tried = rows[0], set()
        while row not in tried:
            found = match(row.entry, call)
            if not isinstance(found, Miss):
                return row, found
            tried.add(row)
            last, hint = row, found.hint()
            row = row.detours.get(hint, row)
        for row in reversed(rows):
            if row not in tried and not isinstance(found := match(row.entry, call), Miss):
                remember(last.detours, hint, row)
                return row, found
        return None
