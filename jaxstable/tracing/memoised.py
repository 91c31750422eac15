"""A `functools.cache` that was filled during a trace may hold its tracers, which could only raise in the next one."""

import functools
import gc

from jaxstable.capture import values
from jaxstable.capture.snapshot import Kind, Snapshot

_MEMOISED = type(functools.cache(len))
_MAX_SEARCHED_RESULTS = 256
_LEVELS = 4  # its table, the results, and the arrays in them


def drop_tracers(snapshot: Snapshot) -> None:
    for node in snapshot.of_kind(Kind.OPAQUE):
        function = node.value
        is_searchable = type(function) is _MEMOISED and function.cache_info().currsize <= _MAX_SEARCHED_RESULTS
        if is_searchable and _holds_tracer(function):
            function.cache_clear()


def _holds_tracer(function: object) -> bool:
    held = [function]
    for _ in range(_LEVELS):
        held = gc.get_referents(*held)
        if any(map(values.is_tracer, held)):
            return True
        held = [each for each in held if issubclass(type(each), tuple | list | dict)]
    return False
