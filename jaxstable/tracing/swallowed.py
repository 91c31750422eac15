"""Notices code that asked a tracer for its value and went on without it.

NumPy does that in `array_equal`, `hasattr` does, and so does the user's own `try`. `str` does not even raise.
"""

import contextlib
import dis
import threading
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType

import jax

from jaxstable import origins
from jaxstable.capture import values
from jaxstable.capture.snapshot import Kind, Node
from jaxstable.compat import tracer_hooks
from jaxstable.tracing import hoisting

_OUTPUTS = ("print", "debug", "info", "warning", "warn")
_LOADS = ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD")


class Questions:
    """Finds the inputs of one trace that would have given an answer, had they been concrete."""

    def __init__(self, tracers: Mapping[Node, jax.Array], evaluates_early: bool, outer: "Questions | None") -> None:
        self.asked: set[Node] = set()
        self._inputs = {id(tracer): node for node, tracer in tracers.items()}
        self._evaluates_early = evaluates_early
        self._outer = outer

    def note(self, tracer: jax.Array, is_for_text: bool) -> None:
        behind = []
        for origin in tracer_hooks.origins_of(tracer):
            node = self._inputs.get(id(origin))
            if node is None or (is_for_text and node.kind is Kind.SCALAR):
                return  # it is a tracer under `jax.jit` too
            if values.is_tracer(node.value) and self._outer is not None:
                self._outer.note(node.value, is_for_text)
            # What is computed from a JAX array under a trace is a tracer anyway.
            is_staged = node.kind is Kind.ARRAY and origin is not tracer and not self._evaluates_early
            if is_staged or node.stateful or not hoisting.has_value(node):
                return
            behind.append(node)
        self.asked.update(behind)

    def note_mask(self) -> None:
        """JAX does not say which one it refused as an index."""
        inputs = self._inputs.values()
        self.asked.update(node for node in inputs if hoisting.has_value(node) and jax.typeof(node.value).dtype == bool)


class _Local(threading.local):
    """Of the innermost trace of this thread."""

    questions: Questions | None = None


_local = _Local()


def _on_error(tracer: jax.Array | None) -> None:
    if (questions := _local.questions) is None:
        return
    if tracer is None:
        questions.note_mask()
    else:
        questions.note(tracer, is_for_text=False)


def _on_text(tracer: jax.Array, caller: FrameType) -> None:
    if _local.questions is not None and not _only_shows_text(caller):
        _local.questions.note(tracer, is_for_text=True)


def _only_shows_text(caller: FrameType) -> bool:
    """Whether the text is for people: in a log, a `print`, or a name or message that JAX and its like put together."""
    for frame in origins.frames(caller):
        module = frame.f_globals.get("__name__", "")
        if module == "logging":
            return True
        if not origins.only_relays(frame) and frame.f_code.co_name not in ("__repr__", "__str__"):
            is_trusted = origins.is_library_file(frame.f_code.co_filename) and origins.is_stateless_package(module)
            return is_trusted or _is_inside_output(frame.f_code, frame.f_lasti)
    return False


def _is_inside_output(code: CodeType, offset: int) -> bool:
    """Whether the instruction at this offset belongs to a call of `print`, or of a logger's method."""
    instructions = [
        each for each in dis.get_instructions(code) if each.positions and each.positions.col_offset is not None
    ]
    spans = {each.offset: _span(each) for each in instructions}
    starts = {spans[each.offset][0] for each in instructions if each.opname in _LOADS and each.argval in _OUTPUTS}
    calls = [spans[each.offset] for each in instructions if each.opname.startswith("CALL")]
    start, end = spans[max((each for each in spans if each <= offset), default=0)] if spans else ((), ())
    return any(first in starts and first <= start and end <= last for first, last in calls)


def _span(instruction: dis.Instruction) -> tuple[tuple, tuple]:
    assert instruction.positions is not None
    line, last_line, column, last_column = instruction.positions
    return (line, column), (last_line, last_column)


_hooks = tracer_hooks.ValueHooks(_on_error, _on_text)


@contextlib.contextmanager
def watch(tracers: Mapping[Node, jax.Array], evaluates_early: bool) -> Iterator[Questions]:
    outer = _local.questions
    _local.questions = questions = Questions(tracers, evaluates_early, outer)
    try:
        with _hooks:
            yield questions
    finally:
        _local.questions = outer
