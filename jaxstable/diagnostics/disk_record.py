"""What the disk cache has done while a report was open."""

import threading
from typing import NamedTuple

from jaxstable.diagnostics.tables import Table, where
from jaxstable.origins import Site


class NotStored(NamedTuple):
    """A function that the next process will trace again, at the line that called it."""

    file: str
    line: int
    function: str
    reason: str


class DiskRecord:
    """The disk cache's part of a report. Each function is listed once for each line."""

    def __init__(self) -> None:
        self.loaded = 0  # executables
        self._not_stored: dict[tuple, NotStored] = {}
        self._lock = threading.Lock()

    def add_loaded(self) -> None:
        with self._lock:
            self.loaded += 1

    def add_not_stored(self, site: Site, function: str, reason: str) -> None:
        row = NotStored(site.filename, site.line, function, reason)
        self._not_stored.setdefault(row[:-1], row)

    def table(self) -> Table:
        rows = [(where(file, line), *rest) for file, line, *rest in self._not_stored.copy().values()]
        return Table("Functions that are not stored in the disk cache", ("where", "function", "reason"), rows, 0)

    def as_json(self) -> dict[str, object]:
        return {"loaded": self.loaded, "not_stored": [row._asdict() for row in self._not_stored.copy().values()]}
