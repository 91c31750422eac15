"""The compiles that `watch` saw, as a table for a terminal, a notebook or a JSON file."""

import collections
import dataclasses
import threading
import time
from typing import TYPE_CHECKING, NamedTuple

from jaxstable.diagnostics.disk_record import DiskRecord
from jaxstable.diagnostics.switch_record import SwitchRecord
from jaxstable.diagnostics.tables import Table, where
from jaxstable.origins import Site

if TYPE_CHECKING:  # JAX must not be imported before the user's script has set its environment variables
    from jaxstable.cache.reasons import HostLines

_HEADINGS = ("seconds", "compiles", "where", "function", "advice")
_HOST_TITLE = "Lines that run on the host, between compiled pieces"
_HOST_HEADINGS = ("calls", "where", "function", "reason and remedy")
_MAX_NAMES = 2
EAGER = "Eager operations"
_STRAIGHT_LINE = f"{EAGER}, each compiled once per shape. stable_jit would make them one program."


@dataclasses.dataclass
class SiteTotals:
    """One row of the report."""

    site: Site
    functions: dict[str, str] = dataclasses.field(default_factory=dict)  # the latest advice for each
    compiles: int = 0
    slow_calls: int = 0  # that left JAX's C++ dispatch without compiling
    seconds: float = 0.0

    @property
    def advice(self) -> str:
        """That for eager operations is given only where there is no other."""
        given = list(dict.fromkeys(filter(None, self.functions.values())))
        return " ".join(each for each in given if not each.startswith(EAGER)) or next(iter(given), _STRAIGHT_LINE)

    def cells(self) -> tuple[str, ...]:
        names = ", ".join(list(self.functions)[:_MAX_NAMES])
        if len(self.functions) > _MAX_NAMES:
            names += ", ..."
        count = f"0 ({self.slow_calls} slow calls)" if self.slow_calls else str(self.compiles)
        place = where(self.site.filename, self.site.line)
        return f"{self.seconds:.3f}", count, place, names, " ".join(self.advice.split())


class HostStep(NamedTuple):
    """One row of the report's second table."""

    file: str
    line: int
    function: str  # the decorated one, whose helper the line may be in
    calls: int  # of that function, which took host steps
    reason: str

    def cells(self) -> tuple[str, ...]:
        return str(self.calls), where(self.file, self.line), self.function, self.reason


class Report:
    """What `watch` yields. It fills while the block runs.

    Attributes:
        compiles: The number of XLA compiles.
        seconds: The time spent on them, with their tracing and lowering.
    """

    def __init__(self, is_of_switch: bool = False) -> None:
        self.compiles, self.seconds = 0, 0.0
        self._is_of_switch = is_of_switch
        self._opened_at = time.perf_counter()  # set again when recording starts
        self._switch = SwitchRecord()
        self._disk = DiskRecord()
        self._rows: dict[tuple[Site, bool], SiteTotals] = {}
        self._host_calls: collections.Counter[HostLines] = collections.Counter()
        self._lock = threading.Lock()

    def _add(self, site: Site, function: str, seconds: float, advice: str, compiled: bool) -> None:
        with self._lock:
            row = self._rows.setdefault((site._replace(function=""), compiled), SiteTotals(site))
            row.functions[function] = advice
            row.seconds += seconds
            if compiled:
                row.compiles += 1
                self.compiles += 1
                self.seconds += seconds
            else:
                row.slow_calls += 1

    def _add_host_call(self, lines: "HostLines") -> None:
        with self._lock:
            self._host_calls[lines] += 1

    def _host_steps(self) -> list[HostStep]:
        with self._lock:
            functions = self._host_calls.most_common()
        return [
            HostStep(file, line, lines.name, calls, reason)
            for lines, calls in functions
            for file, line, reason in lines.in_order()
        ]

    def _sorted(self) -> list[SiteTotals]:
        with self._lock:
            # One slow call is only the first call of a function that was compiled elsewhere.
            return sorted((row for row in self._rows.values() if row.slow_calls != 1), key=lambda row: -row.seconds)

    def _storable_seconds(self) -> float:
        """Of compiles that the disk cache could spare the next run. It does not keep single eager operations."""
        return sum(row.seconds for row in self._sorted() if row.compiles and not row.advice.startswith(EAGER))

    def _title(self) -> str:
        title = f"{_compiles(self.compiles, 'XLA ')} in {self.seconds:.2f} s"
        saved, loaded = self._switch.saved_compiles, self._disk.loaded
        if loaded:
            title += f". Loaded {loaded} {'program' if loaded == 1 else 'programs'} from the disk cache"
        return f"saved {_compiles(saved)}. Left: {title}" if saved or self._is_of_switch else title

    def _tables(self) -> list[Table]:
        """The first is shown even if it is empty."""
        compiles = Table(self._title(), _HEADINGS, [row.cells() for row in self._sorted()], 2)
        on_host = Table(_HOST_TITLE, _HOST_HEADINGS, [step.cells() for step in self._host_steps()], 1)
        return [compiles, *(table for table in (on_host, *self._switch.tables(), self._disk.table()) if table.rows)]

    def __str__(self) -> str:
        return "\n\n".join(table.as_text() for table in self._tables())

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return "".join(table.as_html() for table in self._tables())

    def _as_json(self) -> dict[str, object]:
        sites = [
            {"file": row.site.filename, "line": row.site.line, "functions": list(row.functions)}
            | {name: getattr(row, name) for name in ("compiles", "slow_calls", "seconds", "advice")}
            for row in self._sorted()
        ]
        steps = [step._asdict() for step in self._host_steps()]
        totals = {"version": 1, "compiles": self.compiles, "seconds": self.seconds}
        return {**totals, "sites": sites, "host_steps": steps, **self._switch.as_json(), **self._disk.as_json()}


def _compiles(count: int, kind: str = "") -> str:
    return f"{count} {kind}{'compile' if count == 1 else 'compiles'}"
