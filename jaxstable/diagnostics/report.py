"""The compiles that `watch` saw, as a table for a terminal, a notebook or a JSON file."""

import dataclasses
import html
import os
import threading

from jaxstable.origins import Site

_HEADINGS = ("seconds", "compiles", "where", "function", "advice")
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
        filename = self.site.filename
        if filename.startswith(os.getcwd() + os.sep):
            filename = os.path.relpath(filename)
        return f"{self.seconds:.3f}", count, f"{filename}:{self.site.line}", names, " ".join(self.advice.split())


class Report:
    """What `watch` yields. It fills while the block runs.

    Attributes:
        compiles: The number of XLA compiles.
        seconds: The time spent on them, with their tracing and lowering.
    """

    def __init__(self) -> None:
        self.compiles, self.seconds = 0, 0.0
        self._rows: dict[tuple[Site, bool], SiteTotals] = {}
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

    def _sorted(self) -> list[SiteTotals]:
        with self._lock:
            # One slow call is only the first call of a function that was compiled elsewhere.
            return sorted((row for row in self._rows.values() if row.slow_calls != 1), key=lambda row: -row.seconds)

    def _title(self) -> str:
        noun = "compile" if self.compiles == 1 else "compiles"
        return f"{self.compiles} XLA {noun} in {self.seconds:.2f} s"

    def __str__(self) -> str:
        rows = self._sorted()
        if not rows:
            return self._title()
        table = [_HEADINGS, *(row.cells() for row in rows[:_MAX_ROWS])]
        widths = [max(len(line[n]) for line in table) for n in range(len(_HEADINGS) - 1)]
        lines = [self._title()]
        for seconds, count, where, names, advice in table:
            cells = seconds.rjust(widths[0]), count.rjust(widths[1]), where.ljust(widths[2]), names.ljust(widths[3])
            lines.append("  ".join([*cells, advice]).rstrip())
        if len(rows) > _MAX_ROWS:
            lines.append(f"... and {len(rows) - _MAX_ROWS} more lines that took less")
        return "\n".join(lines)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        def line(tag: str, cells: tuple[str, ...]) -> str:
            return "<tr>" + "".join(f'<{tag} style="text-align:left">{html.escape(c)}</{tag}>' for c in cells) + "</tr>"

        body = "".join(line("td", row.cells()) for row in self._sorted())
        head = f"<caption>{self._title()}</caption><thead>{line('th', _HEADINGS)}</thead>"
        return f"<table>{head}<tbody>{body}</tbody></table>"

    def _as_json(self) -> dict[str, object]:
        sites = [
            {"file": row.site.filename, "line": row.site.line, "functions": list(row.functions)}
            | {name: getattr(row, name) for name in ("compiles", "slow_calls", "seconds", "advice")}
            for row in self._sorted()
        ]
        return {"version": 1, "compiles": self.compiles, "seconds": self.seconds, "sites": sites}
