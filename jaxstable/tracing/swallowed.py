"""Notices code that asked a tracer for its value and went on without it.

NumPy does that in `array_equal`, `hasattr` does, and so does the user's own `try`. `str` does not even raise.
"""

import contextlib
import dis
import itertools
import threading
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FrameType
from typing import NamedTuple

import jax
import numpy as np

from jaxstable import origins
from jaxstable.capture import values
from jaxstable.capture.snapshot import Kind, Node
from jaxstable.compat import tracer_hooks
from jaxstable.origins import Site
from jaxstable.tracing import hoisting
from jaxstable.tracing.request import Request

_OUTPUTS = ("print", "debug", "info", "warning", "warn")
_LOADS = ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD")
REWRITTEN_CALLS = "jaxstable.flow.runtime"  # makes those of the user's code, such as `%` and `str`


class Unanswered(NamedTuple):
    """Where code has wanted a value that only the program will have."""

    site: Site
    is_by_library: bool  # an installed one, which may well have a way for tracers


class Questions:
    """Finds the inputs of one trace that would have given an answer, had they been concrete."""

    def __init__(self, tracers: Mapping[Node, jax.Array], request: Request, outer: "Questions | None") -> None:
        self.asked: set[Node] = set()
        self.unanswered: list[Unanswered] = []
        self.is_latest_hopeless = False  # the latest error was about such a value
        self.steering: set[Node] = set()  # inputs that would have decided a branch
        self.flags: set[Node] = set()  # those of them that are Python bools
        self._inputs = {id(tracer): node for node, tracer in tracers.items()}
        self._evaluates_early = request.snapshot.evaluates_early
        self._arrays_stay_traced = request.transform.is_piece  # as a shorter piece is better than one for each value
        self._outer = outer
        self._may_be_steered = any(self._could_be_concrete(node, True) for node in tracers)

    def note(self, tracer: jax.Array, is_for_text: bool) -> bool:
        """Returns whether another attempt will have the value."""
        behind = []
        for origin in tracer_hooks.origins_of(tracer):
            node = self._inputs.get(id(origin))
            if node is None or (is_for_text and node.kind is Kind.SCALAR):
                return False  # it is a tracer under `jax.jit` too
            if values.is_tracer(node.value) and self._outer is not None:
                self._outer.note(node.value, is_for_text)
            if not self._could_be_concrete(node, origin is tracer):
                return False
            behind.append(node)
        self.asked.update(behind)
        return bool(behind)

    def could_answer(self, tracer: jax.Array) -> bool:
        """Whether `note` would return True."""
        found = [(self._inputs.get(id(origin)), origin is tracer) for origin in tracer_hooks.origins_of(tracer)]
        return bool(found) and all(node and self._could_be_concrete(node, is_itself) for node, is_itself in found)

    def note_hoisted(self, operands: Iterable[object]) -> None:
        """Python computes with these, so each captured number or NumPy array among them must be concrete."""
        nodes = filter(None, map(self._inputs.get, map(id, operands)))
        self.asked.update(node for node in nodes if node.kind in (Kind.CONSTANT, Kind.NUMPY))

    def is_input(self, value: object) -> bool:
        return id(value) in self._inputs

    def note_mask(self) -> None:
        """JAX does not say which one it refused as an index."""
        inputs = self._inputs.values()
        masks = [
            node for node in inputs if self._could_be_concrete(node, True) and jax.typeof(node.value).dtype == bool
        ]
        self.asked.update(masks)
        self.is_latest_hopeless = not masks

    def note_branch(self, condition: jax.Array) -> None:
        behind = []
        for origin in tracer_hooks.origins_of(condition) if self._may_be_steered else ():
            node = self._inputs.get(id(origin))
            if node is None or not self._could_be_concrete(node, origin is condition):
                return
            behind.append(node)
        self.steering.update(behind)
        self.flags.update(node for node in behind if node.kind is Kind.SCALAR and type(node.value) is bool)

    def numpy_argument(self, tracer: object) -> Node | None:
        node = self._inputs.get(id(tracer))
        return node if node is not None and node.kind is Kind.INPUT and isinstance(node.value, np.ndarray) else None

    def depends_on_data(self, tracer: jax.Array) -> bool:
        """Whether it is known to be a tracer whichever inputs are concrete."""
        inputs = ((self._inputs.get(id(origin)), origin is tracer) for origin in tracer_hooks.origins_of(tracer))
        return any(node is not None and not self._could_be_concrete(node, is_itself) for node, is_itself in inputs)

    def _could_be_concrete(self, node: Node, is_itself: bool) -> bool:
        """`is_itself` is False for what is computed from the input. From a JAX array, that is a tracer anyway."""
        may_be_read = (is_itself or self._evaluates_early) and not self._arrays_stay_traced
        is_staged = node.kind is Kind.ARRAY and not may_be_read
        return not is_staged and not node.stateful and hoisting.has_value(node)


class _Local(threading.local):
    """Of the innermost trace of this thread."""

    questions: Questions | None = None


_local = _Local()


def _on_error(tracer: jax.Array | None) -> None:
    if (questions := _local.questions) is None:
        return
    if tracer is None:
        questions.note_mask()
        note_unanswered()
    elif questions.note(tracer, is_for_text=False):
        questions.is_latest_hopeless = False
    else:
        questions.is_latest_hopeless = questions.depends_on_data(tracer)
        if _is_asked_by_user():
            note_unanswered()


def _on_text(tracer: jax.Array, caller: FrameType) -> None:
    questions = _local.questions
    if questions is not None and not _only_shows_text(caller) and not questions.note(tracer, is_for_text=True):
        note_unanswered()


def _is_asked_by_user() -> bool:
    """False if JAX or its like tries a conversion of its own, and has a way to go on without it."""
    frames = itertools.dropwhile(lambda frame: origins.is_own_file(frame.f_code.co_filename), origins.frames())
    asker = next(itertools.dropwhile(tracer_hooks.only_converts, frames))
    asker = next(frame for frame in origins.frames(asker) if not origins.only_relays(frame))
    is_library = origins.is_library_file(asker.f_code.co_filename)
    return not (is_library and origins.is_stateless_package(asker.f_globals.get("__name__", "")))


def note_unanswered() -> None:
    if _local.questions is not None:
        files = (frame.f_code.co_filename for frame in origins.frames() if not origins.only_relays(frame))
        asker = next((each for each in files if not origins.is_own_file(each) and not origins.is_jax_file(each)), "")
        _local.questions.unanswered.append(Unanswered(origins.user_site(), origins.is_library_file(asker)))


def current() -> Questions | None:
    return _local.questions


def _only_shows_text(caller: FrameType) -> bool:
    """Whether the text is for people: in a log, a `print`, or a name or message that JAX and its like put together."""
    for frame in origins.frames(caller):
        module = frame.f_globals.get("__name__", "")
        if module == "logging":
            return True
        is_for_the_user = origins.only_relays(frame) or module.startswith(REWRITTEN_CALLS)
        if not is_for_the_user and frame.f_code.co_name not in ("__repr__", "__str__"):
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
def watch(tracers: Mapping[Node, jax.Array], request: Request) -> Iterator[Questions]:
    outer = _local.questions
    _local.questions = questions = Questions(tracers, request, outer)
    try:
        with _hooks:
            yield questions
    finally:
        _local.questions = outer
