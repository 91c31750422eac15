"""Names a line by the instructions on it, so that a stored message has today's line number in it."""

import re
import types
from typing import NamedTuple

from jaxstable import origins
from jaxstable.capture import bytecode
from jaxstable.capture.snapshot import Kind, Snapshot


class StoredLine(NamedTuple):
    """The instructions of one line."""

    code: int  # its position in `Lines.codes`
    positions: tuple[int, ...]  # in that code. Empty for the first line of the code


class Lines:
    """The code of one snapshot. Another with the same key has the same instructions, wherever they stand."""

    def __init__(self, snapshot: Snapshot) -> None:
        functions = (node.value for node in snapshot.of_kind(Kind.FUNCTION, Kind.KNOWN))
        own = [each for each in functions if type(each) is types.FunctionType and not origins.is_trusted_function(each)]
        self.codes = [code for function in own for code in bytecode.nested_code(function.__code__)]

    def stored_line(self, filename: str, line: int) -> StoredLine | None:
        in_file = [(number, code) for number, code in enumerate(self.codes) if code.co_filename == filename]
        for number, code in in_file:
            positions = tuple(n for n, (found, *_) in enumerate(code.co_positions()) if found == line)
            if positions and line != code.co_firstlineno:
                return StoredLine(number, positions)
        return next((StoredLine(number, ()) for number, code in in_file if code.co_firstlineno == line), None)

    def line_now(self, stored: StoredLine | None) -> tuple[str, int]:
        """With None, the user's line that is running."""
        if stored is None:
            return origins.user_site()[:2]
        code = self.codes[stored.code]
        lines = [line for line, *_ in code.co_positions()]
        # If the line has been split since, only a new trace can tell which part is meant.
        (line,) = {lines[position] for position in stored.positions} or {code.co_firstlineno}
        return code.co_filename, line or code.co_firstlineno

    def mentions(self) -> re.Pattern:
        """Finds `file:line` for the user's files, and has a group for each of the two."""
        files = {origins.user_site().filename, *(code.co_filename for code in self.codes)}
        return re.compile(rf"({'|'.join(map(re.escape, sorted(files, key=len, reverse=True)))}):(\d+)")
