"""Listens to JAX, and fills in the reports of the `watch` blocks that are open."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from jaxstable import origins
from jaxstable.cache import attribution
from jaxstable.cache.reasons import DiskEvents, HostLines
from jaxstable.compat import events, frames, jits, traces
from jaxstable.compat.classes import ClosedJaxpr
from jaxstable.diagnostics import causes
from jaxstable.diagnostics.report import Report


class _ThreadTotals(threading.local):
    """What one thread has done so far."""

    preparation = 0.0  # seconds of tracing and lowering since the last compile
    compiles = 0


class _Recorder:
    """Listens to JAX while any `watch` block is open."""

    def __init__(self) -> None:
        self._watches: dict[Report, causes.Advisor] = {}
        self._lock, self._thread = threading.Lock(), _ThreadTotals()
        self._listening = contextlib.ExitStack()

    def add(self, report: Report) -> None:
        with self._lock:
            if not self._watches:
                self._listening.callback(events.listen(self._on_phase))
                self._listening.enter_context(jits.observing_slow_paths(self._around_dispatch))
                HostLines.listener = self._on_host_call
                self._listening.callback(setattr, HostLines, "listener", None)
                DiskEvents.listener = self
                self._listening.callback(setattr, DiskEvents, "listener", None)
            self._watches = {**self._watches, report: causes.Advisor(suggests_switch=not report._is_of_switch)}

    def remove(self, report: Report) -> None:
        with self._lock:
            self._watches = {each: advisor for each, advisor in self._watches.items() if each is not report}
            if not self._watches:
                self._listening.close()

    def _on_phase(self, phase: events.Phase, seconds: float, name: str) -> None:
        thread = self._thread
        if phase is not events.Phase.COMPILE:
            thread.preparation += seconds
            return
        seconds += thread.preparation
        thread.preparation = 0.0
        thread.compiles += 1
        ours, call = attribution.cause_of_compile(), causes.current_call(name)
        for report, advisor in self._watches.items():
            if ours is None:
                report._add(call.site, name, seconds, advisor.advise(call, name), compiled=True)
            else:
                advice = causes.TRANSFORMED if ours.is_transformed_hit else ours.function.explain()
                report._add(call.site, ours.function.title, seconds, advice, compiled=True)

    def compiles_on_this_thread(self) -> int:
        return self._thread.compiles

    def note_saved_compile(self) -> None:
        self._thread.preparation = 0.0  # or its trace would count towards the next compile
        for report in self._watches:
            report._switch.add_saved_compile()

    def note_changed_state(self, function: str, variable: str, change: str) -> None:
        for report in self._watches:
            report._switch.add_change(origins.user_site(), function, variable, change)

    def note_unwatched(self, function: str, reason: str) -> None:
        for report in self._watches:
            report._switch.add_unwatched(origins.user_site(), function, reason)

    def note_loaded_program(self) -> None:
        for report in self._watches:
            report._disk.add_loaded()

    def note_not_stored(self, function: str, problem: str) -> None:
        for report in self._watches:
            report._disk.add_not_stored(origins.user_site(), function, problem)

    def _on_host_call(self, lines: HostLines) -> None:
        for report in self._watches:
            report._add_host_call(lines)

    @contextlib.contextmanager
    def _around_dispatch(self, function: Callable, jaxpr: ClosedJaxpr) -> Iterator[None]:
        compiles, start = self._thread.compiles, time.perf_counter()
        yield
        # A program of ours is never made again, so it is slow only once for each kind of argument.
        is_expected = frames.is_eager_operation(function) or (attribution.is_running_program() and not jaxpr.effects)
        if compiles == self._thread.compiles and traces.is_top_level() and not is_expected:
            self._thread.preparation, seconds = 0.0, time.perf_counter() - start
            site, name = origins.user_site(), getattr(function, "__name__", "function")
            for report in self._watches:
                report._add(site, name, seconds, causes.slow_dispatch_advice(jaxpr), compiled=False)


recorder = _Recorder()


@contextlib.contextmanager
def recording(report: Report) -> Iterator[Report]:
    report._opened_at = time.perf_counter()
    recorder.add(report)
    try:
        yield report
    finally:
        recorder.remove(report)
