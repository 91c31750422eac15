"""A site is a step at which pieces start. It tries the longest first, and plans a shorter one when that is closed."""

import ast
import dataclasses
import functools
import itertools
import re
import threading
import traceback
from collections.abc import Callable, Container, Sequence
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any

from jaxstable import origins
from jaxstable.cache import store
from jaxstable.cache.table import Row
from jaxstable.capture import objects
from jaxstable.capture.building import picker
from jaxstable.capture.sources import CONTENTS
from jaxstable.capture.values import MISSING
from jaxstable.compat import error_kinds
from jaxstable.flow.host import excerpts
from jaxstable.flow.host.form import HostForm, Start
from jaxstable.flow.host.pieces import Declined, PieceRunner, WhyClosed, WouldRaise
from jaxstable.flow.host.planning import Planner
from jaxstable.flow.host.steps import Role, Step
from jaxstable.flow.rewrite import liveness, syntax
from jaxstable.guards.generate import FrameLayout
from jaxstable.programs.running import WrongProgram

if TYPE_CHECKING:
    from jaxstable.flow.host.running import Host

_planning = threading.RLock()  # nothing is traced or run while it is held


@dataclasses.dataclass(slots=True, eq=False)
class _Piece:
    """A run of steps. Cells are picked from the closure of a frame."""

    call: Callable
    code: CodeType
    pick_inputs: Callable[[tuple], tuple]
    layout: FrameLayout
    runner: PieceRunner


class PieceSite:
    """Its place in a list of the host's form holds `run`, or a quicker way to one row, or None if it has no piece."""

    def __init__(self, host: "Host", form: HostForm, start: Start, install: Callable[[Callable | None], None]) -> None:
        self._host = host
        self._form = form
        self._start = start
        self._install = install
        self._pieces: tuple[_Piece, ...] = ()
        self._is_exhausted = False  # there can be no shorter piece

    def run(self, frame: FunctionType, pieces: Sequence[_Piece] | None = None) -> int:
        """Run a piece, and return the position after it. With 0, the step is left to the caller."""
        cells: Any = frame.__closure__
        for piece in pieces or self._pieces:
            call, pick_inputs, positions = piece.call, piece.pick_inputs, piece.layout.outputs
            function = FunctionType(piece.code, frame.__globals__, None, None, pick_inputs(cells))
            try:
                outputs = call(function)
            except WouldRaise as signal:
                if signal.devices_may_differ and signal.error is not None:
                    raise signal.error from None  # as Python could not follow each device
                outputs = Declined.FOR_NOW
            if type(outputs) is Declined:
                if outputs is Declined.FOR_GOOD:
                    continue
                if not self._may_run_as_it_is(function):
                    return 0
                outputs = function()
            if type(positions) is int:
                cells[positions].cell_contents = outputs
            else:
                for position, value in zip(positions, outputs):  # type: ignore[arg-type]
                    cells[position].cell_contents = value
            return piece.layout.stop
        if self._is_exhausted:
            return 0
        shorter = self._plan(frame)
        return 0 if shorter is None else self.run(frame, [shorter])

    def _may_run_as_it_is(self, function: FunctionType) -> bool:
        """Or else each step is taken by itself."""
        # An exception would lose what the function has assigned, which a handler could see.
        if self._host.transform.is_mapped or self._start.sequence.is_protected:
            return False
        # For a variable with no value, it could raise where the steps would not, or raise another error.
        return all(objects.read(cell, CONTENTS) is not MISSING for cell in function.__closure__ or ())

    # The fast route

    def run_only(self, row: Row) -> bool:
        """Go straight to this row of the first piece, until it misses. False if the row has no form for that."""
        in_frame = row.in_frame(self._pieces[0].layout, on_error=_has_done_nothing, on_miss=self._after_miss)
        if in_frame is not None:
            self._install(in_frame)
        return in_frame is not None

    def try_all(self) -> None:
        self._install(self.run)

    def _after_miss(self, frame: FunctionType) -> int:
        self.try_all()
        return self.run(frame)

    # Planning

    def _plan(self, frame: FunctionType) -> _Piece | None:
        with _planning:
            if self._pieces and self._pieces[-1].runner.failure is None:
                return self._pieces[-1]  # another thread's
            if self._is_exhausted:
                return None
            limit = self._after_failure(self._pieces[-1]) if self._pieces else len(self._start.sequence.steps) + 1
            names, cells = frame.__code__.co_freevars, frame.__closure__ or ()
            variables = {name: objects.read(cell, CONTENTS) for name, cell in zip(names, cells)}
            bound = {name: value for name, value in variables.items() if value is not MISSING}
            planner = Planner(self._start, bound, frame, self._form.original)
            stop, reason = planner.plan(limit, self._host.transform.is_mapped)
            kept = [piece for piece in self._pieces if piece.runner.table.rows]
            self._use([*kept, self._new_piece(stop, names, bound)] if stop else kept)
            if stop:
                return self._pieces[-1]
            if reason:
                self._note(reason)
            self._is_exhausted = True
            if not self._pieces:
                self._install(None)
            return None

    def _use(self, pieces: Sequence[_Piece]) -> None:
        with store.lock:  # under which a runner calls `run_only`
            for piece in (*self._pieces, *pieces):
                piece.runner.site = self if pieces and piece is pieces[0] else None
            self._pieces = tuple(pieces)

    def _new_piece(self, stop: int, names: Sequence[str], bound: Container[str]) -> _Piece:
        code, inputs, outputs = excerpts.make(self._form, self._start, stop, bound)
        steps = self._start.sequence.steps[self._start.position : stop]
        runner = self._host.new_runner(code, functools.partial(_raised_at, code, steps))
        read, assigned = ([names.index(name) for name in each] for each in (inputs, outputs))
        layout = FrameLayout(read, assigned[0] if len(assigned) == 1 else assigned, stop)
        return _Piece(runner.call, code, picker(read), layout, runner)

    def _after_failure(self, piece: _Piece) -> int:
        """The position of the step that is to blame, or failing that one in the middle."""
        failure, first = piece.runner.failure, self._start.position
        assert failure is not None
        steps = self._start.sequence.steps[first : piece.layout.stop]
        blamed = failure.step if failure.reason else 0
        if blamed is None or blamed >= len(steps):
            blamed = _first_to_name(failure, steps)
        if blamed is None:
            blamed = len(steps) // 2
        if not self._host.transform.is_mapped:
            blamed = min(blamed, excerpts.exit_among(steps) or blamed)
        if not blamed and failure.reason:
            self._note(excerpts.without_our_names(failure.reason))
        piece.runner.failure = WhyClosed("")  # in case it is still the last, and is asked again
        return first + blamed

    def _note(self, reason: str) -> None:
        step = self._start.sequence.steps[self._start.position]
        self._host.note(reason, origins.Site(self._form.code.co_filename, step.in_piece.lineno, ""))


