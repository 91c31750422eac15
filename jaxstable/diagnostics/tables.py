"""Tables for a terminal or a notebook."""

import html
import os
from collections.abc import Sequence
from typing import NamedTuple

_MAX_ROWS = 20


class Table(NamedTuple):
    """One table of a report. The columns of numbers come first."""

    title: str
    headings: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]
    numeric_columns: int

    def as_text(self) -> str:
        """The last column is left ragged."""
        table = [self.headings, *self.rows[:_MAX_ROWS]] if self.rows else []
        widths = [max(map(len, column)) for column in zip(*table)]
        aligns = [str.rjust if n < self.numeric_columns else str.ljust for n in range(len(widths))]
        lines = ["  ".join(align(cell, width) for align, cell, width in zip(aligns, row, widths)) for row in table]
        if len(self.rows) > _MAX_ROWS:
            lines.append(f"... and {len(self.rows) - _MAX_ROWS} more lines")
        return "\n".join([self.title, *map(str.rstrip, lines)])

    def as_html(self) -> str:
        def line(tag: str, cells: tuple[str, ...]) -> str:
            return "<tr>" + "".join(f'<{tag} style="text-align:left">{html.escape(c)}</{tag}>' for c in cells) + "</tr>"

        head, body = line("th", self.headings), "".join(line("td", row) for row in self.rows)
        return f"<table><caption>{self.title}</caption><thead>{head}</thead><tbody>{body}</tbody></table>"


def where(filename: str, line: int) -> str:
    return f"{os.path.relpath(filename) if filename.startswith(os.getcwd() + os.sep) else filename}:{line}"
