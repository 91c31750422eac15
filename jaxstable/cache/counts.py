"""How many calls of one function have ended on each rung."""

import dataclasses
from typing import NamedTuple


class CacheInfo(NamedTuple):
    """How many calls have ended on each rung."""

    hits: int
    retraces: int
    compiles: int


@dataclasses.dataclass
class Counts:
    """What has become of the calls of one function.

    A guard leaves shardings to JAX, so a call that it has passed, or that found its program, may compile after all.
    """

    served_by_evicted_rows: int = 0
    loads: int = 0  # of entries from the disk cache
    refused_loads: int = 0  # calls that such an entry has passed, and that were traced after all
    found_programs: int = 0
    new_programs: int = 0
    resharded_after_guard: int = 0
    resharded_after_trace: int = 0
    host_calls: int = 0  # that took host steps. Of those:
    host_calls_retraced: int = 0  # traced some piece, and compiled none
    host_calls_compiled: int = 0
    latest_retraced: int = 0  # the numbers of the latest calls to be counted as such
    latest_compiled: int = 0

    def note_piece(self, is_compiled: bool) -> None:
        """A piece was traced. Its call counts once, however many pieces it needs."""
        call = self.host_calls
        if call == self.latest_compiled:
            return
        if is_compiled:
            self.host_calls_retraced -= call == self.latest_retraced
            self.host_calls_compiled += 1
            self.latest_compiled = call
        elif call != self.latest_retraced:
            self.host_calls_retraced += 1
            self.latest_retraced = call

    @property
    def compiles(self) -> int:
        return self.new_programs + self.resharded_after_guard + self.resharded_after_trace + self.host_calls_compiled
