"""`type(n)` and `n is True` ask nothing of a traced number, so in code that is not rewritten it cannot answer them.

Such code, as that of a property or a generator, gets only real numbers.
"""

import dis
import functools
import inspect
from types import CodeType, FrameType, FunctionType

from jaxstable.capture.snapshot import Kind, Snapshot
from jaxstable.compat.classes import ExactTracer
from jaxstable.flow.session import RUNTIME
from jaxstable.origins import is_trusted_function
from jaxstable.tracing import leaks

_ANYTHING = "*"  # in place of the name of a parameter


@functools.lru_cache(4096)
def _tested(code: CodeType) -> frozenset[str]:
    """The parameters whose types this code tests in those ways."""
    found, instructions = (
        set(),
        [each for each in dis.get_instructions(code) if each.opname not in ("PUSH_NULL", "PRECALL")],
    )
    parameters = set(code.co_varnames[: code.co_argcount]) - {
        x.argval for x in instructions if x.opname == "STORE_FAST"
    }
    for first, second, third in zip(instructions, instructions[1:], instructions[2:]):
        if first.opname == "LOAD_GLOBAL" and first.argval == "type":
            subject = second if third.opname == "CALL" else None
        elif third.opname == "IS_OP" and type(second.argval) is bool:
            subject = first
        else:
            continue
        is_parameter = subject is not None and subject.opname.startswith("LOAD_FAST") and subject.argval in parameters
        found.add(subject.argval if subject and is_parameter else _ANYTHING)
    return frozenset(found)


def _has_tests(code: CodeType) -> bool:
    return bool(_tested(code)) or any(map(_has_tests, filter(inspect.iscode, code.co_consts)))


def may_be_reached(snapshot: Snapshot) -> bool:
    functions = (node.value for node in snapshot.of_kind(Kind.FUNCTION, Kind.KNOWN))
    return any(
        _has_tests(each.__code__) for each in functions if type(each) is FunctionType and not is_trusted_function(each)
    )


def check(frame: FrameType) -> None:
    """As it starts."""
    if RUNTIME in frame.f_code.co_freevars or not (names := _tested(frame.f_code)):
        return
    variables = dict(frame.f_locals)
    given = [each.value for each in leaks.held_by(variables)] if _ANYTHING in names else map(variables.get, names)
    for value in given:
        if issubclass(type(value), ExactTracer):
            value.need()  # type: ignore[union-attr]
