"""JAX's caches of traced functions, and of narrowed arrays."""

import gc
import weakref

import numpy as np
from jax._src import ad_checkpoint, custom_derivatives, dtypes
from jax._src.interpreters import partial_eval
from jax._src.lax import lax
from jax._src.state import discharge

from jaxstable.compat.config import trace_context

_MAIN = partial_eval.trace_to_jaxpr
# The keys of these cannot be listed.
_UNLISTED = (
    ad_checkpoint._trace_to_jaxpr,
    custom_derivatives._closure_convert_for_avals,
    lax._trace_composite_to_jaxpr,
    discharge._initial_style_jaxpr,
)
_REDUCTIONS = (lax._reduction_jaxpr, lax._variadic_reduction_jaxpr)
# The arrays that traces have seen since the latest release, by id.
_narrowed: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()


def _misses(caches: tuple) -> int:
    return sum([cache.cache_info().misses for cache in caches])


def listed_traces() -> int:
    """Traces stored so far in the main cache, which `functions_traced_under` can list."""
    return _MAIN.cache_info().misses


def unlisted_traces() -> int:
    """Traces stored so far by `checkpoint`, `closure_convert` and the like."""
    return _misses(_UNLISTED)


def reduction_traces() -> int:
    """Traces stored so far by `lax.reduce`, `.at[].apply` and the like, mostly of JAX's own functions."""
    return _misses(_REDUCTIONS)


def functions_traced_under(token: object) -> list[object]:
    """The functions in the main cache whose trace context has `token`, as the current one must. None if dead."""
    position = next(n for n, value in enumerate(trace_context()) if value is token)
    return [key[0]() for key in _MAIN.cache_keys() if key[1][position : position + 1] == (token,)]


def clear() -> None:
    _MAIN.cache_clear()


def refresh_narrowed_copy(array: np.ndarray) -> None:
    """JAX keeps the 32-bit copy of a 64-bit NumPy array by identity, for as long as any jaxpr holds it."""
    if array.dtype == dtypes.canonicalize_dtype(array.dtype):
        return
    _narrowed[id(array)] = array
    with np.errstate(all="ignore"):
        narrowed = np.asarray(dtypes.canonicalize_value(array))
        if narrowed.shape == array.shape and narrowed.flags.writeable:
            np.copyto(narrowed, array, casting="unsafe")


def may_be_held(array: np.ndarray) -> bool:
    """Whether some jaxpr may have this array as a constant. JAX then refers to it weakly."""
    return weakref.getweakrefcount(array) > 0


def release_narrowed_copies() -> None:
    """Even eager operations use such a copy, and so would miss later writes while a jaxpr lies in the garbage."""
    if not _narrowed:
        return
    with np.errstate(all="ignore"):
        copies = [weakref.ref(dtypes.canonicalize_value(array)) for array in list(_narrowed.values())]
    _narrowed.clear()
    for generation in range(len(gc.get_threshold())):
        if any(copy() is not None for copy in copies):
            gc.collect(generation)
