"""The lock, and the limits on entries and programs over all functions."""

import collections
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jaxstable import settings
from jaxstable.cache.table import Row

if TYPE_CHECKING:
    from jaxstable.cache.functions import FunctionCache
    from jaxstable.cache.runner import Runner

# An entry that keeps large arrays is heavy, and a function may have only a few, as most likely their contents are out
# of date. It gets room for one more whenever an evicted one has to be made again.
HEAVY_BYTES = 1 << 20
_MAX_HEAVY = 4

# Guards the bookkeeping only. Nothing is traced, compiled or run while it is held.
lock = threading.RLock()

# Least recently used first. A hit only counts itself, and the order catches up when something must go.
_owners: collections.OrderedDict[Row, "Runner"] = collections.OrderedDict()
_served_when_ranked: dict[Row, int] = {}
_program_counts: collections.OrderedDict["FunctionCache", int] = collections.OrderedDict()


def add_row(runner: "Runner", row: Row) -> None:
    """Take charge of a row that is in the runner's table, and evict others to make room."""
    function = runner.function
    with lock:
        _owners[row] = runner
        _served_when_ranked[row] = 0
        max_heavy = _MAX_HEAVY + function.heavy_entries_made_again
        if _is_heavy(row) and len(heavy := list(filter(_is_heavy, function.rows()))) > max_heavy:
            _evict_one(heavy)
        if runner.max_rows is not None and len(runner.table.rows) > runner.max_rows:
            _evict_one(runner.table.rows)
        while len(function.rows()) > settings.max_per_function():
            _evict_one([each for each, owner in _owners.items() if owner.function is function])
        while len(_owners) > settings.max_total():
            _evict_one(list(_owners))


def _is_heavy(row: Row) -> bool:
    return row.entry.stored_bytes > HEAVY_BYTES


def _evict_one(rows: Sequence[Row]) -> None:
    """The first row that has served no call since it was ranked, but never the newest. Failing that, the first."""
    victim = rows[0]
    for row in rows:
        if row.served == _served_when_ranked[row] and row is not rows[-1]:
            victim = row
            break
        _served_when_ranked[row] = row.served
        _owners.move_to_end(row)
    _owners[victim].function.note_eviction()
    remove_row(victim)


def remove_row(row: Row) -> None:
    del _served_when_ranked[row]
    _owners.pop(row).remove(row)


def note_programs(function: "FunctionCache") -> None:
    """After a function has got a new program, bring the number over all functions within the limit."""
    with lock:
        _program_counts[function] = len(function.programs)
        _program_counts.move_to_end(function)
        for _ in range(sum(_program_counts.values()) - settings.max_total()):
            oldest = next(iter(_program_counts))
            oldest.drop_oldest_program()
            if oldest.programs:
                _program_counts[oldest] = len(oldest.programs)
            else:
                del _program_counts[oldest]


def forget(function: "FunctionCache") -> None:
    with lock:
        for row in function.rows():
            _owners.pop(row, None)
            _served_when_ranked.pop(row, None)
        _program_counts.pop(function, None)


def functions_in_use() -> set["FunctionCache"]:
    """Those that hold an entry or a program."""
    with lock:
        return {*_program_counts, *(runner.function for runner in _owners.values())}
