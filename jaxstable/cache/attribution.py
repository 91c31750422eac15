"""Which of our calls, if any, XLA is compiling for.

Only a call that leaves JAX's C++ dispatch can compile. Each program has an observer on that slow path, which marks
the thread while the call runs, so a hit pays nothing. A listener to JAX's compile event then reads the mark.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from jaxstable.cache.functions import FunctionCache
from jaxstable.cache.reasons import DiskEvents
from jaxstable.capture import values
from jaxstable.compat import events
from jaxstable.guards.explanation import Expectation, Fact, Facts, Topic

if TYPE_CHECKING:
    from jaxstable.programs.program import Program


class Cause(NamedTuple):
    """The function whose program is being compiled."""

    function: FunctionCache
    is_transformed_hit: bool  # we had the program, but a `vmap` or `grad` around the wrapper needs its own


class ProgramObserver:
    """Marks the running thread for one program, and notices when it compiles again for other shardings."""

    def __init__(self, function: FunctionCache, operand_labels: Sequence[str | None]) -> None:
        self.function = function
        self._labels = operand_labels  # None for an operand that the entry keeps
        self._placement: Facts | None = None  # of the operands at the latest compile
        self._has_loaded = False  # an executable, from the disk cache
        _listen_for_ever()

    def running_whole(self, operands: tuple) -> contextlib.AbstractContextManager:
        return _marked(_SlowCall(self, operands, is_whole=True))

    def running_part(self, operands: tuple) -> contextlib.AbstractContextManager:
        return _marked(_SlowCall(self, operands, is_whole=False))

    def note_load(self) -> None:
        if _marks.just_traced is not None and _marks.just_traced.observer is self and not self._has_loaded:
            self.function.note_spared_compile()
        self._has_loaded = True
        if (listener := DiskEvents.listener) is not None:
            listener.note_loaded_program()

    def note_not_stored(self, problem: str) -> None:
        self.function.note_not_stored(problem)

    def note_compile(self, operands: tuple, was_traced: bool) -> None:
        before = self._placement
        self._placement = {
            position: Fact(label, Expectation(Topic.SHARDING, _sharding_text(operand)))
            for position, (label, operand) in enumerate(zip(self._labels, operands))
            if label is not None and type(operand) is not jax.Ref
        }
        if before is not None and before != self._placement:
            self.function.note_resharding(self._placement, before, was_traced)


class _SlowCall(NamedTuple):
    """A call of a program, or of a part of one, on JAX's slow path."""

    observer: ProgramObserver
    operands: tuple
    is_whole: bool


class _Marks(threading.local):
    """What this thread is doing."""

    run: _SlowCall | None = None
    just_traced: Program | None = None


_marks = _Marks()


@contextlib.contextmanager
def _marked(run: _SlowCall) -> Iterator[None]:
    outer, _marks.run = _marks.run, run
    try:
        yield
    finally:
        _marks.run = outer


@contextlib.contextmanager
def after_trace(program: Program | None) -> Iterator[None]:
    """Inside the block, this program runs for a call that was traced, and not for a hit."""
    outer, _marks.just_traced = _marks.just_traced, program
    try:
        yield
    finally:
        _marks.just_traced = outer


def is_running_program() -> bool:
    """On JAX's slow path."""
    return _marks.run is not None


def cause_of_compile() -> Cause | None:
    """To be called on a compile event. It brings `explain()` up to date, and may be called more than once."""
    run = _marks.run
    if run is None:
        return None
    was_traced = _marks.just_traced is not None and _marks.just_traced.observer is run.observer
    is_transformed = any(map(values.is_tracer, run.operands))
    if run.is_whole and not is_transformed:
        run.observer.note_compile(run.operands, was_traced)
    return Cause(run.observer.function, is_transformed and not was_traced)


@functools.cache
def _listen_for_ever() -> None:
    """From the first program on. Guards leave shardings to JAX, so only this sees them change."""

    def on_phase(phase: events.Phase, seconds: float, name: str) -> None:
        if phase is events.Phase.COMPILE:
            cause_of_compile()

    events.listen(on_phase)


def _sharding_text(operand: Any) -> str:
    if not getattr(operand, "committed", False):
        return "uncommitted, with no sharding"
    devices = sorted(device.id for device in operand.sharding.device_set)
    return f"sharding {getattr(operand.sharding, 'spec', 'whole')} on devices {devices}"
