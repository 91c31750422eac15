"""Traces that JAX's own caches cannot make stale.

`lax.scan`, `cond`, `checkpoint` and `jit` remember what a function object traced to, whatever has happened
to its captured state since. Their keys include user contexts, so we trace under a token of our own.

A new token for every trace would also retrace each `jax.numpy` function, at three times the cost, and
leave 17 kB in JAX's cache per call. So a token is reused until something else is cached under it.
"""

import contextlib
import threading
from collections.abc import Iterator
from types import FunctionType
from typing import NamedTuple

import jax

from jaxstable import origins
from jaxstable.capture import rules
from jaxstable.compat import functions, trace_caches

# JAX's cache has no bound, so it is emptied when this many tokens have left their traces in it.
_RETIRED_BEFORE_SWEEP = 512

_context = jax.make_user_context()
_clean_tokens: list[object] = []
_retired = 0


class _Adjustments(threading.local):
    """What JAX's own counts of stored traces get wrong for our purpose."""

    own_traces = 0
    hidden_traces = 0


_adjustments = _Adjustments()


class _StoredTraces(NamedTuple):
    """How many traces JAX has cached so far, apart from those that we started ourselves."""

    listed: int
    unlisted: int

    @classmethod
    def now(cls) -> "_StoredTraces":
        return cls(
            trace_caches.listed_traces() - _adjustments.own_traces,
            trace_caches.unlisted_traces() + _adjustments.hidden_traces,
        )


def count_own_trace() -> None:
    _adjustments.own_traces += 1


def count_hidden_trace() -> None:
    """Note that JAX may have cached one of the user's functions where we cannot see it."""
    _adjustments.hidden_traces += 1


def _cannot_go_stale(function: object) -> bool:
    if type(function) is not FunctionType:
        return function is None  # it has died
    module = origins.module_name_of(function)
    if origins.package_of(module) == "jaxstable":
        return True
    name = f"{module}.{function.__code__.co_qualname}"
    if any(word in name for word in functions.HIGHER_ORDER_WORDS):
        return False
    return name.startswith(functions.FIRST_ORDER_MODULES) or any(
        library.jits_only_arrays for library in rules.for_module(module)
    )


def _is_still_clean(token: object, before: _StoredTraces) -> bool:
    after = _StoredTraces.now()
    if after == before:
        return True
    return after.unlisted == before.unlisted and all(map(_cannot_go_stale, trace_caches.functions_traced_under(token)))


@contextlib.contextmanager
def traces() -> Iterator[None]:
    """Inside the block, JAX has seen none of the user's functions."""
    global _retired
    try:
        token = _clean_tokens.pop()
    except IndexError:
        token = object()
    before = _StoredTraces.now()
    with _context(token):
        try:
            yield
        finally:
            if _is_still_clean(token, before):
                _clean_tokens.append(token)
            else:
                _retired += 1
    if _retired >= _RETIRED_BEFORE_SWEEP and not is_active():
        _retired = 0
        trace_caches.clear()


def is_active() -> bool:
    return _context.value is not None


def suspended() -> contextlib.AbstractContextManager:
    """Hide the token from a nested wrapper, whose guards already keep it fresh."""
    return _context(None)


class _Depth(threading.local):
    """How many of our own traces are running on this thread."""

    count = 0
    retraced: set[object] | None = None  # see `retracing_wrappers`


_depth = _Depth()


@contextlib.contextmanager
def watching_writes() -> Iterator[None]:
    _depth.count += 1
    try:
        yield
    finally:
        _depth.count -= 1


def writes_are_watched() -> bool:
    """Whether a trace of ours is running, which will take back any tracer that is stored in the user's objects."""
    return _depth.count > 0


@contextlib.contextmanager
def retracing_wrappers() -> Iterator[None]:
    """Inside the block, each entry of a nested wrapper is traced once more, so that its Python is seen to run."""
    outer, _depth.retraced = _depth.retraced, set()
    try:
        yield
    finally:
        _depth.retraced = outer


def must_retrace(entry: object) -> bool:
    if _depth.retraced is None or entry in _depth.retraced:
        return False
    _depth.retraced.add(entry)
    return True
