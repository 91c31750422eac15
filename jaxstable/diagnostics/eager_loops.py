"""Recognises eager operations in a Python loop that reads values, which `stable_jit` could not trace."""

import dis
import functools
from types import CodeType

from jaxstable import origins
from jaxstable.diagnostics.report import EAGER

_BUILTINS = ("float", "int", "bool")
_METHODS = ("item", "tolist")


def advice() -> str:
    """For the operation that is compiling now. Empty if no such loop is running."""
    for frame in origins.frames():
        code = frame.f_code
        if origins.is_library_file(code.co_filename):
            continue
        is_script = code.co_name == "<module>"
        for span, conversion in _loops_that_read(code):
            if frame.f_lasti in span or not is_script:
                place = "a function around the loop" if is_script else code.co_name
                return (
                    f"{EAGER}, with a loop that reads a value by {conversion}(). "
                    f"cond_dispatch on {place} would compile them together."
                )
    return ""


@functools.lru_cache(256)
def _loops_that_read(code: CodeType) -> list[tuple[range, str]]:
    """The offsets of each such loop, and the first conversion in it."""
    instructions = list(dis.get_instructions(code))
    conversions = [
        each
        for each in instructions
        if (each.opname in ("LOAD_GLOBAL", "LOAD_NAME") and each.argval in _BUILTINS)
        or (each.opname in ("LOAD_ATTR", "LOAD_METHOD") and each.argval in _METHODS)
    ]
    jumps = [each for each in instructions if "JUMP_BACKWARD" in each.opname and "NO_INTERRUPT" not in each.opname]
    spans = [range(jump.argval, jump.offset + 1) for jump in jumps]
    return [(span, each.argval) for span in spans for each in conversions if each.offset in span]
