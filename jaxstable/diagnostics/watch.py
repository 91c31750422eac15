"""`watch` and `assert_no_compiles`."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

import jax

from jaxstable import compat, origins
from jaxstable.cache import table
from jaxstable.diagnostics import causes
from jaxstable.diagnostics.report import Report

_PREPARATION = ("/jax/core/compile/jaxpr_trace_duration", "/jax/core/compile/jaxpr_to_mlir_module_duration")


class _Thread(threading.local):
    preparation = 0.0  # seconds of tracing and lowering since the last compile
    compiles = 0


class _Recorder:
    """Listens to JAX while any `watch` block is open."""

    def __init__(self) -> None:
        self._watches: dict[Report, causes.Advisor] = {}
        self._lock, self._thread = threading.Lock(), _Thread()
        self._listening = contextlib.ExitStack()

    def add(self, report: Report) -> None:
        with self._lock:
            if not self._watches:
                jax.monitoring.register_event_duration_secs_listener(self._on_duration)
                self._listening.callback(jax.monitoring.unregister_event_duration_listener, self._on_duration)
                self._listening.enter_context(compat.observing_python_dispatch(self._around_dispatch))
            self._watches = {**self._watches, report: causes.Advisor()}

    def remove(self, report: Report) -> None:
        with self._lock:
            self._watches = {each: advisor for each, advisor in self._watches.items() if each is not report}
            if not self._watches:
                self._listening.close()

    def _on_duration(self, event: str, duration_secs: float, **details: Any) -> None:
        thread = self._thread
        if event in _PREPARATION:
            thread.preparation += duration_secs
        elif event == table.COMPILE_EVENT:
            seconds, thread.preparation = duration_secs + thread.preparation, 0.0
            thread.compiles += 1
            name = str(details.get("fun_name", "")).removeprefix("jit(").removesuffix(")")
            (ours, is_transformed), call = table.note_compile() or (None, False), causes.current_call(name)
            for report, advisor in self._watches.items():
                advice = ours.explain() if ours else advisor.advise(call, name)
                advice = causes.TRANSFORMED if is_transformed else advice
                report._add(call.site, ours.title if ours else name, seconds, advice, compiled=True)

    @contextlib.contextmanager
    def _around_dispatch(self, function: Any, jaxpr: Any) -> Iterator[None]:
        compiles, start = self._thread.compiles, time.perf_counter()
        yield
        if compiles == self._thread.compiles and compat.is_top_level() and not causes.is_jaxs_operation(function):
            self._thread.preparation, seconds = 0.0, time.perf_counter() - start
            site, name = origins.user_site(), getattr(function, "__name__", "function")
            for report in self._watches:
                report._add(site, name, seconds, causes.slow_dispatch_advice(jaxpr), compiled=False)


_recorder = _Recorder()


@contextlib.contextmanager
def recording(report: Report) -> Iterator[Report]:
    _recorder.add(report)
    try:
        yield report
    finally:
        _recorder.remove(report)


@contextlib.contextmanager
def watch() -> Iterator[Report]:
    """Record every XLA compile in the block, from plain JAX too and on any thread.

    Printed, the report is a table of call sites by time lost, with what would help at each.

    Example:
        >>> import jax
        >>> with watch() as report:
        ...     for scale in (1.0, 2.0):
        ...         _ = jax.jit(lambda x: x * scale)(1.0)
        >>> report.compiles
        2
    """
    with recording(Report()) as report:
        yield report


@contextlib.contextmanager
def assert_no_compiles(allow: int = 0) -> Iterator[Report]:
    """Raise an AssertionError, naming each file, line and cause, if the block compiles more than `allow` times."""
    __tracebackhide__ = True
    if type(allow) is not int or allow < 0:
        raise ValueError(f"{origins.user_site()}: allow must be a count of compiles, zero or more, not {allow!r}.")
    with watch() as report:
        yield report
    if report.compiles > allow:
        raise AssertionError(f"Expected {f'at most {allow}' if allow else 'no'} compiles, but saw {report}")
