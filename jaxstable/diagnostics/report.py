"""The compiles that `watch` saw, as a table for a terminal, a notebook or a JSON file."""

import collections
import dataclasses
import html
import os
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from jaxstable.origins import Site

if TYPE_CHECKING:  # JAX must not be imported before the user's script has set its environment variables
    from jaxstable.cache.reasons import HostLines

_HEADINGS = ("seconds", "compiles", "where", "function", "advice")
_HOST_TITLE = "Lines that run on the host, between compiled pieces"
_HOST_HEADINGS = ("calls", "where", "function", "reason and remedy")
_MAX_ROWS = 20
_MAX_NAMES = 2
_EAGER = "Eager operations, each compiled once per shape. stable_jit would make them one program."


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
        return " ".join(dict.fromkeys(filter(None, self.functions.values()))) or _EAGER

    def cells(self) -> tuple[str, ...]:
        names = ", ".join(list(self.functions)[:_MAX_NAMES])
        if len(self.functions) > _MAX_NAMES:
            names += ", ..."
        count = f"0 ({self.slow_calls} slow calls)" if self.slow_calls else str(self.compiles)
        where = _where(self.site.filename, self.site.line)
        return f"{self.seconds:.3f}", count, where, names, " ".join(self.advice.split())


class HostStep(NamedTuple):
    """One row of the report's second table."""

    file: str
    line: int
    function: str  # the decorated one, whose helper the line may be in
    calls: int  # of that function, which took host steps
    reason: str

    def cells(self) -> tuple[str, ...]:
        return str(self.calls), _where(self.file, self.line), self.function, self.reason


def _where(filename: str, line: int) -> str:
    return f"{os.path.relpath(filename) if filename.startswith(os.getcwd() + os.sep) else filename}:{line}"


def _text_table(table: Sequence[tuple[str, ...]], numeric_columns: int) -> list[str]:
    """The numbers come first. The last column is left ragged."""
    widths = [max(map(len, column)) for column in zip(*table)]
    aligns = [str.rjust if n < numeric_columns else str.ljust for n in range(len(widths))]
    return ["  ".join(align(cell, width) for align, cell, width in zip(aligns, row, widths)).rstrip() for row in table]


def _html_table(title: str, headings: tuple[str, ...], rows: Sequence[SiteTotals | HostStep]) -> str:
    def line(tag: str, cells: tuple[str, ...]) -> str:
        return "<tr>" + "".join(f'<{tag} style="text-align:left">{html.escape(c)}</{tag}>' for c in cells) + "</tr>"

    body = "".join(line("td", row.cells()) for row in rows)
    return f"<table><caption>{title}</caption><thead>{line('th', headings)}</thead><tbody>{body}</tbody></table>"


class Report:
    """What `watch` yields. It fills while the block runs.

    Attributes:
        compiles: The number of XLA compiles.
        seconds: The time spent on them, with their tracing and lowering.
    """

    def __init__(self) -> None:
        self.compiles, self.seconds = 0, 0.0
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

    def _title(self) -> str:
        noun = "compile" if self.compiles == 1 else "compiles"
        return f"{self.compiles} XLA {noun} in {self.seconds:.2f} s"

    def __str__(self) -> str:
        rows, lines = self._sorted(), [self._title()]
        if rows:
            lines += _text_table([_HEADINGS, *(row.cells() for row in rows[:_MAX_ROWS])], numeric_columns=2)
        if len(rows) > _MAX_ROWS:
            lines.append(f"... and {len(rows) - _MAX_ROWS} more lines that took less")
        if steps := self._host_steps():
            table = _text_table([_HOST_HEADINGS, *(step.cells() for step in steps)], numeric_columns=1)
            lines += ["", _HOST_TITLE, *table]
        return "\n".join(lines)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        compiles, steps = _html_table(self._title(), _HEADINGS, self._sorted()), self._host_steps()
        return compiles + _html_table(_HOST_TITLE, _HOST_HEADINGS, steps) if steps else compiles

    def _as_json(self) -> dict[str, object]:
        sites = [
            {"file": row.site.filename, "line": row.site.line, "functions": list(row.functions)}
            | {name: getattr(row, name) for name in ("compiles", "slow_calls", "seconds", "advice")}
            for row in self._sorted()
        ]
        steps = [step._asdict() for step in self._host_steps()]
        return {"version": 1, "compiles": self.compiles, "seconds": self.seconds, "sites": sites, "host_steps": steps}
