"""The running transformations, their tracers, and the types of values."""

import threading
from collections.abc import Callable, Iterator

import jax
from jax._src import core
from jax._src.interpreters import ad, batching
from jax.typing import ArrayLike, DTypeLike

from jaxstable.compat.classes import ArrayImpl, Aval, KeyArray, Trace

is_top_level: Callable[[], bool] = core.trace_state_clean
# The attribute of a concrete array that holds its abstract value. JAX interns those, so they compare by identity.
AVAL_ATTRIBUTE = "aval"

_DIFFERENTIATING = (ad.JVPTrace, ad.LinearizeTrace)
_BATCHING = batching.BatchTrace


def current_trace() -> Trace:
    return core.trace_ctx.trace


def is_differentiating(trace: Trace) -> bool:
    return isinstance(trace, _DIFFERENTIATING)


def is_evaluating(trace: Trace) -> bool:
    return trace is None or trace is core.eval_trace


def trace_stack() -> Iterator[Trace]:
    """The running transformations, innermost first, up to one that stages or evaluates."""
    trace = current_trace()
    yield trace
    while isinstance(trace, (*_DIFFERENTIATING, _BATCHING)):
        trace = trace.parent_trace
        yield trace


def trace_of(tracer: jax.Array) -> Trace:
    return tracer._trace  # type: ignore[attr-defined]


def interned_aval(array: ArrayImpl) -> Aval:
    return array.aval


def key_data_type(key: KeyArray) -> tuple:
    """What decides a typed key's abstract value, which itself takes 15 µs to compute."""
    return key._impl, key._base_array.aval


def varying_axes_of_type(aval: object) -> frozenset:
    """The mesh axes on which values of this type may differ between devices."""
    return aval.mat.varying if isinstance(aval, Aval) else frozenset()


def with_varying_axes(aval: Aval, axes: frozenset) -> Aval:
    return aval.update(manual_axis_type=aval.mat.update(varying=axes))


def set_weak_type(value: ArrayLike, dtype: DTypeLike, weak_type: bool) -> jax.Array:
    return jax.lax.convert_element_type_p.bind(value, new_dtype=dtype, weak_type=weak_type, sharding=None)


class BoolHook:
    """Lets `answer` decide `bool(tracer)` while any thread is inside the block.

    JAX offers no hook for this. `answer` returns None to leave a tracer to JAX.
    """

    def __init__(self, answer: Callable[[jax.Array], bool | None]) -> None:
        self._answer = answer
        self._lock = threading.Lock()
        self._users = 0

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._original = original = Aval._bool

                def _bool(aval: Aval, tracer: jax.Array) -> bool:
                    answer = self._answer(tracer)
                    return original(aval, tracer) if answer is None else answer

                Aval._bool = _bool

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                Aval._bool = self._original
