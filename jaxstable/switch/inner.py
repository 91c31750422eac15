"""Watches the functions that JAX has traced inside others, such as a loop's body or a jitted helper.

JAX reuses such a trace in any later function, however new that one is, and whatever has changed since.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from jaxstable import origins
from jaxstable.capture.calls import Call
from jaxstable.capture.profiling import profiling
from jaxstable.capture.snapshot import Snapshot
from jaxstable.capture.sources import Source
from jaxstable.guards.explanation import Difference
from jaxstable.switch import reading
from jaxstable.switch.reading import OwnReference, Reading
from jaxstable.switch.state import Watch
from jaxstable.tracing.transform import Transform

_watches: dict[OwnReference, Watch | None] = {}  # None for a function that is not watched


class Suspect(NamedTuple):
    """A function whose state has changed since JAX first had a trace of it."""

    function: Any  # a plain function, which mypy would take for a method here
    changes: Mapping[Source, Difference]


def _functions_in(snapshot: Snapshot) -> list[FunctionType]:
    found = (node.value for node in reading.perhaps_traced_before(snapshot))
    return [each for each in found if type(each) is FunctionType and not origins.is_library_function(each)]


def _read(function: FunctionType) -> Reading | None:
    read = reading.read(Call(function, (), {}), Transform(), function.__name__)
    return read if isinstance(read, Reading) else None


def _store(function: FunctionType, watch: Watch | None) -> None:
    forget: Callable = _watches.pop  # the global is gone while Python exits
    _watches[OwnReference(function, lambda reference: forget(reference, None))] = watch


def watch_again(function: FunctionType) -> None:
    read = _read(function)
    _store(function, None if read is None else Watch.of(read.state))


def stop_watching(function: FunctionType) -> None:
    _store(function, None)


def remember(snapshot: Snapshot) -> None:
    """After a trace of the call that this is the snapshot of."""
    for function in _functions_in(snapshot):
        if OwnReference(function) not in _watches:
            watch_again(function)


def suspects(called: Any, snapshot: Snapshot) -> list[Suspect]:
    """The function that is called now may itself have been traced inside another."""
    found, functions = [], _functions_in(snapshot)
    if type(called) is FunctionType and called not in functions:
        functions.append(called)
    for function in functions:
        watch = _watches.get(OwnReference(function))
        if watch is not None and not watch.passes(Call(function, (), {})) and (read := _read(function)) is not None:
            found.append(Suspect(function, read.state.changes_since(watch.state)))
    return [suspect for suspect in found if suspect.changes]


@contextlib.contextmanager
def noting_what_runs() -> Iterator[set[CodeType]]:
    codes = set()

    def on_event(frame: FrameType, event: str, _: object) -> None:
        if event == "call":
            codes.add(frame.f_code)

    with profiling(on_event):
        yield codes
