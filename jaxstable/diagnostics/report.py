"""The compiles that `watch` saw, as a table for a terminal, a notebook or a JSON file."""

import dataclasses
import html
import os
import threading
from typing import Any

from jaxstable.origins import Site

_HEADINGS = ("seconds", "compiles", "where", "function", "advice")
_MAX_ROWS = 20
_MAX_NAMES = 2
_EAGER = "Eager operations, each compiled once per shape. stable_jit would make them one program."


@dataclasses.dataclass
class Row:
    site: Site
    functions: dict[str, str] = dataclasses.field(default_factory=dict)  # the latest advice for each
    compiles: int = 0
    slow_calls: int = 0  # that left JAX's C++ dispatch without compiling
    seconds: float = 0.0

    @property
    def advice(self) -> str:
        return " ".join(dict.fromkeys(filter(None, self.functions.values()))) or _EAGER

    def cells(self) -> tuple[str, ...]:
        names = ", ".join(list(self.functions)[:_MAX_NAMES]) + ", ..." * (len(self.functions) > _MAX_NAMES)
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
        self._rows: dict[tuple[Site, bool], Row] = {}
        self._lock = threading.Lock()

    def _add(self, site: Site, function: str, seconds: float, advice: str, compiled: bool) -> None:
        with self._lock:
            row = self._rows.setdefault((site._replace(function=""), compiled), Row(site))
            row.functions[function] = advice
            row.compiles += compiled
            row.slow_calls += not compiled
            row.seconds += seconds
            self.compiles += compiled
            self.seconds += seconds * compiled

    def _sorted(self) -> list[Row]:
        with self._lock:
            return sorted((row for row in self._rows.values() if row.slow_calls != 1), key=lambda row: -row.seconds)

    def _title(self) -> str:
        return f"{self.compiles} XLA compile{'s' * (self.compiles != 1)} in {self.seconds:.2f} s"

    def __str__(self) -> str:
        rows = self._sorted()
        if not rows:
            return self._title()
        table = [_HEADINGS, *(row.cells() for row in rows[:_MAX_ROWS])]
        widths = [max(len(line[n]) for line in table) for n in range(len(_HEADINGS) - 1)]
        lines = [
            "  ".join(
                [*(c.rjust(w) if n < 2 else c.ljust(w) for n, (c, w) in enumerate(zip(line, widths))), line[-1]]
            ).rstrip()
            for line in table
        ]
        hidden = [f"... and {len(rows) - _MAX_ROWS} more lines that took less"] * (len(rows) > _MAX_ROWS)
        return "\n".join([self._title(), *lines, *hidden])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        def line(tag: str, cells: tuple[str, ...]) -> str:
            return "<tr>" + "".join(f'<{tag} style="text-align:left">{html.escape(c)}</{tag}>' for c in cells) + "</tr>"

        body = "".join(line("td", row.cells()) for row in self._sorted())
        head = f"<caption>{self._title()}</caption><thead>{line('th', _HEADINGS)}</thead>"
        return f"<table>{head}<tbody>{body}</tbody></table>"

    def _as_json(self) -> dict[str, Any]:
        sites = [
            {"file": row.site.filename, "line": row.site.line, "functions": list(row.functions)}
            | {name: getattr(row, name) for name in ("compiles", "slow_calls", "seconds", "advice")}
            for row in self._sorted()
        ]
        return {"version": 1, "compiles": self.compiles, "seconds": self.seconds, "sites": sites}
