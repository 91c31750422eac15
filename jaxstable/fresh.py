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
from typing import Any

import jax

from jaxstable import compat

_context = jax.make_user_context()
_clean_tokens: list[object] = []
_RETIRED_BEFORE_SWEEP = 512
_retired = 0

_FIRST_ORDER = ("jax._src.numpy.", "jax._src.lax.", "jax._src.nn.", "jax._src.random", "jax._src.scipy.", "optax.")
# These take the user's functions as static arguments.
_HIGHER_ORDER = ("ufunc_api", "vectorize", "control_flow", "optimize", "sparse", "piecewise", "<locals>")


class _Counts(threading.local):
    own_traces = 0
    unlisted = 0


_counts = _Counts()


def count_own_trace() -> None:
    _counts.own_traces += 1


def count_unlisted_trace() -> None:
    """Note that JAX may have cached one of the user's functions where we cannot see it."""
    _counts.unlisted += 1


def _misses() -> tuple[int, int]:
    listed, unlisted = compat.trace_cache_misses()
    return listed - _counts.own_traces, unlisted + _counts.unlisted


def _cannot_go_stale(function: Any) -> bool:
    if type(function) is not FunctionType:
        return function is None
    name = f"{function.__globals__.get('__name__')}.{function.__code__.co_qualname}"
    if name.startswith("jaxstable."):
        return True
    return name.startswith(_FIRST_ORDER) and not any(word in name for word in _HIGHER_ORDER)


def _still_clean(token: object, before: tuple[int, int]) -> bool:
    after = _misses()
    if after == before:
        return True
    return after[1] == before[1] and all(map(_cannot_go_stale, compat.functions_traced_under(token)))


@contextlib.contextmanager
def traces() -> Iterator[None]:
    """Inside the block, JAX has seen none of the user's functions."""
    global _retired
    try:
        token = _clean_tokens.pop()
    except IndexError:
        token = object()
    before = _misses()
    with _context(token):
        try:
            yield
        finally:
            if _still_clean(token, before):
                _clean_tokens.append(token)
            else:
                _retired += 1
    if _retired >= _RETIRED_BEFORE_SWEEP and not is_active():
        _retired = 0
        compat.clear_trace_cache()


def is_active() -> bool:
    return _context.value is not None


def suspended() -> contextlib.AbstractContextManager:
    """Hide the token from a nested wrapper, whose guards already keep it fresh."""
    return _context(None)