def _has_done_nothing(error: Exception) -> bool:
    """If so, `run` can make the call again, and deal with the error."""
    is_refusal = isinstance(error, WouldRaise | WrongProgram)
    return is_refusal or (isinstance(error, ValueError) and error_kinds.is_device_mismatch(error))


def _raised_at(code: CodeType, steps: Sequence[Step], frames: Sequence[traceback.FrameSummary]) -> int | None:
    """The innermost step around the instruction of the piece that was running."""
    own = code.co_filename, code.co_name
    entry = next((each for each in frames if (each.filename, each.name) == own), None)
    if entry is None or entry.colno is None:
        return None
    span = (entry.lineno, entry.colno), (entry.end_lineno, entry.end_colno)
    for position, (step, following) in enumerate(itertools.zip_longest(steps, steps[1:])):
        start, end = syntax.span_of(step.in_piece)
        if start <= span[0] and span[1] <= end:
            # A branch shows as its test. If the test itself is to blame, the shorter piece will fail too.
            is_test = following is not None and following.role is Role.COMPOUND and (start, end) == span
            return position + 1 if is_test else position
    return None


def _first_to_name(failure: WhyClosed, steps: Sequence[Step]) -> int | None:
    """The first step that spells the innermost part of what the error names, as `log` of `self.log[3]`."""
    label = re.search(r"`(.+?)`", failure.reason)
    for name in reversed(re.findall(r"[^\W\d]\w*", label[1].replace(excerpts.BEFORE, "")) if label else []):
        for position, step in enumerate(steps):
            attributes = {node.attr for node in ast.walk(step.in_piece) if isinstance(node, ast.Attribute)}
            if name in attributes or name in liveness.read(step.in_piece):
                return position
    return None
