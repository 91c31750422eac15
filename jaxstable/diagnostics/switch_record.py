"""What the switch has done while a report was open."""

import threading
from typing import NamedTuple

from jaxstable.diagnostics.tables import Table, where
from jaxstable.origins import Site

_CHANGED = (
    "Variables that changed after JAX would have frozen them. The new values were used; check that you meant that"
)
_UNWATCHED = "Functions whose state stays frozen, as in plain JAX"


class ChangedState(NamedTuple):
    """The first change of a variable that a function reads, at the line that then called it."""

    file: str
    line: int
    function: str
    variable: str
    change: str


class Unwatched(NamedTuple):
    """A function for which no change would be noticed."""

    file: str
    line: int
    function: str
    reason: str


class SwitchRecord:
    """The switch's part of a report. Each variable and each function is listed once for each line."""

    def __init__(self) -> None:
        self.saved_compiles = 0
        self._changes: dict[tuple, ChangedState] = {}
        self._unwatched: dict[tuple, Unwatched] = {}
        self._lock = threading.Lock()

    def add_saved_compile(self) -> None:
        with self._lock:
            self.saved_compiles += 1

    def add_change(self, site: Site, function: str, variable: str, change: str) -> None:
        row = ChangedState(site.filename, site.line, function, variable, change)
        self._changes.setdefault(row[:-1], row)

    def add_unwatched(self, site: Site, function: str, reason: str) -> None:
        row = Unwatched(site.filename, site.line, function, reason)
        self._unwatched.setdefault(row[:-1], row)

    def tables(self) -> list[Table]:
        def cells(rows: dict) -> list[tuple[str, ...]]:
            return [(where(file, line), *rest) for file, line, *rest in rows.copy().values()]

        return [
            Table(_CHANGED, ("where", "function", "variable", "first change"), cells(self._changes), 0),
            Table(_UNWATCHED, ("where", "function", "reason"), cells(self._unwatched), 0),
        ]

    def as_json(self) -> dict[str, object]:
        return {
            "saved_compiles": self.saved_compiles,
            "changed_state": [row._asdict() for row in self._changes.copy().values()],
            "unwatched": [row._asdict() for row in self._unwatched.copy().values()],
        }
